"""Argument checks whose errors name the field, its value and what is allowed."""

import math
from collections.abc import Callable
from numbers import Integral, Real


def number(name: str, value: object, allowed: str, accepts: Callable[[float], bool]) -> float:
    """Return ``value`` as a float if it is a real number that ``accepts`` passes."""
    message = f"{name} is {value!r}; it must be {allowed}"
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(message)
    if not accepts(float(value)):
        raise ValueError(message)
    return float(value)


def positive(name: str, value: object) -> float:
    return number(name, value, "a finite number above 0", lambda x: 0 < x < math.inf)


def non_negative(name: str, value: object) -> float:
    return number(name, value, "a finite number, 0 or more", lambda x: 0 <= x < math.inf)


def rate(name: str, value: object) -> float:
    return number(name, value, "a probability from 0 to 1", lambda x: 0 <= x <= 1)


def delta(value: object) -> float:
    return number("delta", value, "at least 0 and below 1, such as 1e-5", lambda x: 0 <= x < 1)


def whole(name: str, value: object, *, least: int) -> int:
    message = f"{name} is {value!r}; it must be an integer, {least} or more"
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(message)
    if int(value) < least:
        raise ValueError(message)
    return int(value)
