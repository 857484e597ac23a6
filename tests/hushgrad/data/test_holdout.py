"""The held-out split, and its noised metrics."""

import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accountants import SecureRandom
from hushgrad.data.holdout import HoldoutSplit, known_people, person_names

NAMES = st.lists(st.sampled_from([b"a", b"b", b"c", b"d", b"e", b"f"]), max_size=30)


def held(names, people, seed=0):
    return HoldoutSplit(names, people=people, holdout=0.5, seed=seed).held.tolist()


@given(NAMES, st.integers(0, 30), st.integers(0, 99))
def test_a_person_is_never_divided_and_moves_nobody(names, place, seed):
    more = [*names[:place], b"new", *names[place:], b"new"]
    sides = set(zip(more, held(more, True, seed), strict=True))
    assert len(sides) == len(set(more))
    assert set(zip(names, held(names, True, seed), strict=True)) <= sides


@given(NAMES, st.integers(0, 30), st.sampled_from([b"a", b"new"]), st.integers(0, 99))
def test_adding_a_row_adds_it_to_one_side_and_changes_nothing_else(names, place, new, seed):
    more = [*names[:place], new, *names[place:]]
    before, after = (list(zip(rows, held(rows, False, seed), strict=True)) for rows in (names, more))
    for row in before:
        after.remove(row)
    assert [name for name, _ in after] == [new]


def test_equal_rows_have_their_own_coins_and_the_key_is_fresh():
    assert 450 < sum(held([b"same"] * 1000, False)) < 550
    assert held([b"same"] * 100, False, None) != held([b"same"] * 100, False, None)


def test_one_id_however_it_is_typed():
    with pytest.warns(UserWarning, match="only in letter case"):
        names = list(
            person_names((cell, "") for cell in ("AB 12 34", " ab1234", "7", "7.0", "70", "1.1", "1.10"))
        )
    assert [names.index(name) for name in names] == [0, 0, 2, 2, 4, 5, 6]


def test_an_id_is_one_person_with_or_without_its_leading_zeros():
    with pytest.warns(UserWarning, match="^row 1: ids that differ only in leading zeros") as warned:
        names = list(
            person_names((cell, f"row {i}") for i, cell in enumerate(["007", "7", "07.0", "0", "00"]))
        )
    assert [names.index(name) for name in names] == [0, 0, 0, 3, 3]
    assert len(warned) == 1
    assert known_people(["0007"]) == {names[0]}
    with warnings.catch_warnings(action="error"):
        assert len(set(person_names((cell, "") for cell in ("007", "070", "700", "7000", "07a", "7a")))) == 6


def test_a_survey_sees_one_row_of_each_training_person():
    units = HoldoutSplit([b"%d" % (i % 50) for i in range(400)], people=True, holdout=0.3, seed=0)
    first, second = (units.one_row_each(1.0, SecureRandom(seed=seed)) for seed in (0, 1))
    assert sorted(units.unit_of_row[first]) == sorted(set(units.unit_of_row[~units.held]))
    assert (first != second).any()
