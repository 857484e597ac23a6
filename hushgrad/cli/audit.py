"""``hushgrad audit`` and ``hushgrad attack``. They charge no ledger, and write only under ``private/``."""

import json
import math
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from accountants import Event, durable, epsilon, true_positive_rate
from accountants.statement import round_up
from hushgrad.audit.aggregator import audit_aggregator
from hushgrad.audit.membership import Attack, membership_attack, plot_attacks
from hushgrad.audit.training import FEWEST_CANARIES, Audit, audit_training
from hushgrad.config.pate_schema import PateConfig
from hushgrad.config.schema import Config
from hushgrad.errors import UserError
from hushgrad.metrics import ACCURACY
from hushgrad.preprocessing.private_statistics import PrivateStatistics
from hushgrad.release.reading import Release
from hushgrad.tasks.base import PreparedTask
from hushgrad.terminal import table
from hushgrad.train.budget import fitted_to_model
from hushgrad.train.setup import TrainingSetup

AUDIT_JSON_VERSION = 1

_PRIVATE = "These figures are not noised, and are as private as the data."
_REFUTED = "REFUTED: the run leaks more than it claims. Do not rely on it, and please report this."
_NOT_REFUTED = "Not refuted. An audit can show a claim false, and never that it is true."
_NOTHING_CLAIMED = "Nothing is claimed: this run was clipped, and had no noise."


@dataclass(frozen=True)
class FindingsOutput:
    """Where a command's findings go: to the terminal, and with ``--out`` to files as well."""

    command: str  # Its files are named after it.
    out: Path | None
    as_json: bool
    overwrite: bool

    def path(self, suffix: str) -> Path | None:
        if self.out is None:
            return None
        return self.out / "private" / f"{self.command}.{suffix}"

    def check(self) -> None:
        """Refuse to replace earlier findings unasked."""
        for path in (self.path("json"), self.path("png")):
            if path is not None and path.exists() and not self.overwrite:
                raise UserError(
                    f"--out is {self.out}, which has {path.name}; give another, or add --overwrite"
                )

    def prepare(self) -> None:
        """Make the folder, so that a fault there is found before the long work."""
        self.check()
        path = self.path("json")
        if path is not None:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)

    def write(self, figures: Mapping[str, Any], lines: Mapping[str, str]) -> None:
        """Store ``figures``, and print either them or the ``lines`` that explain them."""
        finite = {key: None if value == math.inf else value for key, value in figures.items()}
        text = json.dumps({"format_version": AUDIT_JSON_VERSION, **finite}, indent=2)
        path = self.path("json")
        if path is not None:
            durable.write_text(path, text + "\n")
            lines = {**lines, "Written": str(path.parent)}
        print(text if self.as_json else table(lines.items()))


def audit(config: Config, output: FindingsOutput, *, canaries: str, count: int | None) -> bool:
    """Train once with canaries, and return whether the claim is refuted."""
    output.check()
    privacy = config.privacy
    setup = TrainingSetup(config)
    if privacy.ledger is not None:
        warnings.warn("an audit is not charged to privacy.ledger, so publish none of it", stacklevel=1)
    seed = setup.config.seed
    task = setup.prepare_task(PrivateStatistics(setup.plan.statistics, setup.new_ledger(), seed))
    setup.plan = fitted_to_model(setup.plan, setup.task, task.model)
    optimizer = setup.optimizer(task)
    if canaries == "data":
        _check_data_canaries(count, rows=len(task.train.dataset))
    output.prepare()

    loss_attack = None
    with setup.running("training"):
        result = audit_training(
            task.model,
            optimizer,
            task.train.dataset,
            task.loss,
            canaries=canaries,
            count=count,
            **setup.trainer_settings(task, optimizer),
            delta=privacy.delta,
            seed=seed,
        )
        if canaries == "gradient" and task.test is not None and len(task.test.dataset) > 0:
            loss_attack = _loss_attack(setup, task)

    claim = setup.plan.event() if privacy.enabled else None
    claimed_epsilon = math.inf if claim is None else epsilon(claim, delta=privacy.delta)
    figures = {key: value for key, value in vars(result).items() if key != "event"}
    figures |= dict(
        epsilon=claimed_epsilon, epsilon_of_training=result.epsilon, kind=canaries, refuted=result.refuted
    )
    lines = _audit_lines(setup, result, claimed_epsilon, canaries)
    if loss_attack is not None:
        figures["attack"], attack_lines = _describe_attack(loss_attack, claim, output)
        lines |= attack_lines
    lines["Verdict"] = _verdict(result.refuted) if privacy.enabled else _NOTHING_CLAIMED
    lines["Keep private"] = _PRIVATE
    output.write(figures, lines)
    return result.refuted


def audit_pate(config: PateConfig, output: FindingsOutput, *, count: int | None) -> bool:
    """Attack the config's aggregator on made-up votes, and return whether its claim is refuted."""
    from hushgrad.train_pate.command import planned_aggregator  # It imports scikit-learn, which is slow.

    aggregator, teachers = planned_aggregator(config)
    output.prepare()
    trials = {} if count is None else {"trials": count}
    result = audit_aggregator(
        aggregator, num_teachers=teachers, delta=config.privacy.delta, seed=config.seed, **trials
    )
    lower_bound = _round_down(result.epsilon_lower_bound)
    errors = "fewer than" if result.refuted else "as many as"
    lines = {
        "Aggregator": f"{config.aggregator.name}, with noise {aggregator.noise:.3g} and {teachers} teachers",
        "Claimed epsilon": f"{round_up(result.epsilon)} for one query, at delta {result.delta!r}",
        "Lower bound": f"{lower_bound}, with 95% confidence, from {result.trials} trials",
        "Errors": f"{errors} the charge's trade-off curve requires",
        "Verdict": _verdict(result.refuted),
    }
    output.write(asdict(result), lines)
    return result.refuted


def attack(folder: Path, config: Config, output: FindingsOutput) -> None:
    """Attack the release in ``folder``, with the training and test data of ``config``."""
    release = Release("DIR", folder)
    claim = release.guarantee()
    with release.reading():
        had_holdout = release.json("report.json")["evaluation"]["data"] == "held-out"

    # A warm start loads the weights, the schema and the features as they were released.
    model = replace(config.model, warm_start=folder, warm_start_data="other")
    setup = TrainingSetup(replace(config, model=model))
    task = setup.prepare_task(PrivateStatistics())
    if setup.task.units.holdout or task.test is None:
        raise UserError(
            "data.test_path is empty, and which rows a run held out is secret; give rows that it never saw, "
            "or use hushgrad audit, which attacks a model of its own"
        )
    if had_holdout:
        warnings.warn(
            "the rows that the run held out count as members here, which weakens the attack", stacklevel=1
        )

    output.prepare()
    with setup.running("the attack"):
        figures, lines = _describe_attack(_loss_attack(setup, task), claim, output)
    lines["Keep private"] = _PRIVATE
    output.write(figures, lines)


def _check_data_canaries(count: int | None, *, rows: int) -> None:
    if count is None:
        count = rows // 2
    if not FEWEST_CANARIES <= count <= rows:
        raise UserError(
            f"--count is {count}, and data canaries need from {FEWEST_CANARIES} to the {rows} rows"
        )


def _audit_lines(
    setup: TrainingSetup, result: Audit, claimed_epsilon: float, canaries: str
) -> dict[str, str]:
    privacy = setup.config.privacy
    claim = f"{round_up(claimed_epsilon)} at delta {privacy.delta!r}"
    if len(setup.plan.charges()) > 1:
        claim += f", of which training alone {round_up(result.epsilon)}"
    gaussian_bound = _round_down(result.gaussian_epsilon_lower_bound)
    lines = {
        "Claimed epsilon": claim,
        "Lower bound": f"{_round_down(result.epsilon_lower_bound)}, with 95% confidence and no assumption",
        "Gaussian-curve one": f"{gaussian_bound}, only for a Gaussian's curve",
        "Guesses": f"{result.correct} of {result.guesses} right, among {result.canaries} {canaries} canaries",
    }
    if result.steps_refuted is not None and privacy.enabled:
        lines["Single steps"] = "leak more than is charged" if result.steps_refuted else "within their charge"
    if result.rounds_refuted is not None:
        lines["Rounds"] = result.rounds_fault or "their noise and their samples are as charged"
    if privacy.enabled:
        found = "leak more than is charged" if result.floating_point_refuted else "show no leak"
        lines["Floating point"] = f"the last bits of the noised gradients {found}"
    return lines


def _loss_attack(setup: TrainingSetup, task: PreparedTask) -> Attack:
    def is_correct(model: Any, batch: Any) -> Any:
        return task.scoring.score(model, batch)[:, 0]

    assert task.test is not None
    is_classifier = task.scoring.measures[0] == ACCURACY
    return membership_attack(
        task.model,
        task.loss,
        task.train.plain or task.train.dataset,
        task.test.dataset,
        correct=is_correct if is_classifier else None,
        seed=setup.config.seed,
    )


def _describe_attack(
    result: Attack, claim: Event | None, output: FindingsOutput
) -> tuple[dict[str, Any], dict[str, str]]:
    """Plot the attack if there is a folder for that, and return its figures and its lines."""
    plot_path = output.path("png")
    if plot_path is not None:
        plot_attacks({"The loss attack": result}, plot_path, guarantee=claim)

    found = result.true_positive_rate()
    allowed = 1.0 if claim is None else true_positive_rate(claim)
    figures = {
        "auc": result.auc,
        "members": result.members,
        "non_members": result.non_members,
        "train_accuracy": result.train_accuracy,
        "test_accuracy": result.test_accuracy,
        "accuracy_gap": result.accuracy_gap,
        "true_positive_rate_at_1_percent": found,
        "allowed_at_1_percent": allowed,
    }
    lines = {"Loss attack": f"AUC {result.auc:.3f}; finds {found:.1%} of members while accusing 1% of others"}
    if claim is not None:
        lines["Loss attack"] += f"; the guarantee allows {allowed:.1%}"
    if result.accuracy_gap is not None:
        lines["Accuracy"] = (
            f"{result.train_accuracy:.1%} on training rows and {result.test_accuracy:.1%} on test rows, a "
            f"gap of {100 * result.accuracy_gap:.1f} points"
        )
    return figures, lines


def _verdict(refuted: bool) -> str:
    return _REFUTED if refuted else _NOT_REFUTED


def _round_down(bound: float) -> str:
    return f"{math.floor(1000 * bound) / 1000:g}"
