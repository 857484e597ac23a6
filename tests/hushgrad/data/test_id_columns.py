"""Without ``data.unit``, a column of ids is warned of, and none of its values is published."""

import csv
import warnings
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from hushgrad.config import load_config
from hushgrad.data.id_columns import warn_of_ids
from hushgrad.data.parsed_cells import Chunk
from hushgrad.data.records import open_records
from hushgrad.tables.category_counts import CategoryCounts

ORDERS = ("tabular", "data.path=orders.csv", "data.target=returned", "training.epochs=0.2")


@pytest.fixture
def orders(here):
    """Most buyers have three orders, and one has hundreds."""

    def write(column):
        rng = np.random.default_rng(0)
        buyers = [f"card-{row // 3}" for row in range(2400)] + ["card-of-a-regular"] * 400
        with (here / "orders.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow([column, "shop", "price", "day", "returned"])
            for row, buyer in enumerate(buyers):
                day = np.datetime64("2020-01-01") + row // 4
                writer.writerow([buyer, rng.choice(["east", "west"]), rng.integers(9999), day, row % 2])

    return write


@pytest.mark.parametrize("column", ["paid with", "Customer ID"])
def test_a_frequent_id_is_not_published_unless_it_is_declared_a_category(column, orders, run, released, here):
    orders(column)
    status, _, said = run("train", *ORDERS, "seed=1", "--out", "out")
    assert (status, f"set 'data.unit={column}'" in said) == (0, True), said
    assert (b"regular" in released(), b"east" in released()) == (False, True)

    (here / "declared.yaml").write_text(f"preset: tabular\ndata:\n  columns:\n    {column}: category\n")
    status, _, said = run("train", "declared.yaml", *ORDERS[1:], "seed=1", "--out", "declared")
    assert (status, "looks like ids" in said, b"regular" in released("declared")) == (0, False, True)


def test_only_the_ids_are_warned_of_even_if_they_are_ignored(orders, here):
    orders("paid with")
    records = open_records("data.path", here / "orders.csv", load_config("tabular").data, ["returned"])
    with warnings.catch_warnings(record=True, action="always") as caught:
        warn_of_ids(records, inputs=["shop", "price", "day"], known=["returned"])
    (warning,) = caught
    assert str(warning.message).startswith("'paid with' looks like ids, and some repeat")


def test_whole_numbers_in_rising_order_look_like_ids(here):
    weights = np.random.default_rng(0).integers(40, 400, size=600)
    lines = [f"{95 + row // 4},{weight},{row % 2}" for row, weight in enumerate(weights)]
    (here / "visits.csv").write_text("\n".join(["code,weight,ill", *lines]))
    records = open_records("data.path", here / "visits.csv", load_config("tabular").data, ["ill"])
    with warnings.catch_warnings(record=True, action="always") as caught:
        warn_of_ids(records, inputs=["code", "weight"], known=["ill"])
    (warning,) = caught
    assert "set data.unit=code" in str(warning.message)


def _repeated_and_different(counts):
    """Count the cells one chunk of a row at a time."""
    total = CategoryCounts()
    for cell in counts.elements():
        total.add(Chunk.parse(np.arange(1), [pa.array([cell])], ",", None).column(0))
    return total.repeated_and_different()


def test_a_row_moves_one_count_of_a_column_by_one_or_brings_one_in_at_two():
    counts = Counter(a=1, b=2, c=9)
    before = _repeated_and_different(counts)
    for value in "abcd":
        after = _repeated_and_different(counts + Counter([value]))
        (changed,) = (key for key in after if after[key] != before.get(key))
        assert (after[changed], set(before) <= set(after)) == (before.get(changed, 1) + 1, True)
