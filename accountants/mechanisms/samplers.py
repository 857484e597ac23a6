"""Noise from secure bits. The discrete kinds are exact: Canonne, Kamath and Steinke 2020, in integers."""

import math
from fractions import Fraction

import numpy as np

from accountants.losses import Floats
from accountants.randomness import SecureRandom

_REFILL = 256  # Bytes.


def exponential(rng: SecureRandom, size: int) -> Floats:
    """Of 64 random bits each, so the tail runs to 45."""
    return -np.log((rng.words(size, np.uint64) + 0.5) * 2.0**-64)


def laplace(rng: SecureRandom, size: int) -> Floats:
    return exponential(rng, size) * np.where(rng.words(size, np.uint8) & 1, 1.0, -1.0)


class Exact:
    def __init__(self, rng: SecureRandom) -> None:
        self._rng, self._bits, self._count = rng, 0, 0

    def below(self, bound: int) -> int:
        needed = (bound - 1).bit_length()
        while True:
            while self._count < needed:
                self._bits = self._bits << 8 * _REFILL | int.from_bytes(self._rng.secret(_REFILL))
                self._count += 8 * _REFILL
            value = self._bits & ((1 << needed) - 1)
            self._bits, self._count = self._bits >> needed, self._count - needed
            if value < bound:
                return value

    def chance_of_exp(self, numerator: int, denominator: int) -> bool:
        """True with probability exp(-numerator / denominator)."""
        while numerator > denominator:
            if not self.chance_of_exp(1, 1):
                return False
            numerator -= denominator
        k = 1
        while self.below(denominator * k) < numerator:
            k += 1
        return k % 2 == 1

    def laplace(self, scale: float) -> int:
        """k with mass exp(-|k| / scale)."""
        top, bottom = scale.as_integer_ratio()
        while True:
            part = self.below(top)
            if self.chance_of_exp(part, top):
                wholes = 0
                while self.chance_of_exp(1, 1):
                    wholes += 1
                size, negative = (part + top * wholes) // bottom, self.below(2)
                if size or not negative:
                    return -size if negative else size

    def gaussian(self, sigma: float) -> int:
        """k with mass exp(-k^2 / 2 sigma^2)."""
        variance, scale = Fraction(sigma) ** 2, math.floor(sigma) + 1
        while True:
            k = self.laplace(scale)
            if self.chance_of_exp(*((abs(k) - variance / scale) ** 2 / (2 * variance)).as_integer_ratio()):
                return k
