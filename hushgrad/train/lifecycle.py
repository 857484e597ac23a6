"""Rank 0's writes to the run's folder and to a shared ledger, in an order that survives a kill."""

import json
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from accountants import Event, durable
from accountants.statement import round_up
from accountants.streams import derived_seed, plan_label
from dpsgd.distributed.ranks import Ranks
from hushgrad.config.loading import as_dict, default_of, load_config
from hushgrad.config.schema import Config
from hushgrad.errors import UserError
from hushgrad.files.digests import digest_of
from hushgrad.release.report import PUBLIC_KEYS
from hushgrad.release.summary import announce
from hushgrad.release.writing import write_config
from hushgrad.run_folder.checks import SAVED_CONFIG, check_out
from hushgrad.run_folder.publishing import RunFolder
from hushgrad.shared_ledger import SharedLedger, purpose_of
from hushgrad.train import logs
from hushgrad.train.resume_record import ResumeRecord, require_settings, settings_of
from hushgrad.train.setup import TrainingSetup

_T = TypeVar("_T")

_ENDED = "ended.txt"  # In the run's own folder: why it has no release.
_NOT_IN_SEED = (
    "seed",
    "data.path",
    # These have streams of their own.
    "privacy.ledger",
    "model.warm_start",
    # These change no value that is noised.
    "features.cache",
    "model.merge",
    "training.shard",
    "training.workers",
)


class RunLifecycle:
    """Takes one run from a new or unfinished folder to its release. It is made under the folder's lock.

    Attributes:
        resumed: Whether an earlier start of this run has begun.
        finished: Whether the folder already holds this run's results.

    Privacy:
        The plan is on the shared ledger before the first update, and the release is noted there before it
        leaves ``private/``. A result is drafted once: a resume that finds one publishes that one.
    """

    may_release_again = True  # From a copy of the folder, at a new charge to the shared ledger.

    def __init__(self, config: Config, folder: RunFolder, *, overwrite: bool, resume: bool) -> None:
        check_out(folder.out, overwrite=overwrite, resume=resume, locked_by_us=True)
        self.config = config
        self.shared_ledger: SharedLedger | None = None
        self._folder = folder
        self._overwrite = overwrite
        self._start_number = 0  # On the shared ledger.

        self.resumed = resume and folder.resume_record.exists()
        if self.resumed:
            self.record = ResumeRecord.read(folder.resume_record)
        else:
            settings = settings_of(config)
            if self.search_settings is not None:
                settings["search"] = self.search_settings
            self.record = ResumeRecord(settings=settings, replaces=digest_of(folder.out / "release"))
        self.finished = not self.resumed and not overwrite and self._holds_finished_run()
        if self.finished:
            return

        self._require_search(self.record.settings.get("search"), "unfinished")
        require_settings(config, self.record.settings, f"the run in {folder.out}")
        if config.privacy.ledger is not None and config.privacy.enabled:
            self._open_shared_ledger()
        if self.resumed:
            self._require_no_release_since()
        elif resume:
            warnings.warn(
                f"{folder.out} has no unfinished run, so this one starts from the beginning", stacklevel=1
            )

    @property
    def search_settings(self) -> dict[str, Any] | None:
        """What a search tries, which a resume may not change. A single run has none."""
        return None

    @property
    def checkpoint_folder(self) -> Path:
        return self._folder.folder / self.record.name

    @property
    def has_result(self) -> bool:
        """Whether the results are whole, and only have to be moved into place."""
        return self._folder.result(self.record.name).exists()

    def settle_earlier_start(self) -> bool:
        """Finish what an earlier start left, if that needs no training, and return whether it did.

        Raises:
            UserError: If the run has ended with nothing to release.
        """
        if self.finished:
            print(f"The run in {self._folder.out} has already finished.")
            self.announce()
            return True
        if (self.checkpoint_folder / _ENDED).exists():
            raise UserError((self.checkpoint_folder / _ENDED).read_text("utf-8"))
        if self.has_result:  # It was killed while publishing.
            self.publish()
            return True
        if self.shared_ledger is not None and not self.may_release_again:
            self.shared_ledger.require_unreleased(self.record.name)
        return False

    def settle_plan(self, setup: TrainingSetup) -> None:
        """Draw and record a new run's plan and split, or give a resumed one those that it began with."""
        if self.resumed:
            self.record.apply_to(setup, "when the run began")
        else:
            setup.plan = setup.draw_plan(self.noise_seed(setup.config.seed))
            self.record.record(setup)
        if self.shared_ledger is not None:
            self.shared_ledger.check(self.record.name, setup.plan.event())

    def settle_max_grad_norm(self, suggested: float) -> float:
        """Return the clipping bound that the run began with, which for a new run is the ``suggested`` one."""
        if self.record.max_grad_norm is None:
            self.record.max_grad_norm = suggested
        return self.record.max_grad_norm

    def noise_seed(self, seed: int | None) -> int | None:
        """Return the seed for noise, which on a shared ledger differs for each run and each start.

        Privacy:
            It also differs with the settings. People try one seed with several learning rates or targets, and
            noise that those runs shared would cancel.
        """
        seed = derived_seed(seed, f"settings {_settings_label(self.config)}")
        if seed is None or self.shared_ledger is None:
            return seed
        return self.shared_ledger.seed(seed, self._start_number)

    def begin(self, event: Event) -> None:
        """Charge ``event`` to the shared ledger. From here on this run can be resumed, and no earlier one."""
        path = self._folder.resume_record
        earlier_record = path.read_bytes() if path.exists() else None
        self.checkpoint_folder.mkdir(exist_ok=True)
        self.record.write(path)  # First, so that a crash cannot leave a charge that has no owner.
        if self.shared_ledger is not None:
            try:
                self._start_number = self.shared_ledger.start(self.record.name, event)
            except UserError:
                _put_back(path, earlier_record)
                raise
            self.record.reserved = True
            self.record.write(path)
        write_config(self.config, self._folder.out / SAVED_CONFIG)
        self._folder.drop_all_but(self.record.name)

    @contextmanager
    def drafting(self) -> Iterator[Path]:
        """Yield a folder for the results, which becomes the run's result if the block succeeds."""
        with self._folder.drafting(self.record.name) as draft:
            yield draft
            logs.copy_logs(self.checkpoint_folder, draft / "private")
            (draft / "start").write_text(str(self._start_number))

    def publish(self) -> None:
        """Note the release on the shared ledger, and then move the result into place."""
        name = self.record.name
        self._require_no_release_since()
        if self.shared_ledger is not None:
            start_number = int((self._folder.result(name) / "start").read_text())
            self.shared_ledger.release(name, start_number, again=self.may_release_again)
        self._folder.publish(name)
        self.announce()

    def end_without_release(self, problem: str, epsilon: float, fix: str) -> NoReturn:
        """Close a run that has no model to publish, and raise a ``UserError`` that says what it cost.

        Privacy:
            That there is no model is itself a result. So it counts as the run's release, and a resume repeats
            the message and does not try again.
        """
        message = f"{problem}, so nothing was published"
        if epsilon < math.inf:
            message += f". Epsilon {round_up(epsilon)} at delta {self.config.privacy.delta!r} was spent"
        if self.shared_ledger is not None:
            message += f", and stays on {self.config.privacy.ledger}"
        message += f". For a new run, with a budget of its own, {fix}, and add --overwrite"
        durable.write_text(self.checkpoint_folder / _ENDED, message)
        if self.shared_ledger is not None:
            self.shared_ledger.release(self.record.name, self._start_number, again=self.may_release_again)
        raise UserError(message) from None

    def announce(self) -> None:
        """Print the results, and what is left of a shared ledger."""
        report = self._folder.out / "release/report.json"
        if report.exists():
            announce(json.loads(report.read_bytes()), self._folder.out)
        if self.shared_ledger is not None:
            print(f"Ledger: {self.shared_ledger.usage()}.")

    def _holds_finished_run(self) -> bool:
        """Either part of a run shows it, since the release may have been moved away to publish it."""
        saved_config = self._folder.out / "private/config.yaml"
        if not saved_config.exists():
            return self.record.replaces is not None
        saved_settings = settings_of(load_config(saved_config))
        saved_settings["seed"] = self.record.settings["seed"]  # It was not saved.
        require_settings(self.config, saved_settings, f"the finished run in {self._folder.out}")
        return True

    def _require_search(self, recorded: dict[str, Any] | None, state: str) -> None:
        """Refuse to take a single run for a search, or one search for another."""
        if recorded == self.search_settings:
            return
        holds = f"--out is {self._folder.out}, whose {state} run is"
        afresh = "or start afresh with --overwrite in place of --resume"
        if recorded is None:
            raise UserError(f"{holds} no search; use hushgrad train, {afresh}")
        if self.search_settings is None:
            raise UserError(f"{holds} a search; use hushgrad tune, {afresh}")
        raise UserError(
            f"{holds} another search, {json.dumps(recorded)}; leave out --try, --runs and --distribution, "
            + afresh
        )

    def _open_shared_ledger(self) -> None:
        config = self.config
        ledger = SharedLedger(
            config.privacy,
            self._folder.out,
            seeded=config.seed is not None,
            people=config.data.unit is not None,
            purpose=purpose_of("train" if self.search_settings is None else "tune", config.data),
        )
        self.shared_ledger = ledger
        if self.record.reserved:
            ledger.require_run(self.record.name)
        if ledger.holds(self.record.name):
            ledger.seeded_before = self.record.seeded_before
            return
        # The run has made no update, even if it was killed after writing its record, so it starts afresh.
        self.resumed = False
        self.record = ResumeRecord(
            settings=self.record.settings, replaces=self.record.replaces, seeded_before=ledger.seeded_before
        )

    def _require_no_release_since(self) -> None:
        """Refuse to release a run twice, unless a shared ledger can charge for that."""
        if self._folder.is_publishing(self.record.name):
            return
        if self.shared_ledger is not None and self._overwrite:
            return
        release = self._folder.out / "release"
        if digest_of(release) in (None, self.record.replaces):
            return
        fix = "start a new run, with its own budget"
        if self.shared_ledger is not None:
            fix = "add --overwrite to pay for it"
        raise UserError(
            f"{release} was written after this run began, and may be its release. Finishing it again would "
            f"be a new charge; keep that release, or {fix}"
        )


@dataclass(frozen=True)
class OpenRun:
    """One rank's view of the run. Rank 0 alone has the folder, and so the ``lifecycle``."""

    ranks: Ranks
    record: ResumeRecord
    lifecycle: RunLifecycle | None

    def on_rank_zero(self, work: Callable[[RunLifecycle], _T]) -> _T:
        """Call ``work`` with rank 0's lifecycle, and give every rank its result or its error."""

        def work_with_lifecycle() -> _T:
            assert self.lifecycle is not None
            return work(self.lifecycle)

        return self.ranks.run_on_rank_zero(work_with_lifecycle)


def _settings_label(config: Config) -> str:
    """Name the report's settings, and any other that has been set and could change a noised value."""
    settings = as_dict(config)
    public = [settings[key] for key in PUBLIC_KEYS]
    others = {
        key: value
        for key, value in settings_of(config).items()
        if key not in (*PUBLIC_KEYS, *_NOT_IN_SEED) and value not in (None, default_of(key))
    }
    return plan_label(public, sorted(others.items())) if others else plan_label(public)


def _put_back(path: Path, content: bytes | None) -> None:
    if content is None:
        path.unlink()
        return
    with durable.replacing(path) as draft:
        draft.write_bytes(content)
