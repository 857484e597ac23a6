"""From a config to a PATE job, and to its three sets of rows. The plan reads no data."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

import pate
from accountants import Event, Ledger, compose, epsilon
from accountants.errors import InvalidArgument
from hushgrad.config.pate_schema import PateConfig
from hushgrad.data.built_in import CLASSES, is_published, load_data, require_other_images
from hushgrad.errors import UserError
from hushgrad.tables.schema import Schema
from hushgrad.train_pate.learners import count_classes, count_features, learner, projection
from pate.aggregators import Aggregator
from pate.analysis import SmoothRelease
from pate.curator import analysis_run
from pate.pipeline import TEACHERS_PER_SIGMA

_DEFAULT_THRESHOLDS = {"confident": 0.6, "interactive": 0.2}  # As shares of the teachers.
_AGGREGATORS_WITH_KEY = {
    "answers": ("confident", "interactive"),
    "threshold": ("confident", "interactive"),
    "threshold_noise": ("confident", "interactive"),
    "confidence": ("interactive",),
}
_CONFIG_KEY_OF_ARGUMENT = {
    "epsilon": "privacy.epsilon",
    "sigma": "aggregator.noise",
    "scale": "aggregator.noise",
    "num_teachers": "teachers.count, set by the noise,",
}
_MADE_UP_CONSENSUS = 0.9
_MOST_MADE_UP_QUERIES = 100_000
_RELEASE_SHARE = 0.3  # Of epsilon, by itself. Costs add nearly as squares, so the answers lose far less.
_FEWEST_TEACHERS = 10
_NOTHING = compose([])


class Split(NamedTuple):
    """PATE's three sets of rows, which are disjoint."""

    private: TensorDataset
    public: Tensor  # Inputs alone: their labels are never read.
    test: TensorDataset
    ids: list[bytes] | None = None  # Of the private rows.


class PatePlan(NamedTuple):
    """What follows from the config alone."""

    aggregator: Aggregator
    teachers: int
    release: SmoothRelease | None  # How the data-dependent figure is released, if it is.


def split(config: PateConfig) -> Split:
    """Load a built-in data set, and divide it into private rows, a public pool and test rows.

    The pool is the head of the test file, and the rest of that file is for evaluation alone.

    Args:
        config: The settings. ``data.public`` is the pool's share of the test file.

    Returns:
        The three sets, with images as (rows, 1, side, side) in [-1, 1].

    Raises:
        UserError: If the data cannot be read, a set would be empty, or there are too few rows or features
            for the queries or the components.
    """
    private, held_out = load_data(config.data)
    if not is_published(config.data):
        require_other_images(config.data, private, held_out)
    if config.data.name == "digits":
        private, held_out = _hold_out_more(private, held_out)
    size = pool_size(config.data.public, len(held_out))
    components = config.features.components
    _require_at_most("aggregator.queries", config.aggregator.queries, size, "public rows")
    _require_at_most("features.components", components, size, "public rows")
    _require_at_most("features.components", components, count_features(config), "features")
    images, _ = held_out.tensors
    return Split(private, public=images[:size], test=TensorDataset(*held_out[size:]))


def _hold_out_more(private: TensorDataset, held_out: TensorDataset) -> tuple[TensorDataset, TensorDataset]:
    """Move every fourth private row ahead of the held-out rows, for a data set that has no test file."""
    moved = np.arange(len(private)) % 4 == 0
    joined = [torch.cat(pair) for pair in zip(private[moved], held_out.tensors, strict=True)]
    return TensorDataset(*private[~moved]), TensorDataset(*joined)


def _require_at_most(key: str, value: int | None, most: int, things: str) -> None:
    if value is not None and value > most:
        raise UserError(f"{key} is {value}, more than the {most} {things}; use at most {most}")


def pool_size(share: float, held_out: int) -> int:
    """Return how many of the ``held_out`` rows form the pool. Some must be left for testing."""
    size = round(share * held_out)
    if not 0 < size < held_out:
        lacking = "public pool, which PATE needs" if size == 0 else "test rows"
        raise UserError(
            f"data.public is {share:g}, which of {held_out} held-out rows leaves no {lacking}; use a share "
            "such as 0.9"
        )
    return size


def make_plan(config: PateConfig, beside: Event = _NOTHING) -> PatePlan:
    """Choose the aggregator and the number of teachers. ``beside`` is charged to the same budget."""
    privacy = config.privacy
    _check_aggregator(config)
    with _budget_errors():
        teachers = _count_teachers(config, beside)
        release = None
        if privacy.data_dependent:
            release = _tuned_release(config, teachers)
            # The release leaves less for the answers, whose greater noise may need more teachers.
            teachers = _count_teachers(config, compose([release.event(privacy.delta), beside]))
        aggregator = _aggregator(config, teachers)
        if beside != _NOTHING:  # The curator knows of the release, but not of this.
            aggregator = aggregator.calibrated(epsilon=privacy.epsilon, delta=privacy.delta, beside=beside)
            if epsilon(aggregator.event + beside, delta=privacy.delta) > privacy.epsilon:
                raise UserError(
                    f"privacy.epsilon is {privacy.epsilon:g}, but this noise and these queries cost more; "
                    "clear one"
                )
    return PatePlan(aggregator, teachers, release)


def make_job(
    config: PateConfig,
    folder: Path | None,
    plan: PatePlan | None = None,
    schema: Schema | None = None,
    ledger: Ledger | None = None,
) -> tuple[pate.PATE, int]:
    """Return the unfitted job, and its number of teachers.

    Args:
        config: The run's settings.
        folder: Where finished teachers are kept. With None they are not.
        plan: By default, one that gives the whole budget to this job.
        schema: That of a table.
        ledger: One that holds the run's earlier charges. By default the job makes its own.
    """
    teacher_model = learner(config, "teachers", schema)
    student_model = learner(config, "student", schema)
    if plan is None:
        plan = make_plan(config)
    with _budget_errors():
        job = pate.PATE(
            teacher_model,
            student_model,
            classes=range(count_classes(schema)),
            num_teachers=plan.teachers,
            epsilon=config.privacy.epsilon,
            delta=config.privacy.delta,
            aggregator=plan.aggregator,
            ledger=ledger,
            features=projection(config.features),
            selection=config.student.selection,
            semi_supervised=config.student.semi_supervised,
            neighbours=config.student.neighbours,
            release=plan.release,
            folder=folder,
            jobs=config.teachers.jobs or -1,
            seed=config.seed,
        )
    return job, plan.teachers


@contextmanager
def _budget_errors() -> Iterator[None]:
    """Word the library's errors by the config's keys.

    Each value has passed its own check, so such an error is a budget that cannot be met.
    """
    try:
        yield
    except InvalidArgument as error:
        key = _CONFIG_KEY_OF_ARGUMENT.get(error.field, error.field)
        raise UserError(str(error.renamed(key))) from None
    except ValueError as error:
        raise UserError(str(error)) from None


def _check_aggregator(config: PateConfig) -> None:
    section = config.aggregator
    for key, aggregators in _AGGREGATORS_WITH_KEY.items():
        value = getattr(section, key)
        if value is not None and section.name not in aggregators:
            raise UserError(
                f"aggregator.{key} is {value:g}, which {section.name} has no use for; clear it, or set "
                f"aggregator.name={aggregators[0]}"
            )
    if section.noise is None and section.queries is None:
        raise UserError(
            "aggregator.noise and aggregator.queries are both empty; set one, and epsilon sets the other"
        )
    if config.privacy.data_dependent and section.name == "lnmax":
        raise UserError("privacy.data_dependent is true, but lnmax's figure cannot be released; use gnmax")


def _aggregator(config: PateConfig, teachers: int) -> Aggregator:
    """Build the config's aggregator, whose noise or number of queries may still be None."""
    section = config.aggregator
    if section.name == "lnmax":
        return pate.LNMax(scale=section.noise, queries=section.queries)
    if section.name == "gnmax":
        return pate.GNMax(sigma=section.noise, queries=section.queries)
    threshold_share = _DEFAULT_THRESHOLDS[section.name] if section.threshold is None else section.threshold
    arguments: dict[str, Any] = {
        "sigma": section.noise,
        "queries": section.queries,
        "answers": section.answers,
        "threshold": teachers * threshold_share,
        "threshold_sigma": section.threshold_noise,
    }
    if section.name == "confident":
        return pate.ConfidentGNMax(**arguments)
    if section.confidence is not None:
        arguments["confidence"] = section.confidence
    return pate.InteractiveGNMax(**arguments)


def _count_teachers(config: PateConfig, beside: Event) -> int:
    """Return ``teachers.count``, or else enough to outvote the noise. The number of rows plays no part."""
    if config.teachers.count is not None:
        return config.teachers.count
    aggregator = _aggregator(config, teachers=1)
    if aggregator.noise is None:
        privacy = config.privacy
        aggregator = aggregator.calibrated(epsilon=privacy.epsilon, delta=privacy.delta, beside=beside)
    deviation = aggregator.noise
    assert deviation is not None
    if isinstance(aggregator, pate.LNMax):
        deviation *= math.sqrt(2)  # From the scale of Laplace noise to its standard deviation.
    return max(math.ceil(TEACHERS_PER_SIGMA * deviation), _FEWEST_TEACHERS)


def _tuned_release(config: PateConfig, teachers: int) -> SmoothRelease:
    """Tune the release on made-up votes, in which most teachers agree and the rest name one other class."""
    privacy = config.privacy
    aggregator = _aggregator(config, teachers).calibrated(epsilon=privacy.epsilon, delta=privacy.delta)
    queries = min(aggregator.queries or 1, _MOST_MADE_UP_QUERIES)
    majority = round(_MADE_UP_CONSENSUS * teachers)
    votes = np.zeros((queries, CLASSES), np.int64)
    votes[:, 0] = majority
    votes[:, 1] = teachers - majority
    return SmoothRelease.tuned(
        analysis_run(aggregator, votes), delta=privacy.delta, epsilon=_RELEASE_SHARE * privacy.epsilon
    )
