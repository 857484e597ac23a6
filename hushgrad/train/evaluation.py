"""A training run's metrics: those to publish, and those to keep."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Subset

from accountants import Gaussian, Ledger, SecureRandom, calibrate, compose
from hushgrad.config.schema import BUILT_IN
from hushgrad.metrics import Floats, Measure, exact_metrics
from hushgrad.noised_queries import NoisedQueries
from hushgrad.quality.assessment import Assessment, noised_means
from hushgrad.tasks.base import PreparedTask
from hushgrad.train.budget import BudgetPlan
from hushgrad.train.setup import TrainingSetup

_REHEARSED_ROWS = 8


class Evaluation(NamedTuple):
    metrics: dict[str, float]  # These may be published.
    method: dict[str, Any]  # The report's ``evaluation``: on which data, and with what noise.
    quality: dict[str, Any]  # The report's ``quality``: a constant's metrics, and the calibration.
    private_metrics: dict[str, float]
    parallel_charge: Gaussian | None = None  # On the held-out units, if it is not on the ledger.


def scores_before(setup: TrainingSetup, task: PreparedTask) -> Floats | None:
    """Score the test rows before training, if the report compares with that.

    Otherwise score a few as a rehearsal, so that the user's code fails before the budget is spent.
    """
    if task.test is None:
        return None
    dataset = task.test.dataset
    if task.scoring.before:
        return setup.scores(task, dataset)
    if setup.has_users_code:
        setup.scores(task, Subset(dataset, range(min(len(dataset), _REHEARSED_ROWS))))
    return None


def measures_on_test_rows(task: PreparedTask) -> list[Measure]:
    """Return the task's measures, under their names for the test rows."""
    return [measure._replace(name=f"test_{measure.name}") for measure in task.scoring.measures]


def evaluate(
    setup: TrainingSetup, task: PreparedTask, ledger: Ledger | None, before: Floats | None, seed: int | None
) -> Evaluation:
    """Return the metrics to publish, and the exact ones to keep. A baseline has no ``ledger``."""
    evaluation = _on_test_rows(setup, task, ledger, before, seed)
    if task.small and not setup.has_users_code:
        scores = setup.scores(task, task.train.dataset)
        for name, value in exact_metrics(task.scoring.measures, scores).items():
            evaluation.private_metrics[f"train_{name}"] = value
    return evaluation


def _on_test_rows(
    setup: TrainingSetup, task: PreparedTask, ledger: Ledger | None, before: Floats | None, seed: int | None
) -> Evaluation:
    if task.test is None:
        return Evaluation({}, {"data": None, "noised": False}, {}, {})
    people = task.test.people
    weights = None if people is None else 1 / np.bincount(people)[people]
    noised: Callable[[NoisedQueries], Assessment]
    if task.predictor is not None:
        rows = setup.outputs(task, task.test.dataset)
        exact = task.predictor.exact(rows, weights)
        noised = partial(task.predictor.noised, rows=rows)
    else:
        measures = list(task.scoring.measures)
        rows = setup.scores(task, task.test.dataset)
        if before is not None:
            measures += [measure._replace(name=f"{measure.name}_before") for measure in measures]
            rows = np.concatenate([rows, before], axis=1)
        exact = Assessment(exact_metrics(measures, rows, weights))
        noised = partial(noised_means, measures=measures, values=rows)

    sections = exact.sections(_test_source(setup), noised=False)
    if not setup.task.units.holdout or ledger is None:
        return Evaluation(sections["metrics"], sections["evaluation"], sections["quality"], {})
    private_metrics = sections["metrics"]
    noise_multiplier, parallel_charge = _charge_for_held_out(setup, ledger, seeded=seed is not None)
    rng = SecureRandom(seed=seed, stream="held-out metrics")
    queries = NoisedQueries(len(rows), people, noise_multiplier=noise_multiplier, rng=rng)
    sections = noised(queries).sections("held-out", noised=True)
    return Evaluation(
        sections["metrics"], sections["evaluation"], sections["quality"], private_metrics, parallel_charge
    )


def _charge_for_held_out(
    setup: TrainingSetup, ledger: Ledger, *, seeded: bool
) -> tuple[float, Gaussian | None]:
    """Pay for the metrics on the held-out units. Return their noise, and any charge that is off the ledger.

    Privacy:
        A held-out unit reaches only the count of units and these metrics, and a training unit reaches the
        metrics only through the model. So those two together get a budget of their own, no larger than what
        the run spent (parallel composition), unless the plan has a charge for the metrics.
    """
    if setup.plan.metrics_noise is not None:
        ledger.spend(Gaussian(setup.plan.metrics_noise), seeded=seeded)
        return setup.plan.metrics_noise, None
    noise_multiplier = held_out_noise(setup.plan, max(ledger.planned_epsilon(), math.ulp(0)), ledger.delta)
    return noise_multiplier, Gaussian(noise_multiplier)


def held_out_noise(plan: BudgetPlan, epsilon: float, delta: float) -> float:
    """Return the noise multiplier of the metrics on the held-out units, in a run that spends ``epsilon``."""
    if plan.metrics_noise is not None:
        return plan.metrics_noise
    count = compose(plan.count.charges.values())
    return calibrate(lambda noise: count + Gaussian(noise), epsilon=epsilon, delta=delta)


def _test_source(setup: TrainingSetup) -> str:
    if setup.task.units.holdout:
        return "held-out"
    if setup.config.data.name in BUILT_IN:
        return "built-in"
    return "supplied"
