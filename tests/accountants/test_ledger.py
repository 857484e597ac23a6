import json
import math
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accountants import BudgetExceeded, Gaussian, Laplace, Ledger, Poisson, Statement, epsilon
from accountants.statement import round_up

STEP = Poisson(0.01, Gaussian(4.0))


def test_charges_compose_and_a_refused_one_records_nothing():
    ledger = Ledger(epsilon=1.5, delta=1e-5)
    assert ledger.epsilon() == 0
    ledger.spend(STEP * 10_000)
    ledger.spend(STEP * 10_000)
    with pytest.raises(BudgetExceeded, match=r"past the budget of 1\.5"):
        ledger.spend(STEP * 10_000)
    assert ledger.epsilon() == epsilon(STEP * 20_000, delta=1e-5)
    assert len(ledger.charges) == 2


def test_a_pure_budget_can_be_spent_exactly():
    ledger = Ledger(epsilon=1, delta=0)
    for _ in range(4):
        ledger.spend(Laplace(4))
    assert ledger.epsilon() == 1
    with pytest.raises(BudgetExceeded):
        ledger.spend(Laplace(1e6))


def test_a_reservation_holds_its_budget_before_it_is_spent():
    ledger = Ledger(epsilon=1.0, delta=1e-5)
    plan = ledger.reserve(STEP, steps=10_000)
    plan.spend()
    assert ledger.epsilon() == epsilon(STEP, delta=1e-5)
    assert ledger.planned_epsilon() == epsilon(STEP * 10_000, delta=1e-5)
    with pytest.raises(BudgetExceeded):
        ledger.spend(STEP * 5_000)


def test_plans_reserved_together_are_one_charge_or_none():
    ledger = Ledger(epsilon=1.0, delta=0)
    with pytest.raises(BudgetExceeded):
        ledger.reserve_together([(Laplace(10), 2), (Laplace(2), 2)])
    assert ledger.charges == ()
    small, large = ledger.reserve_together([(Laplace(10), 2), (Laplace(4), 2)])
    small.spend(), large.spend()
    assert len(ledger.charges) == 1
    assert [ledger.epsilon(), ledger.planned_epsilon()] == pytest.approx([0.35, 0.7])


def test_a_reservation_ends_even_without_a_limit():
    plan = Ledger(epsilon=math.inf, delta=1e-5).reserve(Gaussian(0), steps=1)
    plan.spend()
    with pytest.raises(BudgetExceeded):
        plan.spend()
    assert plan.taken == 1


def test_bad_input_leaves_the_ledger_unchanged():
    for budget in (0, -1, math.nan):
        with pytest.raises(ValueError, match="epsilon is"):
            Ledger(epsilon=budget, delta=1e-5)
    ledger = Ledger(epsilon=math.inf, delta=1e-5)
    with pytest.raises(TypeError, match="event is"):
        ledger.spend(1.0)
    assert ledger.charges == ()


@given(st.floats(0, 1e9))
def test_epsilon_is_shown_rounded_up(value):
    assert Decimal(repr(value)) <= Decimal(round_up(value)) <= Decimal(repr(value)) * Decimal("1.001")


def test_a_statement_without_a_guarantee_says_so():
    statement = Statement(epsilon=math.inf, delta=1e-5, units=10, charges=(), seeded=False)
    assert "no privacy guarantee" in str(statement)
    assert json.loads(json.dumps(statement.to_dict(), allow_nan=False))["epsilon"] is None
