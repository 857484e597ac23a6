"""``hushgrad train``: from a config to a released model."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Subset

import dpsgd
from accountants import Gaussian, Ledger, SecureRandom, calibrate
from hushgrad import baseline, claims
from hushgrad.evaluation import Floats, exact_metrics, noised_metrics
from hushgrad.output import staged
from hushgrad.release import write_about
from hushgrad.report import assemble, write_report
from hushgrad.results import announce, write_private
from hushgrad.run import Run
from hushgrad.schema import BUILT_IN, Config
from hushgrad.survey import Survey
from hushgrad.task import Task

_NOT_PRIVATE = "This model was trained with privacy.enabled=false. It protects nobody: do not publish it.\n"


class _Result(NamedTuple):
    metrics: dict[str, float]
    evaluation: dict[str, Any]
    private: dict[str, float]
    charge: Gaussian | None = None  # On the held-out units.


def train(config: Config, out: Path, *, overwrite: bool = False) -> None:
    run = Run(config)
    privacy, plan = config.privacy, run.plan
    ledger = Ledger(epsilon=privacy.epsilon, delta=privacy.delta) if privacy.enabled else None
    with staged(out, overwrite=overwrite) as stage:
        release = stage / "release"
        task = run.task(Survey(plan.terms, ledger, run.config.seed))
        with run.running("scoring the model"):
            before = _scores_before(run, task)
        with run.running("training"):
            trainer = _trainer(run, task, ledger) if ledger else None
            noise = f"noise multiplier {plan.noise_multiplier:.3g}" if trainer else "NO PRIVACY"
            print(
                f"Training {run.config.model.name} on {config.data.name} ({run.device}): {plan.steps} steps, "
                f"sample rate {plan.sample_rate:.3g}, {noise}",
                flush=True,
            )
            trainer.fit() if trainer else baseline.fit(run, task)
            task.save(release)  # First, so that what is scored is what is released.
            result = _evaluate(run, task, ledger, before)
        about = task.about and {"data": config.data.name, **task.about}
        if about:
            write_about(about, release)
        if trainer is None:
            (release / "NOT-PRIVATE.txt").write_text(_NOT_PRIVATE, "utf-8")
        said = claims.of_training(run, trainer, result.charge)
        report = assemble(said, claims.settings(run, task), result.metrics, result.evaluation)
        write_report(report, release, about=about)
        write_private(config, result.private, stage / "private")
    announce(report, out)


def _trainer(run: Run, task: Task, ledger: Ledger) -> dpsgd.Trainer:
    config, plan, optimizer = run.config, run.plan, run.optimizer(task)
    suits_graphs = (
        run.device.type == "cuda" and task.small and not (run.has_users_code or run.kind.units.people)
    )
    return dpsgd.Trainer(
        task.model,
        optimizer,
        task.train.dataset,
        task.loss,
        noise_multiplier=plan.noise_multiplier,
        ledger=ledger,
        max_grad_norm=task.max_grad_norm,
        clipping=config.privacy.clipping,
        unit_ids=task.train.people,
        rows_per_unit=config.data.rows_per_unit,
        units=plan.units,
        steps=plan.steps,
        batch_size=plan.batch_size,
        scheduler=run.scheduler(optimizer),
        views=config.training.views,
        physical_batch_size=config.training.physical_batch_size,
        cuda_graphs=suits_graphs if config.training.cuda_graphs is None else config.training.cuda_graphs,
        seed=config.seed,
    )


def _scores_before(run: Run, task: Task) -> Floats | None:
    """Also a rehearsal, so that the user's code fails before the budget is spent, and not after."""
    if task.test is None or not (task.scoring.before or run.has_users_code):
        return None
    if task.scoring.before:
        return run.scores(task, task.test.dataset)
    run.scores(task, Subset(task.test.dataset, range(min(len(task.test.dataset), 8))))
    return None


def _evaluate(run: Run, task: Task, ledger: Ledger | None, before: Floats | None) -> _Result:
    """The metrics to publish, and the exact ones to keep.

    Privacy:
        A held-out unit reaches only these metrics, and a training unit reaches them only through the model.
        So they get a budget of their own, no larger than what training spent (parallel composition).
    """
    result = _Result({}, {"data": None, "noised": False}, {})
    if task.test is not None:
        measures = [m._replace(name=f"test_{m.name}") for m in task.scoring.measures]
        values = run.scores(task, task.test.dataset)
        if before is not None:
            measures += [m._replace(name=f"{m.name}_before") for m in measures]
            values = np.concatenate([values, before], axis=1)
        exact, held = exact_metrics(measures, values), bool(run.kind.units.holdout)
        source = "held-out" if held else "built-in" if run.config.data.name in BUILT_IN else "supplied"
        result = _Result(exact, {"data": source, "noised": False}, {})
        if held and ledger is not None:
            spent = max(ledger.planned_epsilon(), math.ulp(0))
            noise = calibrate(Gaussian, epsilon=spent, delta=ledger.delta)
            metrics, ranges = noised_metrics(
                measures,
                values,
                task.test.people,
                noise_multiplier=noise,
                ledger=Ledger(epsilon=spent, delta=ledger.delta),
                rng=SecureRandom(seed=run.config.seed, stream="held-out metrics"),
            )
            result = _Result(
                metrics, {"data": source, "noised": True, "ranges": ranges}, exact, Gaussian(noise)
            )
    if task.small and not run.has_users_code:
        trained = exact_metrics(task.scoring.measures, run.scores(task, task.train.dataset))
        result.private.update({f"train_{name}": value for name, value in trained.items()})
    return result
