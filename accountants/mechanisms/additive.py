"""Laplace and Gaussian noise on real numbers. Floating-point leakage is not covered; counts have none."""

import math
from typing import Any

import numpy as np

from accountants.events import DiscreteLaplace, Gaussian, Laplace
from accountants.ledger import Ledger
from accountants.mechanisms import arguments, samplers
from accountants.randomness import SecureRandom


def laplace(
    value: Any, *, sensitivity: float, epsilon: float, ledger: Ledger, rng: SecureRandom | None = None
) -> Any:
    """A number or an array, with Laplace noise of scale ``sensitivity / epsilon`` on each value.

    Privacy:
        epsilon-DP (Dwork and Roth 2014, Theorem 3.6), provided one unit moves the whole of ``value`` by at
        most ``sensitivity`` in L1.

    >>> ledger = Ledger(epsilon=1.0, delta=0)
    >>> laplace([3, 4], sensitivity=1, epsilon=0.25, ledger=ledger).shape, ledger.epsilon()
    ((2,), 0.25)
    """
    array, sensitivity = arguments.numbers("value", value), arguments.scale("sensitivity", sensitivity)
    multiplier = arguments.laplace_multiplier(arguments.scale("epsilon", epsilon))
    arguments.require_room(array, multiplier * sensitivity)
    rng = arguments.charge(Laplace(multiplier), ledger, rng)
    noised = array + multiplier * sensitivity * samplers.laplace(rng, array.size).reshape(array.shape)
    return noised if array.ndim else float(noised)


def gaussian(
    value: Any,
    *,
    sensitivity: float,
    epsilon: float | None = None,
    noise_multiplier: float | None = None,
    ledger: Ledger,
    rng: SecureRandom | None = None,
) -> Any:
    """A number or an array, with Gaussian noise of standard deviation ``noise_multiplier * sensitivity``.

    Or give the ``epsilon`` that this would cost by itself, at the ledger's delta.

    Privacy:
        Exactly ``Gaussian(noise_multiplier)``, provided one unit moves the whole of ``value`` by at most
        ``sensitivity`` in L2.
    """
    array, sensitivity = arguments.numbers("value", value), arguments.scale("sensitivity", sensitivity)
    multiplier = arguments.gaussian_multiplier(noise_multiplier, epsilon, ledger)
    arguments.require_room(array, multiplier * sensitivity)
    rng = arguments.charge(Gaussian(multiplier), ledger, rng)
    noised = array + multiplier * sensitivity * rng.normal(array.size).reshape(array.shape)
    return noised if array.ndim else float(noised)


def bounded_sum(
    values: Any,
    *,
    lower: float,
    upper: float,
    epsilon: float,
    ledger: Ledger,
    rng: SecureRandom | None = None,
) -> float:
    """The sum of ``values``, each clamped to [``lower``, ``upper``], with Laplace noise.

    Privacy:
        epsilon-DP, since adding a value moves the sum by at most the larger bound's size. The sum is rounded
        once, so its error does not grow with the number of values or depend on their order.
    """
    lower, upper = arguments.bounds(lower, upper)
    total = math.fsum(arguments.numbers("values", values, dimensions=1, finite=False).clip(lower, upper))
    return laplace(total, sensitivity=max(-lower, upper), epsilon=epsilon, ledger=ledger, rng=rng)


def bounded_mean(
    values: Any,
    *,
    lower: float,
    upper: float,
    epsilon: float,
    ledger: Ledger,
    rng: SecureRandom | None = None,
) -> float:
    """The mean of ``values``, each clamped to [``lower``, ``upper``]. Their number stays private.

    Privacy:
        epsilon-DP: half pays for the sum about the middle of the range, and half for the count.
    """
    lower, upper = arguments.bounds(lower, upper)
    middle, radius = (lower + upper) / 2, (upper - lower) / 2
    values = arguments.numbers("values", values, dimensions=1, finite=False).clip(lower, upper)
    total = math.fsum(np.clip((values - middle) / max(radius, math.ulp(0)), -1, 1))
    multiplier = arguments.laplace_multiplier(arguments.scale("epsilon", epsilon) / 2)
    rng = arguments.charge(Laplace(multiplier) + DiscreteLaplace(multiplier), ledger, rng)
    total += multiplier * float(samplers.laplace(rng, 1)[0])
    size = len(values) + samplers.Exact(rng).laplace(multiplier)
    return min(max(middle + radius * total / max(size, 1), lower), upper)
