"""Each mechanism's noise against its charge, on neighbouring data sets."""

import math
from collections import Counter
from functools import partial

import numpy as np
import pytest
from scipy import stats

from accountants import (
    BudgetExceeded,
    DiscreteGaussian,
    DiscreteLaplace,
    Gaussian,
    Laplace,
    Ledger,
    SecureRandom,
    mechanisms,
)

RANGE = dict(lower=-2, upper=5)
CALLS = {
    "laplace": partial(mechanisms.laplace, value=[1.0], sensitivity=1),
    "gaussian": partial(mechanisms.gaussian, value=[1.0], sensitivity=1),
    "count": partial(mechanisms.count, rows=[1]),
    "histogram": partial(mechanisms.histogram, values=[1.0], bins=[0, 2]),
    "bounded_sum": partial(mechanisms.bounded_sum, values=[1.0], **RANGE),
    "bounded_mean": partial(mechanisms.bounded_mean, values=[1.0], **RANGE),
    "quantile": partial(mechanisms.quantile, values=[1.0], shares=[0.1, 0.5, 0.9], **RANGE),
    "select_categories": partial(mechanisms.select_categories, values=[1.0], delta=1e-5),
    "randomized_response": partial(mechanisms.randomized_response, answers=[1.0]),
    "pca": partial(mechanisms.pca, rows=[[1.0]], components=1, max_norm=1),
}


@pytest.fixture
def free():
    return dict(ledger=Ledger(epsilon=math.inf, delta=1e-5), rng=SecureRandom(seed=0))


class Unused(SecureRandom):
    def words(self, count, dtype):
        raise AssertionError("noise was drawn before the charge")


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("epsilon", [0.1, 0.7, 3.0])
def test_each_costs_its_epsilon_and_is_charged_first(name, epsilon):
    ledger = Ledger(epsilon=epsilon, delta=1e-5)
    CALLS[name](epsilon=epsilon, ledger=ledger)
    assert (0.99 * epsilon <= ledger.epsilon() <= epsilon, len(ledger.charges), ledger.seeded) == (
        True,
        1,
        False,
    )
    with pytest.raises(BudgetExceeded):
        CALLS[name](epsilon=epsilon, ledger=ledger, rng=Unused())


@pytest.mark.parametrize("name", CALLS)
def test_bad_input_is_refused_at_no_cost(name, free):
    call = partial(CALLS[name], **free, epsilon=1.0)
    data = next(iter(CALLS[name].keywords))
    changes = [{"epsilon": value} for value in (math.nan, -1, 0, "1")] + [
        {"ledger": None},
        {"rng": 0},
        {data: "ab"},
    ]
    changes += [{data: [[math.nan]] if name == "pca" else [math.nan]}] * (name != "count")
    for change in changes:
        with pytest.raises((TypeError, ValueError), match=f"^{next(iter(change))} "):
            call(**change)
    assert free["ledger"].charges == ()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("laplace", dict(sensitivity=-1), "sensitivity is -1"),
        ("gaussian", dict(noise_multiplier=1), "exactly one"),
        ("gaussian", dict(ledger=Ledger(epsilon=1, delta=0)), "ledger has delta 0"),
        ("count", dict(rows=np.array([True, False])), r"mask\.sum"),
        ("count", dict(rows=[False]), r"mask\.sum"),
        ("laplace", dict(value=2**60), "lost in rounding"),
        ("bounded_sum", dict(values=np.ma.array([1, 5], mask=[0, 1])), "masked"),
        ("histogram", dict(bins=10), "public, rising edges"),
        ("histogram", dict(bins=None, categories=["a", "a"]), "each once"),
        ("bounded_sum", dict(lower=9), "upper is 5"),
        ("bounded_mean", dict(values=[[1, 2]]), "a number for each unit"),
        ("quantile", dict(shares=50), "shares is 50"),
        ("randomized_response", dict(answers=["secret"]), "^answers holds a value that is not in categories"),
        ("pca", dict(components=2), "components is 2"),
    ],
)
def test_bad_settings(name, change, message, free):
    with pytest.raises((TypeError, ValueError), match=message):
        CALLS[name](**free | dict(epsilon=1.0) | change)
    assert free["ledger"].charges == ()


def test_real_noise(free):
    zeros = np.zeros((200, 100))
    noised = mechanisms.laplace(zeros, sensitivity=3, epsilon=0.5, **free)
    assert stats.kstest(noised.ravel(), "laplace", (0, 6)).pvalue > 1e-3
    noised = mechanisms.gaussian(zeros, sensitivity=3, noise_multiplier=0.5, **free)
    assert stats.kstest(noised.ravel(), "norm", (0, 1.5)).pvalue > 1e-3
    assert (noised.shape, zeros.any()) == (zeros.shape, False)
    assert (free["ledger"].charges, free["ledger"].seeded) == ((Laplace(2), Gaussian(0.5)), True)
    assert type(mechanisms.laplace(np.int64(1), sensitivity=1, epsilon=1, **free)) is float


@pytest.mark.parametrize(
    ("option", "event", "log_mass"),
    [
        (dict(epsilon=0.4), DiscreteLaplace(2.5), lambda k: -0.4 * abs(k)),
        (dict(noise_multiplier=1.7), DiscreteGaussian(1.7), lambda k: -(k**2) / (2 * 1.7**2)),
    ],
)
def test_discrete_noise(option, event, log_mass, free):
    noise = mechanisms.histogram([], categories=range(20_000), **option, **free)
    support = np.arange(-200, 201)
    masses = np.bincount(support.clip(-5, 5) + 5, np.exp(log_mass(support)))
    assert (
        stats.chisquare(np.bincount(noise.clip(-5, 5) + 5), len(noise) * masses / masses.sum()).pvalue > 1e-3
    )
    assert free["ledger"].charges == (event,)


def test_answers_with_almost_no_noise(free):
    values, sharp = [-9, -2, 0, 1, 1, 1, 5, math.inf], dict(epsilon=1e9, **free)
    assert mechanisms.count(values, **sharp) == mechanisms.count(np.array(8), **sharp) == 8
    assert mechanisms.histogram(values, bins=[-2, 1, 5], **sharp).tolist() == [2, 4]
    assert mechanisms.histogram(np.array(list("abca")), categories=["c", "a", "z"], **sharp).tolist() == [
        1,
        2,
        0,
    ]
    assert mechanisms.bounded_sum(values, **RANGE, **sharp) == pytest.approx(9)
    assert mechanisms.bounded_mean(values, **RANGE, **sharp) == pytest.approx(9 / 8)
    assert mechanisms.quantile(values, [0.9, 0.5, 0.1], **RANGE, steps=7, **sharp).tolist() == [5, 1, -2]
    assert mechanisms.randomized_response(list("cab"), categories=list("abc"), **sharp) == list("cab")
    assert -2 <= mechanisms.bounded_mean([], **RANGE, **sharp) <= 5


def test_one_value_moves_a_sum_by_one_unit_of_its_noise():
    def run(values):
        settings = dict(epsilon=1.0, ledger=Ledger(epsilon=1, delta=0), rng=SecureRandom(seed=0))
        return mechanisms.bounded_sum(values, lower=-7, upper=5, **settings)

    unit = mechanisms.laplace(
        0, sensitivity=1, epsilon=1.0, ledger=Ledger(epsilon=1, delta=0), rng=SecureRandom(seed=0)
    )
    assert run([]) == pytest.approx(7 * unit)
    assert run([1, -1e300]) - run([1]) == pytest.approx(-7)


@pytest.mark.parametrize(
    ("call", "data", "extra"),
    [
        (partial(mechanisms.quantile, shares=0.5, lower=0, upper=4, steps=4), [0, 2], 4),
        (partial(mechanisms.quantile, shares=0.9, lower=0, upper=4, steps=4), [1], 4),
        (lambda values, **k: round(3 * mechanisms.bounded_mean(values, lower=0, upper=1, **k)), [0, 0], 1),
    ],
    ids=["median", "ninth decile", "mean"],
)
def test_no_answer_is_more_than_exp_epsilon_times_as_likely_on_a_neighbour(call, data, extra, free):
    first, second = (
        Counter(call(rows, epsilon=1.0, **free) for _ in range(2500)) for rows in (data, [*data, extra])
    )
    ratios = [abs(math.log(first[answer] / second[answer])) for answer in first | second]
    assert 0.25 < max(ratios) < 1


def test_a_category_of_one_is_named_with_chance_delta(free):
    named = mechanisms.select_categories([*range(20_000), *["common"] * 40], epsilon=0.5, delta=0.02, **free)
    assert next(iter(named)) == "common"
    assert 0.02 * math.exp(-0.5) * 0.85 < (len(named) - 1) / 20_000 <= 0.02


def test_neither_order_nor_spelling_comes_from_the_rows(free):
    values = ["b", "a", 1] * 9
    results = [
        mechanisms.select_categories(v, epsilon=99, delta=1e-9, **free)
        for v in (values, [1.0, "a", *values[:1], *values[3:]])
    ]
    assert repr(results[0]) == repr(results[1])


@pytest.mark.parametrize("categories", [(False, True), tuple("abcde")])
def test_responses_and_their_estimates(categories, free):
    options = dict(epsilon=1.2, categories=categories)
    told = Counter(mechanisms.randomized_response([categories[0]] * 30_000, **options, **free))
    assert [math.log(told[categories[0]] / told[c]) for c in categories[1:]] == pytest.approx(
        [1.2] * len(categories[1:]), abs=0.06
    )
    truths = [categories[0]] * 30 + [categories[1]] * 70
    trials = [
        mechanisms.estimate_shares(mechanisms.randomized_response(truths, **options, **free), **options)
        for _ in range(400)
    ]
    share, low, high = np.array([trial[categories[0]] for trial in trials]).T
    assert share.mean() == pytest.approx(0.3, abs=0.02)
    assert np.mean((low <= 0.3) & (high >= 0.3)) >= 0.95
    assert sum(estimate.share for estimate in trials[0].values()) == pytest.approx(1)
    assert "only for changing one person's answer" in free["ledger"].statement().guarantee


def test_pca_finds_the_directions_and_leaves_its_input_alone(free):
    rows = np.random.default_rng(0).normal(size=(500, 6)) * [5, 1, 3, 1, 1, 1]
    before = rows.copy()
    directions, energies = mechanisms.pca(rows, components=2, max_norm=50, noise_multiplier=1e-9, **free)
    _, values, truth = np.linalg.svd(rows, full_matrices=False)
    np.testing.assert_allclose(np.abs(directions @ truth[:2].T), np.eye(2), atol=1e-6)
    np.testing.assert_allclose(energies, values[:2] ** 2, rtol=1e-6)
    np.testing.assert_array_equal(rows, before)


@pytest.mark.parametrize("size", [3.0, 1e300])
def test_one_row_moves_the_covariance_by_one_unit_of_its_noise(size):
    def matrix(rows):
        settings = dict(noise_multiplier=2.0, ledger=Ledger(epsilon=9, delta=1e-5), rng=SecureRandom(seed=0))
        directions, energies = mechanisms.pca(rows, components=80, max_norm=3, **settings)
        return directions.T * energies @ directions

    noise = matrix(np.zeros((0, 80)))
    assert np.linalg.norm(matrix(np.full((1, 80), size)) - noise) == pytest.approx(9)
    # In an orthonormal basis of the symmetric matrices, each value has the deviation that was charged.
    assert np.linalg.norm(noise) / math.sqrt(80 * 81 / 2) == pytest.approx(2 * 9, rel=0.04)
