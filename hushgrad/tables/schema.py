"""A table's schema, which is public once it is declared or learnt, and the encoding that it defines."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hushgrad.data.parsed_cells import Cells, Chunk
from hushgrad.files.cells import TEXT, Form, loose_name
from hushgrad.files.dates import date_of
from hushgrad.preprocessing.class_names import Classes
from hushgrad.tables.reading import Reading

MAX_INPUTS = 100_000


@dataclass(frozen=True)
class Number:
    """A column of numbers, which are clamped from ``lower`` to ``upper`` and then standardised.

    If ``is_date``, they are days since 1970. That changes how they are shown, and not how they are read.
    """

    name: str
    lower: float
    upper: float
    centre: float
    scale: float
    is_date: bool = False

    def __post_init__(self) -> None:
        finite = all(map(math.isfinite, (self.lower, self.upper, self.centre, self.scale)))
        if not finite or self.scale <= 0:
            raise ValueError(f"{self.name} has no finite scale")

    @classmethod
    def between(cls, name: str, lower: float, upper: float, *, is_date: bool = False) -> "Number":
        """Return a column whose declared bounds are encoded as -2 and 2."""
        return cls(name, lower, upper, centre=(lower + upper) / 2, scale=(upper - lower) / 4, is_date=is_date)

    @property
    def bounds_text(self) -> str:
        """The bounds, as in "0 to 100"."""
        if self.is_date:
            return f"{date_of(self.lower)} to {date_of(self.upper)}"
        return f"{self.lower:g} to {self.upper:g}"

    def encode(self, cells: Cells, reading: Reading) -> NDArray[np.float64]:
        """Return each cell's standardised value, or NaN where it holds no number."""
        values = cells.numbers()
        if reading.version == 1:
            values[cells.forms() >= Form.FURTHER] = TEXT
        standardised = (values.clip(self.lower, self.upper) - self.centre) / self.scale
        return np.where(values == TEXT, np.nan, standardised)


@dataclass(frozen=True)
class Category:
    """A column whose values are among ``categories``."""

    name: str
    categories: tuple[str, ...]

    def encode(self, cells: Cells, reading: Reading) -> NDArray[np.float64]:
        """Return the index of each cell's category, or NaN where it is missing or is none of them."""
        texts, positions = cells.different()
        both = pa.concat_arrays([pa.array(self.categories, pa.string()), texts])
        if reading.version == 1:
            names = pa.array(map(loose_name, both.to_pylist()), pa.string())
        else:
            names = cells.names_of(both)
        count = len(self.categories)
        indices = pc.index_in(names[count:], names[:count])
        if indices.null_count and reading.version > 1:  # Perhaps typed with a full stop, or in wide letters.
            plain = pc.utf8_rtrim(pc.utf8_normalize(names[count:], "NFKC"), ".")
            indices = pc.coalesce(indices, pc.index_in(plain, names[:count]))
        return indices.cast(pa.float64()).to_numpy(zero_copy_only=False)[positions]


@dataclass(frozen=True)
class Schema:
    """A table's input columns, its target, and how its cells are read."""

    columns: tuple[Number | Category, ...]
    target: Number | Classes
    reading: Reading = field(default_factory=Reading)

    @property
    def outputs(self) -> int:
        """The number of a network's outputs."""
        return len(self.target) if isinstance(self.target, Classes) else 1

    @property
    def inputs(self) -> int:
        """The number of a network's inputs, as :class:`Expand` makes them."""
        return sum(2 if isinstance(column, Number) else len(column.categories) for column in self.columns)

    @property
    def numbers(self) -> list[Number]:
        """The columns that hold numbers, and the target if it does."""
        return [column for column in (*self.columns, self.target) if isinstance(column, Number)]

    def encode(self, cells: Sequence[Sequence[str]], thousands: str) -> NDArray[np.float32]:
        """Turn each column's texts into one array of (rows, columns)."""
        columns = [pa.array(column, pa.string()) for column in cells]
        chunk = Chunk.parse(np.arange(len(columns[0])), columns, thousands, self.reading.date_order)
        return self.encode_cells(chunk.columns())

    def encode_cells(self, columns: Sequence[Cells]) -> NDArray[np.float32]:
        """Turn each column's parsed cells into one array of (rows, columns)."""
        encoded = [
            column.encode(cells, self.reading) for column, cells in zip(self.columns, columns, strict=True)
        ]
        return np.stack(encoded, axis=1, dtype=np.float32)

    def encode_target(self, cells: Cells) -> NDArray[np.int64 | np.float64]:
        """Return what ``Classes.indices`` or ``Number.encode`` gives for the target's cells."""
        if isinstance(self.target, Number):
            return self.target.encode(cells, self.reading)
        texts, positions = cells.different()
        return self.target.indices(texts.to_pylist())[positions]

    def to_dict(self) -> dict[str, Any]:
        """Return the schema's entries in ``model.json``."""
        columns = [
            {"type": "number" if isinstance(column, Number) else "category", **_entries(column)}
            for column in self.columns
        ]
        entries = {"columns": columns, "reading": self.reading.to_dict()}
        if isinstance(self.target, Classes):
            return entries | {"classes": list(self.target.names)}
        return entries | {"target": _entries(self.target)}

    @classmethod
    def from_dict(cls, about: dict[str, Any]) -> "Schema":
        """Read the schema in ``about``, the content of a ``model.json`` that may come from anyone."""
        columns = tuple(map(_read_column, about["columns"]))
        target = Classes(about["classes"]) if "classes" in about else _read_number(about["target"])
        schema = cls(columns, target, Reading.from_dict(about.get("reading")))
        if not 0 < schema.inputs <= MAX_INPUTS:
            raise ValueError("it has no columns, or too many")
        return schema


def _entries(column: Number | Category) -> dict[str, Any]:
    entries = asdict(column)
    if not entries.get("is_date"):
        entries.pop("is_date", None)
    return entries


def _read_column(entry: dict[str, Any]) -> Number | Category:
    if entry["type"] == "number":
        return _read_number(entry)
    return Category(str(entry["name"]), tuple(map(str, entry["categories"])))


def _read_number(entry: dict[str, Any]) -> Number:
    return Number(
        name=str(entry["name"]),
        lower=float(entry["lower"]),
        upper=float(entry["upper"]),
        centre=float(entry["centre"]),
        scale=float(entry["scale"]),
        is_date=bool(entry.get("is_date")),
    )


_MISSING = math.inf  # What stands for NaN inside Expand, since it can be compared.


class _Input(NamedTuple):
    """One input of a network: its ``source`` column's value if ``copied``, or whether that is ``level``."""

    source: int
    level: float
    copied: bool


class Expand(nn.Module):
    """From encoded rows to a network's inputs: a number and whether it is missing, or a 1 for the category.

    It is part of the model, so that a table is stored with one value for each cell.
    """

    source: Tensor
    level: Tensor
    copied: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        inputs = []
        for source, column in enumerate(schema.columns):
            if isinstance(column, Number):
                # Nothing equals NaN, so a missing number is copied as 0.
                inputs.append(_Input(source, level=math.nan, copied=True))
                inputs.append(_Input(source, level=_MISSING, copied=False))
            else:
                for level in range(len(column.categories)):
                    inputs.append(_Input(source, level=float(level), copied=False))
        sources, levels, copied = zip(*inputs, strict=True)
        self.register_buffer("source", torch.tensor(sources), persistent=False)
        self.register_buffer("level", torch.tensor(levels), persistent=False)
        self.register_buffer("copied", torch.tensor(copied), persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        values = rows.nan_to_num(_MISSING).index_select(1, self.source)
        return torch.where(self.copied & (values < _MISSING), values, values == self.level)
