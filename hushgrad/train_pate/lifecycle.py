"""A PATE run's writes to its folder and to a shared ledger, in an order that survives a kill."""

import hashlib
import json
import secrets
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from accountants import Event, SecureRandom, durable
from accountants.streams import derived_seed, plan_label
from accountants.versions import require_version
from hushgrad.config.loading import as_compared, load_pate_config
from hushgrad.config.pate_schema import PateConfig
from hushgrad.errors import UserError
from hushgrad.release.writing import write_config
from hushgrad.run_folder import checks
from hushgrad.run_folder.checks import PATE_CHARGE, PATE_CONFIG, PATE_RUN, UNFINISHED_TEACHERS
from hushgrad.run_folder.publishing import RunFolder
from hushgrad.shared_ledger import SharedLedger, purpose_of
from hushgrad.train_pate.tables import CALIBRATION
from pate.journal import ANSWERED

CHARGE_RECORD_VERSION = 2  # Version 2 adds the plan and the draws, and is also written with no ledger.

# Another student may learn from the same answers.
STUDENT_KEYS = tuple(
    f"student.{name}"
    for name in (
        "model",
        "ridge",
        "hidden",
        "steps",
        "batch_size",
        "learning_rate",
        "shift",
        "semi_supervised",
    )
)

_MAY_CHANGE = (
    "title",
    "seed",  # It is never saved. A charge recognises it.
    "privacy.ledger_epsilon",
    "features.cache",
    "teachers.jobs",
    "teachers.device",
    "student.device",
    "training.device",
)
_MAY_MOVE = ("data.path", "data.test_path", "data.public_path", "privacy.ledger")
_NOT_IN_SEED = ("title", "seed", "privacy.ledger_epsilon", "features.cache", "teachers.jobs", *_MAY_MOVE)
_AFRESH = "or start afresh with --overwrite in place of --resume"


@dataclass(kw_only=True)
class ChargeRecord:
    """The contents of ``charge.json``, a run's charge and its draws. The names of the fields are stored.

    Attributes:
        name: The run's name on the shared ledger.
        seed: A value by which any seed can be recognised.
        seeded_before: How many seeded charges the ledger had before this run's.
        start: The number of the start that drafted the result, or None until the ledger has been charged.
        settings: A hash of those with which the run began, which name its seeded streams.
        plan: The event that was paid for.
        data: By name, a hash of each set of rows from which something has been drawn.
        draws: The votes, and all that has been drawn with noise, by name.
    """

    name: str = field(default_factory=lambda: secrets.token_hex(8))
    seed: str | None
    seeded_before: int
    start: int | None = None
    settings: str | None = None
    plan: str | None = None
    data: dict[str, str] = field(default_factory=dict)
    draws: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_bytes())
            version = content["format_version"]
            require_version(version, newest=CHARGE_RECORD_VERSION, source=path, error=UserError)
            record = cls(**content["charge"])
            if version > 1 and content["sha256"] != _checksum(content["charge"]):
                raise ValueError("its checksum does not match")
            if not (isinstance(record.name, str) and isinstance(record.start, int | None)):
                raise ValueError("a field has the wrong type")
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise UserError(
                f"{path} is truncated or corrupt ({str(error)[:100]}); restore it from a backup, {_AFRESH}"
            ) from None
        return record

    def write(self, path: Path) -> None:
        fields = vars(self)
        content = {"format_version": CHARGE_RECORD_VERSION, "sha256": _checksum(fields), "charge": fields}
        durable.write_text(path, json.dumps(content) + "\n")


class PateLifecycle:
    """Takes one run from a new or unfinished folder to its result. It is made under the folder's lock.

    Attributes:
        config: The settings, with the seed from which this run draws.
        shared_ledger: The ledger that the config names, if it does.
        is_paid: Whether the run has been charged, in its folder and on any shared ledger.

    Privacy:
        The run is paid for before any noise is drawn, and each draw is stored before anything is made of it.
        A resume repeats the stored draws, so no error and no kill gives a second try. A draw that a kill cut
        off was lost in private. Of all the copies of a folder, only one can release its result on a ledger.
    """

    def __init__(self, config: PateConfig, folder: RunFolder, *, resume: bool) -> None:
        self.shared_ledger = ledger = open_shared_ledger(config, folder.out)
        self._given_config = config
        self._folder = folder
        self._charge_path = folder.out / PATE_CHARGE
        self._charge = ChargeRecord(
            seed=_recognition_of(config.seed), seeded_before=ledger.seeded_before if ledger else 0
        )
        self.is_paid = False
        self._has_started = False  # Whether this process may draw.
        self._digests: dict[str, str] = {}
        if resume and self._charge_path.exists():
            self._take_over_charge()
        self._charge.settings = self._charge.settings or _settings_label(config)
        seed = derived_seed(config.seed, f"settings {self._charge.settings}")
        self.config = replace(config, seed=ledger.seed(seed, 0) if ledger else seed)

    def _take_over_charge(self) -> None:
        out = self._folder.out
        ledger = self.shared_ledger
        earlier = ChargeRecord.read(self._charge_path)
        if ledger is not None:
            if earlier.start is not None:
                ledger.require_run(earlier.name)
            if not ledger.holds(earlier.name):  # It was killed just before its charge.
                return
        if earlier.seed != self._charge.seed:
            raise UserError(f"seed is not that of the run in {out}; set it as it was, {_AFRESH}")
        if ledger is not None:
            ledger.require_unreleased(earlier.name)
            ledger.seeded_before = earlier.seeded_before
        self._charge = earlier
        self.is_paid = True
        if not self.may_change_student and (out / PATE_CONFIG).exists():
            require_same_settings(self._given_config, out / PATE_CONFIG, f"the run in {out}")

    @property
    def may_change_student(self) -> bool:
        """Whether the answers are all drawn, and no calibration, which suits one student alone."""
        return ANSWERED in self._charge.draws and CALIBRATION not in self._charge.draws

    def begin(self, event: Event) -> None:
        """Refuse a plan that does not fit the ledger, and save the settings for ``--resume``."""
        if not self.is_paid:
            if self.shared_ledger is not None:
                self.shared_ledger.check(self._charge.name, event)
            self._folder.drop(PATE_RUN)  # A run that was given up must not pass for this one.
        teachers = self._folder.out / UNFINISHED_TEACHERS
        teachers.mkdir(mode=0o700, exist_ok=True)
        write_config(self._given_config, teachers / "config.yaml")

    def settle_data(self, name: str, digest: str) -> None:
        """Refuse rows that are not those from which the stored draws were made."""
        if self._charge.data.get(name, digest) != digest:
            raise UserError(
                f"the private rows or the pool have changed since the run in {self._folder.out} drew from "
                f"them; restore them, {_AFRESH}"
            )
        self._digests[name] = digest

    def pay(self, event: Event) -> None:
        """Charge the whole run, unless an earlier start has. After that it is resumed, or given up."""
        if self._has_started:
            return
        if self._charge.plan not in (None, plan_label(event)):
            raise UserError(
                f"the run in {self._folder.out} paid for other noise or queries than these settings give; "
                f"set them as they were, {_AFRESH}"
            )
        self._charge.plan = plan_label(event)
        try:
            self._charge_path.parent.mkdir(exist_ok=True)
            write_config(self._given_config, self._folder.out / PATE_CONFIG)
            self._charge.write(
                self._charge_path
            )  # First, so that a crash cannot leave a charge with no owner.
            if self.shared_ledger is not None:
                self._start_on(self.shared_ledger, event)
        finally:
            if not checks.has_unfinished_pate_run(self._folder.out):
                self._folder.drop(PATE_RUN)
        self.is_paid = True
        self._has_started = True

    def keep(self, name: str, value: Any) -> Any:
        """Return the first value that the run had under ``name``. This is its :class:`Journal`."""
        assert self._has_started
        if name not in self._charge.draws:
            self._charge.draws[name] = value
            self._charge.data |= self._digests
            self._charge.write(self._charge_path)
        return self._charge.draws[name]

    def _start_on(self, ledger: SharedLedger, event: Event) -> None:
        try:
            self._charge.start = ledger.start(self._charge.name, event)
        except UserError:
            if not ledger.holds(self._charge.name):
                self._charge_path.unlink()
            raise
        self._charge.write(self._charge_path)


def open_shared_ledger(config: PateConfig, out: Path | None) -> SharedLedger | None:
    """Return the ledger that ``config`` names, or None. Nothing is written."""
    if config.privacy.ledger is None:
        return None
    return SharedLedger(
        config.privacy,
        out,
        seeded=config.seed is not None,
        people=config.data.unit is not None,
        purpose=purpose_of("pate", config.data),
    )


def note_release(folder: RunFolder, ledger: SharedLedger | None) -> None:
    """Record on the run's ledger, if it has one, that its result is about to be published."""
    if ledger is None:
        return
    charge = ChargeRecord.read(folder.out / PATE_CHARGE)
    assert charge.start is not None  # A result is drafted only after that has been written.
    ledger.release(charge.name, charge.start, again=False)


def require_same_settings(config: PateConfig, saved: Path, whose: str, free: Collection[str] = ()) -> None:
    """Raise ``UserError`` at the first setting that is neither ``free`` nor as in the file ``saved``."""
    recorded = as_compared(load_pate_config(saved))
    for key, value in as_compared(config).items():
        has_only_moved = key in _MAY_MOVE and value and recorded[key]
        if value == recorded[key] or key in _MAY_CHANGE or key in free or has_only_moved:
            continue
        raise UserError(
            f"{key} is {_shown(value)}, but {_shown(recorded[key])} in {whose}; set it as it was, {_AFRESH}"
        )


def holds_finished_run(config: PateConfig, out: Path, *, overwrite: bool) -> bool:
    """Return whether ``--resume`` finds nothing left to do. It warns if it finds nothing at all."""
    if checks.has_unfinished_pate_run(out) or (out / UNFINISHED_TEACHERS).exists():
        return False
    saved = out / "private/config.yaml"
    if saved.exists() and not overwrite:
        require_same_settings(config, saved, f"the finished run in {out}")
        return True
    warnings.warn(f"{out} has no unfinished run, so this one starts from the beginning", stacklevel=1)
    return False


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()


def _settings_label(config: PateConfig) -> str:
    """People try one seed with several settings, and noise that those runs shared would cancel."""
    settings = as_compared(config)
    given = {key: value for key, value in settings.items() if key not in _NOT_IN_SEED and value is not None}
    return hashlib.sha256(plan_label(sorted(given.items())).encode()).hexdigest()


def _recognition_of(seed: int | None) -> str | None:
    return None if seed is None else SecureRandom(seed=seed, stream="recognition").secret(8).hex()


def _shown(value: object) -> str:
    return "empty" if value is None else f"{value!r:.80}"
