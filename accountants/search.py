"""Solving monotone problems. scipy.optimize would double the time that a command takes to start."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any


def crossing(excess: Callable[[float], float], safe: float, unsafe: float, *, tolerance: float) -> float:
    """A point within ``tolerance`` of where ``excess`` turns positive, on the side where it is not.

    ``excess`` is at most 0 at ``safe``, and above 0 at ``unsafe``. It may be flat, rough or infinite.
    """
    under, over, side, width = excess(safe), excess(unsafe), 0, math.inf
    for step in range(400):
        gap = unsafe - safe
        if abs(gap) <= tolerance or safe + gap / 2 in (safe, unsafe):
            break
        # The Illinois method, with a bisection whenever three of its steps have not halved the bracket.
        share = under / (under - over) if math.isfinite(under - over) and under < 0 else 0.5
        if step % 3 == 0:
            share, width = share if abs(gap) <= width / 2 else 0.5, abs(gap)
        edge = min(tolerance / abs(gap) / 2, 0.5)
        x = safe + gap * min(max(share, edge), 1 - edge)
        value = excess(x)
        if value <= 0:
            safe, under, over, side = x, value, over / 2 if side < 0 else over, -1
        else:
            unsafe, over, under, side = x, value, under / 2 if side > 0 else under, 1
    return safe


def least(cost: Callable[[int], Any], low: int, high: int) -> int:
    """Where a function that falls and then rises is least, from ``low`` to ``high``. It should be cached."""
    sizes = [1, 2]
    while sizes[-1] < high - low + 2:
        sizes.append(sizes[-1] + sizes[-2])
    start = low - 1
    for small, large in reversed(list(pairwise(sizes[:-1]))):  # Fibonacci search.
        if start + large <= high and cost(start + large) < cost(start + small):
            start += small
    return start + 1
