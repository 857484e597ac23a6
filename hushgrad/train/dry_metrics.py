"""A dry run's forecast of which metrics on the held-out units the noise would hide.

Privacy:
    The forecast is made from the rows with no noise. It goes to the terminal alone.
"""

import warnings
from typing import Any

import numpy as np
from torch.utils.data import Subset

from accountants import SecureRandom
from hushgrad.metrics import Floats
from hushgrad.noised_queries import Noised, NoisedQueries
from hushgrad.quality.assessment import noised_means
from hushgrad.release.summary import metric_rows
from hushgrad.tasks.base import PreparedTask
from hushgrad.train.budget import unit_name
from hushgrad.train.evaluation import held_out_noise
from hushgrad.train.setup import TrainingSetup

_ROWS_OF_A_SLOW_MODEL = 16
_BY_CLASS = ("auc", "recall")  # A few rows do not show how rare each class is.


class _ExpectedAnswers(NoisedQueries):
    """Gives each exact answer, with the standard deviation that a run's noise would have."""

    def _noised(self, exact: Any, share: float, sensitivity: float = 1.0) -> Noised:
        return Noised(np.asarray(exact, np.float64)[()], self.deviation(share) * sensitivity)


def warn_of_noisy_metrics(setup: TrainingSetup, task: PreparedTask) -> None:
    """Assess the untrained model as a run would the trained one, and warn of what would be too noisy."""
    privacy = setup.config.privacy
    if task.test is None or not (privacy.enabled and setup.task.units.holdout):
        return
    people = task.test.people
    row_count = len(task.test.dataset)
    noise_multiplier = held_out_noise(setup.plan, privacy.epsilon, privacy.delta)
    queries = _ExpectedAnswers(row_count, people, noise_multiplier=noise_multiplier, rng=SecureRandom())
    rows = _scored(setup, task, task.test.dataset)
    if task.predictor is None:
        assessment = noised_means(queries, task.scoring.measures, rows)
    else:
        assessment = task.predictor.noised(queries, rows)

    rows_by_name = zip(
        assessment.metrics, metric_rows(assessment.sections("held-out", noised=True)), strict=True
    )
    hidden = [
        row.label
        for name, row in rows_by_name
        if name in assessment.too_noisy and (task.small or name not in _BY_CLASS)
    ]
    if not hidden:
        return
    units = row_count if people is None else len(np.unique(people))
    remedy = "give public rows in data.test_path"
    if task.predictor is not None:
        remedy += (
            ", or keep some rows apart for hushgrad evaluate, whose figures are exact and not for release"
        )
    warnings.warn(
        f"about {units} {unit_name(setup.task)} are held out, which is few at this budget, so these metrics "
        f"are likely to be too noisy to tell: {', '.join(hidden)}; raise data.holdout, {remedy}",
        stacklevel=1,
    )


def _scored(setup: TrainingSetup, task: PreparedTask, dataset: Any) -> Floats:
    """Return what the assessment takes for each row. For a slow model, a few rows stand for them all."""
    score = setup.scores if task.predictor is None else setup.outputs
    if task.small or len(dataset) <= _ROWS_OF_A_SLOW_MODEL:
        return score(task, dataset)
    chosen = np.linspace(0, len(dataset) - 1, _ROWS_OF_A_SLOW_MODEL).astype(int).tolist()
    rows = score(task, Subset(dataset, chosen))
    return rows[np.arange(len(dataset)) % len(rows)]
