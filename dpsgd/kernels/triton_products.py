"""Triton kernels for linear maps and convolutions. ``reference`` says what each one returns.

Each program writes its own partial sum, so results do not depend on scheduling. Nothing is specialised on
the batch size.
"""

import math
from functools import cache, lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpsgd.kernels.operands import Factors, kept_dtype
from dpsgd.kernels.rounding import TRUNCATION, Norms, dot_roundings, gram_block
from dpsgd.kernels.triton_tiles import (
    PLAIN,
    column_blocks,
    column_run,
    columns_of,
    dot,
    load,
    load_block,
    operands,
    patches_of,
    side_limit,
    tile_of,
    tile_side,
)


class Tiling(NamedTuple):
    """The largest tile, and how many values of the summed axis are loaded at a time."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# By the size of a value in bytes. Each fits the 99 KiB of shared memory that every card since sm_80 has.
GRAM = {2: Tiling(128, 128, 64, 8, 3), 4: Tiling(64, 64, 32, 4, 3)}
TILES = {2: Tiling(128, 128, 64, 4, 3), 4: Tiling(64, 64, 32, 4, 3)}
SUM = {2: Tiling(128, 128, 64, 8, 3), 4: Tiling(64, 64, 32, 4, 3)}
FOLD = {"BLOCK": 1024}

_FLOAT32 = torch.finfo(torch.float32)
_SPLIT_TOKENS = 900  # An estimate, in tokens, of the time to write a partial sum and read it back.
_MOST_SPLITS = 32


def _launch_options(tiling: Tiling, values: int, factors: Factors) -> dict[str, int]:
    """Return the options for a tile of so many values. Loads through the taps get half of the stages."""
    stages = tiling.stages if factors.taps is None else 2 * tiling.stages - 1
    return {"num_warps": tiling.warps if values > 64 * 64 else 4, "num_stages": stages}


@triton.jit
def _negated_gram(
    x, taps_ptr, patch, example, s, t, length, blocks,
    DIAGONAL: tl.constexpr, WAY: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """-x[s:] @ x[t:].T over blocks[0] blocks, added blocks[1] at a time as dot_roundings assumes."""
    BLOCK_T: tl.constexpr = TILE[0]
    BLOCK_D: tl.constexpr = TILE[1]
    STAGES: tl.constexpr = TILE[2]
    total = tl.zeros([BLOCK_T, BLOCK_T], tl.float32)
    part = tl.zeros([BLOCK_T, BLOCK_T], tl.float32)
    for block in tl.range(blocks[0], num_stages=STAGES if WAY == PLAIN else 2 * STAGES - 1):
        a = load_block(x, taps_ptr, patch, example, s, length, block, WAY, BLOCK_T, BLOCK_D)
        b = (
            a
            if DIAGONAL
            else load_block(x, taps_ptr, patch, example, t, length, block, WAY, BLOCK_T, BLOCK_D)
        )
        part = dot(a, tl.trans(b), part)
        if (block + 1) % blocks[1] == 0:
            total -= part  # The compiler may fold an addition into the product, making one long sum.
            part = tl.zeros([BLOCK_T, BLOCK_T], tl.float32)
    return total - part


@triton.jit
def gram_kernel(
    left, right, taps_ptr, patch, out_ptr, length, left_blocks, right_blocks, error, underflow,
    WAY: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """out[b, i, j] = the sum of (L L^T) * (R R^T) over token tile (i, j) and its mirror, and an allowance.

    The allowance is shared among the diagonal tiles by Cauchy-Schwarz: (sum s_i)^2 <= T sum s_i^2 / T_i.
    """
    BLOCK_T: tl.constexpr = TILE[0]
    program = tl.program_id(0)
    tiles = tl.cdiv(length, BLOCK_T)
    example = program // (tiles * tiles)
    s = program // tiles % tiles * BLOCK_T
    t = program % tiles * BLOCK_T
    squared = 0.0
    allowance = 0.0
    if s == t:
        a = _negated_gram(left, None, 1, example, s, t, length, left_blocks, True, PLAIN, TILE)
        b = _negated_gram(right, taps_ptr, patch, example, s, t, length, right_blocks, True, WAY, TILE)
        squared = tl.sum(a * b)
        diagonal = tl.arange(0, BLOCK_T)[:, None] == tl.arange(0, BLOCK_T)[None, :]
        a_tokens = -tl.sum(tl.where(diagonal, a, 0.0), 1)
        b_tokens = -tl.sum(tl.where(diagonal, b, 0.0), 1)
        size = tl.sum(tl.sqrt_rn(a_tokens) * tl.sqrt_rn(b_tokens))
        allowance = size * size * (error * length / tl.minimum(length - s, BLOCK_T))
        allowance += underflow * tl.sum(a_tokens + b_tokens)
    elif s < t:
        a = _negated_gram(left, None, 1, example, s, t, length, left_blocks, False, PLAIN, TILE)
        b = _negated_gram(right, taps_ptr, patch, example, s, t, length, right_blocks, False, WAY, TILE)
        squared = 2 * tl.sum(a * b)
    tl.store(out_ptr + 2 * program.to(tl.int64), squared)
    tl.store(out_ptr + 2 * program.to(tl.int64) + 1, allowance)


def gram_norms(factors: Factors) -> Norms:
    """Launch the kernel for ``reference.gram_norms``."""
    length, rows, columns = factors.sizes
    left = factors.left
    patches = patches_of(factors)
    tiling = GRAM[left.itemsize]
    depth = tiling.depth
    tokens = tile_side(length, side_limit(factors, tiling.rows, across_taps=32))
    tiles = math.ceil(length / tokens) ** 2
    options = _launch_options(tiling, tokens**2, factors)

    # The factors' widths, padded to whole blocks.
    left_width = math.ceil(rows / depth) * depth
    right_width = column_blocks(factors, depth) * depth
    per_term = TRUNCATION if left.itemsize == 2 else 1
    roundings = dot_roundings(left_width, per_term) + dot_roundings(right_width, per_term)
    roundings += tokens**2 // (32 * options["num_warps"]) + 2 * math.isqrt(tiles) + 32  # The last sums.
    error = roundings * _FLOAT32.eps / 2
    underflow = _FLOAT32.tiny * (rows + columns) * length

    partial = torch.empty(len(left), tiles, 2, dtype=torch.float32, device=left.device)
    if partial.numel():
        gram_kernel[(len(left) * tiles,)](
            *operands(factors), patches.taps, patches.size, partial, length,
            _gram_blocks(left_width, depth), _gram_blocks(right_width, depth), error, underflow,
            WAY=patches.way, TILE=(tokens, depth, tiling.stages), **options,
        )  # fmt: skip
    sums = partial[:, 0] if tiles == 1 else partial.sum(1)
    squared, allowance = sums.unbind(1)
    return Norms(squared, allowance)


def _gram_blocks(width: int, depth: int) -> tuple[int, int]:
    """Return how many blocks of ``depth`` cover ``width``, and how many of them are added in sequence."""
    return width // depth, gram_block(width) // depth


@triton.jit
def tile_kernel(
    left, right, taps_ptr, patch, grads_ptr, out_ptr, length, rows, columns, across,
    WAY: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_T: tl.constexpr,
):  # fmt: skip
    """out[b, tile] = the sum of squares of that tile of L^T R, as stored in grads[b] if that is given."""
    program = tl.program_id(0)
    down = tl.cdiv(rows, BLOCK_P)
    example = program // (down * across)
    i, j = tile_of(program % (down * across), down, across)
    tile = tl.zeros([BLOCK_P, BLOCK_D], tl.float32)
    for token in range(0, length, BLOCK_T):
        a = load(left, example, token, length, i * BLOCK_P, BLOCK_T, BLOCK_P)
        b = load_block(right, taps_ptr, patch, example, token, length, j, WAY, BLOCK_T, BLOCK_D)
        tile = dot(tl.trans(a), b, tile)
    if grads_ptr is not None:
        p = i * BLOCK_P + tl.arange(0, BLOCK_P)
        d, exists = columns_of(j, right[4], columns, WAY, BLOCK_D)
        kept = tile.to(grads_ptr.dtype.element_ty)
        offsets = (example.to(tl.int64) * rows + p[:, None]) * columns + d[None, :]
        tl.store(grads_ptr + offsets, kept, mask=(p < rows)[:, None] & exists[None, :])
        tile = kept.to(tl.float32)
    tl.store(out_ptr + program, tl.sum(tile * tile))


def _tiles(factors: Factors, tiling: Tiling) -> tuple[int, int, dict[str, int]]:
    """Return how many tiles cover the gradient, down and across, and the options for them."""
    length, rows, _ = factors.sizes
    height = tile_side(rows, tiling.rows)
    width = tile_side(column_run(factors), side_limit(factors, tiling.columns, across_taps=64))
    down = math.ceil(rows / height)
    across = column_blocks(factors, width)
    options = dict(BLOCK_P=height, BLOCK_D=width, BLOCK_T=tile_side(length, tiling.depth))
    options |= _launch_options(tiling, height * width, factors)
    return down, across, options


def tile_norms(factors: Factors, grads: Tensor | None = None) -> Tensor:
    """Launch the kernel for ``reference.tile_norms``. It stores the gradients too, if given ``grads``."""
    left = factors.left
    patches = patches_of(factors)
    down, across, options = _tiles(factors, TILES[left.itemsize])
    partial = torch.empty(len(left), down * across, dtype=torch.float32, device=left.device)
    if partial.numel():
        tile_kernel[(partial.numel(),)](
            *operands(factors), patches.taps, patches.size, grads, partial, *factors.sizes, across,
            WAY=patches.way, **options,
        )  # fmt: skip
    return partial.sum(1)


def kept_norms(factors: Factors) -> tuple[Tensor, Tensor]:
    """Launch the kernel for ``reference.kept_norms``."""
    left = factors.left
    _, rows, columns = factors.sizes
    grads = left.new_empty(len(left), rows, columns, dtype=kept_dtype(left.dtype))
    return grads, tile_norms(factors, grads)


@triton.jit(do_not_specialize=["size", "share"], do_not_specialize_on_alignment=["weights_ptr"])
def sum_kernel(
    left, right, taps_ptr, patch, weights_ptr, out_ptr, size, share, length, rows, columns, across,
    WAY: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_T: tl.constexpr,
):  # fmt: skip
    """out[k] = the sum of weights[b] * L[b]^T R[b] over the k-th share of the examples.

    An example is scaled in float32, after its product. Scaling a factor would round it to 16 bits, and
    where tokens cancel, that error can be far larger than the norm that was measured.
    """
    program = tl.program_id(0)
    down = tl.cdiv(rows, BLOCK_P)
    split = program // (down * across)
    i, j = tile_of(program % (down * across), down, across)
    total = tl.zeros([BLOCK_P, BLOCK_D], tl.float32)
    part = tl.zeros([BLOCK_P, BLOCK_D], tl.float32)
    example = split * share
    step = 0
    steps = tl.cdiv(length, BLOCK_T)
    # One loop, so that the loads run ahead from each example into the next.
    for _ in range(tl.minimum(share, size - example) * steps):
        weight = tl.load(weights_ptr + example)
        a = load(left, example, step * BLOCK_T, length, i * BLOCK_P, BLOCK_T, BLOCK_P)
        b = load_block(right, taps_ptr, patch, example, step * BLOCK_T, length, j, WAY, BLOCK_T, BLOCK_D)
        part = dot(tl.trans(a), b, part)
        last = step == steps - 1
        if last:
            if weight != 0:
                total += weight * part
            part = tl.zeros([BLOCK_P, BLOCK_D], tl.float32)
        example += tl.where(last, 1, 0)
        step = tl.where(last, 0, step + 1)
    p = i * BLOCK_P + tl.arange(0, BLOCK_P)
    d, exists = columns_of(j, right[4], columns, WAY, BLOCK_D)
    offsets = (split.to(tl.int64) * rows + p[:, None]) * columns + d[None, :]
    tl.store(out_ptr + offsets, total, mask=(p < rows)[:, None] & exists[None, :])


@triton.jit(do_not_specialize=["splits"])
def fold_kernel(total_ptr, partial_ptr, splits, size, BLOCK: tl.constexpr):
    """total += partial.sum(0)."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(total_ptr + offsets, mask=offsets < size)
    for split in range(splits):
        total += tl.load(partial_ptr + tl.cast(split, tl.int64) * size + offsets, mask=offsets < size)
    tl.store(total_ptr + offsets, total, mask=offsets < size)


def add_products_(total: Tensor, factors: Factors, weights: Tensor) -> Tensor:
    """Launch the kernels for ``reference.add_products_``."""
    size = len(weights)
    length, rows, columns = factors.sizes
    patches = patches_of(factors)
    down, across, options = _tiles(factors, SUM[factors.left.itemsize])
    if size and total.numel():
        share = _examples_per_program(size, length, down * across, _processors(total.device))
        partial = total.new_empty(math.ceil(size / share), total.numel())
        sum_kernel[(len(partial) * down * across,)](
            *operands(factors), patches.taps, patches.size, weights.contiguous(), partial,
            size, share, length, rows, columns, across, WAY=patches.way, **options,
        )  # fmt: skip
        grid = (math.ceil(total.numel() / FOLD["BLOCK"]),)
        fold_kernel[grid](total, partial, len(partial), total.numel(), **FOLD)
    return total


@lru_cache(maxsize=4096)
def _examples_per_program(size: int, length: int, tiles: int, processors: int) -> int:
    """Return the fastest share of the examples. A weight's tiles alone seldom fill a card in whole waves."""

    def estimated_time(share: int) -> int:
        programs = tiles * math.ceil(size / share)
        waves = math.ceil(programs / processors)
        return waves * (share * max(length, 16) + _SPLIT_TOKENS)

    # A large weight's partial sums would be large.
    most_splits = _MOST_SPLITS if tiles < 4 * processors else 1
    shares = [math.ceil(size / splits) for splits in range(1, most_splits + 1)]
    return min(shares, key=estimated_time)


@cache
def _processors(device: torch.device) -> int:
    if device.type != "cuda":
        return 8  # In the interpreter, any number will do.
    return torch.cuda.get_device_properties(device).multi_processor_count
