"""Dates and times of day, each read from one cell.

This is not left to pandas or dateutil. pandas guesses a column's format from its rows: a first row of
13/01/2024 moved 03/04/2024 from March to April. dateutil reads 5 as a date in the current month.
"""

import math
import re
from datetime import UTC, date, datetime, timedelta, timezone

DAY_FIRST = "day-first"
MONTH_FIRST = "month-first"
SECONDS_A_DAY = 86400

MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_BASIC_FORMATS = {
    r"\d{4}/\d\d?/\d\d?": "%Y/%m/%d",
    r"\d\d?\.\d\d?\.\d{4}": "%d.%m.%Y",
    r"\d\d? \w{3} \d{4}": "%d %b %Y",
    r"\d\d?-\w{3}-\d{4}": "%d-%b-%Y",
}

_CLOCK = r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))? ?(?P<half>[ap]m)?"
_ZONE = r" ?(?:z|utc|gmt)? ?(?:(?P<sign>[-+])(?P<zone_hours>\d\d?):?(?P<zone_minutes>\d\d)?)?(?: utc)?"
_WEEKDAY = rf"(?:(?:{'|'.join(WEEKDAYS)})[a-z]*,? )?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_MONTH_NAME = r"(?P<month>[a-z]{3,9})\.?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_DATES = [
    re.compile(rf"{_WEEKDAY}{pattern}(?:(?:t|:|,? ){_CLOCK}{_ZONE}| utc)?")
    for pattern in (
        r"(?P<year>\d{4})(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?)",
        rf"(?P<first>\d\d?)(?P<mark>[-/])(?P<other>\d\d?)(?P=mark){_YEAR}",
        r"(?P<first>\d\d?)(?P<mark>\.)(?P<other>\d\d?)\.(?P<year>\d{4})",
        r"(?P<first>\d\d)(?P<mark>\.)(?P<other>\d\d)\.(?P<year>\d\d)",  # Not a version, such as 1.2.10.
        rf"{_DAY}[-/. ]?{_MONTH_NAME}(?:[-/ ]|, )?{_YEAR}",
        rf"{_MONTH_NAME}[-/ ]{_DAY}(?:[-/ ]|, ?)(?P<year>\d{{4}})",
    )
]
_TIME_OF_DAY = re.compile(_CLOCK)
_FIRST_SHORT_YEAR = 1969  # Two digits stand for the hundred years from this, as in POSIX.


class AmbiguousDate(Exception):
    """A date such as 01/02/2024, whose order was not declared."""


class ContraryDate(Exception):
    """A date that is one only in the other order than the declared one."""


def days_of(moment: datetime) -> float:
    """Return the days since 1970. A time with no zone is taken as UTC, whatever the computer's zone is."""
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / SECONDS_A_DAY


def date_of(days: float) -> date:
    """Undo :func:`days_of`, to the day. Beyond the calendar, return its first or its last day."""
    ordinal = date(1970, 1, 1).toordinal() + math.floor(days)
    return date.fromordinal(min(max(ordinal, 1), date.max.toordinal()))


def basic_date(text: str, order: str | None) -> datetime | None:
    """Return the date if it is in one of the forms that every release reads.

    Raises:
        ValueError: If it has such a form, but is no date.
    """
    if _ISO_DATE.match(text):
        return datetime.fromisoformat(text)
    if not (8 <= len(text) <= 11 and text[-1].isdigit()):  # Most numbers are spared the patterns.
        return None
    if order == MONTH_FIRST and "." in text:
        return None
    for pattern, date_format in _BASIC_FORMATS.items():
        if re.fullmatch(pattern, text):
            return datetime.strptime(text, date_format)
    return None


def any_date(text: str, order: str | None) -> datetime | None:
    """Return the date that the text spells, if any. ``order`` is ``DAY_FIRST``, ``MONTH_FIRST`` or None.

    >>> {str(any_date(text, None)) for text in ("25/11/2024", "11/25/2024", "25NOV2024", "Nov 25, 2024")}
    {'2024-11-25 00:00:00+00:00'}

    Raises:
        AmbiguousDate: If it could be either of two, and ``order`` is None.
        ContraryDate: If it is a date only in the other order.
    """
    text = text.lower()
    for pattern in _DATES:
        if match := pattern.fullmatch(text):
            parts = match.groupdict()
            if "first" in parts:
                return _in_order(parts, order)
            return _moment(parts, _month_number(parts["month"]), int(parts["day"]))
    return None


def time_of_day(text: str) -> float | None:
    """Return the seconds since midnight of a text such as 14:30 or 2:30 PM, if it is one."""
    match = _TIME_OF_DAY.fullmatch(text.lower())
    return _seconds(match.groupdict()) if match else None


def _in_order(parts: dict[str, str], order: str | None) -> datetime | None:
    first = int(parts["first"])
    other = int(parts["other"])
    readings = {DAY_FIRST: _moment(parts, other, first), MONTH_FIRST: _moment(parts, first, other)}
    possible = {moment for moment in readings.values() if moment is not None}
    if not possible:
        return None
    if order is None and parts["mark"] == "." and readings[DAY_FIRST]:  # Where points are used, days lead.
        return readings[DAY_FIRST]
    if order is None:
        if len(possible) > 1:
            raise AmbiguousDate
        return possible.pop()
    if readings[order] is None:
        raise ContraryDate
    return readings[order]


def _month_number(month: str) -> int:
    """Return the number of a month that is given by that or by the start of its name, or else 0."""
    if month.isdecimal():
        return int(month)
    return next((number for number, name in enumerate(MONTHS, 1) if name.startswith(month)), 0)


def _moment(parts: dict[str, str], month: int, day: int) -> datetime | None:
    year = int(parts["year"])
    if len(parts["year"]) == 2:
        year = _FIRST_SHORT_YEAR + (year - _FIRST_SHORT_YEAR) % 100
    seconds = _seconds(parts) if parts["hour"] else 0.0
    if seconds is None:
        return None
    offset = timedelta(hours=int(parts["zone_hours"] or 0), minutes=int(parts["zone_minutes"] or 0))
    try:
        zone = timezone(-offset if parts["sign"] == "-" else offset)
        return datetime(year, month, day, tzinfo=zone) + timedelta(seconds=seconds)
    except (ValueError, OverflowError):
        return None


def _seconds(parts: dict[str, str]) -> float | None:
    hour = int(parts["hour"])
    minute = int(parts["minute"])
    second = float((parts["second"] or "0").replace(",", "."))
    if hour > (12 if parts["half"] else 23) or minute > 59 or second >= 61:
        return None
    if parts["half"]:
        hour = hour % 12 + (12 if parts["half"] == "pm" else 0)
    return 3600 * hour + 60 * minute + second
