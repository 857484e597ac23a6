"""Randomized response, and estimates from it."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from accountants import checks
from accountants.events import RandomizedResponse
from accountants.ledger import Ledger
from accountants.mechanisms import arguments
from accountants.mechanisms.samplers import Exact
from accountants.randomness import SecureRandom


class Estimate(NamedTuple):
    share: float  # Unbiased, and so not always between 0 and 1.
    low: float
    high: float


def randomized_response(
    answers: Any,
    *,
    epsilon: float,
    categories: Any = (False, True),
    ledger: Ledger,
    rng: SecureRandom | None = None,
) -> list[Any]:
    """Each of ``answers``, or sometimes one of ``categories`` at random in its place.

    Privacy:
        Any report is at most exp(epsilon) times as likely from one answer as from another (Warner 1965).
        That hides what each person answered. It does not hide who answered, or how many did.
    """
    places, epsilon = arguments.positions(categories, least=2), arguments.scale("epsilon", epsilon)
    given, listed = _places("answers", answers, places), list(places)
    rng = arguments.charge(RandomizedResponse(epsilon, len(listed)), ledger, rng)
    exact, rate = Exact(rng), _random_rate(epsilon, len(listed)) * (1 + 1e-15) + 2.0**-64  # Rounded up.
    for i in rng.poisson_sample(len(given), sample_rate=min(rate, 1.0)):
        given[i] = exact.below(len(listed))
    return [listed[i] for i in given]


def estimate_shares(
    responses: Any, *, epsilon: float, categories: Any = (False, True), confidence: float = 0.95
) -> dict[Hashable, Estimate]:
    """Each category's share of the true answers, with its Clopper-Pearson interval. This costs nothing.

    Tell the truth on heads, and on tails let a second coin answer: that has epsilon log(3).

    >>> round(estimate_shares([True] * 60 + [False] * 40, epsilon=math.log(3))[True].share, 6)
    0.7
    """
    from scipy import special  # Slow to import.

    places, epsilon = arguments.positions(categories, least=2), arguments.scale("epsilon", epsilon)
    tail = (1 - checks.number("confidence", confidence, "above 0 and below 1", lambda x: 0 < x < 1)) / 2
    counts = np.bincount(_places("responses", responses, places), minlength=len(places))
    if not (size := int(counts.sum())):
        raise ValueError("responses is empty; an estimate needs at least one")
    floor = _random_rate(epsilon, len(places)) / len(places)
    slope = -math.expm1(-epsilon) / (1 + (len(places) - 1) * math.exp(-epsilon))

    def estimate(hits: int) -> Estimate:
        low = float(special.betaincinv(hits, size - hits + 1, tail)) if hits else 0.0
        high = float(special.betaincinv(hits + 1, size - hits, 1 - tail)) if hits < size else 1.0
        return Estimate(
            (hits / size - floor) / slope, *(min(max((x - floor) / slope, 0.0), 1.0) for x in (low, high))
        )

    return {category: estimate(int(hits)) for category, hits in zip(places, counts, strict=True)}


def _random_rate(epsilon: float, answers: int) -> float:
    """How often an answer is replaced by a uniform one."""
    return answers * math.exp(-epsilon) / (1 + (answers - 1) * math.exp(-epsilon))


def _places(name: str, values: Any, places: dict[Hashable, int]) -> list[int]:
    try:
        return [places[value] for value in arguments.labels(name, values)]
    except KeyError:
        raise ValueError(
            f"{name} holds a value that is not in categories, {list(places)[:9]!r}; list them all"
        ) from None
