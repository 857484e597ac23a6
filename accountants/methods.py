"""From an event to its epsilon, or to its delta."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from accountants import checks, composition, exact, pld, rdp, zcdp
from accountants.events import Event, Gaussian, Query, merge_gaussians, tally
from accountants.losses import own_delta, reveals
from accountants.reductions import cheaper, costlier, delta_left, without_deltas
from accountants.search import crossing

Queries = frozenset[tuple[Query, int]]

_LEAST_DELTA = 1e-100


class _Method(NamedTuple):
    bound: Callable[[Counter[Query], float], float]
    takes: Callable[[Query], bool] = lambda _: True
    needs: str = ""


def _gaussian(query: Query) -> bool:
    return isinstance(query.noise, Gaussian)


def _no_delta(query: Query) -> bool:
    return own_delta(query) == 0


def _gdp(queries: Counter[Query], delta: float) -> float:
    ((noise, _),) = merge_gaussians(queries)
    assert isinstance(noise, Gaussian)
    return exact.gaussian_bounds(1 / max(noise.noise_multiplier, 1e-300), delta)[1]


def _renyi(bound: Callable[[Counter[Query], float], float]) -> _Method:
    def after_failures(queries: Counter[Query], delta: float) -> float:
        pure, failure = without_deltas(costlier(queries))
        left = delta_left(delta, failure)
        return math.inf if left < 0 else bound(pure, left)

    return _Method(after_failures)


def _concentrated(convert: Callable[[float, float], float]) -> _Method:
    return _Method(lambda queries, delta: convert(zcdp.total_rho(queries), delta), _no_delta, "no delta")


_METHODS = {
    "gdp": _Method(_gdp, lambda q: _gaussian(q) and q.sample_rate == 1, "Gaussian noise with no sampling"),
    "rdp": _renyi(rdp.upper_bound),
    "rdp-classic": _renyi(functools.partial(rdp.upper_bound, classic=True)),
    "moments": _Method(
        lambda queries, delta: rdp.moments(costlier(queries), delta), _gaussian, "Gaussian noise"
    ),
    "zcdp": _concentrated(zcdp.tight_epsilon),
    "zcdp-classic": _concentrated(zcdp.classic_epsilon),
    "optimal": _Method(lambda queries, delta: composition.optimal(_unmerged(queries), delta)),
    "advanced": _Method(lambda queries, delta: composition.advanced(_unmerged(queries), delta)),
    "basic": _Method(lambda queries, delta: composition.basic(_unmerged(queries), delta)),
}
METHODS = ("pld", *_METHODS)


def _unmerged(queries: Counter[Query]) -> Counter[Query]:
    """These theorems are shown as they are, with each Gaussian query priced by itself."""
    return costlier(queries, merge=False)


def epsilon(event: Event, *, delta: float, method: str = "pld") -> float:
    """An upper bound on the epsilon of ``event`` at ``delta``.

    ``"pld"`` is tight: it aims for 0.2% above the truth. The rest of ``METHODS`` are for comparison with
    papers, and one that cannot handle the event raises a ``ValueError`` that names both.

    Privacy:
        ``event`` is (epsilon, delta)-DP, up to floating point, provided its parameters were not chosen from
        its own answers.

    >>> [round(epsilon(Gaussian(1.0), delta=1e-5, method=method), 3) for method in ("pld", "rdp")]
    [4.377, 4.729]
    """
    return upper_bound(canonical(event, method), checks.delta(delta), method)


def epsilon_bounds(event: Event, *, delta: float) -> tuple[float, float]:
    """A lower and an upper bound on the epsilon of ``event``. Only the upper one is a guarantee."""
    queries, delta = canonical(event), checks.delta(delta)
    upper = upper_bound(queries, delta)
    if _reveals(queries):
        return 0.0, upper
    return min(_by_pld(frozenset(cheaper(_counter(queries)).items()), delta, pld.USUAL)[0], upper), upper


def delta(event: Event, *, epsilon: float, method: str = "pld") -> float:
    """An upper bound on the delta of ``event`` at ``epsilon``. One that is not 0 is at least 1e-100.

    >>> f"{delta(Gaussian(1.0), epsilon=4.377):.1e}"
    '1.0e-05'
    """
    queries, target = canonical(event, method), checks.non_negative("epsilon", epsilon)

    def excess(x: float) -> float:  # Epsilon is nearly linear in this.
        return upper_bound(queries, math.exp(-x * x), method, pld.FINE) - target

    if upper_bound(queries, 0.0, method) <= target:
        return 0.0
    safe, unsafe = 1e-5, 0.0
    for x in (2.0, 4.0, 8.0, math.sqrt(-math.log(_LEAST_DELTA))):
        if excess(x) > 0:
            unsafe = x
            break
        safe = x
    if excess(safe) > 0:
        return 1.0
    x = crossing(excess, safe, unsafe, tolerance=2e-5) if unsafe else safe
    return math.exp(-x * x)


def canonical(event: Event, method: str = "pld") -> Queries:
    """The queries of ``event``, however it was spelled, if ``method`` can handle them."""
    checks.one_of("method", method, METHODS)
    queries = tally(event)
    for query in queries if method != "pld" else ():
        if not _METHODS[method].takes(query):
            raise ValueError(
                f"method {method!r} cannot handle {query.event!r}, as it needs {_METHODS[method].needs}; "
                "use 'pld'"
            )
    return frozenset(queries.items())


@functools.lru_cache(maxsize=256)
def upper_bound(queries: Queries, delta: float, method: str = "pld", effort: pld.Effort = pld.USUAL) -> float:
    if not queries or _reveals(queries):
        return math.inf if queries else 0.0
    if method == "pld":
        return _by_pld(frozenset(costlier(_counter(queries)).items()), delta, effort)[1]
    with np.errstate(all="ignore"):  # The methods work in logs, where log(0) is an ordinary value.
        return _METHODS[method].bound(_counter(queries), delta)


@functools.lru_cache(maxsize=256)
def _by_pld(queries: Queries, delta: float, effort: pld.Effort) -> tuple[float, float]:
    if _reveals(queries):
        return 0.0, math.inf
    pure, failure = without_deltas(_counter(queries))
    left = delta_left(delta, failure)
    with np.errstate(all="ignore"):
        return (math.inf, math.inf) if left < 0 else pld.bounds_or_fallback(pure, left, effort)


def _counter(queries: Queries) -> Counter[Query]:
    """Sorted, so that the last digits do not depend on the order of a set."""
    return Counter(dict(sorted(queries, key=_rank)))


def _rank(item: tuple[Query, int]) -> tuple[object, ...]:
    noise, sample_rate = item[0]
    return type(noise).__name__, sample_rate, *vars(noise).values()


def _reveals(queries: Queries) -> bool:
    return any(reveals(query) for query, _ in queries)
