"""Which teacher sees which rows."""

import hmac
from collections.abc import Iterable

import numpy as np

from accountants import checks
from pate import rows
from pate.histograms import Ints
from pate.rows import Rows


def partition(ids: Rows, num_teachers: int, *, key: bytes) -> Ints:
    """The teacher of each row: HMAC-SHA256 of its id's text, modulo ``num_teachers``.

    Privacy:
        A row's teacher depends on its id and the key alone. So one person reaches one teacher, and adding or
        removing a person moves no other row. The key must not depend on the data.

    >>> partition(["ann", 7, "ann", "7"], num_teachers=250, key=b"example").tolist()
    [52, 15, 52, 15]
    """
    return assign(rows.texts("ids", ids), num_teachers, key)


def assign(names: Iterable[bytes], num_teachers: int, key: bytes) -> Ints:
    num_teachers = check_teachers(num_teachers)
    if not isinstance(key, bytes | bytearray):
        raise TypeError(f"key is a {type(key).__name__}; it must be bytes, such as secrets.token_bytes(32)")
    if not key:
        raise ValueError("key is empty; use secrets.token_bytes(32)")
    return np.array(
        [int.from_bytes(hmac.digest(key, name, "sha256")) % num_teachers for name in names], np.int64
    )


def members(teachers: Ints, num_teachers: int) -> list[Ints]:
    """Each teacher's rows, in their own order."""
    return np.split(
        np.argsort(teachers, kind="stable"), np.bincount(teachers, minlength=num_teachers).cumsum()[:-1]
    )


def check_teachers(num_teachers: int) -> int:
    return checks.whole("num_teachers", num_teachers, least=1, most=10**7)
