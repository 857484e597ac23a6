"""The classical theorems, which compose one (epsilon, delta) for each query."""

import math
from collections import Counter

from accountants import exact, pld, zcdp
from accountants.events import EpsilonDelta, Gaussian, Query
from accountants.losses import amplified, own_delta, own_rho, pure_epsilon
from accountants.reductions import costlier, delta_left


def basic(queries: Counter[Query], delta: float) -> float:
    """The epsilons add, and so do the deltas (Dwork and Roth 2014, Theorem 3.16)."""
    epsilons, _ = _priced(queries, delta, share=1.0)
    return math.fsum(count * epsilon for epsilon, count in epsilons.items())


def advanced(queries: Counter[Query], delta: float) -> float:
    """Their Theorem 3.20, for unequal epsilons. With few queries it is above :func:`basic`."""
    epsilons, slack = _priced(queries, delta, share=0.5)
    if slack == 0 or max(epsilons, default=0) > 700:
        return math.inf if any(epsilons) else 0.0
    squares = math.fsum(count * epsilon * epsilon for epsilon, count in epsilons.items())
    drift = math.fsum(count * epsilon * math.expm1(epsilon) for epsilon, count in epsilons.items())
    return math.sqrt(-2 * math.log(slack) * squares) + drift


def optimal(queries: Counter[Query], delta: float) -> float:
    """The best that those pairs allow: each is at worst a randomized response (Kairouz et al. 2015)."""
    epsilons, slack = _priced(queries, delta, share=0.5)
    if math.inf in epsilons:
        return math.inf
    pure = costlier(Counter({Query(EpsilonDelta(e), 1.0): count for e, count in epsilons.items() if e > 0}))
    return min(pld.bounds_or_fallback(pure, slack)[1], math.fsum(count * e for e, count in epsilons.items()))


def _priced(queries: Counter[Query], delta: float, *, share: float) -> tuple[Counter[float], float]:
    """Each query's epsilon, and the delta that is left. Those with no pure epsilon split ``share`` evenly."""
    declared = math.fsum(count * own_delta(query) for query, count in queries.items())
    spare = delta_left(delta, declared) * (1 - declared)
    if spare < 0 or declared >= 1:
        return Counter({math.inf: 1}), 0.0
    needy = sum(n for q, n in queries.items() if own_rho(q.noise) is not None)
    epsilons: Counter[float] = Counter()
    for query, count in queries.items():
        epsilons[_epsilon(query, share * spare / max(needy, 1))] += count
    return epsilons, spare * (1 - share) if needy else spare


def _epsilon(query: Query, delta: float) -> float:
    """Sampling at rate q turns (e, d) into (log(1 + q (exp(e) - 1)), q d): Balle et al. 2018."""
    noise, rate = query
    if isinstance(noise, EpsilonDelta):
        return amplified(noise.epsilon, rate)
    rho = own_rho(noise)
    if rho is None:
        return pure_epsilon(query)
    if delta >= rate:
        return 0.0
    if isinstance(noise, Gaussian):
        return amplified(exact.gaussian_bounds(1 / noise.noise_multiplier, delta / rate)[1], rate)
    return amplified(zcdp.tight_epsilon(rho, delta / rate), rate)
