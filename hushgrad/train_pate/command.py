"""``hushgrad pate``: from a config to a released student."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

import pate
from accountants import epsilon
from accountants.errors import InvalidArgument
from accountants.statement import round_up
from hushgrad.config.loading import load_pate_config
from hushgrad.config.pate_schema import PateConfig
from hushgrad.errors import UserError
from hushgrad.release.summary import announce
from hushgrad.run_folder.checks import (
    PATE_CONFIG,
    PATE_RUN,
    UNFINISHED_TEACHERS,
    check_pate_out,
    check_replaceable,
    has_unfinished_pate_run,
    has_unpublished_pate_result,
)
from hushgrad.run_folder.publishing import RunFolder
from hushgrad.shared_ledger import SharedLedger
from hushgrad.terminal import duration, print_plan
from hushgrad.train_pate import learners
from hushgrad.train_pate.lifecycle import (
    STUDENT_KEYS,
    PateLifecycle,
    holds_finished_run,
    note_release,
    open_shared_ledger,
    require_same_settings,
)
from hushgrad.train_pate.prepared import PreparedRun, StartedRun
from hushgrad.train_pate.results import write_private_results, write_release
from hushgrad.train_pate.setup import Split
from pate.aggregators import Aggregator
from pate.vote_store import PARTIAL_PREFIX

_TRIAL_TEACHERS = 32  # The most that a dry run trains, to estimate the time.


def run(config: PateConfig, out: Path, *, overwrite: bool = False, resume: bool = False) -> None:
    """Train the teachers and the student, and publish the results in ``out``.

    A run that stops keeps its finished teachers, its charge with all that it has drawn, and any whole result.

    Args:
        config: The run's settings.
        out: The folder for ``release/`` and ``private/``.
        overwrite: Whether to replace a run that is there, once this one has finished.
        resume: Whether to go on with the unfinished run in ``out``, if there is one.

    Raises:
        UserError: If the config, the data, the folder or the shared ledger is refused.
    """
    folder = RunFolder(out)
    check_pate_out(out, overwrite=overwrite, resume=resume)
    with folder.claimed(), _resume_hint(out):
        check_pate_out(out, overwrite=overwrite, resume=resume, locked_by_us=True)
        has_result = resume and folder.result(PATE_RUN).exists()
        if resume and (has_result or has_unfinished_pate_run(out)) and (out / PATE_CONFIG).exists():
            free = () if has_result else STUDENT_KEYS
            require_same_settings(config, out / PATE_CONFIG, f"the run in {out}", free)

        if has_result:
            shared_ledger = open_shared_ledger(config, out)
            _publish(folder, shared_ledger, overwrite=overwrite)
        elif resume and holds_finished_run(config, out, overwrite=overwrite):
            shared_ledger = open_shared_ledger(config, out)
            print(f"The run in {out} has already finished.")
        else:
            lifecycle = PateLifecycle(config, folder, resume=resume)
            shared_ledger = lifecycle.shared_ledger
            job = _make_result(lifecycle, folder)
            _publish(folder, shared_ledger, overwrite=overwrite)
            if job.released_cost:
                print(job.released_cost)
        _announce(out, shared_ledger)


def publish_kept_result(out: Path, *, overwrite: bool) -> None:
    """Move into place the result of a run that was stopped after it had been paid for. Nothing is spent."""
    if not has_unpublished_pate_result(out):
        raise UserError(f"--out is {out}, which has no PATE results that wait to be moved; remove --publish")
    run(load_pate_config(out / PATE_CONFIG), out, overwrite=overwrite, resume=True)


@contextmanager
def _resume_hint(out: Path) -> Iterator[None]:
    """Mention ``--resume`` if the run is stopped, or a file fails, once there is something to go on from."""
    try:
        yield
    except KeyboardInterrupt:
        if has_unfinished_pate_run(out) or (out / UNFINISHED_TEACHERS).exists():
            print("Stopped. To go on, run the same command with --resume.", file=sys.stderr)
        raise
    except OSError as error:
        if not has_unfinished_pate_run(out):
            raise
        raise UserError(
            f"{error.filename or out}: {error.strerror or error}. Mend that, and run the same command with "
            "--resume, which spends nothing more"
        ) from None


def _make_result(lifecycle: PateLifecycle, folder: RunFolder) -> pate.PATE:
    """Fit the job, and write the run's result.

    Privacy:
        The run pays before its first draw. That is for a table's classes, if they are not declared.
        Otherwise it is from the votes, which the job gives to its journal first.
    """
    config = lifecycle.config
    if lifecycle.is_paid:
        print("Resuming a run that has been paid for. Nothing more is charged.")
    with suppress(OSError):  # private/ may have been made by someone else, and votes are not noised.
        (folder.out / "private").chmod(0o700)
    prepared = PreparedRun(config, folder.out / UNFINISHED_TEACHERS)
    event_before_classes = prepared.rehearse()
    if event_before_classes is not None:
        assert prepared.tables is not None
        lifecycle.settle_data("table", prepared.tables.digest)
        lifecycle.begin(event_before_classes)
        lifecycle.pay(event_before_classes)

    def journal(name: str, value: Any) -> Any:
        lifecycle.pay(event_before_classes or prepared.event(started.job))
        return lifecycle.keep(name, value)

    with _cost_in_errors(lifecycle):
        started = prepared.start(journal)
    lifecycle.settle_data("votes", started.digest)
    lifecycle.begin(prepared.event(started.job))
    with _cost_in_errors(lifecycle):
        _fit_with_messages(config, started, prepared.teachers)
        with folder.drafting(PATE_RUN) as draft:
            write_release(prepared, started, lifecycle.shared_ledger, draft / "release")
            write_private_results(config, started.job, draft / "private")
    return started.job


@contextmanager
def _cost_in_errors(lifecycle: PateLifecycle) -> Iterator[None]:
    """Add to an error that the run has been paid for, if it has."""
    try:
        yield
    except UserError as error:
        if not lifecycle.is_paid:
            raise
        student = ", also with another student" if lifecycle.may_change_student else ""
        raise UserError(
            f"{error}. This run's budget is spent. --resume goes on from what it drew{student}, and "
            "--overwrite starts a new run with a budget of its own"
        ) from None


def _fit_with_messages(config: PateConfig, started: StartedRun, teachers: int) -> None:
    aggregator = started.job.curator.aggregator
    queries = min(aggregator.queries or 0, len(started.data.public))
    print(
        f"Training {teachers} {config.teachers.model} teachers on {config.data.name}: "
        f"{config.aggregator.name}, up to {queries} queries, noise {aggregator.noise:.3g}",
        flush=True,
    )
    try:
        fit(config, started.job, started.data)
    except ValueError as error:
        if isinstance(error, InvalidArgument) and error.field == "student":
            raise UserError(f"the student {error.problem}; change its settings") from None
        raise UserError(str(error)) from None


def fit(config: PateConfig, job: pate.PATE, data: Split) -> None:
    """Compute any scattering features, and train the job's teachers and student."""
    features = config.features
    inputs, labels = data.private.tensors
    embedding = None
    if features.name == "scattering":
        private = learners.scattered(inputs, cache=features.cache)
        public = learners.scattered(data.public, cache=features.cache)
    else:
        private = inputs.numpy()
        public = data.public.numpy()
        if config.student.graph == "scattering":
            embedding = learners.graph_embedding(data.public, features)
    job.fit(private, labels, public, ids=data.ids, embedding=embedding)


def _publish(folder: RunFolder, shared_ledger: SharedLedger | None, *, overwrite: bool) -> None:
    """Move the result and its teachers into place. The budget is spent, so a failure keeps the result."""
    result = folder.result(PATE_RUN)
    if not folder.is_publishing(PATE_RUN):
        _move_teachers(folder.out / UNFINISHED_TEACHERS, result / "private/teachers")
        try:
            check_replaceable(folder.out, overwrite=overwrite)
        except UserError:
            raise UserError(
                f"{folder.out} changed during the run, so this run's results were left in {result}; move "
                "the new files away, and run the same command with --resume"
            ) from None
        note_release(folder, shared_ledger)
    folder.publish(PATE_RUN)
    folder.drop(PATE_RUN)


def _move_teachers(folder: Path, target: Path) -> None:
    """Keep the teachers' votes, without the saved settings or any file that a kill cut short."""
    if not folder.exists() or target.exists():
        return
    for path in (*folder.glob("config.yaml*"), *folder.glob(f"{PARTIAL_PREFIX}*")):
        path.unlink()
    folder.rename(target)


def _announce(out: Path, shared_ledger: SharedLedger | None) -> None:
    report = out / "release/report.json"
    if report.exists():  # It may have been moved away, to publish it.
        announce(json.loads(report.read_bytes()), out)
    if shared_ledger:
        print(f"Ledger: {shared_ledger.usage()}.")


def planned_aggregator(config: PateConfig) -> tuple[Aggregator, int]:
    """Return the aggregator, with its noise filled in, and the number of teachers. Nothing is spent."""
    prepared = PreparedRun(config, teachers_folder=None)
    return prepared.start(dry_run=True).job.curator.aggregator, prepared.teachers


def show_plan(config: PateConfig) -> None:
    """Print what a run would do and cost, for ``--dry-run``. Nothing is spent or written."""
    began = time.perf_counter()
    prepared = PreparedRun(config, teachers_folder=None)
    started = prepared.start(dry_run=True)
    event = prepared.event(started.job)
    shared_ledger = open_shared_ledger(config, out=None)
    if shared_ledger:
        shared_ledger.check("a dry run", event)
    reading_seconds = time.perf_counter() - began

    aggregator = started.job.curator.aggregator
    queries = min(aggregator.queries or 1, len(started.data.public))
    seconds = reading_seconds + _estimate_teachers_seconds(config, started, prepared.teachers, queries)
    delta = config.privacy.delta
    lines = {
        "Teachers": f"{prepared.teachers}, each a {config.teachers.model} model",
        "Queries": f"up to {queries}, answered by {config.aggregator.name}",
        "Noise": f"{aggregator.noise:.4g} votes",
        "Epsilon": f"{round_up(epsilon(event, delta=delta))} at delta {delta!r}",
    }
    if prepared.tables:
        lines |= prepared.tables.statistics_budget.lines(1, "units")
    if shared_ledger:
        lines["Ledger"] = f"{shared_ledger.usage()}, and this run fits"
    lines["Time"] = f"about {duration(seconds)}, and then the student's"
    if prepared.tables is not None and started.schema is not None:
        print(prepared.tables.preview(started.schema).text(), end="\n\n")
    print_plan(lines)


def _estimate_teachers_seconds(config: PateConfig, started: StartedRun, teachers: int, queries: int) -> float:
    """Time a few teachers on public rows with made-up labels, and scale that up."""
    data, schema = started.data, started.schema
    trial_teachers = min(teachers, _TRIAL_TEACHERS)
    count = trial_teachers * len(data.private) // teachers  # So that their shards are of the real size.
    rows = data.public[torch.arange(count) % len(data.public)]

    began = time.perf_counter()
    x = learners.scattered(rows, cache=False) if config.features.name == "scattering" else rows.numpy()
    if learners.projection(config.features) is not None:
        x = np.random.default_rng().random((count, learners.count_inputs(config)), np.float32)
    classes = learners.count_classes(schema)
    model = learners.learner(config, "teachers", schema)
    ensemble = pate.Teachers(model, num_teachers=trial_teachers, classes=range(classes), jobs=1)
    labels = np.arange(count) % classes
    try:
        ensemble.vote(x, labels, x[np.arange(queries) % count], progress=False)
    except ValueError as error:
        raise UserError(str(error)) from None
    return (time.perf_counter() - began) * teachers / trial_teachers
