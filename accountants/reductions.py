"""Replacing queries that a method cannot take by ones that cost at least, or at most, as much."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from accountants.events import (
    ZCDP,
    DiscreteGaussian,
    DiscreteLaplace,
    EpsilonDelta,
    Gaussian,
    Laplace,
    Mechanism,
    Noise,
    Query,
    RandomizedResponse,
    merge_gaussians,
)
from accountants.losses import amplified, own_delta

_MOST_DISTINCT = 1024
_MOST_ATOMS, _ALL_ATOMS = 10**5, 5 * 10**6  # Of one query with discrete noise, and of all.


def costlier(queries: Counter[Query], *, merge: bool = True) -> Counter[Query]:
    """For an upper bound. No sampled query has a delta, and ZCDP stands for what has no listed loss."""

    too_fine = _fineness(queries)

    def plain(query: Query) -> Query:
        match query:
            case Query(EpsilonDelta(epsilon, delta), rate) if delta > 0:
                return Query(EpsilonDelta(amplified(epsilon, rate), rate * delta), 1.0)
            case Query(DiscreteLaplace(noise) as whole, rate) if whole.sensitivity == 1 or too_fine(whole):
                return Query(EpsilonDelta(1 / noise), rate)
            case Query(RandomizedResponse(epsilon, 2), rate):
                return Query(EpsilonDelta(epsilon), rate)
            case Query(DiscreteGaussian(noise) as whole, rate) if too_fine(whole):
                return Query(ZCDP(max(0.5 / noise / noise, math.ulp(0))), rate)
        return query

    mapped = _mapped(queries, plain)
    return _coarse(merge_gaussians(mapped) if merge else mapped, side=1)


def cheaper(queries: Counter[Query]) -> Counter[Query]:
    """For a lower bound: one mechanism of those that the queries allow, or less. It has no ZCDP."""

    too_fine = _fineness(queries)

    def instance(query: Query) -> Query | None:
        match query:
            case Query(EpsilonDelta(epsilon), rate) if rate < 1:
                return Query(EpsilonDelta(epsilon), rate) if epsilon else None
            case Query(ZCDP(rho), rate):
                return Query(Gaussian(math.sqrt(0.5) / math.sqrt(rho)), rate)
            case Query(DiscreteLaplace(noise, 1), rate):
                return Query(EpsilonDelta(1 / noise), rate)
            case Query(RandomizedResponse(epsilon, 2), rate):
                return Query(EpsilonDelta(epsilon), rate)
        return None if too_fine(query.noise) else query

    return _coarse(merge_gaussians(_mapped(queries, instance)), side=-1)


def without_deltas(queries: Counter[Query]) -> tuple[Counter[Query], float]:
    """The pure parts of unsampled (epsilon, delta) queries, and the chance that any of them fails."""
    log_success = math.fsum(n * math.log1p(-own_delta(query)) for query, n in queries.items())

    def pure(query: Query) -> Query | None:
        if not isinstance(query.noise, EpsilonDelta):
            return query
        return Query(EpsilonDelta(query.noise.epsilon), query.sample_rate) if query.noise.epsilon else None

    return _mapped(queries, pure), -math.expm1(log_success)


def delta_left(delta: float, failure: float) -> float:
    """The delta for the rest, once ``failure`` is paid for. Negative if it cannot be."""
    if abs(delta - failure) <= 1e-14 * delta:  # So that a delta may be spent exactly.
        return 0.0
    return (delta - failure) / (1 - failure) if failure < 1 else -1.0


def _fineness(queries: Counter[Query]) -> Callable[[Mechanism], bool]:
    """Tells the discrete noise that has too many atoms to list, by itself or beside the others."""

    def atoms(noise: Mechanism) -> float:
        if isinstance(noise, DiscreteGaussian):
            return noise.sensitivity * (1 + 20 * noise.noise_multiplier)
        return noise.sensitivity if isinstance(noise, DiscreteLaplace) else 0

    crowded = sum(min(atoms(query.noise), _MOST_ATOMS) for query in queries) > _ALL_ATOMS
    most = _ALL_ATOMS / len(queries) if crowded else _MOST_ATOMS
    return lambda noise: atoms(noise) > most


def _mapped(queries: Counter[Query], change: Callable[[Query], Query | None]) -> Counter[Query]:
    result: Counter[Query] = Counter()
    for query, count in queries.items():
        if (changed := change(query)) is not None:
            result[changed] += count
    return result


def _coarse(queries: Counter[Query], *, side: int) -> Counter[Query]:
    """A long schedule on the finest grid that leaves few distinct queries, rounded to cost more or less."""
    rounded, step = queries, 2.0**-10
    while len(rounded) > _MOST_DISTINCT and step <= 1:
        rounded = _mapped(rounded, partial(_rounded, step=side * step))
        step *= 2  # Each grid is part of the one before, so rounding again loses nothing.
    return rounded


def _rounded(query: Query, step: float) -> Query:
    def up(x: float, step: float) -> float:
        if not 1e-300 < x < 1e300:
            return x
        grid = 2 ** (math.ceil(math.log2(x) / step - 1e-9) * step)
        return max(grid, x) if step > 0 else min(grid, x)

    noise, rate = query.noise, min(up(query.sample_rate, step), 1.0)
    if isinstance(noise, EpsilonDelta):
        return Query(
            EpsilonDelta(up(noise.epsilon, step), min(up(noise.delta, step), max(noise.delta, 0.5))), rate
        )
    # A discrete Gaussian is left alone, as its curves for two scales can cross.
    if isinstance(noise, Gaussian | Laplace | DiscreteLaplace):
        return Query(replace(noise, noise_multiplier=up(noise.noise_multiplier, -step)), rate)
    if isinstance(noise, ZCDP):
        return Query(ZCDP(up(noise.rho, step)), rate)
    return Query(noise if isinstance(noise, Noise) else replace(noise, epsilon=up(noise.epsilon, step)), rate)
