import json
import math
import subprocess
import sys
from pathlib import Path

import dp_accounting
import mpmath
import pytest
from dp_accounting.pld import privacy_loss_distribution as peer_pld
from hypothesis import given
from hypothesis import strategies as st

from accountants import Gaussian, Laplace, Poisson, calibrate, epsilon, epsilon_bounds, rdp
from accountants.events import Query

# eps_lower and eps_upper bracket the truth, and eps_rdp is dp-accounting's RDP answer.
CASES = json.loads(Path(__file__).with_name("epsilon_cases.json").read_text())


def log_uniform(low, high):
    return st.floats(math.log(low), math.log(high)).map(math.exp)


@pytest.mark.parametrize(
    "case", CASES, ids=lambda c: "{sample_rate}-{noise_multiplier}-{steps}-{delta}".format(**c)
)
def test_reference_values(case):
    run = Poisson(case["sample_rate"], Gaussian(case["noise_multiplier"])) * case["steps"]
    lower, upper = epsilon_bounds(run, delta=case["delta"])
    assert case["eps_lower"] <= upper <= 1.005 * case["eps_upper"]
    assert 0.995 * case["eps_lower"] <= lower <= case["eps_upper"]
    assert epsilon(run, delta=case["delta"]) == upper
    assert upper <= epsilon(run, delta=case["delta"], method="rdp") <= case["eps_rdp"] * (1 + 1e-6)


def exact_delta(q, sigma, eps):
    """One subsampled Gaussian step, for removal and for addition."""
    q, sigma, ratio = mpmath.mpf(q), mpmath.mpf(sigma), mpmath.exp(eps)

    def tails(likelihood_ratio):
        x = sigma**2 * mpmath.log((likelihood_ratio - 1 + q) / q) + 0.5
        without = mpmath.ncdf(-x / sigma)
        return (1 - q) * without + q * mpmath.ncdf((1 - x) / sigma), without

    with_unit, without = tails(ratio)
    removal, addition = with_unit - ratio * without, 0
    if 1 / ratio > 1 - q:
        with_unit, without = tails(1 / ratio)
        addition = (1 - without) - ratio * (1 - with_unit)
    return max(removal, addition)


@given(st.just(1.0) | log_uniform(1e-6, 1), log_uniform(0.05, 1000), log_uniform(1e-18, 0.5))
def test_one_step_is_bracketed(q, sigma, delta):
    lower, upper = epsilon_bounds(Poisson(q, Gaussian(sigma)), delta=delta)
    with mpmath.workdps(200):
        assert exact_delta(q, sigma, upper) <= delta
        assert lower == 0 or exact_delta(q, sigma, lower) >= delta


@given(log_uniform(0.05, 1000), log_uniform(1e-15, 0.5))
def test_one_laplace_query_is_bracketed(scale, delta):
    truth = max(1 / scale + 2 * math.log1p(-delta), 0)
    lower, upper = epsilon_bounds(Laplace(scale), delta=delta)
    assert lower <= truth <= upper <= 1 / scale


@given(
    st.sampled_from([Gaussian, Laplace]),
    st.just(1.0) | log_uniform(1e-6, 1),
    log_uniform(1e-3, 1e6),
    log_uniform(1, 1e7).map(int),
    log_uniform(1e-18, 0.9),
)
def test_bounds_are_ordered_everywhere(noise, q, scale, steps, delta):
    run = Poisson(q, noise(scale)) * steps
    lower, upper = epsilon_bounds(run, delta=delta)
    assert 0 <= lower <= upper < math.inf
    assert lower <= epsilon(run, delta=delta, method="rdp")


@pytest.mark.parametrize(
    "parts",
    [
        [(Laplace, 10.0, 1.0, 100)],
        [(Laplace, 1.0, 0.05, 300)],
        [(Gaussian, 1.0, 0.02, 200), (Gaussian, 7.0, 1.0, 1), (Laplace, 4.0, 1.0, 3)],
        [(Gaussian, 0.8 + i / 20, 0.01, 20) for i in range(20)],
    ],
)
def test_mixtures_agree_with_dp_accounting(parts):
    makers = {Gaussian: peer_pld.from_gaussian_mechanism, Laplace: peer_pld.from_laplace_mechanism}
    peer = peer_pld.identity(1e-3)
    for noise, scale, q, count in parts:
        step = makers[noise](scale, sampling_prob=q, value_discretization_interval=1e-3)
        peer = peer.compose(step.self_compose(count))
    expected = peer.get_epsilon_for_delta(1e-6)
    lower, upper = epsilon_bounds(sum(Poisson(q, noise(s)) * n for noise, s, q, n in parts), delta=1e-6)
    assert lower <= expected
    assert upper == pytest.approx(expected, rel=5e-3)


@pytest.mark.parametrize(("q", "sigma"), [(0.01, 1.0), (0.5, 0.7), (0.9, 30.0), (1e-5, 2.0)])
@pytest.mark.parametrize("order", [1.1, 2.0, 4.7, 20.0])
def test_rdp_bounds_the_integral(q, sigma, order):
    def integrand(x):
        return mpmath.npdf(x, 0, sigma) * (1 - mpmath.mpf(q) + q * mpmath.exp((x - 0.5) / sigma**2)) ** order

    with mpmath.workdps(30):
        points = mpmath.linspace(-14 * sigma, order + 14 * sigma, 12)
        truth = float(mpmath.log(mpmath.quad(integrand, points)) / (order - 1))
    ours = rdp.divergences(Query(Gaussian(sigma), q))[list(rdp.ORDERS).index(order)]
    assert truth * (1 - 1e-12) <= ours <= truth * 1.01 + 1e-12


def test_laplace_rdp_agrees_with_dp_accounting():
    peer = dp_accounting.rdp.RdpAccountant(rdp.ORDERS).compose(dp_accounting.LaplaceDpEvent(8.0), 200)
    assert epsilon(Laplace(8.0) * 200, delta=1e-6, method="rdp") == pytest.approx(peer.get_epsilon(1e-6))


@pytest.mark.parametrize("method", ["pld", "rdp"])
def test_edges(method):
    def cost(event, delta=1e-5):
        return epsilon(event, delta=delta, method=method)

    assert cost(Gaussian(0)) == cost(Poisson(0.1, Gaussian(0)) * 3) == cost(Gaussian(1), 0) == math.inf
    assert cost(Gaussian(0) * 0) == cost(Poisson(0, Gaussian(0))) == 0
    assert cost(Laplace(2) * 3, 0) == 1.5
    for scale in (1e-300, 1e-30):
        assert cost(Poisson(0.5, Gaussian(scale)) * 3) > 1e50
        assert cost(Gaussian(scale) * 3) > 1e50
        assert cost(Poisson(0.5, Laplace(scale)) * 3) > 1e30
    for scale in (1e30, 1e300):
        assert 0 <= cost(Poisson(0.5, Gaussian(scale)) * 3) < 0.01
    assert 0 <= cost(Poisson(1e-300, Gaussian(1)) * 3) < 1
    assert cost(Gaussian(1), 1e-15) < cost(Poisson(0.9, Gaussian(1)) * 2, 1e-300) < 100
    assert cost(Poisson(0.01, Gaussian(1)) * 10**14) > 1e9


@pytest.mark.parametrize("method", ["pld", "rdp"])
@pytest.mark.parametrize("target", [0.05, 1.0, 8.0, 500.0])
@pytest.mark.parametrize(("q", "steps"), [(0.01, 10_000), (1.0, 1), (0.3, 7), (1e-3, 100)])
def test_calibration_lands_within_one_percent_under(method, target, q, steps):
    def run(sigma):
        return Poisson(q, Gaussian(sigma)) * steps

    sigma = calibrate(run, epsilon=target, delta=1e-5, method=method)
    assert 0.99 * target <= epsilon(run(sigma), delta=1e-5, method=method) <= target


def test_an_unreachable_target_is_refused():
    with pytest.raises(ValueError, match="no amount of noise"):
        calibrate(lambda s: Gaussian(s) + Gaussian(1.0), epsilon=1.0, delta=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: epsilon(Gaussian(1), delta=1), "delta is 1;"),
        (lambda: epsilon(Gaussian(1), delta=math.nan), "delta is nan"),
        (lambda: epsilon(Gaussian(1), delta="1e-5"), "delta is '1e-5'"),
        (lambda: epsilon(Gaussian(1), delta=1e-5, method="prv"), "method is 'prv'.*'pld'"),
        (lambda: epsilon(1.0, delta=1e-5), "event is 1.0"),
        (lambda: calibrate(Gaussian, epsilon=0, delta=1e-5), "epsilon is 0"),
        (lambda: calibrate(Gaussian(1), epsilon=1, delta=1e-5), "pass a function"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_accountants_runs_without_torch():
    code = (
        "import sys; sys.modules['torch'] = None; import accountants as a; a.epsilon(a.Gaussian(1), delta=.1)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 0
