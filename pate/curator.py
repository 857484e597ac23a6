"""One object holds the aggregator, its noise and its charge, so that they cannot disagree."""

import math
import threading
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from accountants import BudgetExceeded, Event, Ledger, SecureRandom, Statement, checks, compose
from accountants import epsilon as epsilon_of
from accountants.errors import InvalidArgument
from accountants.ledger import Reservation, check_ledger
from accountants.statement import round_up
from accountants.streams import plan_label
from pate import analysis, rows
from pate.aggregators import ABSTAINED, Aggregator, ConfidentGNMax, InteractiveGNMax, LNMax, PlannedStep
from pate.analysis import ReleasedCost, SmoothRelease
from pate.analysis.costs import check_noise
from pate.histograms import Flags, Floats, Ints, as_histograms, as_probabilities
from pate.journal import Journal, no_journal
from pate.rows import Rows
from pate.shards import check_num_teachers

_NOTES = (
    "The pool of unlabelled rows is public. Nothing in it is protected.",
    "Each unit reached one teacher, and the teachers were not released.",
)


class _ChargedQueries(NamedTuple):
    """The queries that one call charged, kept for the data-dependent analysis."""

    votes: Ints
    student: Floats | None
    answered: Flags


class _Reservations(NamedTuple):
    """The parts of the plan, as the ledger has set them aside."""

    queries: Reservation
    answers: Reservation  # The same object as ``queries``, unless there is a threshold test.
    release: Reservation | None


class Curator:
    """Answers queries from teachers' votes, within a plan that is fixed before the first.

    Args:
        aggregator: The noisy vote, such as ``GNMax(queries=100)``.
        num_teachers: How many votes each query has.
        num_classes: How many classes they may go to.
        epsilon: Calibrates what ``aggregator`` leaves out. If it leaves nothing out, a limit on its cost.
        delta: By default the ledger's. Only LNMax allows 0.
        ledger: A budget shared with other work. The whole plan is set aside at the first query.
        release: Sets budget aside for :meth:`release_cost` too. It is skipped, with a warning, if no votes
            could cost less than the guarantee.
        seed: Makes the noise repeatable. The guarantee then holds only while it is secret.

    Raises:
        ValueError: If an argument is out of range, or the plan cannot be made to fit ``epsilon``.
        BudgetExceeded: If the ledger has no room for the plan.

    Privacy:
        All the labels together satisfy :meth:`statement`, provided that neighbouring data sets differ in at
        most one teacher, and that queries are chosen from public data and earlier labels.

    >>> from pate import GNMax
    >>> curator = Curator(GNMax(queries=2), num_teachers=250, num_classes=3, epsilon=1.0, delta=1e-5)
    >>> curator.ask(["a", "b", "a"], [[240, 5, 5], [0, 3, 247], [240, 5, 5]]).tolist(), curator.asked
    ([0, 2, 0], 2)
    """

    def __init__(
        self,
        aggregator: Aggregator,
        *,
        num_teachers: int,
        num_classes: int,
        epsilon: float | None = None,
        delta: float | None = None,
        ledger: Ledger | None = None,
        release: SmoothRelease | None = None,
        seed: int | None = None,
    ) -> None:
        _check_parts(aggregator, ledger, release)
        self._num_teachers = check_num_teachers(num_teachers)
        self._num_classes = checks.whole("num_classes", num_classes, least=2)
        self._seed = None if seed is None else checks.whole("seed", seed, least=0)
        self._delta = _checked_delta(delta, aggregator, ledger)
        if epsilon is not None:
            epsilon = checks.positive("epsilon", epsilon)

        self._set_plan(aggregator, release, epsilon)
        if release is not None and not release.helps(self._unanimous_run()):
            warnings.warn(
                f"release is skipped: with this noise and {self._num_teachers} teachers, no votes can be "
                f"shown to cost less than the guarantee at order {release.order:g}",
                stacklevel=2,
            )
            self._set_plan(aggregator, None, epsilon)

        if ledger is None:
            ledger = Ledger(epsilon=math.inf if epsilon is None else epsilon, delta=self._delta)
        ledger.check(self.event)
        self._ledger = ledger
        self._reservations: _Reservations | None = None
        self._rng: SecureRandom  # Made with the reservations.
        self._label_by_name: dict[bytes, int] = {}
        self._history: list[_ChargedQueries] = []
        self._released_cost: ReleasedCost | None = None
        self._journal: Journal = no_journal
        self._lock = threading.Lock()  # It also stops copies, which would spend one plan twice.

    # These are read-only, since changing one of them alone would make epsilon false.

    @property
    def aggregator(self) -> Aggregator:
        """The aggregator, with its noise and its number of queries filled in."""
        return self._aggregator

    @property
    def ledger(self) -> Ledger:
        """The ledger that was given, or else the curator's own."""
        return self._ledger

    @property
    def release(self) -> SmoothRelease | None:
        """The planned release. It is None if there is none, or if it was skipped."""
        return self._release

    @property
    def event(self) -> Event:
        """The cost of the whole plan, with any release."""
        return compose(step.event * step.limit if step.limit > 1 else step.event for step in self._plan)

    @property
    def answered(self) -> Flags:
        """For each query charged so far, whether the teachers answered it. This may be published."""
        if not self._history:
            return np.zeros(0, bool)
        return np.concatenate([batch.answered for batch in self._history])

    @property
    def asked(self) -> int:
        """The number of queries charged so far."""
        return 0 if self._reservations is None else self._reservations.queries.taken

    @property
    def remaining(self) -> int:
        """The most new queries that may still be asked."""
        if self._answers_left() == 0 or self._released_cost is not None:
            return 0
        return self._most_queries - self.asked

    def ask(self, queries: Rows, votes: ArrayLike, *, student: ArrayLike | None = None) -> Ints:
        """Charge the new queries, and answer them with noise.

        A query that was asked before gets its first outcome again, for nothing. If the plan's answers run out
        on the way, the remaining queries get -1 and are not charged.

        Args:
            queries: A public name for each, such as its position in the pool: a string or an integer.
            votes: (queries, classes) counts.
            student: For Interactive-GNMax, the student's (queries, classes) probabilities.

        Returns:
            A class index for each query, or -1 for no answer.

        Raises:
            ValueError: If the arguments do not fit each other or the ensemble. Nothing is charged.
            BudgetExceeded: If more queries are new than the plan has room for. Nothing is charged.
        """
        names = rows.id_texts("queries", queries)
        counts = as_histograms(votes, num_teachers=self._num_teachers, num_classes=self._num_classes)
        if len(names) != len(counts):
            raise InvalidArgument(
                "queries", f"has {len(names)} names and votes has {len(counts)} rows", "give one each"
            )
        _check_student(student, self._aggregator)
        probabilities = as_probabilities(student, counts.shape)

        with self._lock:
            row_by_new_name = self._new_queries(names)
            if len(row_by_new_name) > self.remaining:
                raise BudgetExceeded(
                    f"{len(row_by_new_name)} queries are new, and the plan has room for {self.remaining}; "
                    "further queries need a new plan, charged to the same ledger"
                )
            if row_by_new_name:
                new_rows = list(row_by_new_name.values())
                new_probabilities = None if probabilities is None else probabilities[new_rows]
                labels = self._charge_and_answer(counts[new_rows], new_probabilities)
                # There are fewer labels than names if the answers ran out.
                self._label_by_name.update(zip(row_by_new_name, labels.tolist(), strict=False))
            return np.array([self._label_by_name.get(name, ABSTAINED) for name in names], np.int64)

    def statement(self) -> Statement:
        """Return the guarantee for everything on the ledger, with this plan counted in full.

        Raises:
            BudgetExceeded: If the plan has not been set aside yet, and the ledger no longer has room for it.
        """
        self._reserve()
        statement = self._ledger.statement()
        return replace(statement, notes=statement.notes + _NOTES)

    def private_rdp(self, orders: ArrayLike) -> Floats:
        """Compute the data-dependent cost of each query so far. **Do not publish it.**

        Args:
            orders: Renyi orders, each above 1.

        Returns:
            The (queries, orders) bounds on the Renyi divergence.
        """
        if isinstance(self._aggregator, LNMax):
            scale = check_noise("scale", self._aggregator.scale)
            return analysis.lnmax_rdp(self._votes_so_far(), scale=scale, orders=orders)
        return self._run_so_far().rdp(orders)

    def release_cost(self) -> ReleasedCost:
        """Noise the data-dependent epsilon, so that it may be published. No new query may follow.

        Returns:
            The noised figure. It is charged and drawn once, and later calls repeat it.

        Raises:
            ValueError: If the curator has no release.
        """
        if self._release is None:
            raise InvalidArgument(
                "release",
                "is None, or was skipped",
                "give the curator a SmoothRelease before its first query",
            )
        with self._lock:
            if self._released_cost is None:
                reservation = self._reserve().release
                assert reservation is not None
                reservation.spend()
                run = self._run_so_far()
                cost = self._release._draw(run, delta=self._delta, rng=self._rng)
                self._released_cost = ReleasedCost(*self._journal("released cost", list(cost)))
            return self._released_cost

    def _set_plan(self, aggregator: Aggregator, release: SmoothRelease | None, epsilon: float | None) -> None:
        """Calibrate the aggregator beside the release, and refuse a plan that costs more than ``epsilon``."""
        release_event = compose([]) if release is None else release.event(self._delta)
        if epsilon is not None:
            aggregator = aggregator.calibrated(epsilon=epsilon, delta=self._delta, beside=release_event)
        self._aggregator = aggregator
        self._release = release
        self._plan = aggregator.steps()
        self._most_queries = self._plan[0].limit
        self._most_answers = self._plan[-1].limit
        if release is not None:
            self._plan.append(PlannedStep(release_event, 1))

        if epsilon is None:
            return
        cost = epsilon_of(self.event, delta=self._delta)
        if cost > epsilon:
            raise InvalidArgument(
                "epsilon",
                f"is {epsilon:g}, but this noise and these queries cost {round_up(cost)}",
                "leave one of them out to have it calibrated",
            )

    def _new_queries(self, names: list[bytes]) -> dict[bytes, int]:
        """Return the first row of each name that has not been asked before.

        Privacy:
            A repeat is known by its name, never by its votes. A replay would otherwise show that two
            histograms are equal.
        """
        first_rows: dict[bytes, int] = {}
        for row, name in enumerate(names):
            if name not in self._label_by_name:
                first_rows.setdefault(name, row)
        return first_rows

    def _charge_and_answer(self, votes: Ints, student: Floats | None) -> Ints:
        """Return the labels of as many of these queries as the plan's answers last for."""
        reservations = self._reserve()
        batch = len(self._history)
        if student is not None:
            student = self._kept(f"student {batch}", student)
        passed = self._kept(f"tests {batch}", self._aggregator._passes(votes, student, self._rng))

        # The queries after the one that takes the last answer are dropped, and their tests are never shown.
        last_query = int(np.searchsorted(passed.cumsum(), self._answers_left()))
        votes = votes[: last_query + 1]
        passed = passed[: last_query + 1]
        if student is not None:
            student = student[: last_query + 1]

        for answered in passed:
            reservations.queries.spend()
            if answered and self._has_threshold_test():
                reservations.answers.spend()
        self._history.append(_ChargedQueries(votes, student, passed))

        answers = self._aggregator._noisy_argmax(votes, self._rng)
        labels = np.where(passed, answers, self._aggregator._fallback_labels(student))
        return self._kept(f"labels {batch}", labels)

    def _kept(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        return np.array(self._journal(name, values.tolist()), values.dtype)

    def _reserve(self) -> _Reservations:
        """Set the whole plan aside as one charge, unless that has been done."""
        if self._reservations is None:
            parts = self._ledger.reserve_together(self._plan, seeded=self._seed is not None)
            self._reservations = _Reservations(
                queries=parts[0],
                answers=parts[1] if self._has_threshold_test() else parts[0],
                release=None if self._release is None else parts[-1],
            )
            # Even with one seed, no noise is shared by different plans, or by two on one ledger.
            plan = plan_label(self._aggregator, self._release, self._num_teachers, self._num_classes)
            position = self._reservations.queries.position
            self._rng = SecureRandom(seed=self._seed, stream=f"pate answers {plan} {position}")
        return self._reservations

    def _has_threshold_test(self) -> bool:
        return isinstance(self._aggregator, ConfidentGNMax)

    def _answers_left(self) -> int:
        given = 0 if self._reservations is None else self._reservations.answers.taken
        return self._most_answers - given

    def _votes_so_far(self) -> Ints:
        if not self._history:
            return np.zeros((0, self._num_classes), np.int64)
        return np.concatenate([batch.votes for batch in self._history])

    def _run_so_far(self) -> analysis.Run:
        probabilities = [batch.student for batch in self._history if batch.student is not None]
        student = np.concatenate(probabilities) if probabilities else None
        return analysis_run(self._aggregator, self._votes_so_far(), student=student, answered=self.answered)

    def _unanimous_run(self) -> analysis.Run:
        """Make up a run of one answered query on which every teacher agrees."""
        votes = np.zeros((1, self._num_classes))
        votes[0, 0] = self._num_teachers
        return analysis_run(self._aggregator, votes, answered=[True])


def analysis_run(
    aggregator: Aggregator,
    votes: ArrayLike,
    *,
    student: ArrayLike | None = None,
    answered: ArrayLike | None = None,
) -> analysis.Run:
    """Describe ``votes`` for the analysis, as one of the Gaussian aggregators would see them."""
    threshold = None
    threshold_sigma = None
    if isinstance(aggregator, ConfidentGNMax):
        threshold = aggregator.threshold
        threshold_sigma = aggregator.test_noise
    return analysis.Run(
        votes,
        sigma=check_noise("sigma", aggregator.noise),
        threshold=threshold,
        threshold_sigma=threshold_sigma,
        student=student,
        answered=answered,
    )


def _check_parts(aggregator: Aggregator, ledger: Ledger | None, release: SmoothRelease | None) -> None:
    if not isinstance(aggregator, Aggregator):
        raise TypeError(f"aggregator is {aggregator!r}; it must be one such as pate.GNMax(queries=100)")
    if ledger is not None:
        check_ledger(ledger)
    if release is None:
        return
    if not isinstance(release, SmoothRelease):
        raise TypeError(f"release is {release!r}; it must be a pate.analysis.SmoothRelease")
    if isinstance(aggregator, LNMax):
        raise InvalidArgument(
            "release", "is set, but LNMax's cost has no known smooth sensitivity", "use GNMax"
        )


def _checked_delta(delta: float | None, aggregator: Aggregator, ledger: Ledger | None) -> float:
    if delta is None and ledger is not None:
        delta = ledger.delta
    is_pure_dp = delta == 0 and isinstance(aggregator, LNMax)
    return checks.delta(delta) if is_pure_dp else checks.positive_delta(delta)


def _check_student(student: ArrayLike | None, aggregator: Aggregator) -> None:
    interactive = isinstance(aggregator, InteractiveGNMax)
    if interactive and student is None:
        raise InvalidArgument(
            "student", "is None", "InteractiveGNMax needs the student's probabilities for each query"
        )
    if not interactive and student is not None:
        raise InvalidArgument(
            "student", f"is given, but {type(aggregator).__name__} takes none", "leave it out"
        )
