"""Events other than the Gaussian, against enumeration in mpmath and against dp-accounting."""

import itertools
import math

import mpmath
import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as peer
from hypothesis import given, settings
from hypothesis import strategies as st

from accountants import (
    METHODS,
    ZCDP,
    DiscreteGaussian,
    DiscreteLaplace,
    EpsilonDelta,
    Gaussian,
    Laplace,
    Poisson,
    RandomizedResponse,
    Shuffled,
    compose,
    epsilon,
    epsilon_bounds,
    reductions,
)


def pair(event):
    """The chance of each output with the unit and without it."""
    match event:
        case Poisson(rate, inner):
            return [((1 - rate) * q + rate * p, q) for p, q in pair(inner)]
        case RandomizedResponse(eps, answers):
            weights = [(mpmath.exp(eps), 1), (1, mpmath.exp(eps))] + [(1, 1)] * (answers - 2)
        case EpsilonDelta(eps, delta):
            return [((1 - delta) * p, (1 - delta) * q) for p, q in pair(RandomizedResponse(eps))] + [
                (delta, 0),
                (0, delta),
            ]
        case DiscreteLaplace(noise, shift):
            weights = [
                [mpmath.exp(-abs(k - c) / mpmath.mpf(noise * shift)) for c in (shift, 0)]
                for k in range(shift + 1)
            ]
            tail = 1 / (1 - mpmath.exp(-1 / mpmath.mpf(noise * shift)))
            weights = [[w * (tail if k in (0, shift) else 1) for w in row] for k, row in enumerate(weights)]
        case DiscreteGaussian(noise, shift):
            sigma = mpmath.mpf(noise * shift)
            weights = [[mpmath.npdf(k, c, sigma) for c in (shift, 0)] for k in range(-13, 14 + shift)]
    total = sum(p for p, _ in weights)
    return [(p / total, q / total) for p, q in weights]


def true_delta(events, eps):
    joint = [
        list(map(math.prod, zip(*outputs, strict=True))) for outputs in itertools.product(*map(pair, events))
    ]
    return max(
        sum(max(a - mpmath.exp(eps) * b, 0) for a, b in side) for side in (joint, map(reversed, joint))
    )


EVENTS = [
    DiscreteGaussian(0.7),
    DiscreteGaussian(0.5, 3),
    DiscreteLaplace(2.0),
    DiscreteLaplace(0.8, 4),
    RandomizedResponse(1.1),
    RandomizedResponse(2.0, 5),
    EpsilonDelta(0.4),
    EpsilonDelta(0.6, 1e-5),
]


@pytest.mark.parametrize("first", EVENTS, ids=repr)
@pytest.mark.parametrize(("rate", "delta"), [(1.0, 1e-4), (1.0, 0.05), (0.2, 1e-4)])
def test_against_every_output(first, rate, delta):
    events = [Poisson(rate, first)] * 2 + [RandomizedResponse(0.3, 3)]
    lower, upper = epsilon_bounds(compose(events), delta=delta)
    assert true_delta(events, upper) <= delta <= true_delta(events, lower) * (1 + 1e-9)
    assert upper <= 1.005 * lower or (rate < 1 and getattr(first, "delta", 0))
    for method in ("rdp", "rdp-classic", "optimal", "advanced", "basic"):
        assert epsilon(compose(events), delta=delta, method=method) >= lower


@pytest.mark.parametrize(
    ("event", "make"),
    [
        (DiscreteGaussian(5.0), lambda **k: peer.from_discrete_gaussian_mechanism(5.0, **k)),
        (DiscreteGaussian(6.0, 3), lambda **k: peer.from_discrete_gaussian_mechanism(18.0, 3, **k)),
        (
            Poisson(0.1, DiscreteGaussian(1.5)),
            lambda **k: peer.from_discrete_gaussian_mechanism(1.5, sampling_prob=0.1, **k),
        ),
        (DiscreteLaplace(8.0, 5), lambda **k: peer.from_discrete_laplace_mechanism(1 / 40, 5, **k)),
        (RandomizedResponse(math.log(1.5), 4), lambda **k: peer.from_randomized_response(8 / 9, 4, **k)),
    ],
    ids=lambda x: repr(x) if not callable(x) else "",
)
def test_long_runs_against_dp_accounting(event, make):
    expected = make(value_discretization_interval=1e-4).self_compose(200).get_epsilon_for_delta(1e-6)
    lower, upper = epsilon_bounds(event * 200, delta=1e-6)
    assert lower <= expected
    assert upper == pytest.approx(expected, rel=4e-3)


def test_a_delta_can_be_spent_exactly_and_no_further():
    assert epsilon(EpsilonDelta(1, 1e-5), delta=1e-5) == 1
    assert epsilon(EpsilonDelta(0.5, 5e-6) * 2, delta=1e-5, method="basic") == 1
    for method in ("pld", "rdp", "optimal", "basic"):
        assert epsilon(EpsilonDelta(1, 1e-5), delta=0.99e-5, method=method) == math.inf


def test_zcdp_costs_more_than_the_gaussian_that_has_it():
    lower, upper = epsilon_bounds(ZCDP(0.5) + Laplace(3), delta=1e-6)
    assert lower <= epsilon(Gaussian(1) + Laplace(3), delta=1e-6) < upper


@pytest.mark.parametrize(
    "make", [lambda x: Poisson(0.02 * x, Gaussian(x)) * 9, lambda x: EpsilonDelta(x / 9, x / 1e9)]
)
def test_a_long_schedule_is_rounded_outward(make, monkeypatch):
    lower, upper = epsilon_bounds(compose(map(make, np.linspace(1, 3, 60))), delta=1e-5)
    monkeypatch.setattr(reductions, "_MOST_DISTINCT", 40)
    rough = epsilon_bounds(compose(map(make, np.linspace(1, 3, 60))), delta=1e-5 * (1 + 1e-12))
    assert 0.8 * lower < rough[0] < lower <= upper < rough[1] < 1.2 * upper


def test_discrete_noise_that_is_very_narrow_or_has_too_many_atoms(monkeypatch):
    assert epsilon(DiscreteGaussian(1e-30), delta=1e-5) >= 4.9e59
    crowd = compose(DiscreteGaussian(sigma) for sigma in range(20, 30))
    tight = epsilon(crowd, delta=1e-5)
    monkeypatch.setattr(reductions, "_ALL_ATOMS", 100)
    assert tight < epsilon(crowd, delta=1.0001e-5) < 1.15 * tight


def test_shuffling_gets_no_amplification_and_mixes_with_nothing_else():
    assert epsilon(Shuffled(Gaussian(6)) * 9, delta=1e-5) == pytest.approx(epsilon(Gaussian(2), delta=1e-5))
    with pytest.raises(ValueError, match="mixes Shuffled"):
        epsilon(Shuffled(Gaussian(6)) * 9 + Laplace(1), delta=1e-5)
    for nested in (
        lambda: Poisson(0.1, Shuffled(Gaussian(1)) * 2),
        lambda: Shuffled(Poisson(0.1, Gaussian(1))),
    ):
        with pytest.raises(ValueError, match="never both"):
            nested()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DiscreteGaussian(math.nan), "noise_multiplier is nan"),
        (lambda: DiscreteLaplace(1, 0.5), "sensitivity is 0.5"),
        (lambda: RandomizedResponse(1, 1), "answers is 1"),
        (lambda: EpsilonDelta(-1), "epsilon is -1"),
        (lambda: EpsilonDelta(1, 1), "delta is 1"),
        (lambda: ZCDP(10**400), "rho is 1"),
        (lambda: Shuffled(1.0), "event is 1.0"),
        (lambda: compose([Gaussian(1), None]), "event is None"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


sizes = st.sampled_from([1e-300, 1e-140, 1e-9, 0.02, 1.0, 70.0, 1e9, 1e140, 1e300])
mechanisms = st.one_of(
    *(st.builds(kind, sizes) for kind in (Gaussian, Laplace, ZCDP)),
    *(
        st.builds(kind, sizes, st.sampled_from([2, 9, 10**30]))
        for kind in (DiscreteGaussian, DiscreteLaplace, RandomizedResponse)
    ),
    st.builds(EpsilonDelta, sizes, st.sampled_from([0.0, 1e-300, 1e-9, 0.9])),
)
parts = st.builds(
    lambda rate, noise, count: Poisson(rate, noise) * count,
    st.sampled_from([1.0, 0.3, 1e-200]), mechanisms, st.sampled_from([1, 7, 10**5, 10**40]),
)  # fmt: skip


@settings(max_examples=150)
@given(st.lists(parts, min_size=1, max_size=2), st.sampled_from([0.0, 1e-300, 1e-6, 0.999]))
def test_extreme_events_get_ordered_bounds_from_every_method(events, delta):
    lower, upper = epsilon_bounds(compose(events), delta=delta)
    assert 0 <= lower <= upper
    for method in METHODS[1:]:
        try:
            found = epsilon(compose(events), delta=delta, method=method)
        except ValueError as error:
            if "cannot handle" not in str(error):
                raise
        else:
            assert found >= lower * (1 - 1e-9), method
