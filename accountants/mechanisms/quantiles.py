"""Quantiles, by the exponential mechanism."""

import math
from typing import Any

import numpy as np

from accountants import checks
from accountants.events import EpsilonDelta
from accountants.ledger import Ledger
from accountants.mechanisms import arguments, samplers
from accountants.randomness import SecureRandom


def quantile(
    values: Any,
    shares: Any,
    *,
    lower: float,
    upper: float,
    epsilon: float,
    steps: int = 10_000,
    ledger: Ledger,
    rng: SecureRandom | None = None,
) -> Any:
    """The value that a share of ``values`` lies below: 0.5 for the median. Several shares split ``epsilon``.

    Values and answers are rounded to a grid of ``steps`` equal steps from ``lower`` to ``upper``. So a value
    that many units share can be the answer, and an answer's last digits tell nothing.

    Privacy:
        epsilon-DP (McSherry and Talwar 2007). A point's score is how far its ranks are from the one wanted,
        which a unit moves by at most ``max(share, 1 - share)``.

    >>> quantile([30] * 900, 0.5, lower=0, upper=100, epsilon=1.0, ledger=Ledger(epsilon=1.0, delta=0))
    30.0
    """
    (lower, upper), steps = arguments.bounds(lower, upper), checks.whole("steps", steps, least=1, most=10**7)
    wanted = arguments.numbers("shares", shares)
    if not wanted.size or wanted.ndim > 1 or not ((wanted >= 0) & (wanted <= 1)).all():
        raise ValueError(f"shares is {shares!r}; it must be a number from 0 to 1, or a list of them")
    values = arguments.numbers("values", values, dimensions=1, finite=False).clip(lower, upper)
    at = np.bincount(
        np.rint((values - lower) / (upper - lower) * steps).astype(np.int64), minlength=steps + 1
    )
    through = at.cumsum()
    each = arguments.scale("epsilon", epsilon) / wanted.size
    each = each if each * wanted.size <= epsilon else math.nextafter(each, 0)
    rng = arguments.charge(EpsilonDelta(each) * wanted.size, ledger, rng)

    def chosen(share: float) -> float:
        rank = share * len(values)
        distance = np.maximum(np.maximum(through - at - rank, rank - through), 0)
        # Of exponential clocks with rates exp(score), each rings first in proportion to its rate.
        with np.errstate(divide="ignore"):
            times = np.log(samplers.exponential(rng, steps + 1)) + each * distance / (
                2 * max(share, 1 - share)
            )
        return min(lower + (upper - lower) * int(times.argmin()) / steps, upper)

    if not wanted.ndim:
        return chosen(float(wanted))
    return np.sort([chosen(share) for share in wanted])[wanted.argsort().argsort()]
