"""Reading many cells at once, with Arrow's kernels.

Privacy:
    Each function gives every cell what its namesake in :mod:`hushgrad.files.cells` gives it alone. A kernel
    takes only the cells that match a pattern for which the two agree, and leaves the rest to that function.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hushgrad.files import cells, dates
from hushgrad.files.cells import GROUPED, LONGEST_NUMBER, MISSING_WORDS, TEXT, Form

Mask = NDArray[np.bool_]
Floats = NDArray[np.float64]
Forms = NDArray[np.uint8]

_DECIMAL = r"^-?\d+(?:[.,]\d+)?(?:[eE][-+]?\d\d?)?$"
# Within these years, a float holds the microseconds since 1970 exactly.
_ISO_MOMENT = r"^(?:19|20)\d\d-\d\d-\d\d(?:[ T]\d\d:\d\d:\d\d(?:\.\d{1,6})?(?:Z|\+00:00| UTC)?)?$"
_WORD_OR_UUID = r"^(?:[A-Za-z][ -~]*|[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12})$"
_FIRST_WORDS = "|".join([*(month[:3] for month in dates.MONTHS), *dates.WEEKDAYS])
_FIRST_LETTERS_OF_BOUNDS = "|".join(word[:2] for word in cells.BOUND_WORDS)
# A word that may be missing, infinite, a date or a bound.
_DOUBTFUL_WORD = rf"(?i)[$%]|^(?:[nafiltyu/.]*$|(?:{_FIRST_WORDS}|{_FIRST_LETTERS_OF_BOUNDS}).*\d)"
# ASCII with single spaces, which is no number with a decimal mark.
_SIMPLE_NAME = r"^(?:[-+]?\d+|[-+\d.,]*[!-*/:-~][!-~]*|\d+-[!-~]*)(?: [!-~]+)*$"


def matches(texts: pa.Array, pattern: str) -> Mask:
    """Return whether each text holds a match of the RE2 ``pattern``."""
    return as_mask(pc.match_substring_regex(texts, pattern))


def as_mask(flags: pa.Array) -> Mask:
    """Return an Arrow array of booleans as NumPy's."""
    return flags.to_numpy(zero_copy_only=False)


def trimmed(texts: pa.Array) -> pa.Array:
    """Return the texts without the spaces at their ends."""
    return pc.ascii_trim(texts, " ")


def joined_lines(lines: pa.Array) -> str:
    """Return the texts as one, with a line feed between each two."""
    return pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0].as_py()


def are_missing(texts: pa.Array) -> Mask:
    """Return :func:`~hushgrad.files.cells.is_missing` for each text."""
    missing = as_mask(pc.is_in(pc.ascii_lower(trimmed(texts)), pa.array(MISSING_WORDS, texts.type)))
    unusual = np.flatnonzero(matches(texts, r"[^ -~]"))
    missing[unusual] = [cells.is_missing(text) for text in texts.take(unusual).to_pylist()]
    return missing


def canonical_names(texts: pa.Array) -> pa.Array:
    """Return :func:`~hushgrad.files.cells.canonical_name` for each text."""
    texts = trimmed(texts)
    unusual = pa.array(~matches(texts, _SIMPLE_NAME))
    names = [cells.canonical_name(text) for text in texts.filter(unusual).to_pylist()]
    lower = pc.ascii_lower(texts)
    return pc.replace_with_mask(lower, unusual, pa.array(names, texts.type)) if names else lower


def numbers_and_forms(texts: pa.Array, thousands: str, date_order: str | None) -> tuple[Floats, Forms]:
    """Return :func:`~hushgrad.files.cells.number_and_form` for each text."""
    numbers = np.empty(len(texts))
    forms = np.zeros(len(texts), np.uint8)
    positions = np.arange(len(texts))  # Of the texts that are still unread.
    texts = trimmed(texts)

    def read(chosen: Mask, kernel: Callable[[pa.Array], tuple[Floats | float, Forms | Form]]) -> None:
        nonlocal texts, positions
        chosen &= pc.binary_length(texts).to_numpy() <= LONGEST_NUMBER
        if not chosen.any():
            return
        with suppress(pa.ArrowInvalid):  # As for the 30th of February. They are then read one by one.
            numbers[positions[chosen]], forms[positions[chosen]] = kernel(pc.filter(texts, chosen))
            texts = pc.filter(texts, ~chosen)
            positions = positions[~chosen]

    if thousands:
        grouped = matches(texts, rf"^(?:{GROUPED[thousands].pattern})$")
        read(grouped, lambda chosen: _decimals(pc.replace_substring(chosen, thousands, "")))
    read(matches(texts, _DECIMAL), _decimals)
    read(matches(texts, _ISO_MOMENT), _days)
    read(matches(texts, _WORD_OR_UUID) & ~matches(texts, _DOUBTFUL_WORD), lambda _: (TEXT, Form.BASIC))

    if len(positions):
        rest = [cells.number_and_form(text, thousands, date_order) for text in texts.to_pylist()]
        numbers[positions], forms[positions] = zip(*rest, strict=True)
    return numbers, forms


def _decimals(texts: pa.Array) -> tuple[Floats, Form]:
    return pc.replace_substring(texts, ",", ".").cast(pa.float64()).to_numpy(), Form.BASIC


def _days(texts: pa.Array) -> tuple[Floats, Forms]:
    forms = np.where(as_mask(pc.ends_with(texts, "UTC")), Form.FURTHER_DATE, Form.BASIC_DATE)
    moments = pc.replace_substring_regex(texts, r"(?:Z|\+00:00| UTC)$", "").cast(pa.timestamp("us"))
    return moments.cast(pa.int64()).to_numpy() / 1e6 / dates.SECONDS_A_DAY, forms.astype(np.uint8)


def as_bytes(columns: list[pa.Array]) -> NDArray[np.uint8]:
    """Return columns of one length in Arrow's own format, to be put on a shelf."""
    return np.frombuffer(pa.record_batch(columns, names=[""] * len(columns)).serialize(), np.uint8)


def from_bytes(content: NDArray[np.uint8], count: int) -> list[pa.Array]:
    """Return the ``count`` columns of text that :func:`as_bytes` was given."""
    schema = pa.schema([("", pa.string())] * count)
    return pa.ipc.read_record_batch(pa.py_buffer(content), schema).columns
