"""The units of privacy in a data set, and which of them are held out."""

import hashlib
import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from accountants import SecureRandom
from hushgrad.errors import UserError
from hushgrad.files.cells import is_missing, normalise_spaces

_DIGEST_BYTES = 16
_WHOLE_WITH_ZEROS = re.compile(r"^(\d+)[.,]0+$")


class HoldoutSplit:
    """Which unit each row belongs to, and which rows are held out.

    Args:
        names: A name for each row: its person's id, or else its content.
        people: Whether rows with one name are one unit. Otherwise each row is a unit.
        holdout: The probability that a unit is held out.
        seed: Makes the key repeatable. With None it comes from the operating system.

    Privacy:
        A unit is held out on a coin of its own: a keyed hash of its name, and among equal rows of which copy
        it is. So a person is never divided, and adding a unit moves no other. The key is secret, and so are
        ``count``, the sizes of the two parts, and the number of rows of people.
    """

    count: int  # Of units, held out or not.
    unit_of_row: NDArray[np.intp]  # Each row's unit.
    held: NDArray[np.bool_]  # Whether each row is held out.

    def __init__(self, names: Iterable[bytes], *, people: bool, holdout: float, seed: int | None) -> None:
        self.people = people
        self.holdout = holdout
        if not (people or holdout):
            self.count = sum(1 for _ in names)
            self.unit_of_row = np.arange(self.count)
            self.held = np.zeros(self.count, bool)
            return

        keyed_hash = _keyed_hash(SecureRandom(seed=seed, stream="split").secret(32))
        joined = bytearray()
        for name in names:
            joined += keyed_hash(name)
        digests = np.frombuffer(joined, f"V{_DIGEST_BYTES}")
        name_of_row = _ranks(digests)
        rows_per_name = np.bincount(name_of_row)
        coins = digests.view("<u8")[::2].copy()  # The first 64 bits of each digest.
        if people:
            self.count = len(rows_per_name)
            self.unit_of_row = name_of_row
        else:
            self.count = len(digests)
            self.unit_of_row = np.arange(self.count)
            # Equal rows are different units, so each copy after the first needs a coin of its own.
            for row, copy in _later_copies(name_of_row, rows_per_name):
                digest = keyed_hash(b"%b/%d" % (digests[row].tobytes(), copy))
                coins[row] = int.from_bytes(digest[:8])
        self.held = coins < np.uint64(int(holdout * 2**64))

    def one_row_each(self, rate: float, rng: SecureRandom) -> NDArray[np.bool_]:
        """Return a mask with one row, at random, of each training unit that is in a Poisson sample."""
        rows = np.arange(len(self.unit_of_row))
        if self.people:
            shuffled_by_unit = np.lexsort((rng.words(len(rows), np.uint64), self.unit_of_row))
            is_first_of_unit = np.diff(self.unit_of_row[shuffled_by_unit], prepend=-1) > 0
            rows = shuffled_by_unit[is_first_of_unit]
        sampled_rows = rows[rng.poisson_sample(len(rows), sample_rate=rate)]
        chosen = np.zeros(len(self.unit_of_row), bool)
        chosen[sampled_rows] = True
        return chosen & ~self.held


def _keyed_hash(key: bytes) -> Callable[[bytes], bytes]:
    keyed = hashlib.blake2b(key=key, digest_size=_DIGEST_BYTES)

    def digest(name: bytes) -> bytes:
        state = keyed.copy()
        state.update(name)
        return state.digest()

    return digest


def _ranks(digests: NDArray[np.void]) -> NDArray[np.intp]:
    """Return the inverse that ``np.unique`` would, which is slow to compare bytes."""
    high, low = digests.view(">u8").reshape(-1, 2).T.astype(np.uint64)
    order = np.lexsort((low, high))
    is_new = np.zeros(len(order), bool)
    is_new[1:] = (np.diff(high[order]) != 0) | (np.diff(low[order]) != 0)
    ranks = np.empty(len(order), np.intp)
    ranks[order] = is_new.cumsum()
    return ranks


def _later_copies(
    name_of_row: NDArray[np.intp], rows_per_name: NDArray[np.intp]
) -> Iterator[tuple[int, int]]:
    """Return each row whose name an earlier row has, with the number of those earlier rows."""
    rows_by_name = np.argsort(name_of_row, kind="stable")
    starts = rows_per_name.cumsum() - rows_per_name
    copies = np.arange(len(rows_by_name)) - np.repeat(starts, rows_per_name)
    is_later = copies > 0
    return zip(rows_by_name[is_later].tolist(), copies[is_later].tolist(), strict=True)


def known_people(ids: Iterable[str]) -> set[bytes]:
    """Return the names that :func:`person_names` gives these ids, passing over those that are missing."""
    return {_name_of_id(_spelling_of_id(cell)) for cell in ids if not is_missing(cell)}


def _name_of_id(spelling: str) -> bytes:
    # A spreadsheet drops the zeros of 007 in the cells that it takes for numbers, and keeps them in text.
    if spelling.isdigit():
        return (spelling.lstrip("0") or "0").encode()
    return spelling.lower().encode()


def _spelling_of_id(cell: str) -> str:
    # A spreadsheet writes whole numbers as 7.0 once their column has a gap.
    return _WHOLE_WITH_ZEROS.sub(r"\1", normalise_spaces(cell).replace(" ", ""))


class _LeadingZeros:
    """Warns once if some whole-number ids are padded with zeros, and others are shorter than those."""

    def __init__(self) -> None:
        self._longest_padded = 0
        self._shortest = math.inf
        self._has_warned = False

    def see(self, digits: str, where: str) -> None:
        self._shortest = min(self._shortest, len(digits))
        if len(digits) > 1 and digits.startswith("0"):
            self._longest_padded = max(self._longest_padded, len(digits))
        if self._shortest < self._longest_padded and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{where}: ids that differ only in leading zeros, as 007 and 7 do, are taken as one person; "
                "if they are different people, the guarantee needs ids that differ otherwise",
                stacklevel=1,
            )


def person_names(ids: Iterable[tuple[str, str]], column: str | None = None) -> Iterator[bytes]:
    """Yield one name for all the spellings of a person's id.

    Args:
        ids: Each row's id, and where it stands, for messages.
        column: The name of their column, for messages.

    Raises:
        UserError: If an id is missing.
    """
    first_spellings: dict[bytes, int] = {}  # As hashes, which take less memory.
    warned = False
    zeros = _LeadingZeros()
    for cell, where in ids:
        if is_missing(cell):
            which = "that data.unit names" if column is None else f"in {column!r}, which data.unit names,"
            raise UserError(f"{where}: the id {which} is missing; fill it in, or remove the row")
        spelling = _spelling_of_id(cell)
        name = _name_of_id(spelling)
        if spelling.isdigit():
            zeros.see(spelling, where)
        elif not warned:
            first_spelling = first_spellings.setdefault(name, hash(spelling))
            if first_spelling != hash(spelling):
                warned = True
                first_spellings.clear()
                warnings.warn(
                    f"{where}: ids that differ only in letter case are taken as one person; if they are "
                    "different people, the guarantee needs ids that differ otherwise",
                    stacklevel=1,
                )
        yield name
