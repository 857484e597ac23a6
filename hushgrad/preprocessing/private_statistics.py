"""Learning what a config leaves undeclared, at a cost that is fixed before any row is read."""

import base64
import copy
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from accountants import Event, Gaussian, Ledger, SecureRandom, calibrate, compose, mechanisms
from accountants.errors import InvalidArgument
from accountants.mechanisms import exact_sums, selection
from accountants.streams import plan_label
from hushgrad.config.schema import BudgetConfig


class Statistic(Enum):
    """What may be learnt from the private data before training, in the order in which it is learnt.

    A member's value is the purpose that a report gives for its charge. Its name is stored in ``run.json``.
    """

    TYPES = "Which columns hold numbers, and of what size"
    CLASSES = "The names of the classes"
    CATEGORIES = "The categories of each column"
    TARGET = "The sizes of the target's numbers"
    SPELLING = "The letter case of the classes"
    RANGES = "The range of each column of numbers"
    SCALES = "The centre and spread of each column of numbers"
    CLASS_SHARES = "The share of each class"
    MEAN = "The mean of the features"
    COMPONENTS = "The principal components of the features"
    CALIBRATION = "Making the predictions right on average"  # This one is answered after training.


# How the schema's share of the budget is divided. The other statistics have shares of their own.
_SCHEMA_WEIGHTS = {
    Statistic.TYPES: 2,
    Statistic.CLASSES: 3,
    Statistic.CATEGORIES: 2,
    Statistic.TARGET: 1,
    Statistic.SPELLING: 1,
    Statistic.RANGES: 1,
    Statistic.SCALES: 1,
}
SCHEMA = tuple(_SCHEMA_WEIGHTS)

DIFFERENT = ""  # Stands among a column's categories for their number. No category has this name.

_RULES = "RULES"  # Stands among the answers for the version of the rules that make a schema of them.
_RULES_VERSION = 3
_FIRST_RULES_WITH_DATES = 3

_SELECTIONS = (Statistic.CLASSES, Statistic.CATEGORIES, Statistic.SPELLING)  # These publish names.
_DELTA_SHARE = 1 / 30  # For each selection.
_MIN_SCHEMA_SHARE = 0.02
_MAX_SCHEMA_SHARE = 0.25
_MAX_TOTAL_SHARE = 0.95  # Of all the statistics together, so that some is left for training.
_RAREST_CATEGORY = 0.015  # The share of the units whose category should be named, if the budget allows.


@dataclass(frozen=True)
class StatisticsBudget:
    """The noise of each planned statistic. It follows from public figures alone.

    Gaussian queries compose by adding their precisions, ``1 / noise_multiplier**2``. So a share of the budget
    means a share of the precision of the one Gaussian query that would spend all of it.

    Attributes:
        noise: Each statistic's noise multiplier, in the order of the charges.
        delta: What each selection of names spends on its threshold.
    """

    noise: Mapping[Statistic, float]
    delta: float

    @classmethod
    def make(
        cls, statistics: Collection[Statistic], budget: BudgetConfig, *, units: int, columns: int
    ) -> "StatisticsBudget":
        """Divide the schema's share of the budget among ``statistics``.

        Unless the config sets that share, it is the least that names a rare category, within fixed limits.

        Args:
            statistics: The members of ``SCHEMA`` that will be learnt.
            budget: The whole run's budget.
            units: The public number of training units.
            columns: The most columns that one statistic covers.
        """
        delta = budget.delta * _DELTA_SHARE
        if not statistics:
            return cls({}, delta)
        whole_budget_noise = calibrate(Gaussian, epsilon=budget.epsilon, delta=budget.delta)
        total_weight = sum(_SCHEMA_WEIGHTS[statistic] for statistic in statistics)

        def noise_at_full_share(statistic: Statistic) -> float:
            return whole_budget_noise * math.sqrt(total_weight / _SCHEMA_WEIGHTS[statistic])

        threshold = selection.threshold(
            columns, noise_multiplier=noise_at_full_share(Statistic.CATEGORIES), delta=delta
        )
        needed_share = (threshold / _RAREST_CATEGORY / units) ** 2
        share = budget.schema_share or min(max(needed_share, _MIN_SCHEMA_SHARE), _MAX_SCHEMA_SHARE)
        in_order = [statistic for statistic in Statistic if statistic in statistics]
        noise = {statistic: noise_at_full_share(statistic) / math.sqrt(share) for statistic in in_order}
        return cls(noise, delta)

    def with_shares(self, shares: Mapping[Statistic, float], budget: BudgetConfig) -> "StatisticsBudget":
        """Return a copy with further statistics, each at its own share of the whole run's ``budget``.

        Raises:
            InvalidArgument: If the statistics together would leave next to nothing for training.
        """
        if not shares:
            return self
        whole_budget_noise = calibrate(Gaussian, epsilon=budget.epsilon, delta=budget.delta)
        noise = dict(self.noise)
        for statistic, share in shares.items():
            noise[statistic] = whole_budget_noise / math.sqrt(share)
        total_share = sum((whole_budget_noise / multiplier) ** 2 for multiplier in noise.values())
        if total_share > _MAX_TOTAL_SHARE:
            raise InvalidArgument(
                "schema_share", f"and features.share take {total_share:.0%} of the budget", "lower either"
            )
        return StatisticsBudget(noise, self.delta)

    @property
    def charges(self) -> dict[str, Event]:
        """Each statistic's event, by its purpose, in the ledger's order."""
        return {statistic.value: self.event_of(statistic) for statistic in self.noise}

    @property
    def event(self) -> Event:
        """The cost of all the statistics together."""
        return compose(self.charges.values())

    def event_of(self, statistic: Statistic) -> Event:
        """Return the cost of one statistic."""
        if statistic in _SELECTIONS:
            return selection.selection_event(self.noise[statistic], self.delta)
        return Gaussian(self.noise[statistic])

    def lines(self, columns: int, units: str) -> dict[str, str]:
        """Tell the terminal how common a name must be to be learnt. ``units`` is "rows" or the like."""
        thresholds = {}
        if Statistic.CLASSES in self.noise:
            thresholds["Classes"] = self.threshold(Statistic.CLASSES)
        if Statistic.CATEGORIES in self.noise:
            thresholds["Categories"] = self.threshold(Statistic.CATEGORIES, columns)
        return {title: f"named if about {count:.0f} {units} have them" for title, count in thresholds.items()}

    def threshold(self, statistic: Statistic, columns: int = 1) -> float:
        """Return the noised count that a name must pass, in a selection over ``columns`` columns."""
        return selection.threshold(columns, noise_multiplier=self.noise[statistic], delta=self.delta)


class PrivateStatistics:
    """Answers each planned statistic once, in the planned order, from one row of each unit.

    With no ledger it adds no noise. That is for a baseline, for public rows, and for a dry run, which
    releases nothing.

    Privacy:
        Every answer is charged first. What is counted may depend on earlier answers; the noise multiplier
        does not, since the noise grows with the root of the number of columns, as the sensitivity does.

    Args:
        budget: The planned statistics and their noise.
        ledger: What the answers are charged to.
        seed: Makes the noise repeatable.
        answers: Those of an earlier start of this run, which are given again and not drawn anew. New answers
            are added to it.
        run_once: Calls a function in one process and gives all its result, so each answer is drawn once.

    Attributes:
        rng: For the caller to choose one row of each unit with. The noise has streams of its own.
        is_first_release: Whether ``answers`` come from hushgrad 0.1.0. A resume makes its schema from them
            again, and must do so by that release's rules, or the weights would not suit it.
        tells_dates: Whether dates are counted apart from numbers. They were not in older ``answers``.
    """

    def __init__(
        self,
        budget: StatisticsBudget | None = None,
        ledger: Ledger | None = None,
        seed: int | None = None,
        answers: dict[str, Any] | None = None,
        run_once: Callable[[Callable[[], Any]], Any] = lambda draw: draw(),
    ) -> None:
        self._budget = budget
        self._ledger = ledger
        self._seed = seed
        self._run_once_for_all = run_once
        self._pending = list(budget.noise) if budget else []
        self.answers = {} if answers is None else answers
        if not self.answers:
            self.answers[_RULES] = _RULES_VERSION
        self.is_first_release = _RULES not in self.answers
        self.tells_dates: bool = self.answers.get(_RULES, 1) >= _FIRST_RULES_WITH_DATES
        self.rng = SecureRandom(seed=seed, stream="survey")

    def threshold(self, statistic: Statistic, columns: int = 1) -> float:
        """Return the count that a name must pass to be published."""
        if self._budget is None:
            return selection.FEWEST - 0.5
        return self._budget.threshold(statistic, max(columns, 1))

    def deviation(self, statistic: Statistic, columns: int) -> float:
        """Return the standard deviation of the noise on each count of :meth:`histograms`."""
        if self._budget is None:
            return 0.0
        return self._budget.noise[statistic] * math.sqrt(max(columns, 1))

    def names(self, statistic: Statistic, columns: Sequence[Mapping[str, int]]) -> list[dict[str, float]]:
        """Select the values that are common enough to be published.

        Args:
            statistic: What to charge.
            columns: For each column, the number of units that have each value.

        Returns:
            For each column, the selected values in sorted order, with their noised counts. Categories
            always have ``DIFFERENT`` among them, which is 0 unless it was selected.
        """
        budget = self._budget
        ledger = self._ledger
        zeros = {DIFFERENT: 0.0} if statistic is Statistic.CATEGORIES else {}
        if budget is None or ledger is None:
            threshold = self.threshold(statistic, len(columns))
            return [zeros | _counts_above(threshold, counts) for counts in columns]

        def draw(rng: SecureRandom) -> list[dict[str, float]]:
            selected = selection.common_values(
                columns, noise_multiplier=budget.noise[statistic], delta=budget.delta, ledger=ledger, rng=rng
            )
            return [zeros | counts for counts in selected]

        return self._answer(statistic, draw)

    def histograms(self, statistic: Statistic, counts: NDArray[np.int64]) -> NDArray[np.float64]:
        """Add noise to ``counts``, of shape (columns, bins).

        Privacy:
            A unit must add 1 or -1 to at most one bin of each column.
        """
        return self._noised(statistic, counts, sensitivity=math.sqrt(max(len(counts), 1)))

    def total(
        self, statistic: Statistic, chunks: Iterable[NDArray[np.float32]], width: int
    ) -> NDArray[np.float64]:
        """Return the noised sum of the rows in ``chunks``, which have the shape (rows, ``width``).

        Privacy:
            There must be one row of each unit. Each is first shrunk to a length of at most 1, and cut
            to a grid on which the sum is exact.
        """
        total = np.zeros(width)
        for chunk in chunks:
            rows = np.nan_to_num(chunk.astype(np.float64, order="C"), posinf=0, neginf=0)
            total += exact_sums.shrink_to_grid_(rows).sum(axis=0)
        return self._noised(statistic, total, sensitivity=1.0)

    def components(
        self, statistic: Statistic, make_rows: Callable[[], NDArray[np.float32]], count: int
    ) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
        """Find the principal components of some rows.

        Args:
            statistic: What to charge.
            make_rows: Gives one row of each unit. It is not called if the answer is known already.
            count: The number of components.

        Returns:
            The directions, of shape (count, width), and the energy along each, largest first.
        """
        budget = self._budget
        ledger = self._ledger
        if budget is None or ledger is None:
            return _exact_components(make_rows(), count)

        def draw(rng: SecureRandom) -> list[Any]:
            noise = budget.noise[statistic]
            pca = mechanisms.pca(
                make_rows(), components=count, max_norm=1.0, noise_multiplier=noise, ledger=ledger, rng=rng
            )
            # As text, since a list of so many numbers would be slow to store.
            encoded = base64.b64encode(pca.directions.astype("<f4").data).decode()
            return [encoded, pca.energies.tolist()]

        encoded_directions, energies = self._answer(statistic, draw)
        directions = np.frombuffer(base64.b64decode(encoded_directions), "<f4").reshape(count, -1)
        return directions.copy(), np.array(energies)

    def finish(self) -> None:
        """Charge the statistics that proved needless, so that the ledger does not depend on the answers."""
        if self._ledger is None:
            return
        while self._pending:
            self._charge_next_without_drawing()

    def _noised(
        self, statistic: Statistic, values: NDArray[Any], *, sensitivity: float
    ) -> NDArray[np.float64]:
        """Answer with the Gaussian mechanism."""
        budget = self._budget
        ledger = self._ledger
        if budget is None or ledger is None:
            return values.astype(np.float64)
        noise = budget.noise[statistic]

        def draw(rng: SecureRandom) -> Any:
            noised = mechanisms.gaussian(
                values, sensitivity=sensitivity, noise_multiplier=noise, ledger=ledger, rng=rng
            )
            return noised.tolist()

        return np.array(self._answer(statistic, draw), np.float64).reshape(values.shape)

    def _answer(self, statistic: Statistic, draw: Callable[[SecureRandom], Any]) -> Any:
        """Return the stored answer, or else call ``draw``, which charges the ledger and gives JSON values."""
        passed_over = self._pending.index(statistic)  # Raises if it was not planned, or has been answered.
        for _ in range(passed_over):
            self._charge_next_without_drawing()
        if statistic.name in self.answers:
            self._charge_next_without_drawing()
        else:
            self._pending.pop(0)
            assert self._budget is not None
            plan = plan_label(self._budget.noise[statistic])
            rng = SecureRandom(seed=self._seed, stream=f"survey {statistic.name} {plan}")
            self.answers[statistic.name] = self._run_once_for_all(lambda: draw(rng))
        return copy.deepcopy(self.answers[statistic.name])

    def _charge_next_without_drawing(self) -> None:
        assert self._budget is not None
        assert self._ledger is not None
        statistic = self._pending.pop(0)
        self._ledger.spend(self._budget.event_of(statistic), seeded=self._seed is not None)


def _counts_above(threshold: float, counts: Mapping[str, int]) -> dict[str, float]:
    return {value: counts[value] for value in sorted(counts) if counts[value] > threshold}


def _exact_components(
    rows: NDArray[np.float32], count: int
) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
    eigenvalues, eigenvectors = np.linalg.eigh(rows.T @ rows)  # Smallest first.
    directions = eigenvectors.T[::-1][:count]
    energies = eigenvalues[::-1][:count]
    return directions.copy(), energies.astype(np.float64)
