"""Loading and multiplying tiles of :class:`Factors`, for the other kernels.

A kernel takes a (B, T, D) tensor as an operand, which is a plain tuple:

    x[0]  the pointer
    x[1]  the stride between examples
    x[2]  the stride between tokens
    x[3]  the stride between columns
    x[4]  the number of columns that may be read
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpsgd.kernels.operands import ALIGNMENT, FEW_CHANNELS, Factors

# The ways in which a block of the right factor's columns is loaded.
PLAIN = tl.constexpr(0)  # It is a block of a matrix.
IN_ONE_TAP = tl.constexpr(1)  # It is some channels of one of a patch's pixels.
ACROSS_TAPS = tl.constexpr(2)  # It spans several pixels, since each has few channels.

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
PACK = {"BLOCK_T": 64, "BLOCK_D": 64}


class Patches(NamedTuple):
    """How the right factor is loaded."""

    taps: Tensor | None
    size: int  # The number of taps in a patch.
    way: int


def operand(x: Tensor, zeros: int = 0) -> tuple[Tensor, int, int, int, int]:
    """Return ``x`` as an operand. The ``zeros`` that follow each of its rows in memory may be read too."""
    return x, *x.stride(), x.shape[2] + zeros  # type: ignore[return-value]


def operands(factors: Factors) -> tuple[tuple[Tensor, int, int, int, int], ...]:
    """Return the left and the right factor as operands."""
    left_zeros, right_zeros = factors.zeros
    return operand(factors.left, left_zeros), operand(factors.right, right_zeros)


def patches_of(factors: Factors) -> Patches:
    """Return how the right factor is loaded. A linear map's tokens count as patches of one tap."""
    taps = factors.taps
    return Patches(taps, 1 if taps is None else taps.shape[1], _way_of(factors))


def _way_of(factors: Factors) -> int:
    if factors.taps is None:
        return PLAIN.value
    return ACROSS_TAPS.value if factors.right.shape[2] < FEW_CHANNELS else IN_ONE_TAP.value


def column_run(factors: Factors) -> int:
    """Return the most columns of the right factor that one block can use."""
    if _way_of(factors) == IN_ONE_TAP.value:
        return factors.right.shape[2]
    _, _, columns = factors.sizes
    return columns


def side_limit(factors: Factors, most: int, *, across_taps: int) -> int:
    """Return a tile's longest side. Across taps, values are gathered singly, and a full tile does not fit."""
    if _way_of(factors) == ACROSS_TAPS.value:
        return min(most, across_taps)
    return most


def column_blocks(factors: Factors, block: int) -> int:
    """Return how many blocks cover the right factor's columns."""
    _, _, columns = factors.sizes
    run = column_run(factors)
    return math.ceil(run / block) * (columns // max(run, 1))


def tile_side(size: int, most: int) -> int:
    """Return a tile's side for ``size`` values: a power of two, and at least the 16 that a product needs."""
    power_of_two = 1 << (size - 1).bit_length()
    return min(max(power_of_two, 16), most)


@triton.jit
def dot(a, b, total):
    """total + a @ b. Float32 is never TF32, since a norm that comes out too small under-clips."""
    if _INTERPRETED or a.dtype != b.dtype:  # The interpreter multiplies bfloat16's bits as integers.
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def load(x, example, token, length, column, BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr):
    """x[example, token:, column:], with zeros past the edges."""
    t = tl.arange(0, BLOCK_T)
    d = tl.arange(0, BLOCK_D)
    corner = tl.cast(example, tl.int64) * x[1] + tl.cast(token, tl.int64) * x[2]
    corner += tl.cast(column, tl.int64) * x[3]
    offsets = t.to(tl.int64)[:, None] * x[2] + d.to(tl.int64)[None, :] * x[3]
    mask = (t < length - token)[:, None] & (d < x[4] - column)[None, :]
    return tl.load(x[0] + corner + offsets, mask=mask, other=0.0)


@triton.jit
def load_block(
    x, taps_ptr, patch, example, token, length, block,
    WAY: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """A block of the columns of x, or of its patches, which are indexed where they lie."""
    if WAY == PLAIN:
        values = load(x, example, token, length, block * BLOCK_D, BLOCK_T, BLOCK_D)
    else:
        t = (token + tl.arange(0, BLOCK_T)).to(tl.int64)[:, None]
        inside = t < length
        if WAY == IN_ONE_TAP:
            in_tap = tl.cdiv(x[4], BLOCK_D)
            tap = block // in_tap
            channel = (block % in_tap * BLOCK_D + tl.arange(0, BLOCK_D))[None, :]
        else:
            column = (block * BLOCK_D + tl.arange(0, BLOCK_D))[None, :]
            tap = column // x[4]
            channel = column % x[4]
            inside = inside & (tap < patch)
        pixel = tl.load(taps_ptr + t * patch + tap, mask=inside, other=-1)
        offsets = tl.cast(example, tl.int64) * x[1] + pixel.to(tl.int64) * x[2] + channel.to(tl.int64) * x[3]
        values = tl.load(x[0] + offsets, mask=inside & (pixel >= 0) & (channel < x[4]), other=0.0)
    return values


@triton.jit
def columns_of(block, channels, columns, WAY: tl.constexpr, BLOCK_D: tl.constexpr):
    """Where the columns of load_block belong in the gradient, and which of them exist."""
    if WAY == IN_ONE_TAP:
        in_tap = tl.cdiv(channels, BLOCK_D)
        channel = block % in_tap * BLOCK_D + tl.arange(0, BLOCK_D)
        d = block // in_tap * channels + channel
        exists = channel < channels
    else:
        d = block * BLOCK_D + tl.arange(0, BLOCK_D)
        exists = d < columns
    return d, exists


@triton.jit
def tile_of(program, down, across):
    """A program's tile. The shorter side varies fastest, so programs that run together share their loads."""
    i = tl.where(across <= down, program // across, program % down)
    j = tl.where(across <= down, program % across, program // down)
    return i, j


@triton.jit
def pack_kernel(x, out_ptr, length, width, BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr):
    """out[b, t] = x[b, t] and then zeros, up to width."""
    program = tl.program_id(0)
    down = tl.cdiv(length, BLOCK_T)
    across = tl.cdiv(width, BLOCK_D)
    example = program // (down * across)
    token = program // across % down * BLOCK_T
    column = program % across * BLOCK_D
    t = token + tl.arange(0, BLOCK_T)
    d = column + tl.arange(0, BLOCK_D)
    tl.store(
        out_ptr + (example.to(tl.int64) * length + t[:, None]) * width + d[None, :],
        load(x, example, token, length, column, BLOCK_T, BLOCK_D),
        mask=(t < length)[:, None] & (d < width)[None, :],
    )


def pack(x: Tensor) -> Tensor:
    """Launch the kernel for ``reference.pack``."""
    size, length, columns = x.shape
    padding = -columns % ALIGNMENT
    width = columns + padding
    out = torch.empty(size, length, width, dtype=x.dtype, device=x.device)
    if out.numel():
        grid = (size * math.ceil(length / PACK["BLOCK_T"]) * math.ceil(width / PACK["BLOCK_D"]),)
        pack_kernel[grid](operand(x), out, length, width, **PACK)
    return out
