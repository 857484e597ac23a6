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
        self.seeded = seed is not None
        if seed is None:
            self._rekey(os.urandom(32))
        else:
            seed = checks.whole("seed", seed, least=0)
            self._rekey(hashlib.sha256(f"hushgrad/{seed}/{stream}".encode()).digest())

    def secret(self, count: int) -> bytes:
        """``count`` random bytes."""
        return self.words(count, np.uint8).tobytes()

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
        leading = self.words(units, np.uint8)
        chosen = leading < head
        ties = np.flatnonzero(leading == head)
        chosen[ties] = (self.words(len(ties), np.uint64) >> 8) < rest
        return np.flatnonzero(chosen)

    def normal(self, size: int) -> NDArray[np.float64]:
        """``size`` standard normal values, by Box-Muller.

        Privacy:
            Each radius takes 64 random bits, so the tails run to 9.4 standard deviations.
        """
        first, second = (self.words(2 * math.ceil(size / 2), np.uint64).reshape(2, -1) + 0.5) * 2.0**-64
        radius, angle = np.sqrt(-2 * np.log(first)), 2 * math.pi * second
        return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[:size]

    def words(self, count: int, dtype: DTypeLike) -> NDArray[Any]:
        """``count`` integers of type ``dtype``, with every bit random."""
        if self._process != os.getpid():  # A forked child would otherwise repeat its parent's noise.
            self._rekey(os.urandom(32))
        size = count * np.dtype(dtype).itemsize
        out = np.empty(size + 16, np.uint8)  # update_into wants a spare block.
        with self._lock:
            for start in range(0, size, len(_ZEROS)):
                self._cipher.update_into(_ZEROS[: size - start], out.data[start:])
        return out[:size].view(dtype)

    def _rekey(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
        self._lock = threading.Lock()
        self._process = os.getpid()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a SecureRandom cannot be saved or copied, as its noise would repeat; make a new one")
