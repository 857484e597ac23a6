"""Loading and multiplying tiles of :class:`Factors`, for the other kernels.

An operand is the tuple (pointer, example stride, token stride, column stride, columns that may be read).
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpsgd.kernels.operands import ALIGNMENT, Factors

# How a block of the right factor's columns is found.
PLAIN, IN_ONE_TAP, ACROSS_TAPS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_FEW_CHANNELS = 32
PACK = {"BLOCK_T": 64, "BLOCK_D": 64}


def operand(x: Tensor, zeros: int = 0) -> tuple[Tensor, int, int, int, int]:
    return x, *x.stride(), x.shape[2] + zeros  # type: ignore[return-value]


def patches(factors: Factors) -> tuple[Tensor | None, int, int]:
    """The table of taps, how many a patch has, and the way to load them."""
    if factors.taps is None:
        return None, 1, PLAIN.value
    way = ACROSS_TAPS if factors.right.shape[2] < _FEW_CHANNELS else IN_ONE_TAP
    return factors.taps, factors.taps.shape[1], way.value


def run_of(factors: Factors) -> int:
    """The most columns of the right factor that one block can use."""
    return factors.right.shape[2] if patches(factors)[2] == IN_ONE_TAP.value else factors.sizes[2]


def most_of(factors: Factors, most: int, *, across_taps: int) -> int:
    """A patch across taps is gathered a value at a time, and a full tile of those does not fit."""
    return min(most, across_taps) if patches(factors)[2] == ACROSS_TAPS.value else most


def blocks_of(factors: Factors, block: int) -> int:
    """How many blocks cover the right factor's columns."""
    run = run_of(factors)
    return math.ceil(run / block) * (factors.sizes[2] // max(run, 1))


def fitted(size: int, most: int) -> int:
    """A tile's side: a power of two, and at least the 16 that a product needs."""
    return min(max(1 << (size - 1).bit_length(), 16), most)


@triton.jit
def dot(a, b, total):
    """total + a @ b. Float32 is never TF32, since a norm that comes out too small under-clips."""
    if _INTERPRETED or a.dtype != b.dtype:  # The interpreter multiplies bfloat16's bits as integers.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def load(x, example, token, length, column, BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr):
    """x[example, token:, column:], with zeros past the edges."""
    t, d = tl.arange(0, BLOCK_T), tl.arange(0, BLOCK_D)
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
            tap, channel = block // in_tap, (block % in_tap * BLOCK_D + tl.arange(0, BLOCK_D))[None, :]
        else:
            column = (block * BLOCK_D + tl.arange(0, BLOCK_D))[None, :]
            tap, channel = column // x[4], column % x[4]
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
        d, exists = block // in_tap * channels + channel, channel < channels
    else:
        d = block * BLOCK_D + tl.arange(0, BLOCK_D)
        exists = d < columns
    return d, exists


@triton.jit
def tile_of(program, down, across):
    """The shorter side varies fastest, so that programs that run together share their loads."""
    i = tl.where(across <= down, program // across, program % down)
    return i, tl.where(across <= down, program % across, program // down)


@triton.jit
def pack_kernel(x, out_ptr, length, width, BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr):
    """out[b, t] = x[b, t] and then zeros, up to width."""
    program = tl.program_id(0)
    down, across = tl.cdiv(length, BLOCK_T), tl.cdiv(width, BLOCK_D)
    example, token = program // (down * across), program // across % down * BLOCK_T
    column = program % across * BLOCK_D
    t, d = token + tl.arange(0, BLOCK_T), column + tl.arange(0, BLOCK_D)
    tl.store(
        out_ptr + (example.to(tl.int64) * length + t[:, None]) * width + d[None, :],
        load(x, example, token, length, column, BLOCK_T, BLOCK_D),
        mask=(t < length)[:, None] & (d < width)[None, :],
    )


def pack(x: Tensor) -> Tensor:
    size, length, columns = x.shape
    width = columns + -columns % ALIGNMENT
    out = torch.empty(size, length, width, dtype=x.dtype, device=x.device)
    if out.numel():
        grid = (size * math.ceil(length / PACK["BLOCK_T"]) * math.ceil(width / PACK["BLOCK_D"]),)
        pack_kernel[grid](operand(x), out, length, width, **PACK)
    return out
