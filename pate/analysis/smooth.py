"""The smooth sensitivity of a run's data-dependent cost at one order (Papernot et al. 2018, Appendix B).

Each step has an array whose entry d bounds the local sensitivity of its cost on all votes within d teachers.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtri_exp

from accountants import checks
from pate.analysis.costs import Run, gaps, theorem_applies, theorem_bound, threshold_cost, union_bound
from pate.histograms import Floats, Ints

_GRID = 4096
_ROUNDING = 1e-9


class Smooth(NamedTuple):
    """A cost and its smooth sensitivity. Both are private."""

    rdp: float
    sensitivity: float

    def __repr__(self) -> str:
        return f"<PRIVATE, do not publish: cost {self.rdp:.4g}, smooth sensitivity {self.sensitivity:.4g}>"


def smooth_sensitivity(run: Run, *, order: float, beta: float) -> Smooth:
    """The realised cost of ``run``, and a bound on how far one teacher can move it. Private.

    The bound changes by at most a factor exp(``beta``) between neighbours. If the analysis does not hold for
    this sigma and order, answers count at their data-independent cost. Without ``run.answered`` the result
    is a forecast, since the chances of passing depend on the votes too.
    """
    order = checks.number("order", order, "a finite number above 1", lambda x: 1 < x < math.inf)
    cost, local = local_sensitivities(run, order)
    return Smooth(cost, smoothed(local, checks.positive("beta", beta)))


def smoothed(local: Floats, beta: float) -> float:
    return float((np.exp(-beta * np.arange(len(local))) * local).max())


def local_sensitivities(run: Run, order: float) -> tuple[float, Floats]:
    """The run's cost, and the sum of its steps' arrays."""
    teachers, weights = int(run.votes[:1].sum()), run.weights()
    cost, local = weights.sum() * order / run.sigma**2, np.zeros(teachers + 1)
    if not len(run.votes):
        return 0.0, local
    curve = AnswerCost(run.sigma, run.votes.shape[1], order)
    if curve.helps(teachers):
        cost, local = curve.walk(run.votes[weights > 0], weights[weights > 0], teachers)
    if run.test is not None:
        costs = threshold_cost(np.arange(teachers + 1), *run.test, order)
        counts = np.bincount(run.values, minlength=teachers + 1)
        cost, local = cost + counts @ costs, local + _threshold_walk(costs, counts)
    return float(cost), local


def _threshold_walk(costs: Floats, counts: Ints) -> Floats:
    """A running maximum. The authors' code looks at distance d alone, which is too small in a sum."""
    jumps = np.pad(abs(np.diff(costs)), 1)
    largest, distances = np.maximum(jumps[:-1], jumps[1:]), np.arange(len(costs))
    total = np.zeros(len(costs))
    for value in np.flatnonzero(counts):
        sides = [largest.take(value + sign * distances, mode="clip") for sign in (-1, 1)]
        total += counts[value] * np.maximum.accumulate(np.maximum(*sides))
    return total


class AnswerCost:
    """GNMax's cost as a function of log q: the theorem's bound below ``high``, and flat above it.

    It is most sensitive on the plateau from ``low`` to ``high``, which is one vote wide. All of this is
    public.
    """

    def __init__(self, sigma: float, classes: int, order: float) -> None:
        self.sigma, self.order, self._log_others = sigma, order, math.log(classes - 1)
        self.flat = order / sigma**2
        self._start = min(-((1 + 1 / sigma) ** 2), -(((order - 0.99) / sigma) ** 2))
        self.high = self._switch()
        self.low = float(self._moved(np.array(self.high), -1))
        below = self._bound(np.array([self.low, self._moved(np.array(self.low), -1)]))
        self.plateau = float(max(self.flat - below[0], below[0] - below[1]))

    def __call__(self, log_q: Floats) -> Floats:
        return np.where(log_q < self.high, self._bound(log_q), self.flat)

    def helps(self, teachers: int) -> bool:
        """Whether unanimous votes cost less than the flat rate, and the walk is valid."""
        return self._unanimous(teachers) < self.high and all(self.preconditions(teachers))

    def preconditions(self, teachers: int) -> tuple[bool, bool]:
        """Whether the bound holds and rises up to ``high``, and its steps rise up to ``low``."""
        least = min(float(self._moved(np.array(self._unanimous(teachers)), -1)), 2 * self.low)
        whole, lower = (-np.geomspace(-least, -end, _GRID) for end in (self.high, self.low))
        holds = theorem_applies(np.append(whole, self._start), self.sigma, self.order).all()
        steps = self._bound(self._moved(lower, 1)) - self._bound(lower)
        return bool(holds) and _rises(self._bound(whole)), _rises(steps)

    def walk(self, votes: Ints, weights: Floats, teachers: int) -> tuple[float, Floats]:
        """The weighted cost, and the sum of the arrays, by moving each query's votes toward the plateau."""
        behind, back = np.unique(gaps(votes), axis=0, return_inverse=True)
        weights = np.bincount(back.ravel(), weights, len(behind)).astype(np.float64)
        table = log_ndtr(-np.arange(teachers + 1) / (math.sqrt(2) * self.sigma))
        log_q = union_bound(table[behind])
        cost, local = float(weights @ self(log_q)), np.zeros(teachers + 1)
        arrived = np.zeros(teachers + 2)  # The weight that first counts as the plateau at each distance.
        arrived[0] = weights[(self.low <= log_q) & (log_q <= self.high)].sum()
        for closing, chosen in ((True, log_q < self.low), (False, log_q > self.high)):
            rest, share, at = behind[chosen], weights[chosen], log_q[chosen]
            for distance in range(teachers + 1):
                if not len(rest):
                    break
                local[distance] += share @ self._local(at)
                # A vote passes between the two leading classes. A gap of all the teachers cannot widen.
                going = rest[:, 0] < (np.inf if closing else teachers)
                rest += -1 if closing else 1
                rest[:, 0] += -1 if closing else 1
                rest.sort(axis=1)
                at = union_bound(table.take(rest, mode="clip"))
                going &= at < self.low if closing else at > self.high
                arrived[distance + 1] += share[~going].sum()
                rest, share, at = rest[going], share[going], at[going]
        return cost, local + self.plateau * arrived[:-1].cumsum()

    def _local(self, log_q: Floats) -> Floats:
        here = self(log_q)
        return np.maximum(self(self._moved(log_q, 1)) - here, here - self(self._moved(log_q, -1)))

    def _moved(self, log_q: Floats, direction: int) -> Floats:
        """The furthest that one vote can take log q up (1) or down (-1)."""
        position = ndtri_exp(log_q - self._log_others) + direction * math.sqrt(2) / self.sigma
        return np.minimum(self._log_others + log_ndtr(position), 0.0)

    def _bound(self, log_q: Floats) -> Floats:
        return theorem_bound(log_q, self.sigma, self.order)

    def _unanimous(self, teachers: int) -> float:
        return self._log_others + float(log_ndtr(-teachers / (math.sqrt(2) * self.sigma)))

    def _switch(self) -> float:
        def excess(log_q: float) -> float:
            return float(self._bound(np.array(log_q))) - self.flat

        if not excess(self._start) > 0:
            return self._start
        far = 2 * self._start
        while excess(far) > 0:
            far *= 1.5
        return brentq(excess, far, self._start, xtol=1e-14)


def _rises(values: Floats) -> bool:
    return bool((np.diff(values) >= -_ROUNDING * abs(values[1:]) - 1e-290).all())
