"""``hushgrad pate``: from a config to a released student."""

import base64
import json
import sys
from html import escape
from pathlib import Path
from typing import Any

import pate
from hushgrad.config import as_dict
from hushgrad.errors import UserError
from hushgrad.output import staged
from hushgrad.report import FORMAT_VERSION, report_of, table, write_report
from hushgrad.results import accuracy, announce, write_model, write_private
from hushgrad.schema import PateConfig
from hushgrad.teaching.estimators import Projection
from hushgrad.teaching.models import export, scattered
from hushgrad.teaching.plan import Split, make_job, split
from pate import plots
from pate.analysis import ORDERS, private_epsilon

UNFINISHED = "unfinished-teachers"

# Named one by one, so that a new key stays private until it is added here.
_PUBLIC_KEYS = (
    "data.name",
    "data.public",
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
_GRAPH_COMPONENTS = 300


def run(config: PateConfig, out: Path, *, overwrite: bool = False) -> None:
    job, teachers = make_job(config, out / UNFINISHED)
    data = split(config)
    if teachers > len(data.private):
        origin = "" if config.teachers.count else ", to suit the noise"
        raise UserError(
            f"teachers.count is {teachers}{origin}, more than the {len(data.private)} private rows; set far "
            "fewer"
        )
    with staged(out, overwrite=overwrite) as stage:
        planned = job.curator.aggregator
        print(
            f"Training {teachers} {config.teachers.model} teachers on {config.data.name}: "
            f"{config.aggregator.name}, up to {min(planned.queries or 0, len(data.public))} queries, noise "
            f"{planned.noise:.3g}",
            flush=True,
        )
        try:
            fit(config, job, data)
        except KeyboardInterrupt:
            print(f"Run the same command to go on from the teachers in {out / UNFINISHED}.", file=sys.stderr)
            raise
        except ValueError as error:
            raise UserError(str(error)) from None
        model, about = export(config, job)
        write_model(model, config.data.name, about, stage / "release")
        report = _write_report(config, job, teachers, accuracy(model, data.test), stage / "release")
        _write_private(config, job, stage / "private")
        (out / UNFINISHED).rename(stage / "private" / "teachers")
    if job.released_cost:
        print(job.released_cost)
    announce(report, out)


def fit(config: PateConfig, job: pate.PATE, data: Split) -> None:
    (images, labels), features = data.private.tensors, config.features
    x, public, embedding = images.numpy(), data.public.numpy(), None
    if features.name == "scattering":
        x, public = (scattered(each, cache=features.cache) for each in (images, data.public))
    elif config.student.graph == "scattering":
        pool = scattered(data.public, cache=features.cache)
        components = min(_GRAPH_COMPONENTS, len(pool), pool[0].size)
        embedding = Projection(components, features.whitening, True, random_state=0).fit(pool).transform(pool)
    job.fit(x, labels, public, embedding=embedding)


def _write_report(
    config: PateConfig, job: pate.PATE, teachers: int, test_accuracy: float, folder: Path
) -> dict[str, Any]:
    curator, aggregator = job.curator, job.curator.aggregator
    plan = {
        "method": "pate",
        "aggregator": config.aggregator.name,
        "teachers": teachers,
        "noise": aggregator.noise,
        "threshold": getattr(aggregator, "threshold", None),
        "threshold_noise": getattr(aggregator, "test_noise", None),
        "confidence": getattr(aggregator, "confidence", None),
        "queries_planned": aggregator.queries,
        "answers_planned": aggregator.steps()[-1][1],
        "queries": curator.asked,
        "answers": int(curator.answered.sum()),
    }
    released = {"data_dependent": job.released_cost._asdict() if job.released_cost else None}
    keys = [
        f"{role}.{key}"
        for role in ("teachers", "student")
        for key in (
            _PUBLIC_OF_KERNELS if as_dict(config)[f"{role}.model"] == "kernel" else _PUBLIC_OF_NETWORKS
        )
    ]
    privacy = job.statement().to_dict() | plan | released
    report = report_of(privacy, config, sorted([*_PUBLIC_KEYS, *keys]), test_accuracy=test_accuracy)

    plots.budget(curator).savefig(folder / "budget.png")
    picture = base64.b64encode((folder / "budget.png").read_bytes()).decode()
    shown = {
        key.replace("_", " ").capitalize(): f"{value:.4g}" if isinstance(value, float) else value
        for key, value in plan.items()
        if value is not None and key != "method"
    }
    image = f'<img alt="Epsilon against queries" src="data:image/png;base64,{picture}">'
    sections = {"PATE": f"{table(shown)}<p>{image}</p>"}
    if job.released_cost:
        sections["Data-dependent figure"] = f"<p>{escape(str(job.released_cost))}</p>"
    write_report(report, folder, sections)
    return report


def _write_private(config: PateConfig, job: pate.PATE, folder: Path) -> None:
    votes = job.private_votes
    figure = private_epsilon(job.curator.private_rdp(ORDERS), orders=ORDERS, delta=config.privacy.delta)
    metrics = {
        "mean_consensus": float((votes.max(axis=1) / votes.sum(axis=1)).mean()),
        "failed_teachers": job.private_failures,
        "data_dependent_epsilon": figure.epsilon,
    }
    write_private(config, metrics, folder)
    record = {"queries": job.queries.tolist(), "labels": job.labels.tolist(), "votes": votes.tolist()}
    (folder / "votes.json").write_text(
        json.dumps({"format_version": FORMAT_VERSION, "noised": False, **record}) + "\n", "utf-8"
    )
    plots.consensus(votes, job.curator.answered).savefig(folder / "consensus.png")
    plots.budget(job.curator, private=True).savefig(folder / "budget.png")
