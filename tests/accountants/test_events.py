import dataclasses
import math

import pytest

from accountants import Gaussian, Laplace, Poisson, epsilon

STEP = Poisson(0.1, Gaussian(2.0))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (STEP * 3 + 4 * STEP, STEP * 7),
        (sum([STEP] * 2000), (STEP * 40) * 50),
        (Gaussian(2.0) * 4, Gaussian(1.0)),
        (Poisson(0.1, Gaussian(4.0) * 4), STEP),
        (Poisson(0.5, Poisson(0.2, Gaussian(2.0))), STEP),
        (Poisson(1, Laplace(1) + STEP), STEP + Laplace(1)),
    ],
    ids=range(6),
)
def test_equal_mechanisms_cost_the_same(one, other):
    assert epsilon(one, delta=1e-5) == epsilon(other, delta=1e-5)


def test_reusing_a_sample_costs_more_than_drawing_again():
    assert epsilon(Poisson(0.1, Gaussian(2.0) * 20), delta=1e-5) > 2 * epsilon(STEP * 20, delta=1e-5)


def test_events_are_frozen_values():
    assert len({STEP * 2, Poisson(0.1, Gaussian(2)) * 2, Gaussian(1), Laplace(1)}) == 3
    with pytest.raises(dataclasses.FrozenInstanceError):
        STEP.sample_rate = 0.5


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Gaussian(-1), "noise_multiplier is -1"),
        (lambda: Laplace(math.nan), "noise_multiplier is nan"),
        (lambda: Poisson(1.5, Gaussian(1)), "sample_rate is 1.5"),
        (lambda: Poisson(0.5, 1.0), "event is 1.0"),
        (lambda: Poisson(0.5, Laplace(1) * 2), "on one sample"),
        (lambda: Poisson(0.5, STEP * 2), "on one sample"),
        (lambda: STEP * -1, "repeats is -1"),
        (lambda: STEP * 2.5, "repeats is 2.5"),
    ],
)
def test_bad_events(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
