"""The last part of ``hushgrad train``: score the model, write its report, and move it into place."""

import hashlib
from pathlib import Path
from typing import Any

from accountants.streams import derived_seed
from dpsgd.distributed.launch import launched
from dpsgd.sharded_modules import is_sharded
from hushgrad.config.schema import Config
from hushgrad.release.report import build_report, write_report
from hushgrad.release.writing import write_about, write_private
from hushgrad.train.calibration import calibrate_model
from hushgrad.train.evaluation import Evaluation, evaluate
from hushgrad.train.fit import Trial
from hushgrad.train.lifecycle import RunLifecycle
from hushgrad.train.prepare import PreparedRun
from hushgrad.train.report_sections import baseline_privacy_section, privacy_section, settings_section

_VALUES_IN_SEED = 16  # Of each parameter.
_NOT_PRIVATE = "This model was trained with privacy.enabled=false. It protects nobody: do not publish it.\n"


def publish(trial: Trial, lifecycle: RunLifecycle) -> None:
    """Write the results as a draft, and release it only once it is whole. Only rank 0 calls this."""
    prepared = trial.prepared
    with prepared.setup.running("training"), trial.averaged:
        prepared.finite_weights.require(prepared.task.model)
        with lifecycle.drafting() as draft:
            _write_draft(trial, lifecycle, draft)
    lifecycle.publish()


def _write_draft(trial: Trial, lifecycle: RunLifecycle, draft: Path) -> None:
    setup = trial.prepared.setup
    task = trial.prepared.task
    ledger = None if trial.trainer is None else trial.trainer.ledger
    seed = _seed_after_training(trial, lifecycle)
    calibrate_model(setup, task, ledger, seed)
    description = save_model(trial.prepared, draft)
    evaluation = evaluate(setup, task, ledger, trial.prepared.scores_before, seed)

    if trial.trainer is None:
        (draft / "release/NOT-PRIVATE.txt").write_text(_NOT_PRIVATE, "utf-8")
        privacy = baseline_privacy_section(setup)
    else:
        privacy = privacy_section(setup, trial.trainer, evaluation.parallel_charge, lifecycle.shared_ledger)
    write_results(trial.prepared, draft, description, evaluation, privacy, lifecycle.config)


def _seed_after_training(trial: Trial, lifecycle: RunLifecycle) -> int | None:
    """Return the seed for the calibration and the held-out metrics.

    Privacy:
        Two models must not be measured with the same noise, which would cancel. The settings decide the model
        only in an unbroken run of one process on a CPU, so in any other the seed follows the weights too.
    """
    seed = lifecycle.noise_seed(trial.prepared.setup.config.seed)
    is_plain_run = not lifecycle.resumed and not launched() and trial.prepared.setup.device.type == "cpu"
    if seed is None or is_plain_run:
        return seed
    first_values: list[float] = []
    for parameter in trial.prepared.task.model.parameters():
        own = parameter.to_local() if is_sharded(parameter) else parameter  # type: ignore[attr-defined]
        first_values += own.detach().flatten()[:_VALUES_IN_SEED].tolist()
    digest = hashlib.sha256(repr(first_values).encode()).hexdigest()
    return derived_seed(seed, f"weights {digest}")


def save_model(prepared: PreparedRun, draft: Path) -> dict[str, Any]:
    """Write the model, and return its description. Do it first, so that what is scored is released."""
    task = prepared.task
    task.save(draft / "release")
    if not task.metadata:
        return {}
    description = {"data": prepared.setup.config.data.name, **task.metadata}
    write_about(description, draft / "release")
    return description


def write_results(
    prepared: PreparedRun,
    draft: Path,
    description: dict[str, Any],
    evaluation: Evaluation,
    privacy: dict[str, Any],
    config: Config,
    sections: dict[str, str] | None = None,
) -> None:
    """Write the report, with any further ``sections`` on its page, and the private config and metrics."""
    setup = prepared.setup
    settings = settings_section(setup, prepared.task)
    report = build_report(privacy, settings, evaluation.metrics, evaluation.method, setup.task.libraries)
    report["title"] = config.title
    if evaluation.quality:
        report["quality"] = evaluation.quality
    if prepared.task.effects is not None:
        report["effects"] = prepared.task.effects(evaluation.quality.get("class"))
    write_report(report, draft / "release", sections, about=description)
    write_private(config, evaluation.private_metrics, draft / "private")
