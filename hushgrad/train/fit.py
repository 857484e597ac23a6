"""The second part of ``hushgrad train``: the training steps."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dpsgd
from accountants import Ledger, runs
from accountants.training import BandedGaussian, schedule_from
from dpsgd.callbacks import Callback, TrainerView
from dpsgd.resume.checkpoints import CheckpointFolder
from dpsgd.resume.run_state import ManualRelease
from dpsgd.sharded_modules import sharded_modules
from hushgrad.train import baseline, logs, sharding
from hushgrad.train.budget import fitted_to_model
from hushgrad.train.lifecycle import OpenRun, RunLifecycle
from hushgrad.train.prepare import PreparedRun


@dataclass(frozen=True)
class Trial:
    """A trained model, of which nothing has been released yet."""

    prepared: PreparedRun
    trainer: dpsgd.Trainer | None  # A baseline has none.
    averaged: AbstractContextManager[None]  # Within it, the model holds the weights to release.


def fit(prepared: PreparedRun, run: OpenRun) -> Trial:
    """Train the prepared model, from its last checkpoint if it has one."""
    _fit_plan_to_model(prepared, run)
    with prepared.setup.running("training"):
        if prepared.ledger is None:
            return _fit_baseline(prepared, run)
        trainer = _make_trainer(prepared, run)
        if run.ranks.leads:
            _print_start(prepared, run, trainer)
        try:
            trainer.fit()
        finally:
            trainer.run_state.unlock()
            # Metrics that are drawn and then lost in a crash must not stay on the ledger's copy.
            runs.keep_copy(trainer.ledger, None)
        if sharded_modules(trainer.model):
            _bring_together(prepared, run, trainer)
            return Trial(prepared, trainer, nullcontext())
        return Trial(prepared, trainer, trainer.averaged())


def _bring_together(prepared: PreparedRun, run: OpenRun, trainer: dpsgd.Trainer) -> None:
    """Score the weights to release while they are still on the devices, and then give them to rank 0."""
    task = prepared.task
    # Calibration changes the model afterwards, and the report must be of the model that is released.
    will_change = prepared.setup.plan.calibration_noise is not None and task.correct is not None
    with trainer.averaged():
        if task.test is not None and not will_change:
            trainer.on_rank_zero(partial(prepared.setup.keep_scores, task, task.test.dataset))
        folder = None if run.lifecycle is None else run.lifecycle.checkpoint_folder
        sharding.bring_together(task.model, run.ranks, folder)


def _fit_plan_to_model(prepared: PreparedRun, run: OpenRun) -> None:
    """Let rank 0 settle the bands, now that the model's size is known. A resume keeps its plan."""
    setup = prepared.setup

    def settle(lifecycle: RunLifecycle) -> dict[str, Any]:
        if lifecycle.resumed:
            return setup.plan.schedule.to_dict()
        plan = fitted_to_model(setup.plan, setup.task, prepared.task.model, ranks=run.ranks.count)
        lifecycle.record.record_plan(plan)
        return plan.schedule.to_dict()

    setup.plan = replace(setup.plan, schedule=schedule_from(run.on_rank_zero(settle)))


def _fit_baseline(prepared: PreparedRun, run: OpenRun) -> Trial:
    assert run.lifecycle is not None  # A baseline has one rank.
    _print_start(prepared, run, None)
    averaged = baseline.fit(prepared.setup, prepared.task)
    run.lifecycle.begin(prepared.setup.plan.event())
    return Trial(prepared, None, averaged)


def _make_trainer(prepared: PreparedRun, run: OpenRun) -> dpsgd.Trainer:
    setup = prepared.setup
    task = prepared.task
    own_arguments: dict[str, Any] = {}
    if run.lifecycle is not None:
        own_arguments = dict(
            callbacks=_begin_with_callbacks(prepared, run.lifecycle),
            checkpoint=run.lifecycle.checkpoint_folder,
            checkpoint_every=setup.config.training.checkpoint_every,
        )
    elif sharded_modules(task.model):  # Rank 0 cannot evaluate without the others' shards.
        own_arguments = dict(callbacks=logs.evaluations(setup, task))
    # Only now, since the seed depends on which start of the run this is.
    seed = run.on_rank_zero(lambda lifecycle: lifecycle.noise_seed(setup.config.seed))

    optimizer = setup.optimizer(task)
    return dpsgd.Trainer(
        task.model,
        optimizer,
        prepared.rows.dataset,
        task.loss,
        **setup.trainer_settings(replace(task, train=prepared.rows), optimizer),
        **own_arguments,
        ledger=_trainers_ledger(prepared, run),
        cuda_graphs=setup.uses_cuda_graphs(task),
        seed=seed,
        rank_timeout=setup.config.training.rank_timeout,
        # The resume record compares the data. Checkpoints store this text, so it cannot change.
        data_id="compared by the memo",
        # The weights stay in private/ until they are published.
        manual_release=ManualRelease(),
    )


def _trainers_ledger(prepared: PreparedRun, run: OpenRun) -> Ledger | None:
    """Return an empty ledger where the statistics' charges will come from rank 0 or from a checkpoint."""
    if run.lifecycle is None or CheckpointFolder(run.lifecycle.checkpoint_folder).has_checkpoint:
        return prepared.setup.new_ledger()
    return prepared.ledger


def _begin_with_callbacks(prepared: PreparedRun, lifecycle: RunLifecycle) -> list[Callback]:
    """Begin a resumed run now. A new one begins at its first update, so a refused model costs nothing."""
    callbacks = logs.callbacks(prepared.setup, prepared.task, lifecycle.checkpoint_folder)
    begin = partial(lifecycle.begin, prepared.setup.plan.event())
    if lifecycle.resumed:
        begin()
        return callbacks
    return [_AtStart(begin), *callbacks]


class _AtStart(Callback):
    """Calls ``action`` before the first update."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def start(self, trainer: TrainerView) -> None:
        self._action()


def _print_start(prepared: PreparedRun, run: OpenRun, trainer: dpsgd.Trainer | None) -> None:
    setup = prepared.setup
    schedule = setup.plan.schedule
    where = f"{setup.device.type}, {run.ranks.count} ranks" if run.ranks.count > 1 else setup.device
    if sharded_modules(prepared.task.model):
        where = f"{where}, sharded"
    noise = "NO PRIVACY" if trainer is None else f"noise multiplier {schedule.noise_multiplier:.3g}"
    line = (
        f"Training {setup.config.model.name} on {setup.config.data.name} ({where}): "
        f"{schedule.steps} steps, sample rate {schedule.sample_rate:.3g}, {noise}"
    )
    if trainer is not None and isinstance(schedule, BandedGaussian):
        line += f", bands {schedule.bands}"
    if trainer is not None and trainer.steps_taken > 0:
        line += f"; resuming after step {trainer.steps_taken}"
    print(line, flush=True)
