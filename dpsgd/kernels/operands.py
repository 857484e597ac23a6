"""What the kernels take."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ALIGNMENT = 16  # Triton loads whole vectors only along a size and strides that are multiples of this.


class Factors(NamedTuple):
    """Example b's gradient is ``left[b].T @ right[b]``, for (B, T, P) and (B, T, D).

    For a convolution, ``right`` is (B, pixels, C) and stands for its patches: token t is the pixels
    ``taps[t]`` side by side, with zeros where that is -1.
    """

    left: Tensor
    right: Tensor
    taps: Tensor | None = None
    zeros: tuple[int, int] = (0, 0)  # How many zeros follow each row of the two in memory.

    @property
    def sizes(self) -> tuple[int, int, int]:
        """T, P and D."""
        patch = 1 if self.taps is None else self.taps.shape[1]
        return self.left.shape[1], self.left.shape[2], patch * self.right.shape[2]

    def matrices(self, examples: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """With any patches copied out."""
        left, right = self.left[examples], self.right[examples]
        return left, right if self.taps is None else F.pad(right, (0, 0, 0, 1))[:, self.taps].flatten(2)


class Term(NamedTuple):
    """Kept gradients, (B, N), and where their weighted sum goes."""

    total: Tensor
    grads: Tensor
    last: int | None  # See in_parameter_order.
    group: int  # The row of the weights to use.


def in_parameter_order(flat: Tensor, shape: torch.Size, last: int | None) -> Tensor:
    """(..., P * D) -> (..., *shape), where the weight's axis ``last`` was stored after all its others."""
    if last is None:
        return flat.reshape((*flat.shape[:-1], *shape))
    stored = flat.reshape(*flat.shape[:-1], *shape[:last], *shape[last + 1 :], shape[last])
    return stored.movedim(-1, last - len(shape))


def widen(tensor: Tensor) -> Tensor:
    """In float32 at least."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def kept_dtype(dtype: torch.dtype) -> torch.dtype:
    """For a gradient that is formed and kept. float16's range is too narrow."""
    return torch.float32 if dtype == torch.float16 else dtype
