"""From a budget to the noise."""

import functools
import math
from typing import Any

from accountants import checks
from accountants.search import crossing
from dpsgd.opacus.accountants.registry import create_accountant

MAX_SIGMA = 1e6
_LEAST_SIGMA = 1e-3


def get_noise_multiplier(
    *,
    target_epsilon: float,
    target_delta: float,
    sample_rate: float,
    epochs: float | None = None,
    steps: int | None = None,
    accountant: str = "rdp",
    epsilon_tolerance: float = 0.01,
    **kwargs: Any,
) -> float:
    """The noise multiplier whose epsilon is at most the target, and within ``epsilon_tolerance`` of it.

    ``kwargs`` go to the accountant's ``get_epsilon``.

    >>> round(get_noise_multiplier(target_epsilon=3, target_delta=1e-5, sample_rate=0.01, epochs=10), 2)
    0.86
    """
    target, delta = checks.positive("target_epsilon", target_epsilon), checks.positive_delta(target_delta)
    tolerance = min(checks.positive("epsilon_tolerance", epsilon_tolerance), 0.005 * target)
    rate = checks.number("sample_rate", sample_rate, "above 0 and at most 1", lambda x: 0 < x <= 1)
    checks.exactly_one(epochs=epochs, steps=steps)
    if steps is None:
        steps = max(math.ceil(round(checks.positive("epochs", epochs) / rate, 6)), 1)
    count, trial = checks.whole("steps", steps, least=1), create_accountant(accountant)

    @functools.cache
    def excess(log_noise: float) -> float:
        trial.history = [(math.exp(log_noise), rate, count)]
        return trial.get_epsilon(delta, **kwargs) - target

    safe = 0.0
    while excess(safe) > 0:
        if (safe := safe + 1) > math.log(MAX_SIGMA):
            raise ValueError(
                f"target_epsilon is {target:g}, which no noise meets; raise it, or use the 'prv' accountant"
            )
    while excess(safe - 1) <= 0 and safe - 1 > math.log(_LEAST_SIGMA):
        safe -= 1
    # Epsilon falls no faster than about the fourth power of the noise.
    return math.exp(crossing(excess, safe, safe - 1, tolerance=tolerance / target / 5))
