import datetime
import hashlib
import hmac

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

from pate import partition, rows

KEY = b"0123456789abcdef"


@given(st.lists(st.integers() | st.text(), min_size=1), st.integers(1, 300), st.data())
def test_removing_a_row_moves_no_other(ids, teachers, data):
    gone = data.draw(st.integers(0, len(ids) - 1))
    before = partition(ids, num_teachers=teachers, key=KEY)
    assert (
        partition(ids[:gone] + ids[gone + 1 :], teachers, key=KEY).tolist()
        == np.delete(before, gone).tolist()
    )
    digest = hmac.new(KEY, str(ids[gone]).encode(), hashlib.sha256).hexdigest()
    assert before[gone] == int(digest, 16) % teachers


@pytest.mark.parametrize(
    "wrap",
    [
        tuple,
        np.array,
        torch.tensor,
        pd.Series,
        lambda ids: np.array(ids).astype(str),
        lambda ids: [*map(np.int32, ids)],
    ],
)
def test_an_id_is_its_text_in_any_container(wrap):
    assert (
        partition(wrap([5, 70, -3]), 10**6, key=KEY) == partition(["5", "70", b"-3"], 10**6, key=KEY)
    ).all()


def test_shards_are_even_and_follow_the_key():
    first, second = (partition(range(10_000), 50, key=key) for key in (KEY, b"another"))
    assert stats.chisquare(np.bincount(first, minlength=50)).pvalue > 1e-3
    assert (first == second).mean() < 0.03
    assert len(set(partition(["7", "07", " 7"], 10**6, key=KEY))) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(ids=[1, 2.0]), r"ids\[1\] is 2.0"),
        (dict(ids=["a", None]), r"ids\[1\] is None"),
        (dict(ids="abc"), "ids is a str"),
        (dict(ids=np.zeros((2, 2), int)), "ids has shape"),
        (dict(num_teachers=0), "num_teachers is 0"),
        (dict(key="text"), "key is a str"),
        (dict(key=b""), "key is empty"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        partition(**dict(ids=[1], num_teachers=2, key=KEY) | change)


@pytest.mark.parametrize("extra", [[0.5, 1], [None, 2], [10**30, 0], ["a long word", 1]])
@pytest.mark.parametrize("wrap", [list, pd.DataFrame, lambda table: np.array(table, object)])
def test_a_rows_hash_survives_another_row_changing_the_tables_type(wrap, extra):
    table = [[1, 0], [-0, 3], [2, 2]]
    before = rows.digests(wrap(table))
    assert list(rows.digests(wrap([*table, extra])))[:3] == before
    assert len(set(before)) == 3


def test_other_kinds_of_row_are_hashed_by_content():
    day = datetime.date(2020, 1, 1)
    cells = [
        "ab",
        ["a", "b"],
        {"a": 1, "b": day},
        {"b": day, "a": 1.0},
        torch.ones(2),
        np.array([1, 1]),
        b"ab",
    ]
    found = list(rows.digests(cells))
    assert [found.index(digest) for digest in found] == [0, 1, 2, 2, 4, 4, 6]
    stored_zero = sparse.csr_matrix(([3.0, 0.0, 3.0, 3.0], [1, 2, 1, 2], [0, 2, 3, 4]))
    first, second, third = rows.digests(stored_zero)
    assert first == second != third
    with pytest.raises(TypeError, match="holds a object"):
        list(rows.digests([object()]))
