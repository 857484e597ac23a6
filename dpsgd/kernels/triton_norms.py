"""Triton kernels for the linear rule's norms. ``reference`` says what each one returns.

Products are IEEE float32, never TF32, because a norm that comes out too small under-clips. Each program
writes its own partial sum, so results do not depend on scheduling. The batch size is not an argument.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpsgd.kernels.reference import gram_block

GRAM_TILES = {"BLOCK_T": 32, "BLOCK_K": 64}
PRODUCT_TILES = {"BLOCK_P": 64, "BLOCK_D": 64, "BLOCK_T": 32}


@triton.jit
def _load(ptr, rows, row_stride, row_count, columns, column_stride, column_count):
    offsets = rows.to(tl.int64)[:, None] * row_stride + columns.to(tl.int64)[None, :] * column_stride
    mask = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    return tl.load(ptr + offsets, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _negated_gram(
    ptr, s, t, token_stride, length, stride, width, block, BLOCK_T: tl.constexpr, BLOCK_K: tl.constexpr
):
    """-x[s] @ x[t].T, added in the blocks that reference.gram_error assumes."""
    total = tl.zeros([BLOCK_T, BLOCK_T], tl.float32)
    for start in range(0, width, block):
        part = tl.zeros([BLOCK_T, BLOCK_T], tl.float32)
        for offset in range(0, block, BLOCK_K):
            k = start + offset + tl.arange(0, BLOCK_K)
            a = _load(ptr, s, token_stride, length, k, stride, width)
            b = _load(ptr, k, stride, width, t, token_stride, length)
            part = tl.dot(a, b, part, input_precision="ieee")
        total -= part  # The compiler may fold an addition into the product, making one long sum.
    return total


@triton.jit
def gram_norms_kernel(
    left_ptr, left_b, left_t, left_p, right_ptr, right_b, right_t, right_d, out_ptr,
    length, rows, columns, left_block, right_block, BLOCK_T: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """out[b, i, j] = sum of (L L^T) * (R R^T) over token tile (i, j), doubled if i < j and 0 if i > j."""
    program = tl.program_id(0).to(tl.int64)
    tiles = tl.cdiv(length, BLOCK_T)
    example, i, j = program // (tiles * tiles), program // tiles % tiles, program % tiles
    if i <= j:
        s, t = i * BLOCK_T + tl.arange(0, BLOCK_T), j * BLOCK_T + tl.arange(0, BLOCK_T)
        left = _negated_gram(
            left_ptr + example * left_b, s, t, left_t, length, left_p, rows, left_block, BLOCK_T, BLOCK_K
        )
        right = _negated_gram(
            right_ptr + example * right_b, s, t, right_t, length, right_d, columns, right_block,
            BLOCK_T, BLOCK_K,
        )  # fmt: skip
        tl.store(out_ptr + program, tl.sum(left * right) * tl.where(i == j, 1.0, 2.0))


@triton.jit
def tile_norms_kernel(
    left_ptr, left_b, left_t, left_p, right_ptr, right_b, right_t, right_d, grads_ptr, out_ptr,
    length, rows, columns, BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_T: tl.constexpr,
):  # fmt: skip
    """grads[b] = L^T R, and out[b, i, j] = the sum of squares of its tile (i, j)."""
    program = tl.program_id(0).to(tl.int64)
    down, across = tl.cdiv(rows, BLOCK_P), tl.cdiv(columns, BLOCK_D)
    example = program // (down * across)
    p = program // across % down * BLOCK_P + tl.arange(0, BLOCK_P)
    d = program % across * BLOCK_D + tl.arange(0, BLOCK_D)
    tile = tl.zeros([BLOCK_P, BLOCK_D], tl.float32)
    for start in range(0, length, BLOCK_T):
        t = start + tl.arange(0, BLOCK_T)
        left = _load(left_ptr + example * left_b, p, left_p, rows, t, left_t, length)
        right = _load(right_ptr + example * right_b, t, right_t, length, d, right_d, columns)
        tile = tl.dot(left, right, tile, input_precision="ieee")
    mask = (p < rows)[:, None] & (d < columns)[None, :]
    tl.store(grads_ptr + (example * rows + p[:, None]) * columns + d[None, :], tile, mask=mask)
    tl.store(out_ptr + program, tl.sum(tl.where(mask, tile * tile, 0.0)))


def gram_norms(left: Tensor, right: Tensor) -> Tensor:
    (size, length, rows), columns = left.shape, right.shape[2]
    partial = left.new_zeros(size, triton.cdiv(length, GRAM_TILES["BLOCK_T"]) ** 2, dtype=torch.float32)
    if partial.numel():
        with torch.cuda.device_of(left):
            gram_norms_kernel[(partial.numel(),)](
                left, *left.stride(), right, *right.stride(), partial,
                length, rows, columns, gram_block(rows), gram_block(columns), **GRAM_TILES,
            )  # fmt: skip
    return partial.sum(1)


def tile_norms(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    (size, length, rows), columns = left.shape, right.shape[2]
    tiles = triton.cdiv(rows, PRODUCT_TILES["BLOCK_P"]) * triton.cdiv(columns, PRODUCT_TILES["BLOCK_D"])
    grads = left.new_empty(size, rows, columns, dtype=torch.float32)
    partial = left.new_empty(size, tiles, dtype=torch.float32)
    if partial.numel():
        with torch.cuda.device_of(left):
            tile_norms_kernel[(partial.numel(),)](
                left, *left.stride(), right, *right.stride(), grads, partial,
                length, rows, columns, **PRODUCT_TILES,
            )  # fmt: skip
    return grads, partial.sum(1)
