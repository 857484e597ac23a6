"""What the kernels take."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ALIGNMENT = 16  # Triton loads whole vectors only along a size and strides that are multiples of this.
FEW_CHANNELS = 32  # With fewer, a tile of a convolution's patches spans several pixels.


class Factors(NamedTuple):
    """A weight's per-example gradients, as factors: example b's is ``left[b].T @ right[b]``.

    Attributes:
        left: (B, T, P), for B examples of T tokens.
        right: (B, T, D). For a convolution it is (B, pixels, C), and stands for its patches.
        taps: For a convolution, token t is the pixels ``taps[t]`` side by side, with zeros where that is -1.
        zeros: How many zeros follow each row of ``left`` and of ``right`` in memory.
    """

    left: Tensor
    right: Tensor
    taps: Tensor | None = None
    zeros: tuple[int, int] = (0, 0)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """T, P and D: the number of tokens, and the gradient's rows and columns."""
        patch_size = 1 if self.taps is None else self.taps.shape[1]
        return self.left.shape[1], self.left.shape[2], patch_size * self.right.shape[2]

    def matrices(self, examples: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """Return the two factors of some examples, with any patches copied out."""
        left = self.left[examples]
        right = self.right[examples]
        if self.taps is None:
            return left, right
        padded = F.pad(right, (0, 0, 0, 1))  # A last pixel of zeros, which a tap of -1 finds.
        return left, padded[:, self.taps].flatten(2)


class Term(NamedTuple):
    """Kept gradients, and where their weighted sum goes.

    Attributes:
        total: The sum so far, in the parameter's shape.
        grads: The per-example gradients, (B, N).
        last: The parameter's axis that ``grads`` stores after all its others, if any was moved.
        group: The row of the weights to use.
    """

    total: Tensor
    grads: Tensor
    last: int | None
    group: int


def in_parameter_order(flat: Tensor, shape: torch.Size, last: int | None) -> Tensor:
    """Reshape (..., P * D) to (..., *shape), where the weight's axis ``last`` was stored after its others."""
    if last is None:
        return flat.reshape((*flat.shape[:-1], *shape))
    stored = flat.reshape(*flat.shape[:-1], *shape[:last], *shape[last + 1 :], shape[last])
    return stored.movedim(-1, last - len(shape))


def widen(tensor: Tensor) -> Tensor:
    """Return ``tensor`` in float32 at least."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def kept_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which a gradient is formed and kept. float16's range is too narrow."""
    return torch.float32 if dtype == torch.float16 else dtype
