"""Gaussian noise for the clipped sums."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from accountants import SecureRandom
from dpsgd import kernels

_BLOCK = 1 << 20  # Values noised at once, which bounds the memory.
_DRAW = 1 << 15  # Pairs drawn at once, which stay in one core's cache.


def noised_mean_(sums: Sequence[Tensor], *, std: float, divisor: float, rng: SecureRandom) -> None:
    """Replace each contiguous float32 or float64 sum by ``(sum + N(0, std^2)) / divisor``.

    Privacy:
        Every value gets independent noise from ``rng``, whether or not any example touched it.
    """
    for total in sums:
        flat = total.view(-1)
        if kernels.runs_on(flat):
            kernels.noised_mean_(flat, rng.secret(32), std, divisor)
            continue
        for block in flat.split(_BLOCK):
            if block.dtype == torch.float32 and block.is_cpu:
                _box_muller_(block, std, divisor, rng)
            else:
                block.add_(torch.from_numpy(rng.normal(len(block))).to(block), alpha=std).div_(divisor)


def _box_muller_(block: Tensor, std: float, divisor: float, rng: SecureRandom) -> None:
    pairs, rest = (len(block) + 1) // 2, len(block) // 2
    radius, angle = _uniforms(pairs, rng)
    radius.mul_(2.0**-31).log_().mul_(-2).sqrt_()
    angle.mul_(math.pi * 2.0**-31)
    # Every tensor has the same length, so that each core keeps to the part that it has cached.
    block[:pairs].addcmul_(radius, angle.cos(), value=std).div_(divisor)
    block[pairs:].addcmul_(radius[:rest], angle[:rest].sin_(), value=std).div_(divisor)


def _uniforms(count: int, rng: SecureRandom) -> Tensor:
    """(2, count) in float32: uniforms on (0, 2^31] of 63 bits, and on [-2^31, 2^31] of 32 bits.

    Small values make the normal's tails, and floats are dense there, so the tails run to 9.4 sigma.
    """
    out = np.empty((2, count), np.float32)
    for start in range(0, count, _DRAW):
        part = out[:, start : start + _DRAW]
        words = rng.words(part.size, np.int32).reshape(part.shape)
        words[0] &= 2**31 - 1
        part[:] = words
    # The low 32 bits are drawn only where float32 has room for any of them.
    radius = out[0]
    small = np.flatnonzero(radius < 2**24)
    radius[small] += (rng.words(len(small), np.uint32) + 0.5) * 2.0**-32
    return torch.from_numpy(out)
