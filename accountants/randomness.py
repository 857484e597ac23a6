"""The one source of secret randomness: AES-256 in counter mode, keyed by the operating system."""

import hashlib
import math
import os
import threading
from typing import Any, NoReturn

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import DTypeLike, NDArray

from accountants import checks

_PAIRS = 1 << 15  # Normal pairs made at once, so that every temporary stays in cache.
_ZEROS = memoryview(bytes(1 << 18))


class SecureRandom:
    """A cryptographic generator that no global seed reaches and that cannot be saved or copied.

    With ``seed``, the output is a function of ``seed`` and ``stream``. Streams are independent.

    Privacy:
        A guarantee that rests on a seeded generator holds only while the seed is secret, and a small
        seed can be guessed. Use ``secrets.randbits(128)``, and never use one for two different runs.

    >>> SecureRandom().normal(3).shape
    (3,)
    """

    def __init__(self, *, seed: int | None = None, stream: str = "") -> None:
        if seed is None:
            self._rekey(os.urandom(32))
        else:
            seed = checks.whole("seed", seed, least=0)
            self._rekey(hashlib.sha256(f"hushgrad/{seed}/{stream}".encode()).digest())

    def secret(self, count: int) -> bytes:
        """``count`` random bytes."""
        return self._words(count, np.uint8).tobytes()

    def poisson_sample(self, units: int, *, sample_rate: float) -> NDArray[np.intp]:
        """The sorted indices of a sample that holds each of ``range(units)`` independently.

        Privacy:
            The probability is ``sample_rate`` rounded down to a multiple of 2^-64.
        """
        threshold = int(checks.rate("sample_rate", sample_rate) * 2**64)
        if threshold == 2**64:
            return np.arange(units)
        # A 64-bit comparison, whose last 56 bits are drawn only where the first 8 tie.
        head, rest = divmod(threshold, 2**56)
        leading = self._words(units, np.uint8)
        chosen = leading < head
        ties = np.flatnonzero(leading == head)
        chosen[ties] = (self._words(len(ties), np.uint64) >> 8) < rest
        return np.flatnonzero(chosen)

    def normal(self, size: int, *, dtype: DTypeLike = np.float64) -> NDArray[np.floating[Any]]:
        """``size`` standard normal values in float32 or float64, by Box-Muller.

        Privacy:
            Each radius takes 63 random bits, so the tails run to 9.4 standard deviations. Conversion to
            float32 keeps them: it is the small uniforms that make the tails, and floats are dense there.
        """
        kind = np.dtype(dtype)
        if kind not in (np.float32, np.float64):
            raise ValueError(f"dtype is {kind}; noise must be float32 or float64")
        out = np.empty(size + size % 2, kind)
        for start in range(0, size, 2 * _PAIRS):
            first, second = out[start : start + 2 * _PAIRS].reshape(2, -1)
            radius = (self._words(len(first), np.int64) & (2**63 - 1)).astype(kind)
            radius += 0.5
            radius *= 2.0**-63
            np.log(radius, out=radius)
            radius *= -2
            np.sqrt(radius, out=radius)
            angle = self._words(len(first), f"i{kind.itemsize}").astype(kind)
            angle *= 2 * math.pi / 256**kind.itemsize
            np.multiply(np.cos(angle, out=first), radius, out=first)
            np.multiply(np.sin(angle, out=second), radius, out=second)
        return out[:size]

    def _rekey(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(b"\0" * 16)).encryptor()
        self._lock = threading.Lock()
        self._process = os.getpid()

    def _words(self, count: int, dtype: DTypeLike) -> NDArray[Any]:
        if self._process != os.getpid():  # A forked child would otherwise repeat its parent's noise.
            self._rekey(os.urandom(32))
        size = count * np.dtype(dtype).itemsize
        out = np.empty(size + 16, np.uint8)  # update_into wants a spare block.
        with self._lock:
            for start in range(0, size, len(_ZEROS)):
                self._cipher.update_into(_ZEROS[: size - start], out.data[start:])
        return out[:size].view(dtype)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a SecureRandom cannot be saved or copied, as its noise would repeat; make a new one")
