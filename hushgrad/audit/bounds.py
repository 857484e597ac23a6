"""From an attacker's record to a lower bound on epsilon."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

from accountants import Event, Gaussian, SecureRandom, checks, epsilon_bounds, tradeoff

SIGNIFICANCE = 0.05

_GUESSED_SHARES = (0.01, 0.03, 0.1, 0.3, 1.0)
_FEWEST_GUESSES = 10


def epsilon_lower_bound(
    *, canaries: int, guesses: int, correct: int, delta: float, significance: float = SIGNIFICANCE
) -> float:
    """For one run in which each canary was included by a fair coin (Steinke, Nasr and Jagielski 2023).

    It assumes nothing of the mechanism. ``guesses`` must have been fixed without looking at the coins.

    >>> round(epsilon_lower_bound(canaries=1000, guesses=100, correct=95, delta=1e-5), 3)
    2.165
    """
    _check(canaries, guesses, correct, significance)
    delta, below = checks.delta(delta), np.arange(correct - 1, -1, -1)

    def rejected(epsilon: float) -> bool:
        right = stats.binom(guesses, special.expit(epsilon))
        slope = (right.pmf(below).cumsum() / np.arange(1, correct + 1)).max(initial=0)
        return bool(right.sf(correct - 1) + 2 * canaries * delta * slope < significance)

    return _largest(rejected)


def gaussian_epsilon_lower_bound(
    *, canaries: int, guesses: int, correct: int, delta: float, significance: float = SIGNIFICANCE
) -> float:
    """The same **if the trade-off curve is a Gaussian's** (Mahloujifar, Melis and Chaudhuri 2024).

    For any other curve, as of DP-SGD with few steps, it can be above the true epsilon.

    >>> round(gaussian_epsilon_lower_bound(canaries=1000, guesses=100, correct=95, delta=1e-5), 2)
    3.32
    """
    _check(canaries, guesses, correct, significance)
    delta = checks.positive_delta(delta)

    def rejected(mu: float) -> bool:
        right, wrong = significance * correct / canaries, significance * (guesses - correct) / canaries
        for i in reversed(range(correct)):
            if (rise := special.ndtr(special.ndtri(right) - mu) - wrong) <= 0:
                break
            right, wrong = min(1, right + rise * i / (guesses - i)), wrong + rise
        return bool(right + wrong > guesses / canaries)

    mu = _largest(rejected)
    return epsilon_bounds(Gaussian(1 / mu), delta=delta)[0] if mu else 0.0


class Game(NamedTuple):
    epsilon_lower_bound: float
    gaussian_epsilon_lower_bound: float
    canaries: int
    guesses: int
    correct: int


def play(scores: NDArray[np.float64], included: NDArray[np.bool_], delta: float, rng: SecureRandom) -> Game:
    """Guess "in" for the highest scores and "out" for as many of the lowest.

    A few numbers of guesses are tried, and the significance is divided among them.
    """
    count = len(scores)
    ranked = included[np.lexsort((rng.words(count, np.uint32), np.nan_to_num(scores, nan=-np.inf)))]
    halves = sorted(
        {min(max(round(share * count), _FEWEST_GUESSES), count) // 2 for share in _GUESSED_SHARES}
    )
    records = [(2 * k, int(ranked[count - k :].sum() + (~ranked[:k]).sum())) for k in halves]

    def bounds(bound: Callable[..., float]) -> list[float]:
        level = SIGNIFICANCE / len(records)
        return [
            bound(canaries=count, guesses=r, correct=v, delta=delta, significance=level) for r, v in records
        ]

    best, record = max(zip(bounds(epsilon_lower_bound), records, strict=True))
    return Game(best, max(bounds(gaussian_epsilon_lower_bound)), count, *record)


class Tally(NamedTuple):
    """How often one test, fixed in advance, fired in independent trials on each of two neighbours."""

    hits: int
    trials: int
    false_alarms: int
    other_trials: int


class Verdict(NamedTuple):
    epsilon_lower_bound: float
    refuted: bool


def judge(tallies: Sequence[Tally], claim: Event, delta: float, significance: float) -> Verdict:
    """Whether any test beats the trade-off curve of ``claim``, by Clopper-Pearson bounds on its errors.

    This is sharper than comparing epsilons (Nasr et al. 2023). The significance is divided among the bounds.
    """
    hits, trials, alarms, others = np.array(tallies, float).T
    level = significance / (2 * len(tallies))
    missed, accused = _upper(trials - hits, trials, level), _upper(alarms, others, level)
    ratios = np.concatenate([(1 - delta - missed) / accused, (1 - delta - accused) / missed])
    return Verdict(math.log(max(ratios.max(), 1)), bool((missed < tradeoff(claim, accused)).any()))


def _upper(count: NDArray[np.float64], trials: NDArray[np.float64], level: float) -> NDArray[np.float64]:
    return np.where(count < trials, stats.beta.isf(level, count + 1, np.maximum(trials - count, 1)), 1.0)


def _largest(rejected: Callable[[float], bool]) -> float:
    low, high = 0.0, 1.0
    if not rejected(low):
        return low
    while high < 64 and rejected(high):
        low, high = high, 2 * high
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (middle, high) if rejected(middle) else (low, middle)
    return low


def _check(canaries: int, guesses: int, correct: int, significance: float) -> None:
    checks.whole("guesses", guesses, least=0, most=checks.whole("canaries", canaries, least=1))
    checks.whole("correct", correct, least=0, most=guesses)
    checks.number("significance", significance, "above 0 and below 1", lambda x: 0 < x < 1)
