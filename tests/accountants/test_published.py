"""Figures from papers, and each classical method against its formula."""

import math

import mpmath
import pytest
from hypothesis import given
from hypothesis import strategies as st

from accountants import METHODS, ZCDP, DiscreteGaussian, EpsilonDelta, Gaussian, Laplace, Poisson, epsilon

ABADI = Poisson(0.01, Gaussian(4.0))


@pytest.mark.parametrize(
    ("method", "expected", "error"),
    [
        ("moments", (1.2586, 2.5759), 5e-5),  # Abadi et al. 2016 print 1.26 and 2.55.
        ("advanced", (17.16, 52.21), 5e-3),
        ("optimal", (12.55, 35.22), 5e-3),
        ("pld", (0.947, 2.033), 4e-3),
    ],
)
def test_abadis_run(method, expected, error):
    found = [epsilon(ABADI * steps, delta=1e-5, method=method) for steps in (10_000, 40_000)]
    assert found == pytest.approx(expected, abs=error)


@pytest.mark.parametrize(
    ("sigma", "epochs", "printed", "truth"),
    [(1.3, 15, 1.19, 0.865), (1.1, 60, 3.01, 2.382), (0.7, 45, 7.10, 5.640)],
)
def test_tensorflow_privacys_mnist_table(sigma, epochs, printed, truth):
    run = Poisson(256 / 60_000, Gaussian(sigma)) * math.ceil(epochs * 60_000 / 256)
    assert epsilon(run, delta=1e-5, method="rdp-classic") == pytest.approx(printed, abs=5e-3)
    assert epsilon(run, delta=1e-5) == pytest.approx(truth, rel=2e-3)


@pytest.mark.parametrize(
    ("method", "expected"), [("zcdp-classic", 17.915), ("zcdp", 17.158), ("pld", 17.158)]
)
def test_the_2020_census(method, expected):
    assert epsilon(ZCDP(2.56), delta=1e-10, method=method) == pytest.approx(expected, abs=5e-4)


def test_where_other_answers_are_wrong():
    assert epsilon(Poisson(0.01, Gaussian(1)) * 10_000, delta=1e-12) == pytest.approx(10.347, rel=2e-3)
    assert epsilon(Poisson(0.001, Gaussian(0.6)) * 10_000, delta=1e-6) == pytest.approx(3.15, rel=3e-3)


def test_zcdp_gains_nothing_from_sampling():
    costs = {epsilon(event, delta=1e-5, method="zcdp") for event in (ABADI * 32, Gaussian(4) * 32, ZCDP(1))}
    assert len(costs) == 1


def test_basic_and_advanced_composition():
    run = EpsilonDelta(0.1, 1e-8) * 300 + Laplace(20) * 100
    assert epsilon(run, delta=1e-5, method="basic") == pytest.approx(35)
    expected = math.sqrt(2 * 3.25 * math.log(1 / 7e-6)) + 30 * math.expm1(0.1) + 5 * math.expm1(0.05)
    assert epsilon(run, delta=1e-5, method="advanced") == pytest.approx(expected)
    assert epsilon(Gaussian(2) * 10, delta=1e-5, method="basic") == pytest.approx(
        10 * epsilon(Gaussian(2), delta=1e-6)
    )


@pytest.mark.parametrize("method", ["optimal", "pld"])
@pytest.mark.parametrize("back", [1, 5, 14])
def test_optimal_composition_meets_kairouzs_corners(method, back):
    count, each, own = 30, mpmath.mpf(0.1), 1e-4
    terms = (
        mpmath.binomial(count, i)
        * (mpmath.exp((count - i) * each) - mpmath.exp((count - 2 * back + i) * each))
        for i in range(back)
    )
    delta = 1 - (1 - mpmath.mpf(own)) ** count * (1 - sum(terms) / (1 + mpmath.exp(each)) ** count)
    found, truth = (
        epsilon(EpsilonDelta(0.1, own) * count, delta=float(delta), method=method),
        (count - 2 * back) * 0.1,
    )
    assert truth * (1 - 1e-6) <= found
    # "optimal" adds the queries' own deltas, which is a little more than the chance that one fails.
    assert found <= truth * (1 + 1e-6) or method == "optimal"


@pytest.mark.parametrize("sigma", [0.5, 3.0, 40.0])
def test_gaussian_dp_is_exact(sigma):
    found, mu = (
        epsilon(Gaussian(sigma) * 9 + Gaussian(sigma / 4), delta=1e-7, method="gdp"),
        5 / mpmath.mpf(sigma),
    )
    delta = mpmath.ncdf(mu / 2 - found / mu) - mpmath.exp(found) * mpmath.ncdf(-mu / 2 - found / mu)
    assert 0.99999e-7 <= delta <= 1e-7


@pytest.mark.parametrize(
    ("method", "event"),
    [("gdp", ABADI), ("gdp", DiscreteGaussian(1)), ("moments", Laplace(1)), ("zcdp", EpsilonDelta(1, 1e-9))],
)
def test_a_method_names_what_it_cannot_handle(method, event):
    with pytest.raises(ValueError, match=f"method '{method}' cannot handle {type(event).__name__}"):
        epsilon(Gaussian(3) + event, delta=1e-5, method=method)


@given(
    st.sampled_from([1e-3, 0.05, 1.0]),
    st.floats(0.4, 30),
    st.integers(1, 3000),
    st.sampled_from([1e-3, 1e-8]),
)
def test_no_method_beats_the_tight_one(rate, sigma, steps, delta):
    run = Poisson(rate, Gaussian(sigma)) * steps
    costs = {m: epsilon(run, delta=delta, method=m) for m in METHODS if m != "gdp" or rate == 1}
    assert costs["pld"] <= 1.003 * min(costs.values()) + 1e-9
    assert costs["optimal"] <= costs["advanced"]
    assert costs["rdp"] <= costs["rdp-classic"] <= costs["moments"]
