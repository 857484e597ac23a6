"""Per-example gradients of one weight, held in whichever form is cheapest.

The first axis of every tensor is the example. A weight is seen as a matrix of P rows and D columns, and T
counts an example's tokens or output positions. Each record gives its norms, one example's gradient, and a
weighted sum, all from the same stored values.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from dpsgd import kernels
from dpsgd.clipping.precision import widen
from dpsgd.kernels.reference import gram_error, squared_norms

_TILE_VALUES = 1 << 20  # Of gradients that are formed for their norm alone.


class Norms(NamedTuple):
    squared: Tensor
    allowance: Tensor | None = None  # How far cancellation or underflow could have lowered ``squared``.


class Cost(NamedTuple):
    """For one example, beyond what ordinary training does."""

    method: str
    flops: int


def blank(tensor: Tensor, examples: Tensor) -> Tensor:
    """Selected away and not scaled, as 0 * NaN is NaN."""
    return tensor.index_fill(0, examples.to(tensor.device), 0)


def in_parameter_order(flat: Tensor, shape: torch.Size, last: int | None) -> Tensor:
    """(..., P * D) -> (..., *shape), where the weight's axis ``last`` was stored after all its others."""
    if last is None:
        return flat.reshape((*flat.shape[:-1], *shape))
    stored = flat.reshape(*flat.shape[:-1], *shape[:last], *shape[last + 1 :], shape[last])
    return stored.movedim(-1, last - len(shape))


def underflow_allowance(left: Tensor, right: Tensor, width: int) -> Tensor:
    """A tiny factor can vanish when squared, while its product with a huge one still matters.

    ``left`` and ``right`` are the (B, T) squared norms of the two factors' tokens.
    """
    return (left + right).sum(1).mul_(torch.finfo(left.dtype).tiny * width * left.shape[1])


def unsigned_size(left: Tensor, right: Tensor) -> Tensor:
    """The norm if no tokens cancelled. Rounding errors scale with this, however small the true norm."""
    return (left.sqrt() * right.sqrt()).sum(1)


@dataclass(frozen=True)
class Dense:
    """The gradients themselves: (B, P * D)."""

    grads: Tensor
    last: int | None = None  # See in_parameter_order.
    squared: Tensor | None = None  # Where the kernel that formed them took the norms too.

    @classmethod
    def of(cls, grads: Tensor) -> Dense:
        return cls(widen(grads if grads.dim() == 2 else grads.reshape(len(grads), -1)))

    def to(self, dtype: torch.dtype) -> Dense:
        return self if self.grads.dtype == dtype else Dense(self.grads.to(dtype), self.last)

    def transposed(self) -> Dense:
        return Dense(self.grads, last=0)

    def cheapest(self) -> Dense:
        return self

    def norms(self) -> Norms:
        return Norms(squared_norms(self.grads) if self.squared is None else self.squared)

    def dense(self, shape: torch.Size, examples: slice = slice(None)) -> Tensor:
        return in_parameter_order(self.grads[examples], shape, self.last)

    def without(self, examples: Tensor) -> Dense:
        return Dense(blank(self.grads, examples), self.last)

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        if self.last is not None:
            total += in_parameter_order(weights @ self.grads, total.shape, self.last)
        else:
            (total if total.dim() == 1 else total.view(-1)).addmv_(self.grads.T, weights)

    def cost(self) -> Cost:
        return Cost("kept", 4 * self.grads.shape[1])


@dataclass(frozen=True)
class Outer:
    """A sum of outer products, ``left[b].T @ right[b]``: (B, T, P) and (B, T, D)."""

    left: Tensor
    right: Tensor
    last: int | None = None

    def to(self, dtype: torch.dtype) -> Outer:
        if self.left.dtype == self.right.dtype == dtype:
            return self
        return replace(self, left=self.left.to(dtype), right=self.right.to(dtype))

    def transposed(self) -> Outer:
        return Outer(self.right, self.left)

    def cheapest(self) -> Outer | Dense:
        length, rows, columns = self._sizes
        # An output layer over a vocabulary is never copied for each example.
        vocabulary = rows * columns > 1 << 21 and max(rows, columns) > 8 * min(rows, columns)
        if vocabulary or not keeping_is_cheaper(length, rows, columns, self.left.device):
            return self
        if rows > columns and self.last is None:  # A product is quicker with its longer side last.
            grads, squared = kernels.tile_norms(self.right, self.left)
            return Dense(grads.flatten(1), 0, squared)
        grads, squared = kernels.tile_norms(self.left, self.right)
        return Dense(grads.flatten(1), self.last, squared)

    def norms(self) -> Norms:
        length, rows, columns = self._sizes
        left, right = squared_norms(self.left), squared_norms(self.right)
        underflow = underflow_allowance(left, right, rows + columns)
        if length == 1:
            return Norms(left.mul_(right).view(-1), underflow)
        size = unsigned_size(left, right)
        if self._by_tiles:
            # The tiles, and later the sum, each round every value at most T times.
            squared, error = self._tile_norms(), size * (length * torch.finfo(size.dtype).eps)
            return Norms(squared, underflow + error * (2 * squared.sqrt() + error))
        cancellation = gram_error(length, rows, columns, size.dtype) * size.square()
        return Norms(kernels.gram_norms(self.left, self.right), underflow + cancellation)

    def dense(self, shape: torch.Size, examples: slice = slice(None)) -> Tensor:
        grads = self.left[examples].mT @ self.right[examples]
        return in_parameter_order(grads.flatten(1), shape, self.last)

    def without(self, examples: Tensor) -> Outer:
        return replace(self, left=blank(self.left, examples), right=blank(self.right, examples))

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        left, right = self.left, self.right
        if left.shape[2] < right.shape[2]:
            left = left * weights.view(-1, 1, 1)
        else:
            right = right * weights.view(-1, 1, 1)
        left, right = left.flatten(0, 1).T, right.flatten(0, 1)
        if self.last is not None:
            total += in_parameter_order((left @ right).flatten(), total.shape, self.last)
        else:
            total.addmm_(left, right)

    def cost(self) -> Cost:
        length, rows, columns = self._sizes
        if self._by_tiles:
            return Cost("tiles", 2 * length * rows * columns)
        return Cost("product" if length == 1 else "Gram", 2 * length**2 * (rows + columns))

    @property
    def _sizes(self) -> tuple[int, int, int]:
        return self.left.shape[1], self.left.shape[2], self.right.shape[2]

    @property
    def _by_tiles(self) -> bool:
        length, rows, columns = self._sizes
        return not gram_is_cheaper(length, rows, columns)

    def _tile_norms(self) -> Tensor:
        """Forms the gradients a few rows at a time, and keeps none."""
        wide, narrow = sorted((self.left, self.right), key=lambda factor: -factor.shape[2])
        rows = max(min(_TILE_VALUES // (len(wide) * narrow.shape[2]), wide.shape[2] // 4), 64)
        return torch.stack([kernels.tile_norms(part, narrow)[1] for part in wide.split(rows, 2)]).sum(0)


def gram_is_cheaper(length: int, rows: int, columns: int) -> bool:
    """Than forming the gradient, in both arithmetic and memory."""
    return length == 1 or length * (rows + columns) < rows * columns


def keeping_is_cheaper(length: int, rows: int, columns: int, device: torch.device) -> bool:
    # A CPU stores and reads a value in the time of 16 multiplications, so there it is quicker to keep even
    # a gradient that is larger than its factors. The cap is for memory's sake.
    larger = min(max(length / 16, 1), 3) if device.type == "cpu" else 1
    return length > 1 and rows * columns <= larger * length * (rows + columns)


@dataclass(frozen=True)
class Rows:
    """Rows of an embedding table: ``values[b, t]`` belongs to row ``ids[b, t]``. (B, T) and (B, T, D)."""

    ids: Tensor
    values: Tensor

    def to(self, dtype: torch.dtype) -> Rows:
        return Rows(self.ids, self.values.to(dtype))

    def cheapest(self) -> Rows:
        """With the rows of equal id summed into one slot, and zeros in the rest. ``norms`` needs this."""
        ordered = self.ids.sort(dim=1).values
        slots = torch.searchsorted(ordered, self.ids)
        slots += torch.arange(len(slots), device=slots.device)[:, None] * slots.shape[1]
        values = self.values.flatten(0, 1)
        summed = values.new_zeros(values.shape).index_add_(0, slots.flatten(), values)
        return Rows(ordered, summed.view(self.values.shape))

    def norms(self) -> Norms:
        return Norms(squared_norms(self.values.flatten(1)))

    def dense(self, shape: torch.Size, examples: slice = slice(None)) -> Tensor:
        ids, values = self.ids[examples], self.values[examples]
        return values.new_zeros(len(ids), *shape).scatter_add_(1, ids[..., None].expand_as(values), values)

    def without(self, examples: Tensor) -> Rows:
        return Rows(self.ids, blank(self.values, examples))

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        total.index_add_(0, self.ids.flatten(), (self.values * weights.view(-1, 1, 1)).flatten(0, 1))

    def cost(self) -> Cost:
        return Cost("rows", 4 * self.values[0].numel())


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
        return Norms(table + linear + 2 * cross, error * scale + (0 if allowance is None else allowance))

    def dense(self, shape: torch.Size, examples: slice = slice(None)) -> Tensor:
        return self.rows.dense(shape, examples) + self.outer.dense(shape, examples)

    def without(self, examples: Tensor) -> Tied:
        return Tied(self.rows.without(examples), self.outer.without(examples))

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        self.rows.add_to(total, weights)
        self.outer.add_to(total, weights)

    def cost(self) -> Cost:
        rows, outer = self.rows.cost(), self.outer.cost()
        cross = 2 * self.rows.ids.shape[1] * self.outer.right[0].numel()
        return Cost(f"{rows.method} + {outer.method}", rows.flops + outer.flops + cross)


def tensors_of(record: object) -> list[Tensor]:
    if isinstance(record, Tied):
        return tensors_of(record.rows) + tensors_of(record.outer)
    return [value for value in vars(record).values() if isinstance(value, Tensor)]


def nbytes(record: object) -> int:
    return sum(tensor.nbytes for tensor in tensors_of(record))
