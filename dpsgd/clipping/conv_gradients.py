"""Per-example gradients of a convolution: a linear map on patches, which are made only when needed.

``gradients`` explains the methods of a record, and the sizes B, T, P and D. C counts the input's channels.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dpsgd import kernels
from dpsgd.clipping.gradients import Cost, Dense, Outer, gram_is_cheaper, keeping_is_cheaper
from dpsgd.clipping.uniform_rounding import aligned_products, is_misaligned
from dpsgd.gpu_transfers import capturing, keep_alive
from dpsgd.kernels.operands import FEW_CHANNELS, Factors
from dpsgd.kernels.reference import gram, squared_norms
from dpsgd.kernels.rounding import Norms, gram_error, underflow_allowance, unsigned_size

_BLOCK_BYTES = 4 << 20  # On a CPU, patches are made and used in blocks that stay in cache.
_LARGE_PATCH = 512  # Values.


class Window(NamedTuple):
    """How a convolution moves over its input. Each field has an entry for each axis of the pixels."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]  # Before the first pixel. That after the last follows from the output's size.
    dilation: tuple[int, ...]

    def slide(self, x: Tensor, positions: tuple[int, ...], fill: float = 0) -> Tensor:
        """Return the patches of ``x``, as a view: (..., *pixels, C) -> (..., *positions, C, *kernel)."""
        first_axis = x.dim() - 1 - len(positions)
        spans = [dilation * (size - 1) + 1 for size, dilation in zip(self.kernel, self.dilation, strict=True)]
        pads = [0, 0]  # As F.pad takes them: before and after each axis, from the channels backward.
        for axis in reversed(range(len(positions))):
            needed = (positions[axis] - 1) * self.stride[axis] + spans[axis]
            before = self.padding[axis]
            after = max(needed - before - x.shape[first_axis + axis], 0)
            pads += [before, after]
        if any(pads):
            x = F.pad(x, pads, value=fill)
        x = x.contiguous()
        for axis, count in enumerate(positions):
            x = x.unfold(first_axis + axis, spans[axis], self.stride[axis])
            x = x.narrow(first_axis + axis, 0, count)
            x = x[..., :: self.dilation[axis]]
        return x


@dataclass(frozen=True)
class Patches:
    """Inputs (B, N, C, *pixels) and output gradients (B, N, P, *positions), for N images an example."""

    inputs: Tensor
    grads: Tensor
    window: Window
    groups: int

    @property
    def dtypes(self) -> set[torch.dtype]:
        return {self.inputs.dtype, self.grads.dtype}

    def to(self, dtype: torch.dtype) -> Patches:
        return replace(self, inputs=self.inputs.to(dtype), grads=self.grads.to(dtype))

    def cheapest(self) -> Patches | Outer | Dense:
        if self.groups == 1 and kernels.runs_on(self.grads):
            # Few channels are gathered a value at a time, which is too slow for a patch as large as a ViT's.
            _, _, patch_values = self._sizes
            if self.inputs.shape[2] < FEW_CHANNELS and patch_values > _LARGE_PATCH:
                return self._outer().cheapest()
            taps = keep_alive(_taps(*self._layout))
            return Outer(Factors(_tokens(self.grads), _tokens(self.inputs), taps), last=1).cheapest()
        return self if self._by_gram else self._kept()

    def unfolded(self) -> Outer | Dense:
        """Return the record in a form that can be merged with other uses of the weight."""
        return self._outer() if self._by_gram else self._kept()

    def norms(self) -> Norms:
        if self._by_pixels:
            return self._pixel_norms()
        return self._outer().norms()

    def _pixel_norms(self) -> Norms:
        """Take the norms by Gram matrices, without making the patches.

        Two patches' product is a sum of their pixels' products, each of which serves many pairs.
        """
        length, rows, columns = self._sizes
        batch_size, _, channels, *_ = self.inputs.shape
        pairs = _pixel_pairs(*self._layout)
        # The extra zero is the product with padding.
        pixel_products = F.pad(gram(_tokens(self.inputs)).flatten(1), (0, 1)).T.contiguous()
        patch_gram = F.embedding_bag(pairs, pixel_products, mode="sum").T.view(batch_size, length, length)
        grad_gram = gram(_tokens(self.grads))

        grad_squares = grad_gram.diagonal(0, 1, 2)
        patch_squares = patch_gram.diagonal(0, 1, 2)
        error = gram_error(length, rows, channels, grad_gram.dtype)
        error += pairs.shape[1] * torch.finfo(grad_gram.dtype).eps / 2  # For the sum over a patch's pixels.
        underflow = underflow_allowance(grad_squares, patch_squares, rows + columns)
        cancellation = error * unsigned_size(grad_squares, patch_squares).square()
        return Norms((grad_gram * patch_gram).sum((1, 2)), underflow + cancellation)

    def dense(self, shape: torch.Size, examples: slice = slice(None)) -> Tensor:
        return self._outer(examples).dense(shape)

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        self._outer().add_to(total, weights)

    def cost(self) -> Cost:
        length, rows, columns = self._sizes
        if self._by_pixels:
            input_products = self._num_pixels**2 * self.inputs.shape[2]
        else:
            input_products = length**2 * columns
        return Cost("Gram", 2 * (length**2 * rows + input_products))

    @property
    def _sizes(self) -> tuple[int, int, int]:
        """T, P and D."""
        _, images, rows, *positions = self.grads.shape
        length = images * math.prod(positions)
        columns = math.prod(self.window.kernel) * self.inputs.shape[2]
        return length, rows, columns

    @property
    def _layout(self) -> tuple[Window, torch.Size, torch.Size, torch.device]:
        """The arguments of ``_taps`` and ``_pixel_pairs``."""
        return self.window, self.inputs.shape[1:], self.grads.shape[3:], self.inputs.device

    @property
    def _num_pixels(self) -> int:
        return self.inputs.shape[1] * math.prod(self.inputs.shape[3:])

    @property
    def _by_gram(self) -> bool:
        """Whether to take the norms by Gram matrices, and not to form and keep the gradients."""
        if self.groups > 1:
            return False
        if self._by_pixels:
            return gram_is_cheaper(*self._sizes)
        return not keeping_is_cheaper(*self._sizes, self.grads)

    @property
    def _by_pixels(self) -> bool:
        """Whether the pixels' Gram matrix is cheaper than the patches'."""
        length, _, _ = self._sizes
        return self._num_pixels**2 < length**2 * math.prod(self.window.kernel)

    def _kept(self) -> Dense:
        """Form the gradients."""
        if self.grads.dtype == torch.float16:  # Its range is too narrow for a sum over the positions.
            return self.to(torch.float32)._kept()
        length, rows, columns = self._sizes
        batch_size = len(self.grads)
        grads = self.grads.new_empty(batch_size, rows * columns // self.groups)
        block_size = batch_size
        if grads.is_cpu:
            block_size = max(_BLOCK_BYTES // (length * columns * grads.itemsize), 1)
        for start in range(0, batch_size, block_size):
            block = slice(start, start + block_size)
            left, right = self._factors(block)
            products = grads[block].view(len(left), left.shape[2], -1)
            if grads.is_cpu and is_misaligned(left.shape[2], right.shape[2], self.groups):
                products.copy_(aligned_products(left, right))
            else:
                torch.bmm(left.mT, right, out=products)
        return Dense(grads, last=1, squared=squared_norms(grads))

    def _outer(self, examples: slice = slice(None)) -> Outer:
        return Outer.of(*self._factors(examples), last=1)

    def _factors(self, examples: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """Return the gradients, (B * groups, T, P / groups), and the patches, (B * groups, T, D / groups)."""
        grads = self.grads[examples]
        positions = grads.shape[3:]
        # With channels last, each patch is copied in long runs.
        patches = self.window.slide(self.inputs[examples].movedim(2, -1), positions)

        # Split the channels into groups. The groups go beside the examples, and a group's channels go last.
        channel_axis = 2 + len(self.window.kernel)
        patches = patches.unflatten(channel_axis, (self.groups, -1))
        patches = patches.movedim((channel_axis, channel_axis + 1), (1, -1))
        grads = grads.unflatten(2, (self.groups, -1)).movedim((2, 3), (1, -1))

        grads = grads.flatten(2, -2).flatten(0, 1)
        return grads, patches.reshape(len(grads), grads.shape[1], -1)


def _tokens(images: Tensor) -> Tensor:
    """Make each pixel a token: (B, N, C, *pixels) -> (B, N * pixels, C)."""
    return images.movedim(2, -1).flatten(1, -2)


@lru_cache(maxsize=256)
def _taps(window: Window, example: torch.Size, positions: torch.Size, device: torch.device) -> Tensor:
    """Return the numbers of the pixels in each patch, with -1 for padding: (T, kernel size).

    ``example`` is the shape of one example's input, (N, C, *pixels).
    """
    if capturing():  # It would be cached with no values.
        raise RuntimeError("a convolution has a shape that it did not have before")
    images, _, *area = example
    pixels = torch.arange(images * math.prod(area), dtype=torch.int32, device=device).view(images, *area, 1)
    return window.slide(pixels, positions, fill=-1).reshape(-1, math.prod(window.kernel)).contiguous()


@lru_cache(maxsize=64)
def _pixel_pairs(window: Window, example: torch.Size, positions: torch.Size, device: torch.device) -> Tensor:
    """Return, for each two patches, where their pixels meet in the flattened Gram matrix of the pixels.

    The result is (T * T, kernel size). Padding points one past the matrix's end.
    """
    num_pixels = example.numel() // example[1]
    taps = _taps(window, example, positions, device).long()
    first = taps[:, None]
    second = taps[None]
    is_padding = (first < 0) | (second < 0)
    return torch.where(is_padding, num_pixels**2, first * num_pixels + second).flatten(0, 1)
