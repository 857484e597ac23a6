"""Columns that look like people's ids, in a file whose unit is a row."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import compress

import pyarrow as pa
import pyarrow.compute as pc

from hushgrad.data.decimal_marks import numbers_of
from hushgrad.data.records import Records
from hushgrad.errors import UserError, setting
from hushgrad.files.cell_arrays import are_missing
from hushgrad.files.cells import TEXT, canonical_name

_PERSON = (
    "person|patient|user|customer|client|subject|member|employee|student|participant|respondent|author|"
    "account"
)
_NAME_OF_PERSON_IDS = re.compile(
    rf"(?:{_PERSON})\W?_?(?:id|no|nr|nbr|num|number|name|key)?|[pu]?id|uuid|mrn|ssn|e-?mail|(?:full.?|sur)?name"
)
_NAME_OF_ANY_IDS = re.compile(r"[\W_](?:id|ID|Id)$|[a-z](?:ID|Id)$")

# Of a name's words, without its digits and signs.
_NAME_OF_CODES = re.compile(
    r"(?!.*\b(?:of|per|at|since|by|in)\b)(?:"
    r"(?:.* )?(?:id|uuid|guid|code|zip|zipcode|postcode|icd|drg|cpt|ndc|fips|mrn|ssn)|"
    rf"(?:{_PERSON}|record|case|encounter|visit|order|serial|row|phone) ?(?:id|no|nr|nbr|key)|"
    r"(?:patient|person|subject|participant|customer|record|account|serial|row|phone) ?(?:number|num)|"
    r"patient|subject|participant|respondent|pid|uid|unnamed|"
    r"(?:(?:primary|principal|secondary|main) )?(?:diag|diagnosis|dx)|icd ?(?:cm|pcs|dx)"
    r")"
)
_PADDED_CODE = re.compile(r"0\d\d+(?:\.\d+)?")
_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]* \D+")

_MOST_CATEGORIES = 12  # So few values are categories, whatever the column is called.
_FEWEST_UNNAMED_IDS = 50
_IDS_PER_ROW = 0.05  # As for people with up to 20 rows each.
_LOOKED_AT_CELLS = 1_000_000


def warn_of_ids(records: Records, *, inputs: Collection[str], known: Collection[str]) -> None:
    """Warn of each column that looks like ids. It reads the first rows exactly, and so decides nothing else.

    Args:
        records: A private file, for which ``data.unit`` is not set.
        inputs: The columns that the model uses. Another column matters only if an id repeats in it.
        known: The columns whose meaning the config gives.
    """
    input_names = set(map(canonical_name, inputs))
    for name, counts in _undescribed_columns(records, known).items():
        is_input = canonical_name(name) in input_names
        if _looks_like_ids(name, counts, records.thousands):
            _warn_of_id_column(name, repeats=max(counts.values()) > 1, is_input=is_input)
        elif is_input and not names_codes(name) and (code := _padded_code(counts, records.thousands)):
            warnings.warn(
                f"{name!r} is read as a quantity, but {code!r} there looks like a code; if it is one, set "
                f"{setting('data.columns.' + name, 'category')}",
                stacklevel=1,
            )


def _warn_of_id_column(name: str, *, repeats: bool, is_input: bool) -> None:
    if repeats:
        warnings.warn(
            f"{name!r} looks like ids, and some repeat, but each row is protected by itself; if they are "
            f"people's, set {setting('data.unit', name)}"
            + (", which also keeps them out of the model" if is_input else ""),
            stacklevel=1,
        )
    elif is_input:
        warnings.warn(
            f"{name!r} looks like ids, but is not ignored; set {setting('data.unit', name)} or add it to "
            "data.ignore",
            stacklevel=1,
        )


def likely_ids(records: Records, *, known: Collection[str]) -> list[str]:
    """Return the columns that look like ids, of those that are not ``known``. This is for the terminal."""
    columns = _undescribed_columns(records, known)
    return [name for name, counts in columns.items() if _looks_like_ids(name, counts, records.thousands)]


def names_codes(name: str) -> bool:
    """Say whether a column's name, which is public, shows that its numbers are ids or codes.

    >>> [names_codes(name) for name in ("PatientID", "diag_1", "ICD-9", "ZIP", "age_at_diagnosis", "paid")]
    [True, True, True, True, False, False]
    """
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return _NAME_OF_CODES.fullmatch(" ".join(re.findall(r"[^\W\d_]+", words))) is not None


def are_ids(name: str, named: Mapping[str, float], *, different: float, rows: float) -> bool:
    """Return whether a column's common values are too likely to be ids to be published as categories.

    Privacy:
        Every argument is public or noised, so no row decides this for the others.

    Args:
        name: The column's name.
        named: The values that could be published, with their counts.
        different: The number of different values in the column, or 0 if that is too small to be told.
        rows: The number of rows that were counted.
    """
    most_rows_are_unnamed = sum(named.values()) < rows / 2
    if _names_people(name):
        return len(named) > _MOST_CATEGORIES or most_rows_are_unnamed
    return most_rows_are_unnamed and _are_many(different, rows)


def _names_people(name: str) -> bool:
    return _NAME_OF_PERSON_IDS.fullmatch(canonical_name(name)) is not None


def _are_many(different: float, rows: float) -> bool:
    return different >= max(_FEWEST_UNNAMED_IDS, _IDS_PER_ROW * rows)


def _looks_like_ids(name: str, counts: Counter[str], thousands: str) -> bool:
    if len(counts) <= _MOST_CATEGORIES:
        return False
    if _names_people(name) or _NAME_OF_ANY_IDS.search(name):
        return True
    if all(cell.isdecimal() for cell in counts):
        # Quantities vary as much as ids do, but a file is seldom in their order.
        in_order = list(counts) == sorted(counts, key=lambda cell: (len(cell), cell))
        return in_order and _are_many(len(counts), counts.total())
    texts = compress(counts, numbers_of(list(counts), thousands) == TEXT)
    words = [cell for cell in texts if cell.count(" ") <= 2 and not _WITH_UNIT.fullmatch(cell.strip())]
    return _are_many(len(words), counts.total())


def _padded_code(counts: Counter[str], thousands: str) -> str | None:
    """Return a cell such as 0389, if a column that is mostly numbers has one."""
    code = next((cell for cell in counts if _PADDED_CODE.fullmatch(cell.strip())), None)
    if code is None:
        return None
    numbers = sum(compress(counts.values(), numbers_of(list(counts), thousands) < TEXT))
    return code if 2 * numbers > counts.total() else None


def _undescribed_columns(records: Records, known: Collection[str]) -> dict[str, Counter[str]]:
    """Count the values that are not missing in the first rows of each column that is not ``known``."""
    passed_over = {"", *map(canonical_name, known)}
    positions = [i for i, name in enumerate(records.header) if canonical_name(name) not in passed_over]
    values = _first_values(records, positions)
    return {records.header[position]: counts for position, counts in values.items()}


def _count_present(cells: pa.Array) -> dict[str, int]:
    """Count the values that are not missing, in the order in which they first come."""
    found = cells.value_counts()
    texts, counts = pc.filter(found, ~are_missing(found.field("values"))).flatten()
    return dict(zip(texts.to_pylist(), counts.to_pylist(), strict=True))


def _first_values(records: Records, positions: list[int]) -> dict[int, Counter[str]]:
    """Count the values in the first rows of each column that can be read as cells."""
    if not positions:
        return {}
    counts: dict[int, Counter[str]] = {position: Counter() for position in positions}
    rows_left = _LOOKED_AT_CELLS // len(positions)
    with suppress(UserError):
        for lines, columns in records.batches(positions):
            for position, column in zip(positions, columns, strict=True):
                counts[position].update(_count_present(column[:rows_left]))
            rows_left -= len(lines)
            if rows_left <= 0:
                break
        return counts
    # An unused column may hold lists, or cells that are too long. Halving finds the others.
    if len(positions) == 1:
        return {}
    middle = len(positions) // 2
    return _first_values(records, positions[:middle]) | _first_values(records, positions[middle:])
