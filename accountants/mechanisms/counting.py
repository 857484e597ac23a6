"""Counts, with exact integer noise."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sized
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from accountants import checks
from accountants.events import DiscreteGaussian, DiscreteLaplace, EpsilonDelta
from accountants.ledger import Ledger
from accountants.mechanisms import arguments
from accountants.mechanisms.samplers import Exact
from accountants.randomness import SecureRandom

_MOST_NOISE, _MOST_BINS = 1e12, 10**7  # The noised counts must fit in 64 bits.


def count(
    rows: Sized | int,
    *,
    epsilon: float | None = None,
    noise_multiplier: float | None = None,
    ledger: Ledger,
    rng: SecureRandom | None = None,
) -> int:
    """``len(rows)``, or a count that you took, with noise. The result is unbiased, and so may be negative.

    ``epsilon`` gives discrete Laplace noise, and ``noise_multiplier`` discrete Gaussian noise of that sigma.

    Privacy:
        Exactly the event that is charged, provided one unit moves the count by at most 1.

    >>> count(["a", "b", "c"], epsilon=50, ledger=Ledger(epsilon=50, delta=0))
    3
    """
    if getattr(rows, "ndim", None) == 0:
        rows = rows.item()  # type: ignore[union-attr]
    if isinstance(rows, str | bytes) or not isinstance(rows, Sized | int | np.integer) or _is_mask(rows):
        raise TypeError(
            f"rows is a {type(rows).__name__}; pass the rows themselves, or a whole number such as mask.sum()"
        )
    true = len(rows) if isinstance(rows, Sized) else int(rows)
    return true + _charged_noise(epsilon, noise_multiplier, ledger, rng)()


def histogram(
    values: Any,
    *,
    bins: Any = None,
    categories: Any = None,
    epsilon: float | None = None,
    noise_multiplier: float | None = None,
    ledger: Ledger,
    rng: SecureRandom | None = None,
) -> NDArray[np.int64]:
    """A noised :func:`count` for each of ``categories``, or between each two of the rising edges ``bins``.

    A value that is in none is left out. The last bin includes its upper edge.

    Privacy:
        A unit is in one cell, so the whole costs what one count does.
    """
    checks.exactly_one(bins=bins, categories=categories)
    if categories is not None:
        found = Counter(arguments.labels("values", values))
        counts = [found[category] for category in arguments.positions(categories, least=1)]
    else:
        edges = arguments.numbers("bins", bins, finite=False)
        if edges.ndim != 1 or not 2 <= len(edges) <= _MOST_BINS or not (edges[1:] > edges[:-1]).all():
            raise ValueError(
                f"bins is {edges!r}; list public, rising edges, such as numpy.linspace(0, 100, 11), "
                "since a range taken from the data would reveal it"
            )
        counts = np.histogram(arguments.numbers("values", values, dimensions=1, finite=False), edges)[
            0
        ].tolist()
    noise = _charged_noise(epsilon, noise_multiplier, ledger, rng)
    return np.array([true + noise() for true in counts], np.int64)


def select_categories(
    values: Any, *, epsilon: float, delta: float, ledger: Ledger, rng: SecureRandom | None = None
) -> dict[Hashable, int]:
    """The categories that may be named, with their noised counts, commonest first.

    One is named if its noised count passes about ``1 + log(1 / delta) / epsilon``.

    Privacy:
        (epsilon, delta)-DP. A unit either adds 1 to a count, which costs epsilon, or brings a new category,
        which is named with probability at most delta (Korolova et al. 2009). Neither the order nor the
        spelling of the result follows from any one row.
    """
    # Equal values of different types would otherwise be named as the first row spelt them.
    counts = Counter(map(_one_spelling, arguments.labels("values", values)))
    epsilon = arguments.scale("epsilon", epsilon)
    delta = checks.number("delta", delta, "above 0 and below 1, such as 1e-7", lambda x: 0 < x < 1)
    multiplier = arguments.laplace_multiplier(epsilon)
    # The noise reaches k >= 1 with probability exp(-k / multiplier) / (1 + exp(-1 / multiplier)).
    reach = multiplier * (-math.log(delta) - math.log1p(math.exp(-1 / multiplier)))
    threshold = 1 + max(math.ceil(reach * (1 + 1e-12)), 1)
    exact = Exact(arguments.charge(EpsilonDelta(epsilon, delta), ledger, rng))
    noised = {category: true + exact.laplace(multiplier) for category, true in counts.items()}
    named = [item for item in noised.items() if item[1] >= threshold]
    return dict(sorted(named, key=lambda item: (-item[1], repr(item[0]))))


def _is_mask(rows: object) -> bool:
    """Its length is never the count that was meant."""
    if isinstance(rows, list | tuple):
        return bool(rows) and all(isinstance(row, bool | np.bool_) for row in rows)
    return "bool" in str(getattr(rows, "dtype", "")) and getattr(rows, "ndim", 1) <= 1


def _one_spelling(value: Hashable) -> Hashable:
    return (
        int(value) if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()) else value
    )


def _charged_noise(
    epsilon: float | None, noise_multiplier: float | None, ledger: Ledger, rng: SecureRandom | None
) -> Callable[[], int]:
    checks.exactly_one(epsilon=epsilon, noise_multiplier=noise_multiplier)
    name, value = ("noise_multiplier", noise_multiplier) if epsilon is None else ("epsilon", epsilon)
    value = checks.number(
        name, value, "a number from 1e-12 to 1e12", lambda x: 1 / _MOST_NOISE <= x <= _MOST_NOISE
    )
    if epsilon is None:
        sigma = arguments.gaussian_multiplier(value, None, ledger)
        return partial(Exact(arguments.charge(DiscreteGaussian(sigma), ledger, rng)).gaussian, sigma)
    multiplier = arguments.laplace_multiplier(value)
    return partial(Exact(arguments.charge(DiscreteLaplace(multiplier), ledger, rng)).laplace, multiplier)
