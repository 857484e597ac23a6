"""Frozen descriptions of what was released. Neighbours add or remove one unit, but see :class:`Shuffled`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from accountants import checks

ADD_OR_REMOVE, ZERO_OUT = "add or remove", "zero out"

_MOST_COUNT = 10**100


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

    def _set(self, **checked: float) -> None:
        for name, value in checked.items():
            object.__setattr__(self, name, value)


@dataclass(frozen=True)
class Noise(Event):
    """Additive noise, in units of the sensitivity. A multiplier of 0 has infinite epsilon."""

    noise_multiplier: float

    def __post_init__(self) -> None:
        self._set(noise_multiplier=checks.non_negative("noise_multiplier", self.noise_multiplier))


@dataclass(frozen=True)
class Gaussian(Noise):
    """Gaussian noise with standard deviation ``noise_multiplier`` times the L2 sensitivity."""


@dataclass(frozen=True)
class Laplace(Noise):
    """Laplace noise with scale ``noise_multiplier`` times the L1 sensitivity."""


@dataclass(frozen=True)
class DiscreteNoise(Noise):
    """Noise on integers, of which a unit moves only one, by at most ``sensitivity``."""

    sensitivity: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(sensitivity=checks.whole("sensitivity", self.sensitivity, least=1, most=_MOST_COUNT))


@dataclass(frozen=True)
class DiscreteGaussian(DiscreteNoise):
    """Noise k with mass exp(-k^2 / 2 s^2), where s is ``noise_multiplier * sensitivity``."""


@dataclass(frozen=True)
class DiscreteLaplace(DiscreteNoise):
    """Noise k with mass exp(-|k| / s), where s is ``noise_multiplier * sensitivity``."""


@dataclass(frozen=True)
class RandomizedResponse(Event):
    """Each unit reports one of ``answers``, its own being exp(``epsilon``) times as likely as each other.

    That hides what a unit answered, and not that it took part. Under :class:`Poisson` the sample must be
    secret, so a unit that is left out reports an answer at random.
    """

    epsilon: float
    answers: int = 2

    def __post_init__(self) -> None:
        self._set(
            epsilon=checks.non_negative("epsilon", self.epsilon),
            answers=checks.whole("answers", self.answers, least=2, most=_MOST_COUNT),
        )


@dataclass(frozen=True)
class EpsilonDelta(Event):
    """Any mechanism that is (``epsilon``, ``delta``)-DP."""

    epsilon: float
    delta: float = 0.0

    def __post_init__(self) -> None:
        self._set(epsilon=checks.non_negative("epsilon", self.epsilon), delta=checks.delta(self.delta))


@dataclass(frozen=True)
class ZCDP(Event):
    """Any mechanism that is ``rho``-zero-concentrated DP."""

    rho: float

    def __post_init__(self) -> None:
        self._set(rho=checks.non_negative("rho", self.rho))


@dataclass(frozen=True)
class Poisson(Event):
    """``event`` run on a secret sample that holds each unit with probability ``sample_rate``.

    ``Poisson(q, e) * n`` draws n samples. ``Poisson(q, e * n)`` uses one sample n times, and costs more.
    """

    sample_rate: float
    event: Event

    def __post_init__(self) -> None:
        self._set(sample_rate=checks.rate("sample_rate", self.sample_rate))
        if any(isinstance(part, Shuffled) for part in walk(self.event)):
            raise ValueError(f"Poisson was given {self.event!r}; batches are sampled or shuffled, never both")
        _tally(self)


@dataclass(frozen=True)
class Shuffled(Event):
    """One epoch of fixed-size batches: each unit is in one batch, on which ``event`` runs.

    Shuffling gets no amplification. Removing a unit would move others between batches, so neighbours instead
    replace one unit by a blank that adds nothing. Such an event composes only with others of its kind.
    """

    event: Event

    def __post_init__(self) -> None:
        if any(isinstance(part, Poisson) for part in walk(self.event)):
            raise ValueError(
                f"Shuffled was given {self.event!r}; batches are sampled or shuffled, never both"
            )
        _tally(self)


@dataclass(frozen=True)
class Repeated(Event):
    event: Event
    count: int

    def __post_init__(self) -> None:
        self._set(count=checks.whole("the number of repeats", self.count, least=0, most=_MOST_COUNT))

    def __repr__(self) -> str:
        inner = f"({self.event!r})" if isinstance(self.event, Composed) else repr(self.event)
        return f"{inner} * {self.count}"


@dataclass(frozen=True)
class Composed(Event):
    events: tuple[Event, ...]

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.events)) or "Composed(())"


def compose(events: Iterable[Event]) -> Event:
    """All of ``events``, as for a noise schedule. Unlike ``sum``, it takes linear time and may be empty.

    >>> compose(Gaussian(s) for s in (3, 2))
    Gaussian(noise_multiplier=3.0) + Gaussian(noise_multiplier=2.0)
    """
    whole = Composed(tuple(part for e in events for part in (e.events if isinstance(e, Composed) else [e])))
    neighbours(whole)
    return whole


Mechanism = Gaussian | Laplace | DiscreteGaussian | DiscreteLaplace | RandomizedResponse | EpsilonDelta | ZCDP


class Query(NamedTuple):
    """One mechanism on one Poisson sample. Every event is a number of these."""

    noise: Mechanism
    sample_rate: float

    @property
    def event(self) -> Event:
        return self.noise if self.sample_rate == 1 else Poisson(self.sample_rate, self.noise)


def walk(event: Event) -> Iterator[Event]:
    """``event`` and all that is inside it."""
    yield event
    for part in _inside(event):
        yield from walk(part)


def depth(event: Event) -> int:
    level, found = [event], 0
    while level:
        level, found = [part for each in level for part in _inside(each)], found + 1
    return found


def _inside(event: Event) -> tuple[Event, ...]:
    return event.events if isinstance(event, Composed) else (event.event,) if hasattr(event, "event") else ()


def neighbours(event: Event) -> str | None:
    """The data sets that ``event``'s epsilon compares, or None if it is empty."""
    if isinstance(event, Repeated):
        return neighbours(event.event)
    if not isinstance(event, Composed):
        if not isinstance(event, Mechanism | Poisson | Shuffled):
            raise _not_an_event(event)
        return ZERO_OUT if isinstance(event, Shuffled) else ADD_OR_REMOVE
    found = set(map(neighbours, event.events)) - {None}
    if len(found) > 1:
        raise ValueError(
            "event mixes Shuffled batches, whose neighbours zero out a unit, with events whose neighbours "
            "add or remove one, and no epsilon covers both; account for them apart"
        )
    return found.pop() if found else None


def tally(event: Event) -> Counter[Query]:
    """Count the queries in ``event``. Their order does not matter to any method."""
    neighbours(event)
    return _tally(event)


def _tally(event: Event) -> Counter[Query]:
    match event:
        case RandomizedResponse(0) | EpsilonDelta(0, 0) | ZCDP(0):
            return Counter()
        case Repeated(inner, count):
            counts = +Counter({query: n * count for query, n in _tally(inner).items()})
            checks.whole("the number of repeats", counts.total(), least=0, most=_MOST_COUNT)
            return counts
        case Composed(events):
            total: Counter[Query] = Counter()
            for part in events:
                total.update(_tally(part))
            return total
        case Poisson(sample_rate, inner):
            return _sampled(_tally(inner), sample_rate)
        case Shuffled(inner):
            return _tally(inner)
    if not isinstance(event, Mechanism):
        raise _not_an_event(event)
    return Counter({Query(event, 1.0): 1})


def _not_an_event(value: object) -> TypeError:
    return TypeError(f"event is {value!r}; build it from events such as Gaussian and Poisson with * and +")


def merge_gaussians(queries: Counter[Query]) -> Counter[Query]:
    """Replace the unsampled Gaussian queries by the single one that they equal: precisions add."""
    plain = {
        q: q.noise.noise_multiplier for q in queries if isinstance(q.noise, Gaussian) and q.sample_rate == 1
    }
    if sum(queries[q] for q in plain) < 2:
        return queries
    least = min(plain.values())
    if least > 0:  # Relative to the least, so that the squares cannot overflow.
        least /= math.sqrt(math.fsum(queries[q] * (least / noise) ** 2 for q, noise in plain.items()))
    return Counter({q: n for q, n in queries.items() if q not in plain} | {Query(Gaussian(least), 1.0): 1})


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
    return Counter({Query(query.noise, max(query.sample_rate * sample_rate, math.ulp(0))): 1})
