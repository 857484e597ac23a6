"""Gaussian noise for the clipped sums."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from accountants import SecureRandom
from dpsgd import kernels

_BLOCK = 1 << 20  # Bounds the memory that noise for a large tensor takes.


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
        dtype = np.float64 if flat.dtype == torch.float64 else np.float32
        for block in flat.split(_BLOCK):
            noise = torch.from_numpy(rng.normal(len(block), dtype=dtype))
            block.add_(noise.to(block.device), alpha=std).div_(divisor)
