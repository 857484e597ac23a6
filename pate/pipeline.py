"""Runs the whole job: teachers, noisy answers and a student."""

import functools
import math
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from accountants import Ledger, Statement, checks
from accountants.errors import InvalidArgument
from pate import rows
from pate.aggregators import Aggregator, GNMax, InteractiveGNMax
from pate.analysis import ReleasedCost, SmoothRelease
from pate.curator import Curator
from pate.histograms import Floats, Ints
from pate.journal import ANSWERED, Journal, no_journal
from pate.learners import FittedModel, as_model, seeded_clone, seeded_global_rngs
from pate.rows import Rows
from pate.student import METHODS, SELECTIONS, Student, names_two_classes
from pate.teachers import Teachers

TEACHERS_PER_SIGMA = 7  # At this ratio, noise seldom overturns a clear majority.

_INTERACTIVE_ROUNDS = 5  # With a new student after each.
_LEAST_QUERIES_PER_CLASS = 2


class PATE:
    """Private aggregation of teacher ensembles, from private rows and a public pool to a student.

    Args:
        teacher, student: Each a scikit-learn estimator, a :class:`Network`, or a function that makes a new
            PyTorch module.
        classes: Every possible label. This list is public, so do not read it from the private labels.
        num_teachers: The number of shards. About 7 times the noise's standard deviation works well.
        epsilon, delta, ledger: This job's budget, and any shared ledger, as for :class:`Curator`.
        aggregator: By default GNMax, with as many queries as leave sigma near a seventh of the teachers.
        features: An unfitted transformer. It is fitted on the pool, and goes before both models.
        selection: Ask about the pool's ``"clusters"``, or at ``"random"``.
        semi_supervised: ``"spreading"`` over a graph of the pool, ``"self-training"``, ``"none"``, or
            ``"auto"``, which tries the first two on held-out answers.
        neighbours: How many nearest rows each row is joined to in that graph.
        release: Also publish the data-dependent epsilon. Its cost is part of ``epsilon``.
        folder, jobs: As for :class:`Teachers`.
        seed: Makes the run repeatable. The guarantee then holds only while it is secret.

    Attributes:
        features: After :meth:`fit`, the fitted transformer, if one was given.
        queries: The rows of the pool that were asked about, in that order.
        labels: For each of those, a class index, or -1 for no answer.
        private_votes: For each of those, the teachers' counts. They are not noised.
        released_cost: The noised data-dependent epsilon, if there was a release.

    Raises:
        TypeError: If a model or ``features`` is not of a kind listed above.
        ValueError: If an argument is out of range, or the plan cannot be made to fit ``epsilon``.
        BudgetExceeded: If the ledger has no room for the plan.

    Privacy:
        ``student``, ``features``, ``queries``, ``labels`` and the predictions satisfy :meth:`statement`.
        This object as a whole does not, since it holds ``private_votes``.

    >>> from sklearn.linear_model import LogisticRegression
    >>> x, public = np.split(np.random.default_rng(0).normal(size=(2500, 2)), [2000])
    >>> job = PATE(LogisticRegression(), LogisticRegression(), classes=[False, True], num_teachers=50,
    ...            epsilon=8.0, delta=1e-5, jobs=1).fit(x, x[:, 0] > 0, public)
    >>> job.predict([[2, 0], [-2, 0]]).tolist(), job.ledger.epsilon() <= 8
    ([True, False], True)
    """

    def __init__(
        self,
        teacher: Any,
        student: Any,
        *,
        classes: Rows,
        num_teachers: int,
        epsilon: float | None = None,
        delta: float | None = None,
        aggregator: Aggregator | None = None,
        ledger: Ledger | None = None,
        features: Any = None,
        selection: str = "clusters",
        semi_supervised: str = "auto",
        neighbours: int = 10,
        release: SmoothRelease | None = None,
        folder: str | os.PathLike[str] | None = None,
        jobs: int = -1,
        seed: int | None = None,
    ) -> None:
        self._teachers = Teachers(
            teacher, num_teachers=num_teachers, classes=classes, folder=folder, jobs=jobs, seed=seed
        )
        self._student_model = as_model("student", student)
        if features is not None and not (hasattr(features, "fit") and hasattr(features, "transform")):
            raise TypeError(f"features is {features!r:.80}; it must be a transformer, such as PCA(50)")
        self._unfitted_features = features
        self._selection = checks.one_of("selection", selection, SELECTIONS)
        self._method = checks.one_of("semi_supervised", semi_supervised, METHODS)
        self._neighbours = checks.whole("neighbours", neighbours, least=1)

        num_classes = len(self._teachers.classes)
        make_curator = functools.partial(
            Curator,
            num_teachers=num_teachers,
            num_classes=num_classes,
            epsilon=epsilon,
            delta=delta,
            ledger=ledger,
            release=release,
            seed=seed,
        )
        if aggregator is None:
            if epsilon is None:
                raise InvalidArgument(
                    "epsilon",
                    "is None",
                    "give this job's budget, even beside a ledger, or an aggregator with its noise and "
                    "queries",
                )
            aggregator = _default_aggregator(make_curator, num_teachers, num_classes)
        self._uncalibrated_aggregator = aggregator
        self._curator = make_curator(aggregator)
        # Later curators share this one's ledger, and do not warn again of a release that it skipped.
        self._make_curator = functools.partial(
            make_curator, ledger=self.ledger, release=self._curator.release
        )

        self._fitted_student: FittedModel | None = None
        self._make_student: Callable[..., Student] | None = None
        self._had_ids = False
        self._journal: Journal = no_journal
        self.features: Any = None
        self.queries: Ints
        self.labels: Ints
        self.private_votes: Ints
        self.released_cost: ReleasedCost | None = None

    @property
    def curator(self) -> Curator:
        """The curator that answered the last fit. Before a fit, one that shows the plan."""
        return self._curator

    @property
    def ledger(self) -> Ledger:
        """The ledger that every fit is charged to."""
        return self._curator.ledger

    @property
    def private_failures(self) -> int:
        """How many teachers had an empty shard or a failed fit. It is not noised."""
        return self._teachers.private_failures

    @property
    def student(self) -> Any:
        """The trained estimator or module, which takes rows that have been through ``features``."""
        return self._require_student().model

    def fit(
        self,
        x: Rows,
        y: Rows,
        public: Rows = None,
        *,
        ids: Rows = None,
        embedding: Rows = None,
        progress: bool = True,
    ) -> Self:
        """Train the teachers on ``x`` and ``y``, and the student on their answers about ``public``.

        Args:
            x: The private rows.
            y: Their labels.
            public: The pool of unlabelled rows, which are not protected.
            ids: Each private row's person. Without them, the unit of privacy is a row.
            embedding: Numbers for each public row, in which to find clusters and neighbours.
            progress: Whether to show a progress bar on a terminal.

        Returns:
            This job.

        Raises:
            ValueError: If the rows are refused or a model fails on public rows, both before anything is
                spent. Also if the student fails on the answers, which are then kept for :meth:`teach`.
            BudgetExceeded: If the ledger has no room for the plan, as after an earlier fit.
        """
        public = _as_pool(public)
        _, class_indices, id_texts = self._teachers.check(x, y, public, ids=ids)
        num_units = len(class_indices) if id_texts is None else len(set(id_texts))
        checks.warn_of_large_delta(self.ledger.delta, num_units)
        candidates = _distinct_rows(public)
        curator = self._curator_for(len(candidates))

        features, pool = self._fit_features(public)
        make_student = self._student_factory(pool, embedding)
        student = make_student(model=self._student_model, method=self._method)
        answer_step = curator.aggregator.steps()[-1]
        student.try_model(num_answers=answer_step.limit)
        queries = student.choose_queries(candidates, curator.remaining)
        votes = self._teachers.vote(
            x, y, rows.take(public, queries), ids=ids, features=features, public=public, progress=progress
        )

        # Budget is spent from here on.
        self._curator = curator
        self._fitted_student = None
        self._make_student = None
        self._had_ids = ids is not None
        self.features = features
        queries, votes = map(np.array, self._journal("votes", [queries.tolist(), votes.tolist()]))
        curator._journal = self._journal
        if isinstance(curator.aggregator, InteractiveGNMax):
            labels = _ask_in_rounds(curator, student, pool, queries, votes)
        else:
            labels = curator.ask(queries, votes)
        self.labels = labels[: curator.asked]
        self.queries = queries[: curator.asked]
        self.private_votes = votes[: curator.asked]
        self._make_student = make_student
        self.released_cost = None if curator.release is None else curator.release_cost()
        self._journal(ANSWERED, True)

        if not names_two_classes(self.labels):
            warnings.warn(
                "the answers name fewer than two classes, so the student can only guess; a lower "
                "threshold, more queries or larger shards would help",
                stacklevel=2,
            )
        self._train_student(student)
        return self

    def teach(self, student: Any, *, semi_supervised: str | None = None) -> Self:
        """Train another student on the answers that :meth:`fit` got. It costs nothing.

        Args:
            student: A model of any kind that the job takes.
            semi_supervised: By default, the job's own.

        Returns:
            This job, with the new student.

        Raises:
            ValueError: If there are no answers yet, or the student fails on them.
        """
        if self._make_student is None:
            raise ValueError("there are no answers yet; call fit(x, y, public) first")
        method = checks.one_of("semi_supervised", semi_supervised or self._method, METHODS)
        self._train_student(self._make_student(model=as_model("student", student), method=method))
        return self

    def predict(self, x: Rows) -> NDArray[Any]:
        """Return the student's label for each row of ``x``, which first goes through ``features``."""
        class_indices = self._require_student().predict(self._student_inputs(x))
        return self._teachers.classes.array[class_indices]

    def predict_proba(self, x: Rows) -> Floats:
        """Return the student's probabilities for ``x``, with the classes' columns in the order declared."""
        return self._require_student().probabilities(self._student_inputs(x))

    def score(self, x: Rows, y: Rows) -> float:
        """Measure the student's accuracy.

        Args:
            x: Test rows. The result is not noised, so they must need no protection.
            y: Their labels.

        Returns:
            The share of the rows that the student labels correctly.
        """
        class_indices = self._teachers.classes.indices("y", y)
        inputs = self._student_inputs(x)
        rows.check_one_each("y", class_indices, inputs)
        predictions = self._require_student().predict(inputs)
        return float((predictions == class_indices).mean())

    def statement(self) -> Statement:
        """Return the guarantee. Its unit is a person if there were ids and nothing else is on the ledger.

        Raises:
            ValueError: If the job has not been fitted.
        """
        if self._curator.asked == 0:
            self._require_student()
        statement = self._curator.statement()
        protects_people = self._had_ids and len(statement.charges) == 1
        return replace(statement, people=statement.people or protects_people)

    def _curator_for(self, pool_size: int) -> Curator:
        """Make a curator that plans no more queries than there are rows to ask about."""
        aggregator = self._uncalibrated_aggregator
        planned_queries = self._curator.aggregator.queries
        assert planned_queries is not None
        if planned_queries > pool_size:
            aggregator = replace(aggregator, queries=pool_size)
        return self._make_curator(aggregator)

    def _fit_features(self, public: Rows) -> tuple[Any, Rows]:
        """Return the transformer fitted on the pool, or None, and the pool as the student will see it."""
        if self._unfitted_features is None:
            return None, public
        key = self._teachers.stream("features")
        with seeded_global_rngs(key):
            features = seeded_clone(self._unfitted_features, key).fit(rows.copied(public))
            return features, rows.as_rows("features", features.transform(rows.copied(public)))

    def _student_factory(self, pool: Rows, embedding: Rows) -> Callable[..., Student]:
        """Return a function of ``model`` and ``method`` that makes a student for this pool."""
        return functools.partial(
            Student,
            pool=pool,
            embedding=embedding,
            classes=self._teachers.classes,
            selection=self._selection,
            neighbours=self._neighbours,
            key=self._teachers.stream("student"),
        )

    def _train_student(self, student: Student) -> None:
        try:
            self._fitted_student = student.learn(self.queries, self.labels)
        except Exception as error:
            raise InvalidArgument(
                "student",
                f"failed on the answers ({error})",
                "they are kept, and teach() tries another at no cost",
            ) from error

    def _require_student(self) -> FittedModel:
        if self._fitted_student is None:
            raise ValueError("there is no student yet; call fit(x, y, public) first")
        return self._fitted_student

    def _student_inputs(self, x: Rows) -> Rows:
        x = rows.as_rows("x", x)
        return x if self.features is None else self.features.transform(x)


def use_journal(job: PATE, journal: Journal) -> None:
    """Have the one fit of ``job`` keep its votes and answers in ``journal``, or repeat those in there."""
    job._journal = journal


def _default_aggregator(make_curator: Callable[..., Curator], num_teachers: int, num_classes: int) -> GNMax:
    """Plan as many queries as keep sigma to its share of the teachers."""
    sigma_for_one_query = make_curator(GNMax(queries=1)).aggregator.noise
    assert sigma_for_one_query is not None
    target_sigma = num_teachers / TEACHERS_PER_SIGMA
    # Sigma grows as the root of the number of queries.
    queries = math.floor(min((target_sigma / sigma_for_one_query) ** 2, 1e9))
    return GNMax(queries=max(queries, _LEAST_QUERIES_PER_CLASS * num_classes))


def _as_pool(public: Rows) -> Rows:
    if public is not None:
        public = rows.as_rows("public", public)
    if public is None or rows.count(public) == 0:
        raise InvalidArgument(
            "public",
            "is empty",
            "PATE needs a pool of unlabelled rows that need no protection, and without one DP-SGD is the "
            "method to use",
        )
    return public


def _distinct_rows(public: Rows) -> Ints:
    """Return the index of one copy of each row, so that none is paid for twice."""
    row_by_digest = {digest: row for row, digest in enumerate(rows.digests(public))}
    return np.array(list(row_by_digest.values()))


def _ask_in_rounds(curator: Curator, student: Student, pool: Rows, queries: Ints, votes: Ints) -> Ints:
    """Run Interactive-GNMax, showing it in each round a student that has learnt the labels so far."""
    num_classes = votes.shape[1]
    num_rounds = min(_INTERACTIVE_ROUNDS, len(queries))
    labels = np.zeros(0, np.int64)
    for this_round in np.array_split(np.arange(len(queries)), num_rounds):
        if curator.remaining == 0:
            break
        probabilities = np.full((len(this_round), num_classes), 1 / num_classes)
        if names_two_classes(labels):
            # The answers so far may be too few for this model, and must not be lost with it.
            with suppress(Exception):
                fitted = student.learn(queries[: len(labels)], labels)
                probabilities = fitted.probabilities(rows.take(pool, queries[this_round]))
        new_labels = curator.ask(queries[this_round], votes[this_round], student=probabilities)
        labels = np.append(labels, new_labels)
    return labels
