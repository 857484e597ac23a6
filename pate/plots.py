"""Figures of a run. Each is a matplotlib ``Figure``, made with no window and no global state."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike

from accountants import Event, compose, epsilon
from accountants.statement import round_up
from pate.analysis import ORDERS, private_epsilon
from pate.curator import Curator
from pate.histograms import histograms

_POINTS = 30
_NOTHING = compose([])
_PRIVATE = "PRIVATE: not noised, so do not publish"


def consensus(votes: ArrayLike, answered: ArrayLike | None = None) -> Figure:
    """How far the teachers agree on each query. **Private.**"""
    counts = histograms(votes)
    shares = counts.max(axis=1) / counts.sum(axis=1)
    passed = np.ones(len(shares), bool) if answered is None else np.asarray(answered, bool)
    figure, axes = _figure(f"Consensus of {counts[:1].sum()} teachers", private=True)
    edges = np.linspace(0, 1, 21).tolist()
    labels = ["Answered by the teachers", "Not answered"]
    axes.hist(
        [shares[passed], shares[~passed]],
        edges,
        stacked=True,
        color=["#1b7f5c", "#b8b8b8"],
        label=labels,
        rwidth=0.92,
    )
    axes.set(xlabel="Votes for the top class", ylabel="Queries", xlim=(0, 1))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    if not passed.all():
        axes.legend(frameon=False, loc="upper left")
    return figure


def budget(curator: Curator, *, private: bool = False, beside: Event = _NOTHING) -> Figure:
    """Epsilon against queries, which may be published unless ``private`` adds the data-dependent figure.

    ``beside`` is what was charged to the same budget before the first query.
    """
    delta, answered = curator.ledger.delta, np.append(0, curator.answered.cumsum())
    counts = np.unique(np.round(np.linspace(0, 1, _POINTS) ** 2 * curator.asked).astype(int))
    steps = [event for event, _ in curator.aggregator.steps()]
    spent = [
        epsilon(
            compose(step * int(n) for step, n in zip(steps, (count, answered[count]), strict=False)) + beside,
            delta=delta,
        )
        for count in counts
    ]
    whole = epsilon(beside + curator.event, delta=delta)
    figure, axes = _figure("Budget against queries", private=private)
    axes.axhline(
        whole,
        color="k",
        linestyle="--",
        linewidth=1,
        label=f"Guarantee for the whole plan: {round_up(whole, 3)}",
    )
    axes.plot(counts, spent, color="#1b7f5c", linewidth=2, label="Cost of the queries so far")
    if private:
        costs = curator.private_rdp(ORDERS)
        found = [private_epsilon(costs[:count], orders=ORDERS, delta=delta).epsilon for count in counts]
        axes.plot(counts, found, color="C3", label="Data-dependent figure (not a guarantee)")
    axes.set(xlabel="Queries", ylabel=f"Epsilon at delta {delta:g}", xlim=(0, None), ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(frameon=False, loc="outside lower center", ncols=2, fontsize=9)
    return figure


def _figure(title: str, *, private: bool) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(7, 3.8), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.set_title(title, loc="left", size=11)
    if private:
        axes.set_title(_PRIVATE, loc="right", size=9, color="C3", weight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    axes.set_axisbelow(True)
    return figure, axes
