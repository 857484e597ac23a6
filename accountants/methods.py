"""From an event to its epsilon."""

import functools
import math
from collections import Counter

import numpy as np

from accountants import checks, pld, rdp
from accountants.events import Event, Query, merge_gaussians, tally
from accountants.losses import pure_epsilon

_METHODS = ("pld", "rdp")


def epsilon(event: Event, *, delta: float, method: str = "pld") -> float:
    """An upper bound on the epsilon of ``event`` at ``delta``.

    ``"pld"`` is tight: it aims for 0.2% above the truth. ``"rdp"`` is looser, and is what many papers use.

    Privacy:
        ``event`` is (epsilon, delta)-DP under adding or removing one unit, up to floating point, provided
        its parameters were not chosen from its own answers.

    >>> from accountants import Gaussian
    >>> round(epsilon(Gaussian(1.0), delta=1e-5), 3)
    4.377
    """
    if method not in _METHODS:
        raise ValueError(f"method is {method!r}; it must be one of {', '.join(map(repr, _METHODS))}")
    return _bounds(_canonical(event), checks.delta(delta), method)[1]


def epsilon_bounds(event: Event, *, delta: float) -> tuple[float, float]:
    """A lower and an upper bound on the epsilon of ``event``. Only the upper one is a guarantee."""
    return _bounds(_canonical(event), checks.delta(delta), "pld")


def _canonical(event: Event) -> tuple[tuple[Query, int], ...]:
    """Sorted, so that the answer does not depend on how the event was spelled."""
    return tuple(sorted(merge_gaussians(tally(event)).items(), key=repr))


@functools.lru_cache(maxsize=256)
def _bounds(counts: tuple[tuple[Query, int], ...], delta: float, method: str) -> tuple[float, float]:
    queries = Counter(dict(counts))
    if not queries:
        return 0.0, 0.0
    if any(query.noise.noise_multiplier == 0 for query in queries):
        return 0.0, math.inf
    upper = math.fsum(count * pure_epsilon(query) for query, count in counts)
    if delta == 0:
        return upper * (1 - 1e-12), upper
    lower = 0.0
    with np.errstate(all="ignore"):  # Both methods work in logs, where log(0) is an ordinary value.
        if method == "pld":
            lower, tight = pld.bounds(queries, delta)
            upper = min(upper, tight)
        if lower < upper * (1 - pld.TOLERANCE):
            upper = min(upper, rdp.upper_bound(queries, delta))
    return lower, upper
