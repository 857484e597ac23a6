"""Rows in whatever form an estimator takes: an array, a tensor, a data frame, a sparse matrix or a list.

Nothing here converts a whole list at once, since the type of the result would depend on every row.
"""

import copy
import hashlib
import pickle
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy import sparse

from pate.histograms import Ints

Rows = Any


def as_rows(name: str, rows: Rows) -> Rows:
    if hasattr(rows, "detach"):
        rows = rows.detach().cpu()
        rows = (rows.float() if rows.is_floating_point() and rows.element_size() < 4 else rows).numpy()
    if sparse.issparse(rows):
        return rows.tocsr()
    if (isinstance(rows, np.ndarray) and rows.ndim) or hasattr(rows, "iloc") or isinstance(rows, list):
        return rows
    if isinstance(rows, Sequence) and not isinstance(rows, str | bytes):
        return list(rows)
    if hasattr(rows, "__array__") and getattr(rows, "ndim", 1) != 0:
        return np.asarray(rows)
    raise TypeError(
        f"{name} is a {type(rows).__name__}; it must hold rows, as an array, a tensor, a data frame or a list"
    )


def count(rows: Rows) -> int:
    return rows.shape[0] if hasattr(rows, "shape") else len(rows)


def take(rows: Rows, indices: Ints) -> Rows:
    """A copy, which remembers nothing of where its rows stood."""
    if isinstance(rows, list):
        return [copy.deepcopy(rows[index]) for index in indices]
    if hasattr(rows, "iloc"):
        return rows.iloc[indices].reset_index(drop=True)
    return rows[indices] if sparse.issparse(rows) else np.asarray(rows[indices])


def copied(rows: Rows) -> Rows:
    """For code that may write to its input, as an estimator with ``copy=False`` does."""
    return take(rows, np.arange(count(rows)))


def column(name: str, values: Rows) -> list[Any]:
    """One plain Python value a row."""
    values = as_rows(name, values)
    if getattr(values, "ndim", 1) != 1:
        raise ValueError(f"{name} has shape {values.shape}; it must have one value for each row")
    cells = values if isinstance(values, list) else values.tolist()
    return [cell.item() if getattr(cell, "ndim", None) == 0 else cell for cell in cells]


def texts(name: str, ids: Rows) -> list[bytes]:
    """Each id's raw text, so that 7 and "7" are one person, and "007" is another."""
    found = []
    for row, value in enumerate(column(name, ids)):
        if isinstance(value, bool) or not isinstance(value, str | bytes | Integral):
            raise TypeError(
                f"{name}[{row}] is {value!r:.80}; each must be a string or an integer, so read the column as "
                "text and fill in those that are missing"
            )
        found.append(value if isinstance(value, bytes) else str(value).encode(errors="surrogatepass"))
    return found


def digests(rows: Rows) -> list[bytes]:
    """A hash of each row's values, whatever type the table around it has."""
    return [_digest(row) for row in _each(rows)]


def numbered(rows: Rows, contents: Sequence[bytes]) -> list[tuple[bytes, bytes]]:
    """For each row, a name made of its content and which copy it is; and a way to order equal names.

    Copies would otherwise all reach one teacher, and a table of categories has few distinct rows.

    Privacy:
        Removing a row removes one name, the last copy's, and every other name still stands for the same
        values. So copies are counted only among rows that agree to the bit, which equal hashes do not imply.
    """
    repeats, seen, found = Counter(contents), Counter[tuple[bytes, bytes]](), []
    for row, content in zip(_each(rows), contents, strict=True):
        exact = hashlib.sha256(pickle.dumps(row)).digest() if repeats[content] > 1 else b""
        found.append((b"%b/%d" % (content, seen[content, exact]), exact))
        seen[content, exact] += 1
    return found


def _each(rows: Rows) -> Iterable[Any]:
    if sparse.issparse(rows):
        return (_nonzeros(rows[index : index + 1]) for index in range(count(rows)))
    return rows.itertuples(index=False, name=None) if hasattr(rows, "itertuples") else rows


def _nonzeros(row: Any) -> tuple[Any, Any]:
    row = row.copy()
    row.sum_duplicates()
    row.eliminate_zeros()
    return row.indices, row.data


def _digest(value: Any) -> bytes:
    if hasattr(value, "detach"):
        value = as_rows("a row", value[None])[0]
    if isinstance(value, Mapping):
        value = sorted((_digest(key), _digest(cell)) for key, cell in value.items())
    if isinstance(value, np.ndarray) and value.dtype.kind not in "biuf":
        value = value.tolist()
    if isinstance(value, list | tuple) and not all(map(_is_number, value)):
        content = b"l" + b"".join(map(_digest, value))
    elif isinstance(value, list | tuple | np.ndarray) or _is_number(value):
        numbers = np.array(value, np.float64, ndmin=1) + 0.0  # Which makes -0 into 0.
        numbers[np.isnan(numbers)] = np.nan
        content = b"n" + numbers.tobytes()
    elif isinstance(value, bytes):
        content = b"b" + value
    elif isinstance(value, str | Integral) or hasattr(value, "isoformat") or type(value).__name__ in _PRINTED:
        content = b"s" + str(value).encode(errors="surrogatepass")
    else:  # Its text might hold an address, which other rows can move.
        raise TypeError(
            f"a row holds a {type(value).__name__}, which has no fixed content to hash; use numbers, text "
            "and dates"
        )
    return hashlib.sha256(content).digest()


_PRINTED = ("Decimal", "NAType", "Period", "PosixPath", "Timedelta", "timedelta", "UUID", "WindowsPath")


def _is_number(value: Any) -> bool:
    """None counts, since a column of numbers turns it into NaN."""
    too_large = isinstance(value, int) and value.bit_length() > 1000
    return isinstance(value, Real | np.bool_ | None) and not too_large
