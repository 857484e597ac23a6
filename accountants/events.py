"""Frozen descriptions of what was released. Neighbouring data sets add or remove one unit."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from accountants import checks


@dataclass(frozen=True)
class Event:
    """Something released from private data. ``*`` repeats an event and ``+`` composes two."""

    def __mul__(self, count: int) -> Event:
        return Repeated(self, count)

    __rmul__ = __mul__

    def __add__(self, other: Event) -> Event:
        if not isinstance(other, Event):
            return NotImplemented
        # Flat, so that a long schedule built with += stays clear of the recursion limit.
        left, right = (e.events if isinstance(e, Composed) else (e,) for e in (self, other))
        return Composed(left + right)

    def __radd__(self, other: int) -> Event:
        return self if other == 0 else NotImplemented  # Where sum() starts.


@dataclass(frozen=True)
class Noise(Event):
    """Additive noise, in units of the sensitivity. A multiplier of 0 has infinite epsilon."""

    noise_multiplier: float

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "noise_multiplier", checks.non_negative("noise_multiplier", self.noise_multiplier)
        )


@dataclass(frozen=True)
class Gaussian(Noise):
    """Gaussian noise with standard deviation ``noise_multiplier`` times the L2 sensitivity."""


@dataclass(frozen=True)
class Laplace(Noise):
    """Laplace noise with scale ``noise_multiplier`` times the L1 sensitivity."""


@dataclass(frozen=True)
class Poisson(Event):
    """``event`` run on a secret sample that holds each unit with probability ``sample_rate``.

    ``Poisson(q, e) * n`` draws n samples. ``Poisson(q, e * n)`` uses one sample n times, and costs more.
    """

    sample_rate: float
    event: Event

    def __post_init__(self) -> None:
        object.__setattr__(self, "sample_rate", checks.rate("sample_rate", self.sample_rate))
        tally(self)


@dataclass(frozen=True)
class Repeated(Event):
    event: Event
    count: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", checks.whole("the number of repeats", self.count, least=0))

    def __repr__(self) -> str:
        inner = f"({self.event!r})" if isinstance(self.event, Composed) else repr(self.event)
        return f"{inner} * {self.count}"


@dataclass(frozen=True)
class Composed(Event):
    events: tuple[Event, ...]

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.events)) or "Composed(())"


class Query(NamedTuple):
    """One noisy answer on one Poisson sample. Every event is a number of these."""

    noise: Gaussian | Laplace
    sample_rate: float


def tally(event: Event) -> Counter[Query]:
    """Count the queries in ``event``. Their order does not matter to any method."""
    match event:
        case Gaussian() | Laplace():
            return Counter({Query(event, 1.0): 1})
        case Repeated(inner, count):
            return +Counter({query: n * count for query, n in tally(inner).items()})
        case Composed(events):
            total: Counter[Query] = Counter()
            for part in events:
                total.update(tally(part))
            return total
        case Poisson(sample_rate, inner):
            return _sampled(tally(inner), sample_rate)
    raise TypeError(f"event is {event!r}; build it from Gaussian, Laplace and Poisson with * and +")


def merge_gaussians(queries: Counter[Query]) -> Counter[Query]:
    """Replace the unsampled Gaussian queries by the single one that they equal: precisions add."""
    plain = {q: n for q, n in queries.items() if isinstance(q.noise, Gaussian) and q.sample_rate == 1}
    if sum(plain.values()) < 2:
        return queries
    least = min(q.noise.noise_multiplier for q in plain)
    if least > 0:  # Relative to the least, so that the squares cannot overflow.
        least /= math.sqrt(math.fsum(n * (least / q.noise.noise_multiplier) ** 2 for q, n in plain.items()))
    return queries - Counter(plain) + Counter({Query(Gaussian(least), 1.0): 1})


def _sampled(queries: Counter[Query], sample_rate: float) -> Counter[Query]:
    if sample_rate == 0 or not queries:
        return Counter()
    if sample_rate == 1:
        return queries
    queries = merge_gaussians(queries)
    if queries.total() > 1:
        raise ValueError(
            f"Poisson was given {queries.total()} queries on one sample, which is supported only for "
            "Gaussian ones; if each query draws its own sample, write Poisson(rate, event) * count"
        )
    (query,) = queries
    return Counter({Query(query.noise, query.sample_rate * sample_rate): 1})
