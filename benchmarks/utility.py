"""Test accuracy against epsilon, for DP-SGD and PATE. Stop it at any time: it goes on from its JSON file.

Several copies may share that file, each with its own --only.
"""

import argparse
import json
import math
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import filelock
import matplotlib.pyplot as plt
from matplotlib.ticker import FormatStrFormatter, NullLocator
from presets import trained

from accountants import durable
from hushgrad.errors import UserError

FORMAT_VERSION = 1
UNTUNED = ("training.auto=true",)
NOT_PRIVATE = (*UNTUNED, "privacy.enabled=false")  # A preset's rate suits only its clipped gradients.
TITLES = {
    "mnist": "MNIST",
    "fashion-mnist": "Fashion-MNIST",
    "cifar10": "CIFAR-10",
    "adult": "Adult",
}


class Series(NamedTuple):
    data: str
    label: str
    preset: str
    epsilons: tuple[float, ...]
    settings: tuple[str, ...] = ()

    def name(self, epsilon):
        return " ".join(
            [self.preset, *self.settings, *[f"privacy.epsilon={epsilon:g}"] * (epsilon < math.inf)]
        )


SERIES = [
    *(
        each
        for data in ("mnist", "fashion-mnist")
        for each in (
            Series(data, "DP-SGD, tuned", f"{data}-scatter", (3,)),
            Series(data, "DP-SGD, untuned", f"{data}-scatter", (1, 3), UNTUNED),
            Series(data, "PATE, with a public pool", f"pate-{data}", (2,)),
            Series(data, "No privacy", f"{data}-scatter", (math.inf,), NOT_PRIVATE),
        )
    ),
    Series("mnist", "DP-SGD, Abadi et al.'s model", "mnist-abadi", (0.5, 2, 8)),
    Series("cifar10", "DP-SGD, tuned", "cifar10-scatter", (3,)),
    Series("adult", "DP-SGD, tuned", "adult", (1,)),
    Series("adult", "DP-SGD, untuned", "adult", (0.5, 1, 3), UNTUNED),
    Series("adult", "No privacy", "adult", (math.inf,), NOT_PRIVATE),
]
# Percentages at delta 1e-5. Papernot et al.'s epsilon is data-dependent.
PAPERS = {
    "Abadi et al. 2016": {"mnist": [(0.5, 90), (2, 95), (8, 97)]},
    "Tramer and Boneh 2021": {"mnist": [(3, 98.7)], "fashion-mnist": [(3, 89.7)]},
    "Papernot et al. 2018": {"mnist": [(1.97, 98.5)]},
}
STYLES = {
    "DP-SGD, tuned": dict(color="#1b7f5c", marker="*", markersize=12, zorder=4),
    "DP-SGD, untuned": dict(color="#1b7f5c", marker="o", markersize=4),
    "DP-SGD, Abadi et al.'s model": dict(color="C0", marker="o", markersize=4),
    "PATE, with a public pool": dict(color="C1", marker="o", markersize=4),
    "Abadi et al. 2016": dict(color="C0", marker="x"),
    "Tramer and Boneh 2021": dict(color="k", marker="x", zorder=5),
    "Papernot et al. 2018": dict(color="C1", marker="x"),
}


def read(path):
    """Each command's accuracies."""
    content = json.loads(path.read_text()) if path.exists() else {"format_version": FORMAT_VERSION}
    if content.get("format_version") != FORMAT_VERSION:
        sys.exit(f"error: {path} is not this benchmark's file; give another --json")
    return defaultdict(list, content.get("test_accuracy", {}))


def record(path, name, accuracy):
    with filelock.FileLock(f"{path}.lock"):
        results = read(path)
        results[name].append(round(accuracy, 5))
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(results[key])}" for key in sorted(results))
        durable.write_text(
            path, f'{{"format_version": {FORMAT_VERSION}, "test_accuracy": {{\n{lines}\n}}}}\n'
        )


def measure(series, places, path, runs):
    """A round of every point at a time, so that a stopped run has them all. A baseline is run once."""
    for done in range(runs):
        for each, epsilon in ((one, value) for one in series for value in one.epsilons):
            name = each.name(epsilon)
            if len(read(path)[name]) > done or (done and epsilon == math.inf):
                continue
            preset, *settings = name.split()
            report, seconds = trained(preset, [*settings, *places[each.data]])
            assert epsilon == math.inf or report["privacy"]["epsilon"] <= epsilon
            record(path, name, accuracy := report["metrics"]["test_accuracy"])
            print(f"{name}: {accuracy:.2%} in {seconds:.0f} s", file=sys.stderr, flush=True)


def points(series, results):
    found = ((epsilon, results[series.name(epsilon)]) for epsilon in series.epsilons)
    return [(epsilon, [100 * each for each in scores]) for epsilon, scores in found if scores]


def table(results):
    yield "| Command | Epsilon | Accuracy, % | Range | Runs | Published |\n" + "|---" * 6 + "|"
    for series in sorted(SERIES, key=lambda each: list(TITLES).index(each.data)):
        paper = "Abadi et al. 2016" if "abadi" in series.preset else "Tramer and Boneh 2021"
        tuned = not series.settings and not series.preset.startswith("pate-")
        published = dict(PAPERS[paper].get(series.data, ())) if tuned else {}
        for i, (epsilon, scores) in enumerate(points(series, results)):
            spread = f"{min(scores):.2f} to {max(scores):.2f}" if len(scores) > 1 else ""
            command = f"`{' '.join([series.preset, *series.settings])}`" * (not i)
            budget = f"{epsilon:g}" if epsilon < math.inf else "none"
            cells = budget, f"{statistics.fmean(scores):.2f}", spread, len(scores)
            yield f"| {command} | {' | '.join(map(str, cells))} | {published.get(epsilon, '')} |"


def draw(results, path):
    shown = ("mnist", "fashion-mnist", "adult")
    figure, panels = plt.subplots(1, len(shown), figsize=(10, 4), layout="constrained")
    for data, axes in zip(shown, panels, strict=True):
        for series in (each for each in SERIES if each.data == data and points(each, results)):
            epsilons, scores = zip(*points(series, results), strict=True)
            means = list(map(statistics.fmean, scores))
            if epsilons == (math.inf,):
                axes.axhline(means[0], color="0.4", linestyle="--", linewidth=1, label=series.label)
                continue
            errors = [
                [abs(end(each) - m) for each, m in zip(scores, means, strict=True)] for end in (min, max)
            ]
            axes.errorbar(epsilons, means, errors, label=series.label, linewidth=1.3, **STYLES[series.label])
        for paper, found in PAPERS.items():
            if data in found:
                axes.plot(*zip(*found[data], strict=True), linestyle="", label=paper, **STYLES[paper])
        axes.set(title=TITLES[data], xlabel="Epsilon, at delta 1e-5", xscale="log", xticks=[0.5, 1, 2, 3, 8])
        axes.set_xlim(0.42, 9.5 if data == "mnist" else 3.6)
        axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Test accuracy, %")
    keys = {
        label: handle
        for axes in panels
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    order = [label for label in (*STYLES, "No privacy") if label in keys]
    figure.legend([keys[each] for each in order], order, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("utility.json"), help="where the results are kept")
    parser.add_argument("--figure", type=Path, help="the default is a PNG beside the JSON")
    parser.add_argument("--runs", type=int, default=3, help="of each point; 0 only draws")
    parser.add_argument("--only", nargs="+", choices=list(dict.fromkeys(each.preset for each in SERIES)))
    parser.add_argument("--mnist", help="a folder of IDX files, in place of a download")
    parser.add_argument("--fashion-mnist", help="the same")
    parser.add_argument("--cifar10", help="its data.path; left out if not given")
    parser.add_argument("--adult", help="a folder with adult.data and adult.test; left out if not given")
    args = parser.parse_args()
    given = {"mnist": args.mnist, "fashion-mnist": args.fashion_mnist}
    places = {data: [f"data.path={folder}"] * bool(folder) for data, folder in given.items()}
    if args.cifar10:
        places["cifar10"] = [f"data.path={args.cifar10}"]
    if args.adult:
        places["adult"] = [f"data.path={args.adult}/adult.data", f"data.test_path={args.adult}/adult.test"]
    chosen = [each for each in SERIES if each.data in places and each.preset in (args.only or [each.preset])]
    try:
        measure(chosen, places, args.json, args.runs)
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
    except UserError as error:
        sys.exit(f"error: {error}")
    print(*table(read(args.json)), sep="\n")
    draw(read(args.json), args.figure or args.json.with_suffix(".png"))


if __name__ == "__main__":
    main()
