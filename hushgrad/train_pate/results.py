"""What a finished PATE run writes: its release, and the unnoised figures that stay private."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import TensorDataset

import pate
from accountants import compose
from hushgrad.config.loading import applies_to
from hushgrad.config.pate_schema import PateConfig
from hushgrad.metrics import accuracy, score_rows
from hushgrad.release.html import PateDetails
from hushgrad.release.report import itemised_statement, not_covered, report_of, write_pate_report
from hushgrad.release.versions import VOTES_VERSION
from hushgrad.release.writing import write_about, write_model, write_private
from hushgrad.shared_ledger import SharedLedger
from hushgrad.tables.effects import column_effects
from hushgrad.tables.schema import Schema
from hushgrad.tasks import task_class
from hushgrad.train_pate import learners, tables
from hushgrad.train_pate.prepared import PreparedRun, StartedRun
from pate import plots
from pate.analysis import ORDERS, private_epsilon

# Named one by one, so that a new key stays private until it is added here.
_PUBLIC_KEYS = (
    "data.name",
    "data.public",
    "data.target",
    "data.unit",
    "features.name",
    "features.components",
    "features.whitening",
    "aggregator.name",
    "student.selection",
    "student.semi_supervised",
    "student.neighbours",
    "student.graph",
    "privacy.epsilon",
    "privacy.delta",
    "privacy.data_dependent",
)
_PUBLIC_OF_KERNELS = ("model", "ridge")
_PUBLIC_OF_NETWORKS = ("model", "hidden", "steps", "batch_size", "learning_rate", "shift")


def write_release(
    prepared: PreparedRun, started: StartedRun, shared_ledger: SharedLedger | None, folder: Path
) -> None:
    """Write the student, the report and the plot of the budget, once the job has been fitted."""
    config = prepared.config
    job, data, schema = started.job, started.data, started.schema
    if schema is None:
        model, metadata = learners.export(config, job)
        about = {}
    else:
        assert prepared.tables is not None
        is_calibrated = prepared.tables.calibrate(job.student, schema, data, started.seed, started.journal)
        model = tables.export(schema, job.student)
        metadata = {"method": "pate", "model": config.student.model, "hidden": config.student.hidden}
        about = {"data": "tabular", **metadata, **schema.to_dict(), "header": config.data.header}
        if is_calibrated:
            about["calibrated"] = True
        write_about(about, folder)
    write_model(model, config.data.name, metadata, folder)

    test_accuracy = accuracy(model, data.test) if len(data.test) else None
    privacy = _privacy_section(prepared, job, shared_ledger)
    report = report_of(privacy, config, _public_keys(config), test_accuracy=test_accuracy)
    if schema is not None:
        report |= _table_sections(model, schema, data.test)

    before_answers = compose(job.ledger.charges[:-1])
    plots.budget(job.curator, beside=before_answers).savefig(folder / "budget.png")
    details = PateDetails(
        plan=_plan_figures(prepared, job),
        budget_png=(folder / "budget.png").read_bytes(),
        data_dependent_figure=str(job.released_cost) if job.released_cost else None,
    )
    write_pate_report(report, folder, details, about=about)


def _table_sections(model: nn.Module, schema: Schema, test: TensorDataset) -> dict[str, Any]:
    """Return the report's metrics on any test rows, and each column's effect."""
    predictor = tables.predictor_of(schema)
    found = predictor.exact(score_rows(model, predictor.outputs, test))
    sections = found.sections("supplied", noised=False) if len(test) else {}
    return sections | {"effects": column_effects(model, schema, predictor.outputs.batch_size, found.focus)}


def _privacy_section(
    prepared: PreparedRun, job: pate.PATE, shared_ledger: SharedLedger | None
) -> dict[str, Any]:
    config = prepared.config
    statement = replace(
        job.statement(),
        people=config.data.unit is not None,
        not_covered=not_covered(
            config.data.name, task_class(config.data.name).not_covered, public_test=True, pretrained=False
        ),
    )
    if shared_ledger:
        statement = replace(statement, notes=statement.notes + shared_ledger.notes())

    spent = job.ledger.charges
    purposes = [*prepared.schema_charges, "The teachers' noised answers"]
    charges = dict(zip(purposes, spent, strict=True))
    privacy = {
        **itemised_statement(statement, charges, [compose(spent)], config.privacy.delta),
        "method": "pate",
        **_plan_figures(prepared, job),
        "data_dependent": job.released_cost._asdict() if job.released_cost else None,
    }
    if shared_ledger:
        privacy["ledger"] = shared_ledger.report_section()
    return privacy


def _plan_figures(prepared: PreparedRun, job: pate.PATE) -> dict[str, Any]:
    """Return the plan, and how much of it was used. A figure that the aggregator lacks is None."""
    curator = job.curator
    aggregator = curator.aggregator
    _, answers_planned = aggregator.steps()[-1]
    return {
        "aggregator": prepared.config.aggregator.name,
        "teachers": prepared.teachers,
        "noise": aggregator.noise,
        "threshold": getattr(aggregator, "threshold", None),
        "threshold_noise": getattr(aggregator, "test_noise", None),
        "confidence": getattr(aggregator, "confidence", None),
        "queries_planned": aggregator.queries,
        "answers_planned": answers_planned,
        "queries": curator.asked,
        "answers": int(curator.answered.sum()),
    }


def _public_keys(config: PateConfig) -> list[str]:
    """Return the public keys that apply to this run's data and models."""
    keys = list(_PUBLIC_KEYS)
    for role, model in (("teachers", config.teachers.model), ("student", config.student.model)):
        names = _PUBLIC_OF_KERNELS if model == "kernel" else _PUBLIC_OF_NETWORKS
        keys += [f"{role}.{name}" for name in names]
    return [key for key in sorted(keys) if applies_to(key, config.data.name, command="pate")]


def write_private_results(config: PateConfig, job: pate.PATE, folder: Path) -> None:
    """Write the settings, the votes and what follows from them. None of it is noised."""
    votes = job.private_votes
    data_dependent = private_epsilon(
        job.curator.private_rdp(ORDERS), orders=ORDERS, delta=config.privacy.delta
    )
    metrics = {
        "mean_consensus": float((votes.max(axis=1) / votes.sum(axis=1)).mean()),
        "failed_teachers": job.private_failures,
        "data_dependent_epsilon": data_dependent.epsilon,
    }
    write_private(config, metrics, folder)

    record = {
        "format_version": VOTES_VERSION,
        "noised": False,
        "queries": job.queries.tolist(),
        "labels": job.labels.tolist(),
        "votes": votes.tolist(),
    }
    (folder / "votes.json").write_text(json.dumps(record) + "\n", "utf-8")
    plots.consensus(votes, job.curator.answered).savefig(folder / "consensus.png")
    plots.budget(job.curator, private=True).savefig(folder / "budget.png")
