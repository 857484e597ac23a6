"""``run.json``: what a resume or another rank needs, beside the checkpoints, to do the same run."""

import base64
import hashlib
import json
import secrets
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from accountants import SecureRandom, durable
from accountants.versions import require_version
from hushgrad.config.loading import as_compared, default_of
from hushgrad.config.schema import Config
from hushgrad.errors import UserError
from hushgrad.files.digests import digest_of
from hushgrad.preprocessing.private_statistics import Statistic, StatisticsBudget
from hushgrad.tasks.base import Task
from hushgrad.train.budget import BudgetPlan, mechanism_choice
from hushgrad.train.setup import TrainingSetup
from hushgrad.train.unit_count import UnitCount, public_count

RESUME_RECORD_VERSION = 3  # Version 2 adds the count of units to the plan, and 3 the calibration.

_MAY_CHANGE = (
    "title",
    "privacy.ledger_epsilon",
    "training.physical_batch_size",
    "training.device",
    "training.cuda_graphs",
    "training.checkpoint_every",
    "training.log_every",
    "training.evaluate_every",
    "training.tensorboard",
    "training.rank_timeout",
)
_MAY_MOVE = ("data.path", "data.test_path", "model.warm_start", "privacy.ledger")
_AFRESH = "or start afresh with --overwrite in place of --resume"


@dataclass(kw_only=True)
class ResumeRecord:
    """The contents of ``run.json``, all of them private. The names of the fields are stored.

    Attributes:
        settings: Those that cannot change, from :func:`settings_of`.
        replaces: The digest of the release that was in the folder at the start.
        name: The run's name, in its folder and on a shared ledger.
        key: The seed of the initial weights, if the config has none.
        inputs: The digests of the training data and of a warm start.
        held: Which rows are held out, as bits in base 64.
        plan: The budget's plan, with the count of units as it was drawn.
        answers: The private statistics, as they were drawn.
        max_grad_norm: The clipping bound.
        seeded_before: How many seeded charges a shared ledger had before this run's.
        reserved: Whether the run is on that ledger.

    Privacy:
        A resume draws no count or statistic and divides no units anew, any of which would use the data a
        second time. ``key`` seeds only the initial weights, which no guarantee needs to be secret.
    """

    settings: dict[str, Any]
    replaces: str | None
    name: str = field(default_factory=lambda: secrets.token_hex(8))
    key: int = field(default_factory=lambda: secrets.randbits(256))
    inputs: dict[str, str | None] = field(default_factory=dict)
    held: str = ""
    plan: dict[str, Any] = field(default_factory=dict)
    answers: dict[str, Any] = field(default_factory=dict)
    max_grad_norm: float | None = None
    seeded_before: int = 0
    reserved: bool = False

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_bytes())
            version = content["format_version"]
            require_version(version, newest=RESUME_RECORD_VERSION, source=path, error=UserError)
            if content["sha256"] != _checksum(content["run"]):
                raise ValueError("its checksum does not match")
            return cls(**content["run"])
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise UserError(
                f"{path} is truncated or corrupt ({str(error)[:100]}); restore it from a backup, {_AFRESH}"
            ) from None

    def write(self, path: Path) -> None:
        fields = asdict(self)
        content = {"format_version": RESUME_RECORD_VERSION, "sha256": _checksum(fields), "run": fields}
        durable.write_text(path, json.dumps(content) + "\n")

    def record(self, setup: TrainingSetup) -> None:
        """Keep the inputs' digests, the held-out split and the plan of a new run."""
        self.inputs = _input_digests(setup)
        self.held = base64.b64encode(np.packbits(setup.task.units.held).tobytes()).decode()
        self.record_plan(setup.plan)

    def as_it_began(self, config: Config) -> Config:
        """Return ``config``, with a table's totals kept if the run began before they were passed over."""
        if config.data.name != "tabular" or "data.summary_rows" in self.settings:
            return config
        return replace(config, data=replace(config.data, summary_rows="keep"))

    def record_plan(self, plan: BudgetPlan) -> None:
        """Keep the plan, which can still change until the run has begun."""
        self.plan = _encode_plan(plan)

    def apply_to(self, setup: TrainingSetup, whose: str, fix: str = f"restore it, {_AFRESH}") -> None:
        """Give ``setup`` the recorded split and plan, or refuse it if its inputs are not the same."""
        for name, digest in _input_digests(setup).items():
            if digest != self.inputs[name]:
                raise UserError(f"{name} has changed from {whose}; {fix}")
        split = setup.task.units
        bits = np.frombuffer(base64.b64decode(self.held), np.uint8)
        held = np.unpackbits(bits, count=len(split.held)).astype(bool)
        if np.intersect1d(split.unit_of_row[held], split.unit_of_row[~held]).size > 0:
            raise UserError(
                "data.unit has ids, such as 007 and 7, that were two people when the run began and now count "
                "as one; give --overwrite in place of --resume, to start afresh"
            )
        split.held = held
        setup.plan = _decode_plan(self.plan, setup.task)


def settings_of(config: Config) -> dict[str, Any]:
    """Return the settings that cannot change in a run, as JSON would hold them."""
    settings = {key: value for key, value in as_compared(config).items() if key not in _MAY_CHANGE}
    for key in _MAY_MOVE:
        if settings[key]:
            settings[key] = "set"
    if config.seed is not None:  # A seed is never saved, but it can be recognised.
        settings["seed"] = SecureRandom(seed=config.seed, stream="recognition").secret(8).hex()
    return json.loads(json.dumps(settings))


def require_settings(
    config: Config, recorded: dict[str, Any], whose: str, fix: str = f"set it as it was, {_AFRESH}"
) -> None:
    """Raise ``UserError`` at the first setting of ``config`` that is not the ``recorded`` one."""
    for key, value in settings_of(config).items():
        recorded_value = recorded.get(key, default_of(key))  # The record may be older than the key.
        if value == recorded_value:
            continue
        if key == "seed":
            raise UserError(f"{_seed_change(value, recorded_value)}, beside {whose}; {fix}")
        raise UserError(f"{key} is {_shown(value)}, but {_shown(recorded_value)} in {whose}; {fix}")


def _seed_change(seed: str | None, recorded: str | None) -> str:
    if recorded is None:
        return "seed is new"
    if seed is None:
        return "seed is missing"
    return "seed differs"


def _shown(value: object) -> str:
    return "empty" if value is None else f"{value!r:.80}"


def _encode_plan(plan: BudgetPlan) -> dict[str, Any]:
    """The mechanism's name is left out, as it is among the settings."""
    statistics = None
    if plan.statistics is not None:
        noise = {statistic.name: multiplier for statistic, multiplier in plan.statistics.noise.items()}
        statistics = [noise, plan.statistics.delta]
    return {
        **asdict(plan.schedule),
        "count": asdict(plan.count),
        "terms": statistics,
        "calibration_noise": plan.calibration_noise,
        "metrics_noise": plan.metrics_noise,
    }


def _decode_plan(stored: dict[str, Any], task: Task) -> BudgetPlan:
    numbers = dict(stored)
    # A run of version 1 was planned without a noised count, and ends as it began.
    count = UnitCount(**numbers.pop("count")) if "count" in numbers else public_count(task)
    calibration_noise = numbers.pop("calibration_noise", None)
    metrics_noise = numbers.pop("metrics_noise")
    stored_statistics = numbers.pop("terms")
    statistics = None
    if stored_statistics is not None:
        noise, delta = stored_statistics
        statistics = StatisticsBudget({Statistic[name]: noise[name] for name in noise}, delta)
    schedule = mechanism_choice(task.config).schedule_type(**numbers)
    return BudgetPlan(
        count=count,
        schedule=schedule,
        statistics=statistics,
        calibration_noise=calibration_noise,
        metrics_noise=metrics_noise,
    )


def _input_digests(setup: TrainingSetup) -> dict[str, str | None]:
    digests = {}
    if setup.task.reads_files:
        data = hashlib.sha256(b"%d/" % len(setup.task.units.held))
        for part in setup.task.contents():
            data.update(part)
        digests["the training data"] = data.hexdigest()
    warm_start = None if setup.warm_start is None else digest_of(setup.warm_start.release.folder)
    return digests | {"model.warm_start": warm_start}


def _checksum(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
