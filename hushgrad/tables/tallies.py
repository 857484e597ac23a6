"""Counting the cells of each column that a schema cannot read, and saying so.

Privacy:
    The counts are exact. They go to the terminal or stop the run, and decide nothing else.
"""

import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hushgrad.data.parsed_cells import Cells
from hushgrad.data.records import Records
from hushgrad.errors import UserError, listed, setting
from hushgrad.files.cell_arrays import Mask, are_missing
from hushgrad.tables.schema import Category, Number, Schema

_MOST_WARNINGS = 10
_MANY_UNNAMED = 0.1  # Of the training rows. Some always have a category too rare to be learnt.
_MANY_CLAMPED = 0.2  # Of a column's numbers.
_FEWEST_ROWS = 20  # In fewer, a column may well be empty.
_DIGIT_FIRST = re.compile(r"[-+<>]?\d")


@dataclass
class Tally:
    """What became of one column's cells.

    Attributes:
        missing: Those that are empty, or say that they are missing.
        unread: Those that hold something else than a number, or than one of the categories.
        clamped: The numbers beyond the bounds.
    """

    rows: int = 0
    missing: int = 0
    unread: int = 0
    clamped: int = 0
    first_unread: str = ""
    first_unread_line: int = 0

    def add(
        self, column: Number | Category, cells: Cells, encoded: NDArray[np.floating], lines: NDArray[np.int64]
    ) -> None:
        """Count some cells, which ``column`` has ``encoded``."""
        has_no_value = np.isnan(encoded)
        if isinstance(column, Number):
            numbers = cells.numbers()
            unread = has_no_value & ~np.isnan(numbers)
            self.clamped += int((~has_no_value & ((numbers < column.lower) | (numbers > column.upper))).sum())
        else:
            unread = has_no_value.copy()
            unread[has_no_value] = ~_are_missing(cells.select(has_no_value))
        if unread.any() and not self.unread:
            self.first_unread = cells.text(int(unread.argmax()))[:60]
            self.first_unread_line = int(lines[unread.argmax()])
        self.rows += len(encoded)
        self.unread += int(unread.sum())
        self.missing += int((has_no_value & ~unread).sum())


def _are_missing(cells: Cells) -> Mask:
    texts, positions = cells.different()
    return are_missing(texts)[positions]


def warn_of_unread(
    records: Records, schema: Schema, tallies: Mapping[str, Tally], learnt: Collection[str] = ()
) -> None:
    """Warn of each column that was not read whole. The ``learnt`` ones were learnt in this run."""
    messages = {}
    rare = []
    for column in schema.columns:
        tally = tallies[column.name]
        is_learnt = column.name in learnt
        if isinstance(column, Category) and is_learnt and 0 < tally.unread <= _MANY_UNNAMED * tally.rows:
            rare.append(f"{tally.unread} in {column.name!r}")
        elif message := _problem(records, column, tally, is_learnt):
            messages[column.name] = message
    if rare:
        others = f" and in {len(rare) - _MOST_WARNINGS} more columns" if len(rare) > _MOST_WARNINGS else ""
        warnings.warn(
            f"{records.path}: cells whose values are too rare to be named count as missing: "
            f"{', '.join(rare[:_MOST_WARNINGS])}{others}; to use them, list them in data.columns",
            stacklevel=1,
        )
    for message in list(messages.values())[:_MOST_WARNINGS]:
        warnings.warn(message, stacklevel=1)
    if further := list(messages)[_MOST_WARNINGS:]:
        warnings.warn(f"{records.path}: {listed(further, 20)} were not read whole either", stacklevel=1)


def require_some_match(records: Records, column: Category, tally: Tally) -> None:
    """Raise ``UserError`` if no cell of the training table has one of a column's declared categories."""
    if tally.unread and tally.unread + tally.missing == tally.rows:
        raise UserError(
            f"{records.where(tally.first_unread_line)}: {tally.first_unread!r} in {column.name!r} is none of "
            f"the categories {listed(column.categories, 10)}, and nor is any other cell; list them in "
            "data.columns as the file spells them"
        )


def _problem(records: Records, column: Number | Category, tally: Tally, is_learnt: bool) -> str | None:
    problems = []
    if tally.unread:
        problems.append(_unread(records, column, tally, is_learnt))
    numbers = tally.rows - tally.missing - tally.unread
    if isinstance(column, Number) and tally.clamped > _MANY_CLAMPED * numbers:
        problems.append(
            f"{records.path}: {tally.clamped} of {numbers} numbers in {column.name!r} are beyond its bounds, "
            f"{column.bounds_text}, and are clamped; check their units and the bounds"
        )
    if tally.missing == tally.rows >= _FEWEST_ROWS:
        problems.append(f"{records.path}: every cell of {column.name!r} is missing; check the export")
    return ". ".join(problems)


def _unread(records: Records, column: Number | Category, tally: Tally, is_learnt: bool) -> str:
    if isinstance(column, Number):
        expected = "a number or a date that this model reads"
        fix = "write a number alone, or a date as in 2024-11-25"
        if is_learnt:
            fix += f", or if these are codes, set {setting('data.columns.' + column.name, 'category')}"
    elif is_learnt:
        expected = f"one of the categories that are common enough to be named, {listed(column.categories, 6)}"
        fix = "respell it, or list the categories in data.columns"
        if _DIGIT_FIRST.match(tally.first_unread):
            fix += f", or if these are quantities, set {setting('data.columns.' + column.name, 'number')}"
    else:
        expected = f"one of the categories {listed(column.categories, 6)}"
        fix = "respell any that stand for one of those"
    return (
        f"{records.where(tally.first_unread_line)}: {tally.first_unread!r} in {column.name!r} is not "
        f"{expected}; {tally.unread} of the column's {tally.rows} cells could not be read, and count as "
        f"missing; {fix}"
    )
