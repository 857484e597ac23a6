"""Padding each row by its own length, so that rows of many lengths come in a few shapes."""

from collections.abc import Hashable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accountants import checks
from dpsgd.data.buckets import CPU_BUCKETS, Buckets, buckets_for, is_on_gpu


@dataclass(frozen=True)
class Padding:
    """Says how to pad the fields of a row whose first dimension varies in length.

    Rows of one shape share a pass, so rows of many lengths are slow. Each field in ``fill`` is padded to the
    next *bucket*: 16, then multiples of 32 up to 512, and then eight lengths for each doubling. For a model
    on a GPU they are 64, then multiples of 128 up to 512, and then two for each doubling. The first is only
    for rows whose every field fits in it. The model and the loss must ignore the padding, as they must in
    ordinary training.

    Args:
        fill: The value to pad each field with. A field is named by its key in a dict, or by its position in
            a tuple. A row that is one tensor has the position 0.
        side: ``"right"`` or ``"left"``.
        max_length: The most positions that the model has. No field is padded beyond it.
        multiple: If given, the buckets are its multiples.

    Raises:
        TypeError, ValueError: If an argument is wrong, or a row cannot be padded as told.

    Privacy:
        A row's padded lengths follow from its own lengths and these settings, and never from another row.

    >>> pad = Padding({"input_ids": 0, "labels": -100}, multiple=4)
    >>> pad({"input_ids": [7, 8], "labels": [7, 8], "weight": 0.5})
    {'input_ids': tensor([7, 8, 0, 0]), 'labels': tensor([   7,    8, -100, -100]), 'weight': 0.5}
    """

    fill: Mapping[Any, float]
    _: KW_ONLY
    side: str = "right"
    max_length: int | None = None
    multiple: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.fill, Mapping) or not self.fill:
            raise TypeError(
                f"padding is {self.fill!r}; give the value to pad each field with, such as "
                "{'input_ids': 0, 'attention_mask': 0, 'labels': -100}, or {0: 0.0} for the first of a tuple"
            )
        for field, value in self.fill.items():
            if not isinstance(value, Real):
                raise TypeError(f"padding[{field!r}] is {value!r}; give the number to pad that field with")
        object.__setattr__(self, "fill", dict(self.fill))
        checks.one_of("side", self.side, ("right", "left"))
        for name in ("max_length", "multiple"):
            if getattr(self, name) is not None:
                checks.whole(name, getattr(self, name), least=1)

    def bucket(self, length: int) -> int:
        """Return the length to which a field of this length is padded.

        >>> [Padding({0: 0}).bucket(length) for length in (3, 17, 33, 512, 513, 3000)]
        [16, 32, 64, 512, 576, 3072]
        """
        if self.multiple:
            bucket = max(length + -length % self.multiple, self.multiple)
        else:
            bucket = self._buckets.round_up(length)
        if self.max_length is None:
            return bucket
        return max(min(bucket, self.max_length), length)

    def __call__(self, row: Any) -> Any:
        """Return a padded copy of ``row``, which is a tensor, or a dict, tuple or list of fields."""
        if isinstance(row, Mapping):
            return self._padded_fields(dict(row))
        if not isinstance(row, tuple | list) or all(isinstance(item, Real) for item in row):
            return self._padded_fields({0: row})[0]
        fields = self._padded_fields(dict(enumerate(row))).values()
        is_named_tuple = hasattr(row, "_fields")
        return type(row)(*fields) if is_named_tuple else type(row)(fields)

    @property
    def _buckets(self) -> Buckets:
        return CPU_BUCKETS

    def _padded_fields(self, fields: dict[Any, Any]) -> dict[Any, Any]:
        sequences = {}
        for field, fill in self.fill.items():
            if field not in fields:
                raise ValueError(
                    f"padding names the field {field!r}, but a row has {', '.join(map(repr, fields))}; "
                    "name only those"
                )
            sequences[field] = _as_sequence(field, fields[field], fill)
        lengths = (values.shape[0] for values in sequences.values())
        least = 0 if self.multiple else self._buckets.least_length(lengths)
        for field, values in sequences.items():
            fields[field] = self._padded(values, self.fill[field], least)
        return fields

    def _padded(self, values: Tensor, fill: float, least: int) -> Tensor:
        length = values.shape[0]
        missing = self.bucket(max(length, least)) - length
        if not missing:
            return values
        first_dimension = (0, missing) if self.side == "right" else (missing, 0)
        other_dimensions = (0, 0) * (values.dim() - 1)
        return F.pad(values, other_dimensions + first_dimension, value=fill)


@dataclass(frozen=True)
class _GpuPadding(Padding):
    """The same padding, to the buckets of a model on a GPU."""

    buckets: Buckets

    @property
    def _buckets(self) -> Buckets:
        return self.buckets


def as_padding(padding: Padding | Mapping[Any, float] | None, model: object) -> Padding | None:
    """Check a trainer's ``padding``. Without a ``max_length``, it gets that of a Hugging Face model."""
    if padding is None:
        return None
    if not isinstance(padding, Padding):
        padding = Padding(padding)
    if type(padding) is Padding and isinstance(model, nn.Module) and is_on_gpu(model):
        padding = _GpuPadding(**vars(padding), buckets=buckets_for(model))
    positions = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    if padding.max_length is not None or not isinstance(positions, int) or positions < 1:
        return padding
    return replace(padding, max_length=_usable(model, positions))


def _usable(model: Any, positions: int) -> int:
    """Return how many of a model's positions tokens can take. RoBERTa's start after its padding's id."""
    for name, module in model.named_modules():
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            return positions - module.padding_idx - 1
    return positions


def _as_sequence(field: Hashable, value: Any, fill: float) -> Tensor:
    """Return a field as a tensor that ``fill`` can pad. No error quotes the row's values."""
    try:
        if isinstance(value, list) and not value:  # torch would take it for floats, whatever the others are.
            value = torch.tensor([fill])[:0]
        values = value if isinstance(value, Tensor) else torch.tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"padding names the field {field!r}, which is a {type(value).__name__} that cannot become a "
            "tensor; give numbers whose dimensions after the first have fixed sizes"
        ) from None
    if values.dim() == 0:
        raise ValueError(f"padding names the field {field!r}, which is one number; leave it out of padding")
    if not _can_hold(values.dtype, fill):
        raise ValueError(
            f"padding[{field!r}] is {fill!r}, which that field's {values.dtype} cannot hold; change either"
        )
    return values


def _can_hold(dtype: torch.dtype, value: float) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return True
    if dtype == torch.bool:
        return value in (0, 1)
    limits = torch.iinfo(dtype)
    return limits.min <= value <= limits.max and value == int(value)
