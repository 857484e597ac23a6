"""Epsilon against epochs under every method, error against epsilon under both mechanisms, and our peers."""

import argparse
import csv
import math
import statistics
import time
import warnings
from importlib.metadata import version
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import FormatStrFormatter

from accountants import METHODS, Gaussian, Poisson, calibrate, compose, epsilon, methods, rdp
from accountants.mechanism_choice import MechanismChoice

RATE, SIGMA, DELTA = 0.01, 4.0, 1e-5  # Abadi et al. 2016, Figure 2.
EPOCHS = [1, 2, 3, 5, 7, 10, 15, *range(20, 401, 10)]
PUBLISHED = [(100, 1.26), (400, 2.55), (100, 9.34), (400, 24.22)]
STRONG = "paper's strong composition"
LABELS = {
    "zcdp-classic": "zCDP, classic",
    "zcdp": "zCDP",
    "basic": "Basic",
    "advanced": "Advanced",
    "optimal": "Optimal",
    STRONG: "The paper's strong composition\n(not a valid bound)",
    "moments": "Moments accountant",
    "rdp-classic": "RDP, classic",
    "rdp": "RDP",
    "pld": "PLD (the default)",
}
RUNS = [(0.01, 4, 10**4, 1e-5), (0.328, 9.4, 2000, 1e-5), (0.001, 0.6, 10**4, 1e-6), (0.001, 1, 10**6, 1e-6)]
TARGET = 3.0
BUDGETS = [0.5, 1, 2, 4, 8, 16]
UNITS = 60_000
PLANS = [(64, 3072), (512, 2000), (2048, 600)]  # The batch size, and the steps.


def papers_strong_composition(steps):
    """This gives the paper's figures. It amplifies by rate times epsilon, which is not valid."""
    each = RATE * math.sqrt(2 * math.log(1.25 * 2 * steps * RATE / DELTA)) / SIGMA
    return each * math.sqrt(2 * steps * math.log(2 / DELTA)) + steps * each**2


def curves():
    lengths = [round(epochs / RATE) for epochs in EPOCHS]
    step = Poisson(RATE, Gaussian(SIGMA))
    found = {m: [epsilon(step * n, delta=DELTA, method=m) for n in lengths] for m in METHODS if m != "gdp"}
    return found | {STRONG: list(map(papers_strong_composition, lengths))}


def draw(found, path):
    figure, axes = plt.subplots(figsize=(8.5, 4.4), layout="constrained")
    colours = dict(zip(LABELS, ["C7", "C7", "C5", "C3", "C1", "C6", "C4", "k", "C0", "#1b7f5c"], strict=True))
    for name, label in LABELS.items():
        style = "--" if name == STRONG else ":" if name.endswith("classic") else "-"
        axes.plot(
            EPOCHS,
            found[name],
            style,
            color=colours[name],
            label=label,
            linewidth=2.5 if name == "pld" else 1.3,
        )
    axes.plot(*zip(*PUBLISHED, strict=True), "ko", fillstyle="none", label="Published by Abadi et al. 2016")
    axes.set(yscale="log", xlabel="Epochs", ylabel="Epsilon", xlim=(0, 410))
    axes.set_title(
        f"One run, every accountant: rate {RATE}, noise multiplier {SIGMA:g}, delta {DELTA:g}", size=10
    )
    axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def at_each_budget(batch_size, steps, bands):
    """Return the calibrated schedules. Without ``bands``, each has the number that a run would choose."""
    choice = MechanismChoice(mechanism="banded", bands=bands)
    schedule = choice.schedule(units=UNITS, batch_size=batch_size, steps=steps)
    return [choice.calibrated(schedule, epsilon=budget, delta=DELTA) for budget in BUDGETS]


def draw_mechanisms(path):
    figure, panels = plt.subplots(1, len(PLANS), figsize=(9.5, 3.6), sharey=True, layout="constrained")
    for axes, (batch_size, steps) in zip(panels, PLANS, strict=True):
        independent = [schedule.prefix_sum_error() for schedule in at_each_budget(batch_size, steps, 1)]
        chosen = at_each_budget(batch_size, steps, None)
        banded = [schedule.prefix_sum_error() for schedule in chosen]
        axes.plot(BUDGETS, independent, "o--", color="#d9822b", label="Independent noise (DP-SGD)")
        axes.plot(BUDGETS, banded, ".-", color="#1b7f5c", label="Banded noise, with the bands chosen")
        for budget, error, schedule in zip(BUDGETS, banded, chosen, strict=True):
            place = dict(xytext=(-3, -12), textcoords="offset points", ha="center")
            axes.annotate(schedule.bands, (budget, error), **place, size=8, color="#1b7f5c")
        axes.set(xscale="log", yscale="log", xlabel="Epsilon", ylim=(1.5, 130))
        axes.set_title(f"Batch {batch_size:,}, {steps:,} steps", size=10)
        axes.set_xticks(BUDGETS, map(str, BUDGETS))
        axes.set_yticks([2, 5, 10, 20, 50, 100], map(str, [2, 5, 10, 20, 50, 100]))
        axes.minorticks_off()
        axes.margins(0.08)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("RMS error of the summed gradients,\nin clipping bounds")
    figure.suptitle(f"{UNITS:,} units, delta {DELTA:g}", size=10)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


def contenders(rate, sigma, steps, delta):
    """For each, a query and a calibration with its default settings. Opacus calibrates by RDP."""
    import dp_accounting as dp
    from opacus.accountants import PRVAccountant, utils

    def ours(noise):
        return Poisson(rate, Gaussian(noise)) * steps

    def theirs(noise):
        return dp.SelfComposedDpEvent(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), steps)

    def opacus_query():
        accountant = PRVAccountant()
        accountant.history = [(sigma, rate, steps)]
        return accountant.get_epsilon(delta)

    goal = dict(target_epsilon=TARGET, target_delta=delta)
    # dp-accounting's own search starts from no noise, where PLD is very slow, so it is given a bracket.
    near = calibrate(ours, epsilon=TARGET, delta=delta)
    bracket = dict(bracket_interval=dp.ExplicitBracketInterval(0.8 * near, 1.25 * near), tol=2e-3 * near)
    return {
        "hushgrad": (
            lambda: epsilon(ours(sigma), delta=delta),
            lambda: calibrate(ours, epsilon=TARGET, delta=delta),
        ),
        "dp-accounting": (
            lambda: dp.pld.PLDAccountant().compose(theirs(sigma)).get_epsilon(delta),
            lambda: dp.calibrate_dp_mechanism(dp.pld.PLDAccountant, theirs, **goal, **bracket),
        ),
        "Opacus": (
            opacus_query,
            lambda: utils.get_noise_multiplier(**goal, sample_rate=rate, steps=steps, accountant="rdp"),
        ),
    }


def timed(run):
    for cached in (methods.upper_bound, methods._by_pld, rdp.divergences):
        cached.cache_clear()
    start = time.process_time()
    return run(), time.process_time() - start


def race(rounds):
    print(", ".join(f"{name} {version(name)}" for name in ("dp-accounting", "opacus")))
    print(f"| Run | Library | Epsilon | CPU ms | Over ours | Sigma for {TARGET:g} | CPU ms | Over ours |")
    print("|---" * 8 + "|")
    for run in RUNS:
        entries = contenders(*run)
        trials = [{name: list(map(timed, pair)) for name, pair in entries.items()} for _ in range(rounds)]
        for name in entries:
            cells = []
            for job in range(2):
                ours, own = (
                    statistics.median(trial[n][job][1] for trial in trials) for n in ("hushgrad", name)
                )
                cells += [f"{trials[0][name][job][0]:.4f}", f"{1e3 * own:,.0f}", f"{own / ours:.0f}"]
            print("|", " | ".join([", ".join(f"{x:g}" for x in run), name, *cells]), "|", flush=True)
    schedule = compose(Poisson(0.01, Gaussian(sigma)) * 10 for sigma in np.linspace(3, 0.8, 1000))
    print(
        "A schedule of 1,000 sigmas: epsilon {:.3f} in {:.1f} s".format(
            *timed(lambda: epsilon(schedule, delta=DELTA))
        )
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the table and the figures")
    parser.add_argument("--no-peers", action="store_true", help="draw the figures, and time nothing")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    found = curves()
    args.out.mkdir(parents=True, exist_ok=True)
    with (args.out / "composition.csv").open("w", newline="") as file:
        rows = zip(
            EPOCHS, *([math.ceil(1e4 * x) / 1e4 for x in curve] for curve in found.values()), strict=True
        )
        csv.writer(file, lineterminator="\n").writerows([["epochs", *found], *rows])
    draw(found, args.out / "composition.png")
    draw_mechanisms(args.out / "mechanisms.png")
    if not args.no_peers:
        warnings.filterwarnings("ignore", module="opacus")
        race(args.rounds)


if __name__ == "__main__":
    main()
