"""The distribution of a sum of lattice variables, by FFT, with its errors bounded.

Masses are multiplied by exp(tilt * loss) first. That moves the region which decides epsilon to the
peak, so that round-off is small beside delta and not merely beside 1.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy import fft

from accountants.losses import Floats

_DEAD = -45.0  # A frequency whose log modulus is below this adds less than _ROUND_OFF_FLOOR.
_ROUND_OFF_FLOOR = 1e-19


@dataclass(frozen=True)
class Window:
    """Where a tilted sum is computed. Any values give true bounds; good ones give tight bounds."""

    tilt: float
    low: float
    high: float
    low_slope: float  # The exponents of the Chernoff bounds on the mass below and above the window.
    high_slope: float


@dataclass(frozen=True)
class Tilted:
    """The true mass at ``losses[i]`` is about ``weights[i] * exp(log_scale - tilt * losses[i])``."""

    losses: Floats
    weights: Floats
    tilt: float
    log_scale: float
    round_off: float  # An allowance for each weight; an estimate with a wide margin, not a proof.
    above: float  # Bounds on the weight outside the window, which wraps around into it.
    below: float

    def since(self, loss: float) -> "Tilted":
        """With the window cut to start at the last cell that is not above ``loss``. Tails are unchanged."""
        start = max(int(self.losses.searchsorted(loss, side="right")) - 1, 0)
        return replace(self, losses=self.losses[start:], weights=self.weights[start:])

    def scales(self, log_unit: float, *, side: int) -> Floats:
        """What turns each weight into a mass in that unit, rounded up (``side`` 1) or down (-1)."""
        # A steep tilt makes the terms large, and their difference inexact.
        slack = 4e-15 * (abs(self.log_scale) + abs(log_unit) + self.tilt * np.abs(self.losses[[0, -1]]).max())
        return np.exp(self.log_scale - log_unit + side * slack - self.tilt * self.losses)

    def bounded(self, *, side: int) -> Floats:
        """The weights, with round-off taken upward or downward."""
        return np.maximum(self.weights + side * self.round_off, 0)

    def log_above(self) -> float:
        """The most untilted mass that there can be above the window."""
        return float(np.log(self.above) + self.log_scale - self.tilt * self.losses[-1])


class Convolution:
    """Accumulates independent terms in the frequency domain, on a circular window."""

    def __init__(self, window: Window, spacing: float, *, extra_tilt: float = 0.0) -> None:
        self._window, self._spacing, self._tilt = window, spacing, window.tilt + extra_tilt
        self._first = math.floor(window.low / spacing) - 2
        self._size = _fast_size(int((window.high - window.low) / spacing) + 8)
        self._log_scale = self._log_high = self._log_low = 0.0
        self._offset = self._terms = 0

    def add(self, first: int, log_masses: Floats, count: int, *, shift: int = 0) -> None:
        """Add ``count`` copies of a variable on cells ``first, first + 1, ...``, and ``shift`` cells."""
        losses = (first + np.arange(len(log_masses)) + shift / count) * self._spacing
        tilted = log_masses + self._tilt * losses
        log_scale = log_sum(tilted)
        tilted -= log_scale
        self._log_scale += count * log_scale
        self._log_high += count * log_sum(tilted + self._window.high_slope * losses)
        self._log_low += count * log_sum(tilted - self._window.low_slope * losses)

        # Centred on the peak, because the phases are multiplied by count, and their errors with them.
        peak = int(tilted.argmax())
        wrapped = np.bincount((np.arange(len(tilted)) - peak) % self._size, np.exp(tilted), self._size)
        spectrum = fft.rfft(wrapped)
        if not self._terms:  # Most frequencies die here, and need no logarithm.
            self._live = np.flatnonzero(
                spectrum.real**2 + spectrum.imag**2 >= math.exp(2 * _DEAD / count - 1e-15)
            )
            self._log_modulus, self._phase = np.zeros((2, len(self._live)))
        spectrum = spectrum[self._live]
        log_modulus = self._log_modulus + count * np.log(np.abs(spectrum))
        alive = log_modulus > _DEAD
        self._phase = self._phase[alive] + count * np.angle(spectrum[alive])
        self._log_modulus, self._live = log_modulus[alive], self._live[alive]
        self._offset += count * (first + peak) + shift
        self._terms += count

    def result(self) -> Tilted:
        spectrum = np.zeros(self._size // 2 + 1, complex)
        spectrum[self._live] = np.exp(self._log_modulus + 1j * self._phase)
        weights = np.roll(fft.irfft(spectrum, self._size), (self._offset - self._first) % self._size)
        losses = (self._first + np.arange(float(self._size))) * self._spacing
        relative_error = 4e-16 * (self._terms + 1) * math.log2(self._size)
        return Tilted(
            losses=losses,
            weights=weights,
            tilt=self._tilt,
            log_scale=self._log_scale,
            round_off=relative_error * float(np.exp(self._log_modulus).sum()) / self._size + _ROUND_OFF_FLOOR,
            above=math.exp(min(self._log_high - self._window.high_slope * losses[-1], 0)),
            below=math.exp(min(self._log_low + self._window.low_slope * losses[0], 0)),
        )


def _fast_size(least: int) -> int:
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 9, 15, 25, 27, 45, 75))


def log_sum(values: Floats) -> float:
    """log(sum(exp(values))), without SciPy's overhead on each call."""
    peak = values.max()
    return float(peak + np.log(np.exp(values - peak).sum()))
