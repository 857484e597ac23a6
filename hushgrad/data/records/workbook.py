"""One sheet of an Excel workbook, which openpyxl streams."""

import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl
import pyarrow as pa

from hushgrad.config.schema import DataSourceConfig
from hushgrad.data.records.base import Batch, Row, batches_of, cell_text
from hushgrad.data.records.sheets import Sheet
from hushgrad.errors import UserError, listed
from hushgrad.files.cell_arrays import as_bytes, from_bytes
from hushgrad.files.cells import canonical_name
from hushgrad.files.csv_layout import Layout, SampleRow, layout_of_rows
from hushgrad.files.number_formats import padded_number
from hushgrad.files.spool import Shelf

MAX_UNPACKED_BYTES = 1 << 30
MAX_SHEET_ROWS = 1 << 20  # Excel's own limit.

_SAMPLE_ROWS = 200
# SyntaxError is the base of the XML parsers' errors.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, SyntaxError, TypeError, ValueError, OSError)


class Workbook(Sheet):
    """The sheet that ``data.sheet`` names, or else the only visible one that has the ``wanted`` columns."""

    _position_word = "row"

    def __init__(self, path: Path, data: DataSourceConfig, wanted: Sequence[str]) -> None:
        super().__init__(path)
        self._shelf: Shelf | None = None  # openpyxl is slow, so the sheet is parsed once.
        self._padded: dict[int, dict[int, str]] = {}  # Numbers as their formats show them, by column and row.
        with self._opened() as book:
            self._title, layout = self._choose_sheet(book, data, wanted)
        # The sample is as wide as its widest row, and that row must not decide which cells of others count.
        while data.header is None and not layout.header[-1].strip():
            layout.header.pop()
        self._use_layout(layout, data)

    def where(self, line: int) -> str:
        return f"{self.path}, sheet {self._title!r}, row {line}"

    def as_shown(self, position: int) -> int:
        """Return the column's position from the end, under which it has the zeros that its format adds.

        Privacy:
            Formats are for copying alone. A person's id must read alike in rows that are formatted apart.
        """
        self._padded[position] = {}
        return position - len(self.header)

    def _batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        for batch in super()._batches(columns):
            for index, position in enumerate(columns):
                if position < 0 and (padded := self._padded[position + len(self.header)]):
                    shown = map(padded.get, batch.lines.tolist(), batch.columns[index].to_pylist())
                    batch.columns[index] = pa.array(shown, pa.string())
            yield batch

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with self.path.open("rb") as file:
                self._require_small(zipfile.ZipFile(file))
                with warnings.catch_warnings(action="ignore"):  # Of styles and the like, which are not read.
                    book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
                with closing(book):
                    yield book
        except _DAMAGE:
            raise UserError(
                f"{self.path} is an archive or a damaged workbook; save the table as .xlsx or CSV"
            ) from None

    def _require_small(self, archive: zipfile.ZipFile) -> None:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise UserError(
                f"{self.path} holds over {MAX_UNPACKED_BYTES >> 30} GiB; save the table as CSV or Parquet"
            )

    def _choose_sheet(self, book: Any, data: DataSourceConfig, wanted: Sequence[str]) -> tuple[str, Layout]:
        titles = [sheet.title for sheet in book.worksheets]
        if data.sheet is None:
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        else:
            sheets = [book[title] for title in titles if canonical_name(title) == canonical_name(data.sheet)]
            if not sheets:
                raise UserError(f"data.sheet is {data.sheet!r}, but {self.path} has {listed(titles)}")
        samples = {sheet.title: sample for sheet in sheets if (sample := self._sample(sheet))}
        if not samples:
            raise UserError(f"{self.path} is empty; check the path and data.sheet")

        def layout_of(title: str) -> Layout:
            return layout_of_rows(f"{self.path}, sheet {title!r}", samples[title], wanted, data.header)

        if len(samples) == 1:
            (title,) = samples
            return title, layout_of(title)
        suitable = {}
        for title in samples:
            with suppress(UserError):
                layout = layout_of(title)
                if set(map(canonical_name, wanted)) <= set(map(canonical_name, layout.header)):
                    suitable[title] = layout
        if len(suitable) != 1:
            raise UserError(
                f"{self.path} has the sheets {listed(suitable or samples)}; name the table's in data.sheet"
            )
        return suitable.popitem()

    def _sample(self, sheet: Any) -> list[SampleRow]:
        """Return the first rows that are not empty, all as wide as the widest."""
        rows = list(islice(self._filled_rows(sheet), _SAMPLE_ROWS))
        width = max((len(cells) for _, cells in rows), default=0)
        return [SampleRow(line, cells + [""] * (width - len(cells))) for line, cells in rows]

    def _filled_rows(self, sheet: Any) -> Iterator[Row]:
        """Yield the rows that are not empty, each without the empty cells at its end."""
        sheet.reset_dimensions()  # Some writers state them wrongly, which would cut the table short.
        rows = sheet.iter_rows(values_only=not self._padded)
        for line, row in enumerate(islice(rows, MAX_SHEET_ROWS), 1):
            values = self._noting_formats(line, row) if self._padded else row
            cells = list(map(self._cell, values))
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield line, cells

    def _noting_formats(self, line: int, row: Sequence[Any]) -> list[object]:
        """Return the values of openpyxl's cells, and keep the padded numbers that were asked for."""
        for position, padded in self._padded.items():
            if position < len(row) and (
                text := padded_number(row[position].value, row[position].number_format)
            ):
                padded[line] = text
        return [cell.value for cell in row]

    def _cell(self, value: object) -> str:
        if isinstance(value, datetime) and value.time() == time.min:  # Excel has no type for a date alone.
            value = value.date()
        return cell_text(value, self.thousands)

    def _whole_batches(self) -> Iterator[Batch]:
        width = len(self.header)
        if self._shelf is None:
            shelf = Shelf()
            with self._opened() as book:
                for batch in batches_of(self._rows(book[self._title])):
                    shelf.add(batch.lines, as_bytes(batch.columns))
            self._shelf = shelf
        for lines, content in self._shelf:
            yield Batch(lines, from_bytes(content, width))

    def _rows(self, sheet: Any) -> Iterator[Row]:
        """Yield the rows below the header. A cell to the right of the header has no name, and is not used."""
        width = len(self.header)
        previous_line = self._layout.skip
        for line, cells in self._filled_rows(sheet):
            if line <= self._layout.skip or not any(map(str.strip, cells[:width])):
                continue
            if line > previous_line + 1:
                self._warn_of_a_gap(previous_line + 1)
            previous_line = line
            if self._header_is_declared and len(cells) > width:
                raise UserError(f"{self.where(line)}: {len(cells)} cells, where data.header has {width}")
            yield line, cells[:width] + [""] * (width - len(cells))
