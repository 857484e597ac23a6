"""``--dry-run``: the plan and its time. No ledger is charged, and no file is written unless asked for.

Privacy:
    The model is timed on real rows and thrown away. The time, the number of units and any warnings are
    exact here. None of them is covered.
"""

import itertools
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset

from accountants import SecureRandom, epsilon
from accountants.mechanism_choice import GB
from accountants.statement import NOISED, round_up
from accountants.training import BandedGaussian, TruncatedPoissonGaussian
from dpsgd.clipping.engine import Clipper, trainable
from dpsgd.clipping.guard import check_model
from dpsgd.mechanism import mechanism_for
from dpsgd.mechanism.memory import gradient_bytes
from dpsgd.mechanism.units import PrivacyUnits
from hushgrad.config.schema import Config
from hushgrad.run_folder.publishing import RunFolder
from hushgrad.shared_ledger import SharedLedger
from hushgrad.tasks.base import PreparedTask, Task
from hushgrad.tasks.tabular import TabularTask
from hushgrad.terminal import duration, print_plan
from hushgrad.train import baseline
from hushgrad.train.budget import BudgetPlan, fitted_to_model, plan_budget, unit_name
from hushgrad.train.dry_metrics import warn_of_noisy_metrics
from hushgrad.train.dry_statistics import prepare_without_noise
from hushgrad.train.resume_record import ResumeRecord, require_settings
from hushgrad.train.setup import TrainingSetup
from hushgrad.train.unit_count import count_without_noise

_FIRST_BATCH_SIZE = 8
_ENOUGH_SECONDS = 1.0
_SCORED_ROWS = 32

_Step = Callable[[int], None]  # Takes one step on a batch of that many units.


class _Timing(NamedTuple):
    batch_size: int
    seconds: float


class Rehearsal(NamedTuple):
    """What a dry run has found."""

    setup: TrainingSetup
    task: PreparedTask
    lines: dict[str, str]  # To print, under their titles.
    seconds: float  # That a real run would take.


def show_plan(config: Config, *, resumed: Path | None = None, schema_file: Path | None = None) -> None:
    """Check the config and the data, and print what a real run would spend and how long it would take.

    Args:
        config: The run's config.
        resumed: The folder of a run that would be resumed, if it has an unfinished one.
        schema_file: Where to write a config that declares the types of a table's columns.
    """
    record = None
    if resumed is not None and (record_file := RunFolder(resumed).resume_record).exists():
        record = ResumeRecord.read(record_file)
        require_settings(config, record.settings, f"the run in {resumed}")
        config = record.as_it_began(config)
    setup, task, lines, _ = rehearse(config, record)
    with setup.running("a trial of the model"):
        warn_of_noisy_metrics(setup, task)
    if isinstance(setup.task, TabularTask):
        preview = setup.task.preview(task)
        print(preview.text(), end="\n\n")
        if schema_file is not None:
            preview.write_schema(schema_file, config)
    print_plan(lines, written=schema_file)


def rehearse(config: Config, record: ResumeRecord | None = None) -> Rehearsal:
    """Do the work of a dry run. With the ``record`` of an unfinished run, the plan is that run's."""
    began = time.perf_counter()
    setup = TrainingSetup(config)
    setup.task.dry_run = True
    setup.check_data()
    if record is None:
        setup.plan = plan_budget(setup.task, count_without_noise(setup.task))
    else:
        record.apply_to(setup, "when the run began")
    shared_ledger = None
    if config.privacy.ledger is not None and config.privacy.enabled:
        seeded = config.seed is not None
        shared_ledger = SharedLedger(config.privacy, None, seeded=seeded, people=setup.task.units.people)
        shared_ledger.check("a dry run" if record is None else record.name, setup.plan.event())
    task = prepare_without_noise(setup)
    setup.plan = fitted_to_model(setup.plan, setup.task, task.model)

    seconds = time.perf_counter() - began + setup.task.skipped_seconds
    if not task.small:
        print("Timing a few steps of the model, which can take a minute or more.", file=sys.stderr)
    with setup.running("a trial of the model"):
        seconds += setup.plan.schedule.steps * _step_seconds(setup, task)
        seconds += _scoring_seconds(setup, task)

    lines = _plan_lines(setup.plan, setup.task)
    lines |= bands_lines(setup.plan, config, task)
    if setup.warm_start is not None and setup.warm_start.cost is not None:
        cost = setup.warm_start.cost
        lines["Warm start"] = f"adds epsilon {round_up(cost.epsilon)} and delta {cost.delta!r}"
    if shared_ledger is not None:
        lines["Ledger"] = f"{shared_ledger.usage()}, and this run fits"
    lines["Time"] = f"about {duration(seconds)} on {setup.device}"
    return Rehearsal(setup, task, lines, seconds)


def _plan_lines(plan: BudgetPlan, task: Task) -> dict[str, str]:
    schedule = plan.schedule
    units = unit_name(task)
    lines = {"Units": f"{plan.count.units} {units}"}
    if task.units.holdout:
        lines["Units"] += f", with about {task.units.holdout:.0%} held out"
    if plan.count.kind == NOISED:
        lines["Count"] = (
            f"a run uses a noised one, off by about {1 / plan.count.epsilon:.0f}, for epsilon "
            f"{round_up(plan.count.epsilon)}; keep the exact one private"
        )
    lines["Steps"] = f"{schedule.steps}, of {schedule.batch_size} {units} (rate {schedule.sample_rate:.3g})"
    if isinstance(schedule, TruncatedPoissonGaussian):
        chance = schedule.repeated_event.overflow_probability
        lines["Largest batch"] = (
            f"{schedule.max_batch_size}; a step is cut with a chance of at most {chance:.2g}"
        )
    if plan.statistics is None:
        lines["Epsilon"] = "infinite: privacy.enabled is false"
        return lines

    delta = task.config.privacy.delta
    lines["Noise multiplier"] = f"{schedule.noise_multiplier:.4g}"
    total = task.config.privacy.epsilon if plan.count.kind == NOISED else epsilon(plan.event(), delta=delta)
    lines["Epsilon"] = f"{round_up(total)} at delta {delta!r}"
    if plan.statistics.noise or plan.calibration_noise:
        learnt = []
        if task.statistics:
            learnt.append("the schema")
        if task.shares:
            learnt.append("the features")
        if plan.calibration_noise:
            learnt.append("calibration")
        alone = round_up(epsilon(schedule.event(), delta=delta), 3)
        lines["Epsilon"] += f", with {' and '.join(learnt)}; training alone would cost {alone}"
        lines |= plan.statistics.lines(task.columns, units)
    return lines


def bands_lines(plan: BudgetPlan, config: Config, task: PreparedTask) -> dict[str, str]:
    """Describe the bands, their memory, and their noise beside that of DP-SGD on the same budget."""
    schedule = plan.schedule
    if plan.statistics is None or not isinstance(schedule, BandedGaussian):
        return {}
    privacy = config.privacy
    if schedule.bands == 1:
        reason = "" if privacy.bands else ", since no more that fit in memory would save 5% of the noise"
        return {"Bands": f"1, which is DP-SGD{reason}"}

    history = schedule.history_bytes(gradient_bytes(trainable(task.model).values()))
    memory = f"{history / GB:.3g} GB" if history >= GB else f"{history / 1e6:.3g} MB"
    independent = plan.calibrated(replace(schedule, bands=1), privacy)
    ratio = schedule.prefix_sum_error() / independent.prefix_sum_error()
    return {
        "Bands": f"{schedule.bands}, which keep {memory} of earlier noise",
        "Expected gain": f"the summed gradients have {ratio:.2f} times the noise that DP-SGD would leave",
    }


def _step_seconds(setup: TrainingSetup, task: PreparedTask) -> float:
    """Time steps of growing size, and extend the line through the last two to the whole batch."""
    step = _private_step(setup, task) if setup.config.privacy.enabled else _baseline_step(setup, task)
    whole_batch = setup.plan.schedule.batch_size

    smaller = _Timing(0, 0.0)
    larger = _time(setup, step, min(_FIRST_BATCH_SIZE, whole_batch))
    while larger.batch_size < whole_batch:
        smaller = larger
        larger = _time(setup, step, min(4 * smaller.batch_size, whole_batch))
        if larger.seconds > _ENOUGH_SECONDS:
            break

    extra_seconds = max(larger.seconds - smaller.seconds, larger.seconds / 4)  # Noise can hide the rise.
    seconds_per_unit = extra_seconds / (larger.batch_size - smaller.batch_size)
    return larger.seconds + seconds_per_unit * (whole_batch - larger.batch_size)


def _time(setup: TrainingSetup, step: _Step, batch_size: int) -> _Timing:
    """Return the quicker of two steps, since the first also checks the model."""
    durations = []
    for _ in range(2):
        began = time.perf_counter()
        step(batch_size)
        if setup.device.type != "cpu":
            torch.get_device_module(setup.device).synchronize()
        durations.append(time.perf_counter() - began)
    return _Timing(batch_size, min(durations))


def _baseline_step(setup: TrainingSetup, task: PreparedTask) -> _Step:
    optimizer = setup.optimizer(task)
    row_count = len(task.train.dataset)

    def step(batch_size: int) -> None:
        batch_rows = round(batch_size * row_count / setup.plan.schedule.units)
        rows = np.random.default_rng().permutation(row_count)[:batch_rows]
        baseline.step(setup, task, optimizer, rows)

    return step


def _private_step(setup: TrainingSetup, task: PreparedTask) -> _Step:
    """Return a step that does all the work of a private one, but whose gradient is zero."""
    config = setup.config
    check_model(task.model, task.loss)
    rng = SecureRandom()
    optimizer = setup.optimizer(task)
    parameters = trainable(task.model)
    mechanism = mechanism_for(setup.plan.schedule)
    step_numbers = itertools.cycle(range(setup.plan.schedule.steps))
    units = PrivacyUnits(
        task.train.dataset,
        views=config.training.views,
        unit_ids=task.train.people,
        rows_per_unit=config.data.rows_per_unit,
    )

    def step(batch_size: int) -> None:
        clipper = Clipper(
            task.model,
            task.loss,
            parameters,
            max_grad_norm=task.max_grad_norm,
            clipping=config.privacy.clipping,
            rng=rng,
            physical_batch_size=config.training.physical_batch_size,
        )
        sums, _ = units.clip(torch.randperm(units.count)[:batch_size], clipper, rng)
        sums.clear()
        mechanism.noised_mean_(next(step_numbers), sums.buffers, max_grad_norm=task.max_grad_norm, rng=rng)
        for parameter in parameters.values():
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()

    return step


def _scoring_seconds(setup: TrainingSetup, task: PreparedTask) -> float:
    if task.test is None or task.small:
        return 0.0
    row_count = len(task.test.dataset)
    if row_count == 0:
        return 0.0
    rows = range(min(row_count, _SCORED_ROWS))
    began = time.perf_counter()
    setup.scores(task, Subset(task.test.dataset, rows))
    seconds_per_row = (time.perf_counter() - began) / len(rows)
    passes = 2 if task.scoring.before else 1
    return seconds_per_row * row_count * passes
