"""CSV and TSV: finding the delimiter and the header, and splitting lines into cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Literal, NamedTuple

from hushgrad.errors import UserError
from hushgrad.files.cells import key_of
from hushgrad.files.decoding import MAX_LINE, lines_of

MAX_COLUMNS = 10_000

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 200, 1 << 20
_FULL = 0.6  # A row with a smaller share of the usual cells is a title.
_MOST_TITLES = 5  # That are as full as a header.
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+")

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))


class Layout(NamedTuple):
    delimiter: str
    header: list[str]
    skip: int  # The lines before the first row.


def find_layout(
    path: Path, wanted: Sequence[str], delimiters: list[str], header: Sequence[str] | None
) -> Layout:
    """From the top of the file. ``wanted`` are columns that should be there; ``header`` is declared."""
    sample, size = [], 0
    for line in islice(lines_of(path), 100 * _SAMPLE_LINES):
        sample.append(line if line.strip(' ,;|"\t\n') else "\n")
        size += max(len(line), _SAMPLE_CHARACTERS // _SAMPLE_LINES) if sample[-1] != "\n" else 0
        if size > _SAMPLE_CHARACTERS and len(sample) > 2:
            break
    hinted = bool(sample and re.fullmatch(r'"?sep=.?"?[,;\t]*\n', sample[0], re.IGNORECASE))
    sample[:hinted] = ["\n"] * hinted
    if ".tsv" in path.name.lower():  # The first wins a tie.
        delimiters = sorted(delimiters, key="\t".__ne__)
    found = [_try(sample, delimiter, wanted, header, hinted) for delimiter in delimiters]
    _, layout, body = max(found, key=lambda each: each[0])
    if not layout.header:
        raise UserError(f"{path} is empty; check the path")
    if len(layout.header) > MAX_COLUMNS:
        raise UserError(f"{path} has {len(layout.header)} columns; keep at most {MAX_COLUMNS}")
    if header is None and _is_data(layout.header, body, wanted):
        raise UserError(
            f"{path}, line {layout.skip}: this looks like a row of data, and a header would be published; "
            "add a header, or name the columns in data.header"
        )
    return layout


def _try(
    sample: list[str], delimiter: str, wanted: Sequence[str], header: Sequence[str] | None, hinted: bool
) -> tuple[tuple[float, ...], Layout, list[list[str]]]:
    """How well ``delimiter`` suits the sample, the layout under it, and the rows below the header."""
    quoting: Literal[0, 3] = csv.QUOTE_NONE if delimiter == "\t" and header else csv.QUOTE_MINIMAL
    reader = csv.reader(sample, delimiter=delimiter, skipinitialspace=True, quoting=quoting)
    rows: list[tuple[int, list[str]]] = []
    with suppress(csv.Error):
        rows += ((reader.line_num, cells) for cells in reader if "".join(cells).strip())
    if not rows:
        return (-1,), Layout(delimiter, [], 0), []
    if header is not None:
        fits = sum(len(cells) == len(header) for _, cells in rows) / len(rows)
        return (fits,), Layout(delimiter, list(header), hinted), []

    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    usual = max(Counter(filled).items(), key=lambda item: (item[1], item[0]))[0]
    full = [i for i, count in enumerate(filled) if count >= _FULL * usual][: _MOST_TITLES + 1]
    keys = set(map(key_of, wanted))
    # Past the first, a row with a number in it is far more likely to be data than a header.
    named = {
        i: len(keys & set(map(key_of, rows[i][1]))) for i in full if i == full[0] or not _numbers(rows[i][1])
    }
    best = max(named, key=lambda i: (named[i], bool(named[i]) and filled[i], -i))
    (skip, cells), body = rows[best], [cells for _, cells in rows[best + 1 :]]
    fits = sum(len(row) == len(cells) for row in body) / max(len(body), 1)
    score = named[best], bool(named[best]) or len(cells) > 1, fits, len(cells)
    return score, Layout(delimiter, cells, skip), body


def _numbers(cells: Sequence[str]) -> set[int]:
    return {i for i, cell in enumerate(cells) if _NUMBER.fullmatch(cell.strip()[:64])}


def _is_data(header: list[str], body: list[list[str]], wanted: Sequence[str]) -> bool:
    """Whether a wanted name, and some other, look like the values below them."""
    keys = list(map(key_of, header))
    if [key for key in keys if key] == [str(i) for i in range(sum(map(bool, keys)))]:  # As pandas names them.
        return False
    rows = [row for row in (list(map(key_of, row)) for row in body) if row != keys]
    alike = _numbers(header) | {
        i for row in rows for i, key in enumerate(keys[: len(row)]) if key and row[i] == key
    }
    return len(alike) > 1 and any(keys[i] in set(map(key_of, wanted[:1])) for i in alike)


def split_rows(path: Path, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line and its cells."""
    delimiter, width = layout.delimiter, len(layout.header)
    lines = _with_next(islice(enumerate(lines_of(path), 1), layout.skip, None))
    for number, line, following in lines:
        if '"' not in line:
            yield number, line.rstrip("\n").split(delimiter)
            continue
        cells = _strictly([line], delimiter)
        if delimiter == "\t" and (cells is None or len(cells) != width):
            # Many programs write TSV with no quoting, so that a quotation mark is just text.
            rows = [line] if following is None else [line, following]
            if all(each.count("\t") == width - 1 > 0 for each in rows):
                cells = line.rstrip("\n").split("\t")
        if cells is None:
            cells = _over_lines(line, (each for _, each, _ in lines), delimiter)
        if cells is None:
            raise UserError(
                f"{path}, line {number}: a quotation mark opens a cell and is not closed where it ends; put "
                "the whole cell in quotes, and double those inside it"
            )
        yield number, cells


def _with_next(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str, str | None]]:
    current = next(lines, None)
    while current is not None:
        following = next(lines, None)
        yield *current, following and following[1]
        current = following


def _strictly(lines: Iterable[str], delimiter: str) -> list[str] | None:
    try:
        return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return None


def _over_lines(first: str, rest: Iterator[str], delimiter: str) -> list[str] | None:
    """Lenient within a line and strict across lines, so that a stray quote cannot swallow other rows."""
    taken = [first]

    def recorded() -> Iterator[str]:
        for line in rest:
            taken.append(line)
            yield line

    try:
        cells = next(csv.reader(chain([first], recorded()), delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return None
    return cells if len(taken) == 1 else _strictly(taken, delimiter)
