"""Per-example gradients of one parameter, held in whichever form is cheapest.

The first axis of every tensor is the example. A parameter is seen as a matrix of P rows and D columns, and
T counts an example's tokens or output positions. Each record gives its norms, one example's gradient, and a
weighted sum, all from the same stored values.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dpsgd import kernels
from dpsgd.kernels.reference import gram_error, squared_norms

_PATCH_BYTES = 4 << 20  # On a CPU, patches are made and used in blocks that stay in cache.


def widen(tensor: Tensor) -> Tensor:
    """In float32 at least."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


class Norms(NamedTuple):
    squared: Tensor
    allowance: Tensor | float  # How far cancellation or underflow could have lowered ``squared``.


def _blank(tensor: Tensor, examples: Tensor) -> Tensor:
    """Selected away and not scaled, as 0 * NaN is NaN."""
    return tensor.index_fill(0, examples.to(tensor.device), 0)


def _in_parameter_order(flat: Tensor, shape: torch.Size, channels_last: bool) -> Tensor:
    """(..., P * D) -> (..., *shape). Patches put the input channel last, where the weight has it second."""
    if channels_last:
        return flat.reshape(*flat.shape[:-1], shape[0], *shape[2:], shape[1]).movedim(-1, -3)
    return flat.reshape((*flat.shape[:-1], *shape))


@dataclass(frozen=True)
class Dense:
    """The gradients themselves: (B, P * D)."""

    grads: Tensor
    channels_last: bool = False
    squared: Tensor | None = None  # Where the kernel that formed them took the norms too.

    @classmethod
    def of(cls, grads: Tensor) -> Dense:
        return cls(widen(grads).reshape(len(grads), -1))

    def norms(self) -> Norms:
        return Norms(squared_norms(self.grads) if self.squared is None else self.squared, 0.0)

    def dense(self, shape: torch.Size, examples: slice = slice(None)) -> Tensor:
        return _in_parameter_order(self.grads[examples], shape, self.channels_last)

    def without(self, examples: Tensor) -> Dense:
        return Dense(_blank(self.grads, examples), self.channels_last)

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        total += _in_parameter_order(weights @ self.grads, total.shape, self.channels_last)


@dataclass(frozen=True)
class Outer:
    """A sum of outer products, ``left[b].T @ right[b]``: (B, T, P) and (B, T, D)."""

    left: Tensor
    right: Tensor
    channels_last: bool = False

    def norms(self) -> Norms:
        (_, length, rows), columns = self.left.shape, self.right.shape[2]
        left, right = squared_norms(self.left), squared_norms(self.right)
        # A tiny factor can underflow when squared, while its product with a huge one still matters.
        underflow = torch.finfo(left.dtype).tiny * (rows + columns) * length * (left + right).sum(1)
        if length == 1:
            return Norms((left * right)[:, 0], underflow)
        # Tokens can cancel, leaving a norm far below the terms whose rounding errors it inherits.
        scale = (left.sqrt() * right.sqrt()).sum(1).square()
        cancellation = gram_error(length, rows, columns, left.dtype) * scale
        return Norms(kernels.gram_norms(self.left, self.right), underflow + cancellation)

    def dense(self, shape: torch.Size, examples: slice = slice(None)) -> Tensor:
        grads = self.left[examples].mT @ self.right[examples]
        return _in_parameter_order(grads.flatten(1), shape, self.channels_last)

    def without(self, examples: Tensor) -> Outer:
        return replace(self, left=_blank(self.left, examples), right=_blank(self.right, examples))

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        left, right = self.left, self.right
        if left.shape[2] < right.shape[2]:
            left = left * weights[:, None, None]
        else:
            right = right * weights[:, None, None]
        left, right = left.flatten(0, 1).T, right.flatten(0, 1)
        if self.channels_last:
            total += _in_parameter_order((left @ right).flatten(), total.shape, True)
        else:
            total.addmm_(left, right)

    def cheapest(self) -> Outer | Dense:
        if _gram_is_cheaper(self.left.shape[1], self.left.shape[2], self.right.shape[2]):
            return self
        grads, squared = kernels.tile_norms(self.left, self.right)
        return Dense(grads.flatten(1), self.channels_last, squared)


def _gram_is_cheaper(length: int, rows: int, columns: int) -> bool:
    return length == 1 or length * (rows + columns) < rows * columns


@dataclass(frozen=True)
class Rows:
    """Rows of an embedding table: ``values[b, t]`` belongs to row ``ids[b, t]``. (B, T) and (B, T, D)."""

    ids: Tensor
    values: Tensor

    def merged(self) -> Rows:
        """With the rows of equal id summed into one slot, and zeros in the rest. ``norms`` needs this."""
        ordered = self.ids.sort(dim=1).values
        slots = torch.searchsorted(ordered, self.ids)
        slots += torch.arange(len(slots), device=slots.device)[:, None] * slots.shape[1]
        values = self.values.flatten(0, 1)
        summed = values.new_zeros(values.shape).index_add_(0, slots.flatten(), values)
        return Rows(ordered, summed.view(self.values.shape))

    def norms(self) -> Norms:
        return Norms(squared_norms(self.values.flatten(1)), 0.0)

    def dense(self, shape: torch.Size, examples: slice = slice(None)) -> Tensor:
        ids, values = self.ids[examples], self.values[examples]
        return values.new_zeros(len(ids), *shape).scatter_add_(1, ids[..., None].expand_as(values), values)

    def without(self, examples: Tensor) -> Rows:
        return Rows(self.ids, _blank(self.values, examples))

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        total.index_add_(0, self.ids.flatten(), (self.values * weights[:, None, None]).flatten(0, 1))


@dataclass(frozen=True)
class Tied:
    """A table that is used both as an embedding and as a linear map."""

    rows: Rows
    outer: Outer

    def norms(self) -> Norms:
        (table, _), (linear, allowance) = self.rows.norms(), self.outer.norms()
        left, right, values = self.outer.left, self.outer.right, self.rows.values
        picked = left.gather(2, self.rows.ids[:, None].expand(-1, left.shape[1], -1))
        cross = (picked * (right @ values.mT)).sum((1, 2))
        # The cross term can cancel the other two. This bounds its terms without their signs.
        unsigned = (
            picked.abs() * squared_norms(right).sqrt()[..., None] * squared_norms(values).sqrt()[:, None]
        )
        scale = table + linear.abs() + 2 * unsigned.sum((1, 2))
        error = (right.shape[2] + 64) * torch.finfo(right.dtype).eps
        return Norms(table + linear + 2 * cross, allowance + error * scale)

    def dense(self, shape: torch.Size, examples: slice = slice(None)) -> Tensor:
        return self.rows.dense(shape, examples) + self.outer.dense(shape, examples)

    def without(self, examples: Tensor) -> Tied:
        return Tied(self.rows.without(examples), self.outer.without(examples))

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        self.rows.add_to(total, weights)
        self.outer.add_to(total, weights)


@dataclass(frozen=True)
class Patches:
    """A convolution, not yet unfolded: inputs (B, N, C, H, W) and output gradients (B, N, P, H', W')."""

    inputs: Tensor
    grads: Tensor
    kernel: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, ...]  # In the order of F.pad.
    dilation: tuple[int, int]
    groups: int

    def unfolded(self, dtype: torch.dtype) -> Outer | Dense:
        size, images, rows, height, width = self.grads.shape
        length, columns = images * height * width, math.prod(self.kernel) * self.inputs.shape[2]
        if self.groups == 1 and _gram_is_cheaper(length, rows, columns):
            return Outer(*self._factors(slice(None), dtype), channels_last=True)
        grads = self.grads.new_empty(size, rows * columns // self.groups, dtype=dtype)
        block = max(_PATCH_BYTES // (length * columns * dtype.itemsize), 1) if grads.is_cpu else size
        for start in range(0, size, block):
            left, right = self._factors(slice(start, start + block), dtype)
            torch.bmm(left.mT, right, out=grads[start : start + block].view(len(left), left.shape[2], -1))
        return Dense(grads, channels_last=True)

    def _factors(self, examples: slice, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """(B * groups, T, P / groups) and (B * groups, T, D)."""
        x, grads = self.inputs[examples].to(dtype), self.grads[examples].to(dtype)
        # With channels last, each patch is copied in long runs.
        x = x.movedim(2, -1)
        x = (F.pad(x, (0, 0, *self.padding)) if any(self.padding) else x).contiguous()
        for axis, k, stride, dilation in zip((2, 3), self.kernel, self.stride, self.dilation, strict=True):
            x = x.unfold(axis, dilation * (k - 1) + 1, stride)[..., ::dilation]
        x = x.unflatten(4, (self.groups, -1)).permute(0, 4, 1, 2, 3, 6, 7, 5)
        grads = grads.unflatten(2, (self.groups, -1)).permute(0, 2, 1, 4, 5, 3)
        return grads.flatten(2, 4).flatten(0, 1), x.reshape(len(x) * self.groups, math.prod(x.shape[2:5]), -1)


Use = Dense | Outer | Rows | Patches
Record = Dense | Outer | Rows | Tied


def merge(uses: Sequence[Use], shape: torch.Size, dtype: torch.dtype) -> Record:
    """One record for all the uses of a parameter: the norm of a sum is not the sum of the norms."""
    parts = [use.unfolded(dtype) if isinstance(use, Patches) else use for use in uses]
    records: list[Record] = [
        replace(part, grads=part.grads.to(dtype)) for part in parts if isinstance(part, Dense)
    ]
    outer = rows = None
    # Several uses of one kind are one use with more tokens.
    if outers := [part for part in parts if isinstance(part, Outer)]:
        left, right = _joined([o.left for o in outers]), _joined([o.right for o in outers])
        records.append(outer := Outer(left.to(dtype), right.to(dtype), outers[0].channels_last).cheapest())
    if lookups := [part for part in parts if isinstance(part, Rows)]:
        ids, values = _joined([r.ids for r in lookups]), _joined([r.values for r in lookups])
        records.append(rows := Rows(ids, values.to(dtype)).merged())
    if len(records) == 1:
        return records[0]
    if len(records) == 2 and rows is not None and isinstance(outer, Outer):
        return Tied(rows, outer)
    return Dense.of(sum((record.dense(shape) for record in records[1:]), records[0].dense(shape)))


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim=1)


def nbytes(record: Record) -> int:
    if isinstance(record, Tied):
        return nbytes(record.rows) + nbytes(record.outer)
    return sum(value.nbytes for value in vars(record).values() if isinstance(value, Tensor))
