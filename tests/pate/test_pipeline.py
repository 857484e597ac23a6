import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_blobs, make_moons
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from torch import nn

import pate
from accountants import BudgetExceeded, Laplace, Ledger
from pate import PATE, plots
from pate.public_pool import NeighbourGraph
from pate.vote_store import VoteStore

X, Y = make_blobs(1400, 5, centers=3, random_state=1)
PRIVATE, POOL, TEST = (X[:1000], Y[:1000]), X[1000:1200], (X[1200:], Y[1200:])


def job(teacher=None, student=None, **more):
    terms = dict(classes=range(3), num_teachers=40, epsilon=8.0, delta=1e-5, jobs=1, seed=0)
    return PATE(teacher or KNeighborsClassifier(1), student or LogisticRegression(), **terms | more)


@pytest.mark.parametrize(
    "aggregator",
    [
        None,
        pate.LNMax(queries=20),
        pate.GNMax(sigma=5),
        pate.ConfidentGNMax(threshold=30, queries=30),
        pate.InteractiveGNMax(threshold=10, queries=30),
    ],
)
def test_each_aggregator_teaches_a_student(aggregator):
    done = job(aggregator=aggregator).fit(*PRIVATE, POOL)
    assert done.score(*TEST) > 0.95
    assert (done.student.predict(TEST[0]) == done.predict(TEST[0])).all()
    assert done.ledger.epsilon() <= done.statement().epsilon <= 8
    assert done.statement().epsilon > 7.7
    assert len(set(done.queries)) == len(done.labels) == done.curator.asked == len(done.private_votes)

    public, private = (plots.budget(done.curator, private=private).axes[0] for private in (False, True))
    assert public.lines[1].get_ydata()[-1] == pytest.approx(done.ledger.epsilon())
    assert (len(public.lines), public.get_title("right"), len(private.lines)) == (2, "", 3)
    assert (
        "PRIVATE"
        in private.get_title("right")
        == plots.consensus(done.private_votes).axes[0].get_title("right")
    )
    with pytest.raises(BudgetExceeded):
        done.fit(*PRIVATE, POOL)


def test_networks_from_factories_and_tensors():
    network = pate.Network(lambda: nn.Linear(5, 3), steps=40, learning_rate=0.05)
    done = job(network, lambda: nn.Linear(5, 3), semi_supervised="spreading").fit(
        *map(torch.tensor, (*PRIVATE, POOL))
    )
    assert isinstance(done.student, nn.Linear)
    assert done.score(*TEST) > 0.95
    assert done.predict_proba(TEST[0]).sum(axis=1) == pytest.approx(1)


def test_the_student_learns_from_the_rest_of_the_pool():
    x, y = make_moons(2400, noise=0.07, random_state=0)
    scores = {
        method: job(
            student=SVC(gamma=5), classes=[0, 1], aggregator=pate.GNMax(queries=6), semi_supervised=method
        )
        .fit(x[:1500], y[:1500], x[1500:2000])
        .score(x[2000:], y[2000:])
        for method in ("none", "spreading", "auto")
    }
    assert scores["none"] < scores["spreading"] == scores["auto"] > 0.99


def test_a_cluster_that_no_answer_reaches_follows_the_nearest():
    points = np.repeat([0.0, 10.0, 13.0], 5)[:, None] + np.arange(15)[:, None] / 100
    assert (
        NeighbourGraph(points, 3).spread(np.array([0, 5]), np.array([0, 1]), 2).tolist() == [0] * 5 + [1] * 10
    )


def test_auto_leaves_the_graph_where_the_pool_has_no_clusters():
    x = np.random.default_rng(0).normal(size=(9000, 25))
    y = x[:, 0] + x[:, 1] > 0
    more = dict(classes=[False, True], aggregator=pate.GNMax(queries=250), epsilon=30)
    scores = [
        job(LogisticRegression(), semi_supervised=method, **more)
        .fit(x[:6000], y[:6000], x[6000:7000])
        .score(x[7000:], y[7000:])
        for method in ("spreading", "auto")
    ]
    assert scores[1] > max(scores[0], 0.9)


def test_frames_text_and_sparse_rows():
    names = np.array(["ash", "elm", "oak"])
    frame = pd.DataFrame({"size": X[:, 0] * 1000, "kind": names[Y]}, index=np.arange(1400)[::-1])
    columns = make_column_transformer(
        (StandardScaler(), ["size"]), (OneHotEncoder(handle_unknown="ignore"), ["kind"])
    )
    texts = [f"note {row % 97} about {name}" for row, name in enumerate(names[Y])]
    for rows, models in (
        (frame, dict(features=columns)),
        (texts, dict.fromkeys(("teacher", "student"), make_pipeline(CountVectorizer(), MultinomialNB()))),
        (sparse.csr_matrix(X), {}),
    ):
        done = job(**models, classes=names).fit(rows[:1000], pd.Series(names[Y[:1000]]), rows[1000:1200])
        assert (done.predict(rows[1200:]) == names[Y[1200:]]).mean() > 0.95


def test_a_table_of_categories_with_no_ids():
    x = pd.DataFrame(np.random.default_rng(0).random((3000, 4)) < 0.5).assign(size=0.5).rename(columns=str)
    for teacher in (LogisticRegression(), pate.Network(lambda: nn.Linear(5, 2), steps=30, learning_rate=0.1)):
        done = job(teacher, classes=[False, True]).fit(x[:2000], x["0"][:2000], x[2000:])
        assert (done.private_failures, done.score(x, x["0"])) == (0, 1)


def test_a_student_that_needs_the_whole_pool_spreads_and_can_be_replaced_for_nothing():
    needy = KNeighborsClassifier(40)
    done = job(student=needy, aggregator=pate.GNMax(queries=20)).fit(*PRIVATE, POOL)
    assert done.score(*TEST) > 0.95
    with pytest.raises(ValueError, match=r"teach\(\) tries another"):
        done.teach(needy, semi_supervised="self-training")
    assert isinstance(done.teach(SVC()).student, SVC)
    assert (len(done.ledger.charges), done.curator.asked) == (1, 20)


def test_features_are_fitted_on_the_pool_alone():
    assert job(features=StandardScaler()).fit(*PRIVATE, POOL).features.mean_ == pytest.approx(
        POOL.mean(axis=0)
    )


def test_a_small_pool_with_repeats_is_asked_about_once_with_less_noise():
    made = job(aggregator=pate.GNMax(queries=100))
    planned = made.curator.aggregator.sigma
    made.fit(*PRIVATE, np.tile(POOL[:25], (4, 1)))
    assert sorted(made.queries % 25) == list(range(25))
    assert made.curator.aggregator.sigma == pytest.approx(planned / 2, rel=0.01)


def test_the_unit_is_a_person_only_if_that_is_true_of_the_whole_ledger():
    assert job().fit(*PRIVATE, POOL).statement().to_dict()["unit"] == "row"
    assert "one person's rows" in str(job().fit(*PRIVATE, POOL, ids=np.arange(1000) // 3).statement())
    ledger = Ledger(epsilon=10, delta=1e-5)
    ledger.spend(Laplace(10))
    assert (
        job(ledger=ledger).fit(*PRIVATE, POOL, ids=np.arange(1000) // 3).statement().to_dict()["unit"]
        == "row"
    )


def test_a_large_delta_gets_a_warning():
    with pytest.warns(UserWarning, match="above 1/1000"):
        job(delta=0.01).fit(*PRIVATE, POOL)


def test_no_answers_give_a_warning_and_a_student():
    with pytest.warns(UserWarning, match="can only guess"):
        done = job(aggregator=pate.ConfidentGNMax(threshold=1000, queries=5)).fit(*PRIVATE, POOL)
    assert (done.labels == -1).all()
    assert len(done.predict(TEST[0])) == 200


def test_an_unseeded_job_resumes_with_its_teachers_and_new_noise(tmp_path, monkeypatch):
    more = dict(
        folder=tmp_path, seed=None, features=StandardScaler(), aggregator=pate.GNMax(queries=60), epsilon=0.1
    )
    first = job(**more).fit(*PRIVATE, POOL)
    monkeypatch.setattr(VoteStore, "write", lambda *_: pytest.fail("a teacher was trained again"))
    second = job(**more).fit(*PRIVATE, POOL)
    assert (first.private_votes == second.private_votes).all()
    assert (first.labels != second.labels).any()


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({}, dict(public=None), "public is empty"),
        ({}, dict(public=POOL[:0]), "public is empty"),
        ({}, dict(y=np.append(Y[:999], 7)), r"y\[999\] is 7"),
        ({}, dict(embedding=POOL[1:]), "embedding has 199 rows"),
        ({}, dict(embedding=POOL * np.nan), "embedding is not all finite"),
        (dict(num_teachers=1001), {}, "more than the 1000 private rows"),
        (dict(student=SVC(C=-1)), {}, "student fails"),
        (dict(student=KNeighborsClassifier(150), semi_supervised="none"), {}, "student fails on \\d+ public"),
        (dict(teacher=make_pipeline(OneHotEncoder(), LogisticRegression())), {}, "unknown categories"),
        (dict(selection="best"), {}, "selection is 'best'"),
        (dict(epsilon=None), {}, "epsilon is None"),
    ],
)
def test_bad_input_spends_nothing(options, data, message):
    ledger = Ledger(epsilon=8, delta=1e-5)
    with pytest.raises((ValueError, TypeError), match=message):
        job(ledger=ledger, **options).fit(**dict(x=PRIVATE[0], y=PRIVATE[1], public=POOL) | data)
    assert ledger.charges == ()


@pytest.mark.parametrize(
    "aggregator", [pate.GNMax(queries=30), pate.InteractiveGNMax(threshold=1, queries=30)]
)
def test_a_student_that_fails_on_the_answers_has_been_paid_for(aggregator, monkeypatch):
    def fail(*_):
        raise RuntimeError("it broke")

    failed = job(aggregator=aggregator)
    with monkeypatch.context() as patch:
        patch.setattr(pate.student.Student, "learn", fail)
        with pytest.raises(ValueError, match="it broke"):
            failed.fit(*PRIVATE, POOL)
    with pytest.raises(BudgetExceeded):
        failed.fit(*PRIVATE, POOL)
    assert failed.teach(LogisticRegression()).score(*TEST) > 0.9
