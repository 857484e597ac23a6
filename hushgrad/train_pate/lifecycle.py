"""A PATE run's writes to its folder and to a shared ledger, in an order that survives a kill."""

import json
import secrets
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Self

from accountants import Event, SecureRandom, durable
from accountants.versions import require_version
from hushgrad.config.loading import as_compared, load_pate_config
from hushgrad.config.schema import PateConfig
from hushgrad.errors import UserError
from hushgrad.release.writing import write_config
from hushgrad.run_folder import checks
from hushgrad.run_folder.checks import PATE_CHARGE, PATE_CONFIG, PATE_RUN, UNFINISHED_TEACHERS
from hushgrad.run_folder.publishing import RunFolder
from hushgrad.shared_ledger import SharedLedger, purpose_of

CHARGE_RECORD_VERSION = 1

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
_AFRESH = "or start afresh with --overwrite in place of --resume"


@dataclass(kw_only=True)
class ChargeRecord:
    """The contents of ``charge.json``, which ties a run to its charge. The names of the fields are stored.

    Attributes:
        name: The run's name on the shared ledger.
        seed: A value by which any seed can be recognised.
        seeded_before: How many seeded charges the ledger had before this run's.
        start: The number of the start that drafted the result, or None until the ledger has been charged.
    """

    name: str = field(default_factory=lambda: secrets.token_hex(8))
    seed: str | None
    seeded_before: int
    start: int | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_bytes())
            version = content["format_version"]
            require_version(version, newest=CHARGE_RECORD_VERSION, source=path, error=UserError)
            record = cls(**content["charge"])
            if not (isinstance(record.name, str) and isinstance(record.start, int | None)):
                raise ValueError("a field has the wrong type")
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise UserError(
                f"{path} is truncated or corrupt ({str(error)[:100]}); restore it from a backup, {_AFRESH}"
            ) from None
        return record

    def write(self, path: Path) -> None:
        content = {"format_version": CHARGE_RECORD_VERSION, "charge": asdict(self)}
        durable.write_text(path, json.dumps(content) + "\n")


class PateLifecycle:
    """Takes one run from a new or unfinished folder to its result. It is made under the folder's lock.

    Attributes:
        config: The settings, with the seed from which this run draws.
        shared_ledger: The ledger that the config names, if it does.

    Privacy:
        The ledger is charged before any answer is written, so every draft has been paid for. A resume that
        finds no result asks the teachers again at no charge, since the earlier answers were lost in private.
        Only one start's result can be released, as all starts share the teachers and any seed.
    """

    def __init__(self, config: PateConfig, folder: RunFolder, *, resume: bool) -> None:
        self.config = config
        self.shared_ledger = open_shared_ledger(config, folder.out)
        self._given_config = config
        self._folder = folder
        self._charge_path = folder.out / PATE_CHARGE
        self._is_charged = False
        if self.shared_ledger is None:
            return
        seed = _recognition_of(config.seed)
        self._charge = ChargeRecord(seed=seed, seeded_before=self.shared_ledger.seeded_before)
        if resume and self._charge_path.exists():
            self._take_over_charge(self.shared_ledger)
        self.config = replace(config, seed=self.shared_ledger.seed(config.seed, 0))

    def _take_over_charge(self, ledger: SharedLedger) -> None:
        earlier = ChargeRecord.read(self._charge_path)
        if earlier.start is not None:
            ledger.require_run(earlier.name)
        if not ledger.holds(earlier.name):  # It was killed just before its charge.
            return
        if earlier.seed != self._charge.seed:
            raise UserError(f"seed is not that of the run in {self._folder.out}; set it as it was, {_AFRESH}")
        ledger.require_unreleased(earlier.name)
        ledger.seeded_before = earlier.seeded_before
        self._charge = earlier
        self._is_charged = True

    def begin(self, event: Event) -> None:
        """Refuse a plan that does not fit the ledger, and save the settings for ``--resume``."""
        if self.shared_ledger is not None and not self._is_charged:
            self.shared_ledger.check(self._charge.name, event)
        teachers = self._folder.out / UNFINISHED_TEACHERS
        teachers.mkdir(mode=0o700, exist_ok=True)
        write_config(self._given_config, teachers / "config.yaml")

    @contextmanager
    def drafting(self, event: Event) -> Iterator[Path]:
        """Charge ``event``, and yield a folder which becomes the run's result if the block succeeds."""
        try:
            if not self._is_charged:
                self._folder.drop(PATE_RUN)  # An earlier run's files must not pass for this one's.
                self._charge_path.parent.mkdir()
                write_config(self._given_config, self._folder.out / PATE_CONFIG)
            if self.shared_ledger is not None:
                self._pay(self.shared_ledger, event)
            with self._folder.drafting(PATE_RUN) as draft:
                yield draft
        finally:
            if not checks.has_unfinished_pate_run(self._folder.out):
                self._folder.drop(PATE_RUN)

    def _pay(self, ledger: SharedLedger, event: Event) -> None:
        self._charge.write(self._charge_path)  # First, so that a crash cannot leave a charge with no owner.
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


def require_same_settings(config: PateConfig, saved: Path, whose: str) -> None:
    """Raise ``UserError`` at the first setting of ``config`` that is not as in the file ``saved``."""
    recorded = as_compared(load_pate_config(saved))
    for key, value in as_compared(config).items():
        has_only_moved = key in _MAY_MOVE and value and recorded[key]
        if value == recorded[key] or key in _MAY_CHANGE or has_only_moved:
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


def _recognition_of(seed: int | None) -> str | None:
    return None if seed is None else SecureRandom(seed=seed, stream="recognition").secret(8).hex()


def _shown(value: object) -> str:
    return "empty" if value is None else f"{value!r:.80}"
