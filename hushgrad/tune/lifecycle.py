"""A search's writes to its folder and to a shared ledger, in an order that survives a kill."""

import shutil
from pathlib import Path
from typing import Any

from accountants import Event
from accountants.streams import derived_seed
from hushgrad.config.schema import Config
from hushgrad.run_folder.checks import RESUME_RECORD, SEARCH_FILE
from hushgrad.run_folder.publishing import RunFolder, flush_tree
from hushgrad.train.lifecycle import RunLifecycle
from hushgrad.train.resume_record import ResumeRecord
from hushgrad.train.setup import TrainingSetup
from hushgrad.tune.budget import SearchPlan, as_search_plan
from hushgrad.tune.progress import Progress
from hushgrad.tune.search import Search


class SearchLifecycle(RunLifecycle):
    """Takes one search from a new or unfinished folder to the release of its best run.

    Attributes:
        progress: The draws and the scores so far. A new search has it once it is planned.

    Privacy:
        The draws are recorded, and the whole search is charged, before any run's first update. Giving the
        search up and starting again is a new charge. Two copies of one search share their number of runs, so
        they are not two independent searches, and a shared ledger lets only one be released.
    """

    progress: Progress
    may_release_again = False

    def __init__(
        self, config: Config, search: Search, folder: RunFolder, *, overwrite: bool, resume: bool
    ) -> None:
        self.search = search
        self._has_begun = False
        super().__init__(config, folder, overwrite=overwrite, resume=resume)
        if self.finished:
            saved = saved_search(folder.out)
            self._require_search(None if saved is None else saved.to_dict(), "finished")
        elif self.resumed and not self.has_result:
            self.progress = Progress.read(self.checkpoint_folder / SEARCH_FILE)

    @property
    def search_settings(self) -> dict[str, Any]:
        return self.search.to_dict()

    def settle_plan(self, setup: TrainingSetup) -> None:
        """Give a run the recorded plan and split. The first draws the count, and the plan of a single run."""
        if self.record.plan:
            self.record.apply_to(setup, "when the search began")
            setup.plan = as_search_plan(setup.plan, self.search, setup.task)
        else:
            setup.plan = setup.draw_plan(self.noise_seed(setup.config.seed))
            self.record.record(setup)

    def adopt(self, plan: SearchPlan) -> None:
        """Record the plan of a new search, or refuse it if the shared ledger has no room."""
        self.record.record_plan(plan)
        if self.shared_ledger is not None:
            self.shared_ledger.check(self.record.name, plan.event())

    def settle_max_grad_norm(self, suggested: float) -> float:
        """Return a run's own bound, less the last digits, which may differ on the machine that resumes it."""
        return float(f"{suggested:.8g}")

    def noise_seed(self, seed: int | None, purpose: str = "schema") -> int | None:
        """Return a seed that differs for each search and each ``purpose``, so that no runs share noise."""
        seed = super().noise_seed(seed)
        return derived_seed(seed, f"{self.search!r} {purpose}")

    def begin(self, event: Event) -> None:
        """Record the draws and charge the search, unless this start has."""
        if self._has_begun:
            return
        self.checkpoint_folder.mkdir(exist_ok=True)
        self.progress.write(self.checkpoint_folder / SEARCH_FILE)
        super().begin(event)
        self._has_begun = True

    def folder_of(self, run: int) -> Path:
        """Return the folder for a run's checkpoints, logs and ``draft``."""
        return self.checkpoint_folder / "runs" / str(run)

    def end_run(self, score: float | None) -> None:
        """Record the score of the next run, and delete the files of every run but the best."""
        progress = self.progress
        run = len(progress.scores)
        progress.scores.append(score)
        if progress.best == run:
            flush_tree(self.folder_of(run))
        progress.write(self.checkpoint_folder / SEARCH_FILE)
        for folder in list(self.folder_of(run).parent.iterdir()):
            if folder.name != str(progress.best):
                shutil.rmtree(folder)

    def draft_winner(self, run: int) -> None:
        """Make this run's draft the result.

        Privacy:
            The files are written anew, since their times would show how early in the search the winner ran.
        """
        source = self.folder_of(run) / "draft"
        with self.drafting() as draft:
            for path in sorted(source.rglob("*")):
                copy = draft / path.relative_to(source)
                if path.is_dir():
                    copy.mkdir(exist_ok=True)
                else:
                    shutil.copyfile(path, copy)
            self.progress.write(draft / "private" / SEARCH_FILE)


def saved_search(out: Path) -> Search | None:
    """Return the search in ``out``, if it has one. An unfinished one comes before a finished one."""
    if (out / RESUME_RECORD).is_file():
        stored = ResumeRecord.read(out / RESUME_RECORD).settings.get("search")
        return None if stored is None else Search.from_dict(stored)
    finished = out / "private" / SEARCH_FILE
    return Progress.read(finished).search if finished.is_file() else None
