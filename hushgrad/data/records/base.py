"""What every format of rows has in common."""

import difflib
import warnings
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import date, datetime, time, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hushgrad.errors import UserError, listed
from hushgrad.files.cell_arrays import as_mask
from hushgrad.files.cells import canonical_name, text_of

MAX_CELL = 1 << 20  # Characters.

_CHUNK_CELLS = 1 << 16
_CHUNK_CHARACTERS = 1 << 24
_MIN_CHUNK_ROWS = 256  # However wide the table is.

Row = tuple[int, list[str]]  # Its line and its cells.


class Batch(NamedTuple):
    """Some rows: the line of each, and an Arrow array of text, with no nulls, for each column."""

    lines: NDArray[np.int64]
    columns: list[pa.Array]

    def row(self, position: int) -> list[str]:
        """Return the cells of one row."""
        return [column[position].as_py() for column in self.columns]

    def without(self, positions: Sequence[int]) -> "Batch":
        """Return the other rows."""
        if not positions:
            return self
        kept = np.delete(np.arange(len(self.lines)), positions)
        return Batch(self.lines[kept], [column.take(kept) for column in self.columns])


class Records(ABC):
    """A file's header, and its rows, which can be read more than once."""

    header: list[str]
    header_is_surely_names = True
    delimiter = ""
    thousands = ","  # See cells.number_of.
    settled = False  # Whether that was declared.
    numbered = False  # Whether a row's position matters, as in predictions.
    summary_rows = "keep"  # What becomes of totals and units: auto, skip or keep.
    _position_word = "line"

    def __init__(self, path: Path) -> None:
        self.path = path
        self._first_stamp = self._stamp()
        self._warned: set[str] = set()

    def where(self, line: int) -> str:
        """Return the start of a message about a row."""
        return f"{self.path}, {self._position_word} {line}"

    @cached_property
    def _positions_by_name(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.header):
            positions.setdefault(canonical_name(name), []).append(position)
        return positions

    def has_column(self, name: str) -> bool:
        """Return whether the header has this name, however it is spelt."""
        return canonical_name(name) in self._positions_by_name

    def ids(self, unit: str) -> Iterator[str]:
        """Yield the cells of the column that ``data.unit`` names, or none if the file lacks it."""
        if self.has_column(unit):
            for _, (cells,) in self.chunks([self.column("data.unit", unit)]):
                yield from cells

    def column(self, field: str, name: str) -> int:
        """Return the position of the column that the config's ``field`` names, or raise ``UserError``."""
        positions = self._positions_by_name.get(canonical_name(name), [])
        if len(positions) > 1:
            raise UserError(f"{self.path} has two columns called {name!r}; rename one")
        if not positions:
            raise UserError(f"{field} {name!r} is not a column of {self.path}; {self._fix_for(name)}")
        return positions[0]

    def as_shown(self, position: int) -> int:
        """Return the position to read for a column's cells as the user sees them. Ask before any reading."""
        return position

    def _fix_for(self, unknown: str) -> str:
        if self.header_is_surely_names:
            fix = f"its columns are {listed(filter(None, self.header))}"
        else:
            fix = f"its first row, of {len(self.header)} cells, is not shown since it may be a person's"
        close = difflib.get_close_matches(canonical_name(unknown), self._positions_by_name, n=1)
        if close:
            return f"did you mean {self.header[self._positions_by_name[close[0]][0]]!r}? {fix}"
        if self.delimiter or not self.header_is_surely_names:
            return f"{fix}. If it has no header, name them in data.header"
        return fix

    def batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        """Yield a bounded number of rows at a time, with the cells of each of ``columns``."""
        for batch in self._batches(columns):
            self.require_unchanged()
            if not len(batch.lines):
                continue
            for position, cells in zip(columns, batch.columns, strict=True):
                if cells.nbytes > MAX_CELL:
                    self._require_short_cells(position, cells, batch.lines)
            yield batch
        self.require_unchanged()

    def chunks(self, columns: Sequence[int]) -> Iterator[tuple[list[int], list[tuple[str, ...]]]]:
        """Do as :meth:`batches`, with fewer rows at a time, and Python's strings."""
        size = _chunk_rows(len(columns))
        for batch in self.batches(columns):
            for start in range(0, len(batch.lines), size):
                cells = [tuple(column.slice(start, size).to_pylist()) for column in batch.columns]
                yield batch.lines[start : start + size].tolist(), cells

    def objects(self, names: Collection[str]) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each row's line, and those of the canonical ``names`` that it has a value for.

        A value may be a list or an object, if the format has those.
        """
        for line, row in self._values(names):
            yield line, {name: value for name, value in row.items() if value is not None}
        self.require_unchanged()

    def warn_once(self, line: int, message: str) -> None:
        """Warn about a row, unless this file has had the same warning."""
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"{self.where(line)}: {message}", stacklevel=1)

    def _values(self, names: Collection[str]) -> Iterator[tuple[int, dict[str, Any]]]:
        positions = self._positions_of(names)
        for lines, columns in self.chunks(list(positions.values())):
            for line, *cells in zip(lines, *columns, strict=True):
                yield line, {name: cell or None for name, cell in zip(positions, cells, strict=True)}

    def _positions_of(self, names: Collection[str]) -> dict[str, int]:
        return {name: self.column("The name", name) for name in names if name and self.has_column(name)}

    def _require_short_cells(self, position: int, cells: pa.Array, lines: NDArray[np.int64]) -> None:
        too_long = as_mask(pc.greater(pc.utf8_length(cells), MAX_CELL))
        if too_long.any():
            raise UserError(
                f"{self.where(lines[too_long.argmax()])}: a cell has over {MAX_CELL} characters, in "
                f"{self.header[position]!r}; shorten it"
            )

    def require_unchanged(self) -> None:
        """Raise ``UserError`` if the file has been written to since it was opened."""
        if self._stamp() != self._first_stamp:
            raise changed(self.path)

    def _stamp(self) -> object:
        return stamp_of(self.path)

    @abstractmethod
    def _batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        """Yield the rows, with their cells in ``columns``."""


def stamp_of(path: Path) -> tuple[int, int]:
    """Return what changes when a file is written to."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def changed(path: Path) -> UserError:
    """Return the error for a file whose stamp has changed."""
    return UserError(f"{path} changed while it was being read; run again once it is complete")


def batches_of(rows: Iterable[Row]) -> Iterator[Batch]:
    """Gather rows of one width into batches of a bounded size."""
    gathered: list[Row] = []
    characters = 0
    for row in rows:
        _, cells = row
        gathered.append(row)
        characters += sum(map(len, cells))
        if len(gathered) >= _chunk_rows(len(cells)) or characters > _CHUNK_CHARACTERS:
            yield _batch(gathered)
            gathered = []
            characters = 0
    if gathered:
        yield _batch(gathered)


def _batch(rows: list[Row]) -> Batch:
    lines, cells = zip(*rows, strict=True)
    return Batch(np.array(lines), [pa.array(column, pa.string()) for column in zip(*cells, strict=True)])


def _chunk_rows(width: int) -> int:
    return max(_CHUNK_CELLS // max(width, 1), _MIN_CHUNK_ROWS)


def cell_text(value: object, thousands: str = ",") -> str:
    """Write a typed value as a cell, which is read back as that value under ``thousands``.

    Times of day and durations become seconds.
    """
    if value is None:
        return ""
    if isinstance(value, str):  # JSON can hold half of a surrogate pair, which cannot be written out.
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, bytes):
        return text_of(value)
    if isinstance(value, time):
        value = datetime.combine(date.min, value, None) - datetime.min
    if isinstance(value, timedelta):
        value = value.total_seconds()
    text = str(value)
    looks_like_thousands = text[-4:-3] == thousands == "."
    return text + "0" if looks_like_thousands else text
