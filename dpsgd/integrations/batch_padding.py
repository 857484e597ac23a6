"""Padding a unit's collated batch by its own length, so that units of many lengths come in a few shapes.

A collator pads to the longest row, and so does not pad a row that is alone. How it would pad is found by
giving it two made-up rows. That padding is then used only if it leaves a made-up row's loss as it was.

Privacy:
    A batch's padded length follows from its own length and from the model's sizes. Whether it is padded
    follows from the layout of its own first row, by trials that see no private value and no trained weight.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accountants.global_rngs import seeded_python_rngs
from dpsgd.clipping.made_up import made_up_weights
from dpsgd.clipping.module_snapshot import Snapshot
from dpsgd.data.buckets import Buckets, buckets_for
from dpsgd.data.containers import Skeleton, mapped
from dpsgd.integrations.made_up_rows import Layout, layout_of, made_up_row
from dpsgd.sharded_modules import sharded_modules
from dpsgd.torch_internals import without_interception

Collate = Callable[[Any], Any]

_SHORT = 5  # The lengths of the made-up rows.
_LONG = 12
_VARIANTS = 8  # Of made-up rows. A collator that masks tokens at random may leave one with no label.
_TOLERANCE = 1e-4  # How far, as a share, padding may move the loss by rounding.
_TOLERANCE_IN_16_BITS = 2e-2


class FieldPadding(NamedTuple):
    """How one tensor of a batch is padded."""

    axis: int
    fill: float
    on_the_left: bool = False

    def padded(self, tensor: Tensor, length: int) -> Tensor:
        missing = length - tensor.shape[self.axis]
        if not missing:
            return tensor
        later_axes = (0, 0) * (tensor.dim() - self.axis - 1)
        this_axis = (missing, 0) if self.on_the_left else (0, missing)
        return F.pad(tensor, later_axes + this_axis, value=self.fill)


# By each tensor's path in the batch, such as "batch['labels']".
Recipe = Mapping[str, FieldPadding]


def padded_to_buckets(batch: Any, recipe: Recipe, buckets: Buckets) -> Any:
    """Return ``batch`` with each tensor in ``recipe`` padded to its bucket."""
    lengths = []

    def noted(length: int) -> int:
        lengths.append(length)
        return length

    padded(batch, recipe, noted)
    least = buckets.least_length(lengths)
    return padded(batch, recipe, lambda length: buckets.round_up(max(length, least)))


def padded(batch: Any, recipe: Recipe, length_for: Callable[[int], int]) -> Any:
    """Return ``batch`` with each tensor in ``recipe`` padded to ``length_for`` its own length."""

    def pad(path: str, value: Any) -> Any:
        field = recipe.get(path)
        if field is None or not isinstance(value, Tensor):
            return value
        return field.padded(value, length_for(value.shape[field.axis]))

    return mapped(batch, pad, "batch", objects=True) if recipe else batch


class PaddingCollator:
    """Collates as ``collate_fn`` does, and then pads as it would have, where the loss ignores that.

    Args:
        loss_fn: The model's loss on a collated batch.
        mixed_precision: Whether the loss computes in 16 bits, though the weights may have more.
        mask: The key of a mask without which a batch is not padded.
    """

    def __init__(
        self,
        collate_fn: Collate,
        model: nn.Module,
        loss_fn: Callable[[Any], Tensor],
        *,
        mixed_precision: bool,
        mask: str | None = None,
    ) -> None:
        self._collate_fn = collate_fn
        self._model = model
        self._loss_fn = loss_fn
        self._is_sharded = bool(sharded_modules(model))
        in_16_bits = mixed_precision or any(parameter.itemsize == 2 for parameter in model.parameters())
        self._tolerance = _TOLERANCE_IN_16_BITS if in_16_bits else _TOLERANCE
        self._buckets = buckets_for(model)
        self._mask = mask
        self._recipes: dict[Layout, Recipe] = {}

    def __call__(self, rows: Any) -> Any:
        if not isinstance(rows, list):  # The data set has joined them in a way of its own.
            return self._collate_fn(rows)
        layout = layout_of(rows[0])
        batch = self._collate_fn(rows)
        if self._mask is not None and self._mask not in batch:
            return batch
        if layout not in self._recipes:
            self._recipes[layout] = self._find_recipe(layout)
        return padded_to_buckets(batch, self._recipes[layout], self._buckets)

    def _find_recipe(self, layout: Layout) -> Recipe:
        for variant in range(_VARIANTS):
            try:
                with _fixed_randomness(variant):
                    short, recipe = _collators_padding(self._collate_fn, layout, variant)
                    if not recipe:
                        continue
                    longer = padded(short, recipe, lambda length: length + _LONG - _SHORT)
                    plain_loss, padded_loss = self._losses(short, longer)
            except Exception:  # The collator does not pad, or it or the model refuses such rows.
                return {}
            if math.isfinite(plain_loss) and plain_loss != 0:
                return recipe if math.isclose(plain_loss, padded_loss, rel_tol=self._tolerance) else {}
        return {}

    def _losses(self, *batches: Any) -> list[float]:
        """Return each batch's loss with made-up weights and no dropout, and leave the model as it was."""
        if self._is_sharded:
            from dpsgd.distributed.sharding.model import with_made_up_weights  # Slow to import.

            made_up = with_made_up_weights(self._model)
        else:
            made_up = made_up_weights(p for p in self._model.parameters() if p.requires_grad)
        with torch.no_grad(), made_up:
            with without_interception():
                snapshot = Snapshot(self._model.named_modules(), ())
            try:
                for module in self._model.modules():
                    module.training = False
                return [float(self._loss_fn(batch).mean()) for batch in batches]
            finally:
                with without_interception():
                    snapshot.restore()


def _collators_padding(collate_fn: Collate, layout: Layout, variant: int) -> tuple[Any, Recipe]:
    """Return a short made-up batch, and how the collator pads its row beside a longer one."""

    def collate(*lengths: int) -> Any:
        return collate_fn([made_up_row(layout, length, variant) for length in lengths])

    short = collate(_SHORT)
    skeleton, short_tensors = Skeleton.of(short, "batch", objects=True)
    _, long_tensors = Skeleton.of(collate(_LONG), "batch", objects=True)
    _, joint_tensors = Skeleton.of(collate(_LONG, _SHORT), "batch", objects=True)

    for on_the_left in (False, True):
        end = 0 if on_the_left else -1
        recipe = {}
        is_padding = False  # Whether what stands at this end is not the row's own.
        for path, alone, longer, joint in zip(
            skeleton.paths, short_tensors, long_tensors, joint_tensors, strict=True
        ):
            if alone.shape == longer.shape:
                continue
            (axis,) = _differing_axes(alone, longer)
            (batch_axis,) = _differing_axes(longer, joint)
            fill = joint.narrow(batch_axis, -1, 1).narrow(axis, end, 1).unique().item()
            recipe[path] = FieldPadding(axis, fill, on_the_left)
            is_padding |= bool((alone.narrow(batch_axis, -1, 1).narrow(axis, end, 1) != fill).any())
        if is_padding:
            return short, recipe
    return short, {}


def _differing_axes(first: Tensor, second: Tensor) -> list[int]:
    return [axis for axis, (m, n) in enumerate(zip(first.shape, second.shape, strict=True)) if m != n]


@contextmanager
def _fixed_randomness(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), seeded_python_rngs(bytes([seed]) * 64):
        torch.default_generator.manual_seed(seed)
        yield
