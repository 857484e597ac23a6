"""A table's rows, parsed once, and then read as often as needed, a chunk at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch.utils.data import TensorDataset

from hushgrad.config.schema import DataSourceConfig
from hushgrad.config.values import DeclaredColumn
from hushgrad.data.decimal_marks import DecimalMarkCheck
from hushgrad.data.holdout import person_names
from hushgrad.data.parsed_cells import Chunk, canonical_rows
from hushgrad.data.records import Records, open_records, with_header
from hushgrad.data.records.summary_rows import is_summary_word
from hushgrad.errors import UserError, setting
from hushgrad.files.cells import Form, canonical_name
from hushgrad.files.dates import DAY_FIRST, MONTH_FIRST
from hushgrad.files.spool import Shelf, Spool
from hushgrad.preprocessing.class_names import Classes
from hushgrad.tables.schema import Category, Schema
from hushgrad.tables.tallies import Tally, require_some_match, warn_of_unread


class EncodedRows(NamedTuple):
    """Some rows as a model takes them, with their targets if the table has any, and their kept cells."""

    inputs: NDArray[np.float32]
    targets: NDArray[np.int64 | np.float64] | None
    kept: list[pa.Array]


class Table:
    """A file of rows, with its input columns and any target.

    Args:
        field: The config key that gave ``path``, for messages. Only ``data.path`` has a column of ids.
        path: The file, a folder of Parquet parts, or an Arrow table.
        data: How to read it.
        names: The input columns. If None, they are all but the target, the id and those to ignore.
        labelled: Whether the file has the target.
        keep: Further columns, whose cells :meth:`encoded_rows` gives as they are.

    Attributes:
        records: The file's rows.
        target: The position of the target in a row, or None.
        names: The input columns.
        tallies: What became of each input's cells, once they have been encoded.
        trusts_points: As for ``DecimalMarkCheck``.
    """

    trusts_points = False

    def __init__(
        self,
        field: str,
        path: Path | pa.Table,
        data: DataSourceConfig,
        names: Sequence[str] | None = None,
        *,
        labelled: bool = True,
        keep: Sequence[str] = (),
    ) -> None:
        if labelled and data.target is None:
            raise UserError("data.target is empty; name the column to predict, as in data.target=income")
        target = data.target if labelled else None
        wanted = list(names or ())
        if target:
            wanted.insert(0, target)
        self._data = data
        self._is_training = field == "data.path"
        self._is_learnt_from = names is None
        self.records = open_records(field, path, data, wanted)
        if data.summary_rows == "auto" and any(map(is_summary_word, _declared_categories(data))):
            self.records.summary_rows = "keep"
        self.target = self.records.column("data.target", target) if target else None
        self._unit = None
        if data.unit and self._is_training:
            self._unit = self.records.column("data.unit", data.unit)
        self.names = _input_names(self.records, data) if names is None else list(names)
        self._inputs = [self.records.column("the input", name) for name in self.names]
        self._kept = [self.records.as_shown(self.records.column("--keep", name)) for name in keep]
        self.tallies: dict[str, Tally] = {}
        self._unclear_dates: dict[int, str] = {}  # The error for each column that has one, by its position.

        if labelled:
            _refuse_excluded_inputs(self.names, data)
        if self._unit is not None and self._unit in (self.target, *self._inputs):
            raise UserError(f"data.unit is {data.unit!r}, which the model uses; name the column of ids")
        used = [*self._and_target(self._inputs), *self._kept, *([] if self._unit is None else [self._unit])]
        self._index_on_shelf = {position: index for index, position in enumerate(dict.fromkeys(used))}

    @property
    def unread(self) -> dict[str, int]:
        """The number of cells that could not be encoded, for each input that has any."""
        return {name: tally.unread for name, tally in self.tallies.items() if tally.unread}

    def check(self) -> None:
        """Read the whole file, to find any fault in it."""
        self._shelf  # noqa: B018

    def columns(self, names: Sequence[str], *, with_target: bool = False) -> Iterator[Chunk]:
        """Yield the rows a chunk at a time, with the columns ``names``, and then any target if asked."""
        positions = [self.records.column("the input", name) for name in names]
        return self._chunks(self._and_target(positions) if with_target else positions)

    def chunks(self, names: Sequence[str]) -> Iterator[tuple[list[int], list[Sequence[str]]]]:
        """Yield each chunk's line numbers, and the texts of ``names`` and then of any target."""
        for chunk in self.columns(names, with_target=True):
            yield chunk.lines.tolist(), [cells.texts().to_pylist() for cells in chunk.columns()]

    def row_names(self) -> Iterator[bytes]:
        """Yield each row's id, or else its content however it is spelt. This finds every fault."""
        if self._unit is not None:
            yield from person_names(self._ids_and_places(self._unit), self._data.unit)
            return
        for chunk in self._chunks(self._and_target(self._inputs)):
            yield from canonical_rows(chunk.columns())

    def require_clear_dates(self, names: Iterable[str]) -> None:
        """Raise ``UserError`` if a date in one of these columns of numbers depends on an unsettled order."""
        self.check()
        for name in names:
            if self.records.has_column(name):
                problem = self._unclear_dates.get(self.records.column("the input", name))
                if problem is not None:
                    raise UserError(problem)

    def encoded(self, schema: Schema) -> TensorDataset:
        """Return the inputs and any targets of :meth:`encoded_rows`, for all the rows."""
        inputs = Spool(np.float32, len(schema.columns))
        targets = Spool(np.int64 if isinstance(schema.target, Classes) else np.float32)
        for rows in self.encoded_rows(schema):
            inputs.extend(rows.inputs)
            if rows.targets is not None:
                targets.extend(rows.targets)
        input_tensor = torch.from_numpy(inputs.finish())
        target_array = targets.finish()
        if self.target is None:
            return TensorDataset(input_tensor)
        return TensorDataset(input_tensor, torch.from_numpy(target_array))

    def encoded_rows(self, schema: Schema) -> Iterator[EncodedRows]:
        """Encode the rows a chunk at a time, and then warn of the cells that could not be read."""
        if schema.reading.version > 1:
            self.require_clear_dates(column.name for column in schema.numbers)
        positions = [self.records.column("the input", column.name) for column in schema.columns]
        tallies = {column.name: Tally() for column in schema.columns}
        for chunk in self._chunks(self._kept + self._and_target(positions)):
            columns = chunk.columns()
            targets = None if self.target is None else schema.encode_target(columns.pop())
            kept = [cells.texts() for cells in columns[: len(self._kept)]]
            del columns[: len(self._kept)]
            inputs = schema.encode_cells(columns)
            for column, cells, encoded in zip(schema.columns, columns, inputs.T, strict=True):
                tallies[column.name].add(column, cells, encoded, chunk.lines)
            yield EncodedRows(inputs, targets, kept)
        self.tallies = tallies
        self._report(schema)

    def _report(self, schema: Schema) -> None:
        """Warn of what could not be encoded, or refuse categories that were declared wholly wrongly."""
        listed = {canonical_name(column.name) for column in self._data.columns if column.categories}
        learnt = set()
        for column in schema.columns:
            if isinstance(column, Category) and canonical_name(column.name) in listed:
                if self._is_learnt_from:
                    require_some_match(self.records, column, self.tallies[column.name])
            elif isinstance(column, Category) or self._is_learnt_from:
                learnt.add(column.name)
        warn_of_unread(self.records, schema, self.tallies, learnt)

    def _and_target(self, positions: list[int]) -> list[int]:
        return positions if self.target is None else [*positions, self.target]

    def _ids_and_places(self, position: int) -> Iterator[tuple[str, str]]:
        for chunk in self._chunks([position]):
            places = map(self.records.where, chunk.lines.tolist())
            yield from zip(chunk.column(0).texts().to_pylist(), places, strict=True)

    def _chunks(self, positions: list[int]) -> Iterator[Chunk]:
        """Yield these columns from the shelf, or if the model has no use for one, from the file again."""
        if not self._index_on_shelf.keys() >= set(positions):
            return self._parsed(positions)
        shelf = self._shelf
        self.records.require_unchanged()
        return self._from_shelf(shelf, positions)

    def _from_shelf(self, shelf: Shelf, positions: list[int]) -> Iterator[Chunk]:
        indices = [self._index_on_shelf[position] for position in positions]
        for arrays in shelf:
            yield Chunk.from_arrays(arrays, self.records.thousands).with_columns(indices)

    def _parsed(self, positions: list[int]) -> Iterator[Chunk]:
        data = self._data
        for lines, columns in self.records.batches(positions):
            if data.blank_target is not None and self.target in positions:
                index = positions.index(self.target)
                is_blank = pc.equal(pc.utf8_trim_whitespace(columns[index]), "")
                columns[index] = pc.if_else(is_blank, data.blank_target, columns[index])
            yield Chunk.parse(lines, columns, self.records.thousands, data.date_order)

    @cached_property
    def _shelf(self) -> Shelf:
        """The columns in use, parsed and checked, in a temporary file."""
        records = self.records
        categories = {
            canonical_name(column.name) for column in self._data.columns if column.type == "category"
        }
        quantities = [
            position
            for position in self._and_target(self._inputs)
            if canonical_name(records.header[position]) not in categories
        ]
        names = [records.header[position] for position in quantities]
        decimal_marks = DecimalMarkCheck(records, names, trusts_points=self.trusts_points)

        shelf = Shelf()
        for chunk in self._parsed(list(self._index_on_shelf)):
            shelf.add(*chunk.to_arrays())
            chunk = chunk.with_columns([self._index_on_shelf[position] for position in quantities])
            decimal_marks.see(chunk)
            for index, line, text in chunk.first_cells(chunk.source.forms >= Form.AMBIGUOUS_DATE):
                self._unclear_dates.setdefault(
                    quantities[index], self._unclear_date(names[index], line, text)
                )
        if not len(shelf):
            raise UserError(f"{records.path} has no rows; check the file")
        decimal_marks.check(self._from_shelf(shelf, quantities))
        return shelf

    def _unclear_date(self, name: str, line: int, text: str) -> str:
        start = f"{self.records.where(line)}: {text!r} in {name!r}"
        order = self._data.date_order
        if order is not None:
            other = DAY_FIRST if order == MONTH_FIRST else MONTH_FIRST
            return f"{start} is not a {order} date; correct it, or set data.date_order={other}"
        fix = f"set data.date_order={DAY_FIRST} or data.date_order={MONTH_FIRST}"
        if self._is_learnt_from:
            fix += f", or if it is no date, {setting('data.columns.' + name, 'category')}"
        return f"{start} is ambiguous, as its day or its month may come first; {fix}"


def open_for_model(
    field: str,
    path: Path | pa.Table,
    data: DataSourceConfig,
    schema: Schema,
    header: object = None,
    *,
    labelled: bool = False,
    keep: Sequence[str] = (),
) -> Table:
    """Open and check new rows for a released model. What ``data`` does not say is as it was in training.

    ``header`` is the release's ``data.header``. The other arguments are as for :class:`Table`.
    """
    reading = schema.reading
    as_trained = replace(
        data,
        columns=tuple(
            DeclaredColumn(column.name, "category", categories=column.categories)
            for column in schema.columns
            if isinstance(column, Category)
        ),
        date_order=data.date_order or reading.date_order,
        decimal=data.decimal or reading.decimal,
        summary_rows=reading.summary_rows if data.summary_rows == "auto" else data.summary_rows,
        blank_target=data.blank_target or reading.blank_target,
    )
    names = [column.name for column in schema.columns]
    table = with_header(
        lambda data: Table(field, path, data, names, labelled=labelled, keep=keep), as_trained, header
    )
    table.records.settled = data.decimal is not None  # Training's mark may not be this file's.
    table.trusts_points = reading.version == 1
    table.check()
    return table


def _declared_categories(data: DataSourceConfig) -> Iterator[str]:
    yield from data.classes or ()
    for column in data.columns:
        yield from column.categories or ()


def _input_names(records: Records, data: DataSourceConfig) -> list[str]:
    """Return the columns to predict from, sorted, so that their order in a file does not matter."""
    unused = {records.column("data.ignore", name) for name in data.ignore}
    unused |= {records.column("data.target", name) for name in (data.target, data.unit) if name}
    for declared in data.columns:
        records.column("data.columns", declared.name)  # It refuses a name that the file lacks.
    names = [name for position, name in enumerate(records.header) if name and position not in unused]
    if not names:
        raise UserError(f"{records.path} has no column to predict from; check data.ignore and data.delimiter")
    return sorted(names, key=canonical_name)


def _refuse_excluded_inputs(names: Sequence[str], data: DataSourceConfig) -> None:
    """Refuse an input that the config rules out. Only a warm start, whose inputs are fixed, can have one."""
    excluded = {canonical_name(name) for name in data.ignore}
    if data.target:
        excluded.add(canonical_name(data.target))
    for name in names:
        if canonical_name(name) in excluded:
            raise UserError(
                f"{name!r} is in data.target or data.ignore, but model.warm_start has it as an input; train "
                "afresh"
            )
