"""The Triton kernel for the per-example gradients of layer and RMS norms."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpsgd.kernels.triton_tiles import load, operand, tile_side

_CHUNK = 32  # Tokens for each program.
_TILE_VALUES = 4096


@triton.jit
def norm_gradients_kernel(
    x, grad, out_ptr, length, eps,
    CENTRED: tl.constexpr, CHUNK: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """out[b, chunk] = the sums of grad * normalised(x) and of grad, over a chunk of tokens.

    A tile holds whole rows, so the statistics cost no traffic and need not be saved.
    """
    program = tl.program_id(0)
    example = program // tl.cdiv(length, CHUNK)
    first = program % tl.cdiv(length, CHUNK) * CHUNK
    width = x[4]
    d = tl.arange(0, BLOCK_D)
    scale = tl.zeros([BLOCK_T, BLOCK_D], tl.float32)
    bias = tl.zeros([BLOCK_T, BLOCK_D], tl.float32)
    for token in range(first, tl.minimum(first + CHUNK, length), BLOCK_T):
        values = load(x, example, token, length, 0, BLOCK_T, BLOCK_D).to(tl.float32)
        g = load(grad, example, token, length, 0, BLOCK_T, BLOCK_D).to(tl.float32)
        if CENTRED:
            values = tl.where((d < width)[None, :], values - (tl.sum(values, 1) / width)[:, None], 0.0)
        inverse = 1 / tl.sqrt_rn(tl.sum(values * values, 1) / width + eps)
        inverse = tl.where(token + tl.arange(0, BLOCK_T) < length, inverse, 0.0)  # eps may be 0.
        scale += g * (values * inverse[:, None])
        bias += g
    out_ptr += program.to(tl.int64) * 2 * width
    tl.store(out_ptr + d, tl.sum(scale, 0), mask=d < width)
    tl.store(out_ptr + width + d, tl.sum(bias, 0), mask=d < width)


def norm_gradients(x: Tensor, grad: Tensor, eps: float, centred: bool) -> tuple[Tensor, ...]:
    """Launch the kernel for ``reference.norm_gradients``."""
    size, length, width = x.shape
    columns = tile_side(width, 1 << 30)  # Whole rows, however wide.
    tokens = min(max(_TILE_VALUES // columns, 1), _CHUNK)
    chunks = math.ceil(length / _CHUNK)
    partial = x.new_empty(size, chunks, 2, width, dtype=torch.float32)
    if partial.numel():
        norm_gradients_kernel[(size * chunks,)](
            operand(x), operand(grad), partial, length, float(eps),
            CENTRED=centred, CHUNK=_CHUNK, BLOCK_T=tokens, BLOCK_D=columns, num_warps=8,
        )  # fmt: skip
    sums = partial[:, 0] if chunks == 1 else partial.sum(1)
    return sums.unbind(1)
