import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accountants import BudgetExceeded, Gaussian, Laplace, Ledger, epsilon, runs
from accountants.runs import NamedRun
from accountants.storage import Charge

PLAN = Charge(Gaussian(10.0), 10, seeded=False)


def steps_charged(ledger):
    return sum(charge.steps for charge in runs.record_of(ledger).charges)


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 10), st.booleans()), max_size=8))
def test_every_step_behind_a_release_is_paid_for_and_no_lost_one_is(history):
    """The oracle names each step, and keeps the set behind each checkpoint."""
    ledger = Ledger(epsilon=math.inf, delta=1e-5)
    run, checkpoints, seen, most = NamedRun(ledger, "a", PLAN), [((), frozenset())], set(), 0
    for choice, count, released in history:
        line, behind = checkpoints[choice % len(checkpoints)]
        most = max(most, len(seen | behind) + 10 - len(behind))
        number, count = run.start(line).number, min(count, 10 - len(behind))
        line = (*line, *[0] * (number - len(line)), count)
        checkpoints.append((line, behind := behind | {(number, i) for i in range(count)}))
        if released:
            run.release(line)
            seen |= behind
        assert len(seen) <= steps_charged(ledger) == most
    if not seen:
        assert len(ledger.charges) == bool(history)


def test_two_copies_that_both_started_cannot_both_be_released(tmp_path):
    budget = epsilon(PLAN.planned, delta=1e-5) * 1.001
    a, b = (NamedRun(Ledger(epsilon=budget, delta=1e-5, path=tmp_path / "l"), "a", PLAN) for _ in range(2))
    assert [a.start(()).number, a.start((4,)).number, b.start((4,)).number] == [0, 1, 2]
    a.release((4, 6))
    a.release((4, 6))
    with pytest.raises(BudgetExceeded, match="new charge"):
        b.release((4, 0, 6))
    with pytest.raises(BudgetExceeded, match="new charge"):
        b.check((4,))


def test_the_file_takes_version_3_only_with_a_run_and_cannot_forget_one(tmp_path):
    ledger = Ledger(epsilon=9, delta=1e-5, path=(path := tmp_path / "l"))
    ledger.spend(Laplace(9))
    assert json.loads(path.read_text())["format_version"] == 1
    run = NamedRun(ledger, "a", PLAN)
    run.start(())
    unreleased = path.read_text()
    run.release((3,))
    content = json.loads(path.read_text())
    assert (content["format_version"], content["runs"]) == (
        3,
        [{"name": "a", "position": 1, "paid": 10, "released": [3]}],
    )
    assert Ledger.open(path).charges == (Laplace(9), PLAN.planned)
    path.write_text(unreleased)
    with pytest.raises(ValueError, match="was replaced"):
        ledger.epsilon()
    for key, value in (("position", 2), ("paid", 2), ("released", [-1]), ("released", 3), ("name", 7)):
        path.write_text(json.dumps(content | {"runs": [content["runs"][0] | {key: value}]}))
        with pytest.raises(ValueError, match="corrupt"):
            Ledger.open(path)


def test_a_name_cannot_be_taken_up_with_another_plan():
    ledger = Ledger(epsilon=9, delta=1e-5)
    NamedRun(ledger, "a", PLAN).start(())
    for name, charge in (("a", PLAN._replace(event=Gaussian(9.0))), ("b", PLAN)):
        with pytest.raises(ValueError, match="does not hold the plan"):
            NamedRun(ledger, name, charge).start((2,))
