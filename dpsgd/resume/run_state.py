"""Keeping a run's account and its training state through crashes and across ranks."""

import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from accountants import Ledger, runs, storage
from accountants.runs import Start
from dpsgd import serialisation
from dpsgd.data.fingerprints import DatasetFingerprint
from dpsgd.distributed.ranks import Ranks
from dpsgd.errors import CheckpointError
from dpsgd.mechanism.plan import Plan
from dpsgd.resume import ledger_copies, shards
from dpsgd.resume.checkpoints import CheckpointFolder
from dpsgd.resume.run_account import RunAccount, RunPosition
from dpsgd.resume.terms import Terms, changed_terms
from dpsgd.training_state import TrainingState

_T = TypeVar("_T")

_SECONDS = 60.0  # Between checkpoints, unless they would then take over a fiftieth of the time.
_TIME_MULTIPLE = 50


@dataclass(frozen=True)
class ManualRelease:
    """Tells a trainer that its steps count as released only when its caller says so, and not at its end.

    ``hushgrad train`` needs this, since its weights stay private until they are published. So do the
    frameworks, which write checkpoints of their own at any step. They pass ``resume_from`` to go on from one.

    Privacy:
        The caller must record a release before anything is published, by ``RunState.release`` or on a ledger
        of its own. Otherwise a resume from an earlier checkpoint redoes published steps for nothing.
    """

    resume_from: RunPosition | None = None


class RunState(RunAccount):
    """Opens a run on every rank, and saves, resumes and releases it.

    Privacy:
        A checkpoint is written before the reservation or the release that it answers for, so a crash between
        the two leaves no charge without an owner, and no released step to redo.
    """

    def __init__(
        self,
        plan: Plan,
        terms: Terms,
        ledger: Ledger,
        training: TrainingState,
        ranks: Ranks,
        manual_release: ManualRelease | None,
    ) -> None:
        super().__init__(plan, terms, ledger, ranks)
        self.has_checkpoints = False  # Whether rank 0 keeps them. Every rank knows this.
        self._training = training
        self._manual_release = manual_release

        self._fingerprint: dict[str, Any] = {}

        self._folder: CheckpointFolder | None = None  # Only on rank 0, and only until it is unlocked.
        self._path: Path | None = None  # Of that folder, on every rank.
        self._shard_files: dict[str, Any] = {}  # Those that the next checkpoint will name.
        self._saved_step: int | None = None
        self._next_save_time = 0.0

        if manual_release is not None and manual_release.resume_from is not None:
            self._adopt(manual_release.resume_from)

    # Opening.

    def open(self, folder: CheckpointFolder | None, data: DatasetFingerprint) -> None:
        """Resume if there is a checkpoint, and bring every rank to rank 0's state. Nothing is charged."""
        if self._ranks.count == 1 and folder is None:
            self._require_room()
            self._take_reservation(self._named_run().position())
            return
        try:
            state = self._ranks.run_on_rank_zero(lambda: self._open_on_rank_zero(folder, data))
            self._path = None if state["path"] is None else Path(state["path"])
            self._ranks.run_on_all(lambda: self._follow_rank_zero(state, data))
            if self._involves_shards(state):
                self._training.load(shards.read(state, self._training, self._path, self._ranks))
        except BaseException:
            if folder is not None:
                folder.unlock()
            raise
        self.has_checkpoints = self._path is not None
        self._take_reservation(state["ledger_position"])

    def _open_on_rank_zero(self, folder: CheckpointFolder | None, data: DatasetFingerprint) -> dict[str, Any]:
        """Return what the other ranks need to know."""
        serialisation.pack(self._training_state())  # What cannot be stored is refused now.
        self._folder = folder
        checkpoint = None
        if folder is not None:
            folder.lock()
            checkpoint = folder.read()
            if checkpoint is None:
                ledger_copies.require_no_release(self.ledger, folder)
            else:
                self._resume(folder, checkpoint, data)
        if checkpoint is None:
            self._require_room()
            self._fingerprint = data.fingerprint()

        if checkpoint is not None and self._involves_shards(checkpoint):
            state = checkpoint | self._run_fields()
        else:
            state = self._checkpoint() if self._ranks.count > 1 or self._training.is_sharded else {}
        state["path"] = None if folder is None else str(folder.path)
        state["ledger_position"] = self._named_run().position()
        return state

    def _resume(self, folder: CheckpointFolder, checkpoint: dict[str, Any], data: DatasetFingerprint) -> None:
        problem = self._difference(checkpoint, data)
        if problem:
            raise CheckpointError(
                f"the checkpoint in {folder.path} is of another run: {problem}; make it as it was, or give a "
                "new folder, which spends a new budget"
            )
        self._adopt_checkpoint(checkpoint)
        try:
            record = storage.parse(checkpoint["ledger"], folder.latest)
            copy = ledger_copies.find_copy(self.ledger, folder, checkpoint["ledger_copy"])
            with folder.writing():
                runs.restore(self.ledger, record, copy)
            self._require_room()
        except ValueError as error:
            raise CheckpointError(f"the checkpoint in {folder.path} cannot be resumed: {error}") from None
        if not self._involves_shards(checkpoint):
            self._training.load(checkpoint)

    def _follow_rank_zero(self, state: dict[str, Any], data: DatasetFingerprint) -> None:
        if self._ranks.leads:
            return
        problem = self._difference(state, data)
        if problem:
            raise ValueError(
                f"this is not rank 0's run: {problem}; give every rank the same arguments and the whole "
                "data set, or distributed=False for runs of their own"
            )
        self._adopt_checkpoint(state)
        runs.follow(self.ledger, storage.parse(state["ledger"], "of rank 0"))
        if not self._involves_shards(state):
            self._training.load(state)

    def _involves_shards(self, state: dict[str, Any]) -> bool:
        return self._training.is_sharded or "shards" in state

    def _difference(self, checkpoint: dict[str, Any], data: DatasetFingerprint) -> str | None:
        """Say why ``checkpoint`` is not of this run, or return None if it is."""
        problem = data.difference(checkpoint["data"])
        if problem:
            return f"dataset is not the same ({problem})"
        changes = changed_terms(self.terms, checkpoint["terms"])
        if changes:
            return next(iter(changes.values()))
        was_in_a_file = checkpoint["ledger_in_a_file"]
        if self._ranks.leads and runs.in_a_file(self.ledger) != was_in_a_file:
            return "its ledger was in a file" if was_in_a_file else "its ledger was in memory"
        return self._training.difference(shards.with_shapes(checkpoint))

    def _adopt_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._adopt(RunPosition(checkpoint["name"], checkpoint["line"], checkpoint["noise_multiplier"]))
        self._fingerprint = checkpoint["data"]

    # Starting.

    def start(self) -> None:
        """Reserve the plan unless it is, and put this start on the ledger."""

        def reserve_and_describe() -> tuple[int, int, str]:
            start = self._reserve()
            ledger_text = self._ledger_text() if self._ranks.count > 1 else ""
            return start.position, start.number, ledger_text

        if not self.reserved:
            self._write_shards()
        position, number, ledger_text = self._ranks.run_on_rank_zero(reserve_and_describe)
        if not self._ranks.leads:
            runs.follow(self.ledger, storage.parse(ledger_text, "of rank 0"))
        self._take_reservation(position)
        self._start = Start(position, number)
        self._next_save_time = time.monotonic() + _SECONDS

    def _reserve(self) -> Start:
        if not self._is_resumable():
            charge = self._charge()
            reservation = self.ledger.reserve(
                charge.event, steps=charge.steps, seeded=charge.seeded, people=charge.people
            )
            return Start(reservation.position, number=0)
        if not self.reserved:  # So that a crash cannot leave a reservation that has no owner.
            self._write()
        with self._writing():
            return self._named_run().start(self._as_repeats(self._earlier_steps))

    # Saving and releasing.

    def save(self) -> None:
        """Write a checkpoint, if this process has the folder.

        If the model is sharded, every rank must call this, and each of the methods that may call it.
        """
        began = time.monotonic()
        self._write_shards()
        self._on_rank_zero(self._write)
        ended = time.monotonic()
        self._next_save_time = ended + max(_SECONDS, _TIME_MULTIPLE * (ended - began))

    def save_if_due(self, every: int | None) -> None:
        """Save at a multiple of ``every`` steps or, if that is None, about once a minute.

        The latter waits for the end of steps that are charged together, from where a resume loses none.
        """
        if every is None:
            is_due = time.monotonic() >= self._next_save_time
            is_due = is_due and self.plan.schedule.steps_left_in_repeat(self.steps_taken) == 0
        else:
            is_due = self.steps_taken % every == 0
        if self.has_checkpoints and self._on_rank_zero(lambda: is_due):
            self.save()

    def save_if_new(self) -> None:
        if not self.has_checkpoints:
            return
        if self._on_rank_zero(lambda: self.started and self._saved_step != self.steps_taken):
            self.save()

    def save_together(self) -> None:
        """Do :meth:`save_if_new`, and have every rank wait for it."""
        self._together(self.save_if_new)

    def require_release(self) -> None:
        """Raise ``BudgetExceeded`` if :meth:`release` would, because a copy of this run was released."""
        if self._records_releases():
            self._named_run().check_release(self._as_repeats(self._steps_per_start()))

    def release(self) -> None:
        """Note on the ledger that the steps so far may have been seen. To redo them is then a new charge."""
        if self.has_checkpoints and self.steps_taken > 0:
            self.save_if_new()  # First, so that a crash here leaves nothing to redo behind the release.
        if self.has_checkpoints:
            self._on_rank_zero(self._record_release)
        else:
            self._record_release()

    def _record_release(self) -> None:
        if self._records_releases():
            with self._writing():
                self._named_run().release(self._as_repeats(self._steps_per_start()))

    def finish(self) -> None:
        """Save the last step and, unless the caller does that, release the run."""
        if self._manual_release is not None:
            self.save_if_new()
        elif self.has_checkpoints:
            self._together(self.release)
            self.unlock()

    def unlock(self) -> None:
        """Leave the checkpoint folder to other processes, and write no more to it."""
        if self._folder is not None:
            self._folder.unlock()
        self._folder = None
        self._path = None

    def require_current(self) -> None:
        """Raise ``CheckpointError`` if a newer trainer has taken the folder over."""
        if self._folder is not None:
            self._folder.require_current()

    def _write_shards(self) -> None:
        if self._training.is_sharded and self._path is not None:
            self._on_rank_zero(self.require_current)
            self._shard_files = shards.write(
                self._path, self._training.state(), self.steps_taken, self._ranks
            )

    def _write(self) -> None:
        if self._folder is not None:
            ledger_copies.keep_copy(self.ledger, self._folder)
            self._folder.write(self._checkpoint())
            self._saved_step = self.steps_taken

    def _on_rank_zero(self, work: Callable[[], _T]) -> _T:
        """Call ``work``. The ranks of a sharded model save together, so all are given rank 0's outcome."""
        return self._ranks.run_on_rank_zero(work) if self._training.is_sharded else work()

    def _together(self, saving: Callable[[], None]) -> None:
        """Call ``saving`` on the ranks that take part in a save, and give all of them its error."""
        if self._training.is_sharded:
            saving()
        else:
            self._ranks.run_on_rank_zero(saving)

    def _is_resumable(self) -> bool:
        return self._folder is not None or self._manual_release is not None

    def _records_releases(self) -> bool:
        """A run that cannot be resumed cannot redo a step either, so it has nothing to record."""
        return self._ranks.leads and self._is_resumable() and self.steps_taken > 0

    def _writing(self) -> AbstractContextManager[None]:
        return nullcontext() if self._folder is None else self._folder.writing()

    def _training_state(self) -> dict[str, Any]:
        state = self._training.state()
        if self._training.is_sharded:
            state = shards.hollowed(state)
            state["shards"] |= self._shard_files
        return state

    def _checkpoint(self) -> dict[str, Any]:
        return self._run_fields() | self._training_state()

    def _run_fields(self) -> dict[str, Any]:
        copy = runs.copy_of(self.ledger)  # In another run's folder, if that had the ledger first.
        copy_name = None
        if copy is not None and self._folder is not None:
            copy_name = os.path.relpath(copy, self._folder.path)
        return {
            "name": self._name,
            "step": self.steps_taken,
            "line": self._steps_per_start(),
            "terms": self.terms,
            "noise_multiplier": self.plan.schedule.noise_multiplier,
            "ledger": self._ledger_text(),
            "ledger_in_a_file": runs.in_a_file(self.ledger),
            "ledger_copy": copy_name,
            "data": self._fingerprint,
        }
