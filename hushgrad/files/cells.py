"""What one cell says: a name, a number, a date or nothing.

This is not left to pandas, which guesses a column's type and format from its rows.

Privacy:
    Every function here reads one cell, and nothing of the cells around it.
"""

import math
import re
import unicodedata
from contextlib import suppress
from enum import IntEnum
from functools import lru_cache

from hushgrad.files import dates

TEXT = math.inf  # What number_of gives for a cell that is neither a number nor missing.

MISSING_WORDS = frozenset(
    ["", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "\\n", "#div/0!", "#value!"]
)
LONGEST_NUMBER = 64  # Characters.
# By the mark that separates thousands, as in 1,234.5 and 1.234,5.
GROUPED = {
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?"),
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(?:\.\d{3})+(?:,\d*)?"),
}
BOUND_WORDS = ("over", "above", "under", "below", "more than", "less than", "at least", "at most", "up to")

_NO_NUMBER = frozenset(["-", "--", "."])  # But - may be a class.
# Makes a true minus sign plain, and drops currency and percent signs.
_PLAIN_SIGNS = str.maketrans({"\N{MINUS SIGN}": "-"} | dict.fromkeys("$€£¥%"))
# As in 1 234,5 and 1'234.5.
_SPACED = re.compile(r"[-+]?\d{1,3}(?:[ '\N{RIGHT SINGLE QUOTATION MARK}]\d{3})+(?:[.,]\d+)?")
_FRACTION = re.compile(r"(?P<whole>[-+]?\d+)[.,](?P<fraction>\d*)")
_BOOKKEEPING_MINUS = re.compile(r"^(?:\(([\d., ]+)\)|([\d., ]+)-)$")  # As in (5) and 5-.
_BOUND = re.compile(
    rf"(?:[<>]=?|=[<>]|[≤≥]|{'|'.join(BOUND_WORDS)}) ?(?P<after>.+)"
    r"|(?P<before>.+?) ?(?:\+|(?:or|and) (?:more|less|over|under|above|below|older|younger|up))",
    re.IGNORECASE,
)
_KEPT_AS_TEXT = re.compile(r"'(.+)|=\"(.+)\"")  # As spreadsheets are told to keep a number as it is typed.
_LAKHS = re.compile(r"-?[1-9]\d?(?:,\d\d)+,\d{3}(?:\.\d+)?")  # As in 12,34,567.


class Form(IntEnum):
    """How a cell spells its number."""

    BASIC = 0  # In a way that every release reads, or else it has none.
    BASIC_DATE = 1  # As a date that every release reads.
    FURTHER = 2  # In a way that the first version of reading took for text, as it did all those below.
    FURTHER_DATE = 3
    CENSORED = 4  # As a bound, such as >89.
    AMBIGUOUS_DATE = 5  # It has no number until the order of day and month is declared.
    CONTRARY_DATE = 6  # It would have one in the other order.


def text_of(raw: bytes) -> str:
    """Decode a binary cell. Bytes that are not text become hexadecimal, so different ids stay different."""
    text = raw.decode(errors="surrogateescape")
    return text if re.sub(r"[\t\n\r]", "", text).isprintable() else f"0x{raw.hex()}"


def normalise_spaces(text: str) -> str:
    """Trim the text, make each run of white space one space, and compose its accents."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def canonical_name(text: str) -> str:
    """Return one spelling for names that differ only in letter case or spaces, and for 2, 2.0 and 2,0.

    >>> [canonical_name(text) for text in (" New  York", "2.00", "3,1", "3.10", "1,000")]
    ['new york', '2', '3.1', '3.10', '1,000']
    """
    name = normalise_spaces(text).lower()
    number = _FRACTION.fullmatch(name) if len(name) <= LONGEST_NUMBER else None
    if not number or GROUPED[","].fullmatch(name):
        return name
    if number["fraction"].strip("0"):
        return f"{number['whole']}.{number['fraction']}"
    return number["whole"]


def loose_name(text: str) -> str:
    """Do as :func:`canonical_name`, and drop a fraction's last zeros, as the first version of reading did."""
    name = normalise_spaces(text).lower()
    number = _FRACTION.fullmatch(name) if len(name) <= LONGEST_NUMBER else None
    if not number:
        return name
    return f"{number['whole']}.{number['fraction'].rstrip('0')}".rstrip(".")


def is_missing(text: str) -> bool:
    """Say whether the cell is empty, or holds a word for a missing value such as NA."""
    return text.strip().lower() in MISSING_WORDS


def number_of(text: str, thousands: str, date_order: str | None = None) -> float:
    """Return the cell's number: NaN if it is missing, and ``TEXT`` if it is not a number.

    A date is its days since 1970, a time of day its seconds, and a censored number its bound.
    ``thousands`` settles 1,234 and 1.234: it is the mark, if any, that separates thousands in those.
    ``date_order`` settles 01/02/2024.

    >>> [number_of(text, ",") for text in ("1,234", "1,5", "1.234,5", "$ 7", "1970-01-03", ">89", "?", "a")]
    [1234.0, 1.5, 1234.5, 7.0, 2.0, 89.0, nan, inf]
    """
    number, _ = number_and_form(text, thousands, date_order)
    return number


def number_and_form(text: str, thousands: str, date_order: str | None) -> tuple[float, Form]:
    """Return :func:`number_of` the cell, and how it is spelt."""
    if len(text) > LONGEST_NUMBER:
        text = text.strip()
        if len(text) > LONGEST_NUMBER:
            return TEXT, Form.BASIC
    return _read_short(text, thousands, date_order)


@lru_cache(maxsize=1 << 16)
def _read_short(text: str, thousands: str, date_order: str | None) -> tuple[float, Form]:
    if is_missing(text) or text.strip() in _NO_NUMBER:
        return math.nan, Form.BASIC
    text = _with_plain_signs(text)
    with suppress(ValueError, OverflowError):
        plain = _without_thousands_marks(text, thousands)
        if moment := dates.basic_date(plain, date_order):
            return dates.days_of(moment), Form.BASIC_DATE
        return _decimal(plain), Form.BASIC
    try:
        return _further_form(text, thousands, date_order)
    except dates.AmbiguousDate:
        return TEXT, Form.AMBIGUOUS_DATE
    except dates.ContraryDate:
        return TEXT, Form.CONTRARY_DATE
    except (ValueError, OverflowError):
        return TEXT, Form.BASIC


def _further_form(text: str, thousands: str, date_order: str | None) -> tuple[float, Form]:
    """Read a cell that is in no basic form. Raises ``ValueError`` if it is text."""
    if not any(map(str.isdecimal, text)):
        raise ValueError(text)
    if moment := dates.any_date(text, date_order):
        return dates.days_of(moment), Form.FURTHER_DATE
    if (seconds := dates.time_of_day(text)) is not None:
        return seconds, Form.FURTHER

    form = Form.FURTHER
    if bound := _BOUND.fullmatch(text):
        text = bound["after"] or bound["before"]
        form = Form.CENSORED
    elif kept := _KEPT_AS_TEXT.fullmatch(text):
        text = kept[1] or kept[2]
    text = "".join(sign for sign in text if unicodedata.category(sign) != "Sc")  # Any currency's.
    text = text.strip().replace("\N{EN DASH}", "-")
    if _LAKHS.fullmatch(text):
        text = text.replace(",", "")
    return _decimal(_without_thousands_marks(text, thousands)), form


def _decimal(text: str) -> float:
    value = float(text.replace(",", "."))
    return value if math.isfinite(value) else math.nan


def _with_plain_signs(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).translate(_PLAIN_SIGNS)
    text = normalise_spaces(text).replace("- ", "-")
    return _BOOKKEEPING_MINUS.sub(r"-\1\2", text)


def _without_thousands_marks(text: str, thousands: str) -> str:
    if _SPACED.fullmatch(text):
        return re.sub(r"[^-\d.,]", "", text)
    is_unambiguous = text.count(",") + text.count(".") > 1
    for mark, pattern in GROUPED.items():
        if pattern.fullmatch(text) and (mark == thousands or is_unambiguous):
            return text.replace(mark, "")
    return text
