"""A PATE run that has been checked and planned, on built-in images or on a table, and has spent nothing."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pate
from accountants import Event, Ledger, compose
from accountants.streams import derived_seed
from hushgrad.config.pate_schema import PateConfig
from hushgrad.errors import UserError
from hushgrad.tables.schema import Schema
from hushgrad.train_pate import learners
from hushgrad.train_pate.seeds import digest_of_rows
from hushgrad.train_pate.setup import Split, make_job, make_plan, split
from hushgrad.train_pate.tables import Tables
from pate import rows
from pate.journal import Journal, no_journal
from pate.pipeline import use_journal


class StartedRun(NamedTuple):
    """A job that is ready to fit, with its rows.

    Attributes:
        schema: That of a table, or None.
        digest: A hash of the private rows and the pool.
        seed: The run's seed for these rows, if it has one.
        journal: Where the job keeps what it draws.
    """

    job: pate.PATE
    data: Split
    schema: Schema | None
    digest: str
    seed: int | None
    journal: Journal


class PreparedRun:
    """Making one finds the mistakes in the config and the files, and spends nothing.

    Args:
        config: The run's settings.
        teachers_folder: Where finished teachers are kept. With None they are not.

    Attributes:
        config: The settings, with no more queries than a table's pool has rows.
        teachers: The number of teachers.
        tables: The files of a tabular run, or None.
    """

    def __init__(self, config: PateConfig, teachers_folder: Path | None) -> None:
        self._teachers_folder = teachers_folder
        self.tables = Tables(config) if config.data.name == "tabular" else None
        if self.tables is None:
            for role in learners.ROLES:  # A mistake in a model is named before any data is read.
                learners.learner(config, role)
            self._plan = make_plan(config)
            self._data = split(config)
            private_rows = len(self._data.private)
        else:
            config = _with_queries_at_most(config, self.tables.pool_size)
            self._plan = make_plan(config, self.tables.statistics_budget.event)
            private_rows = self.tables.private_rows
        self.config = config
        self.teachers = self._plan.teachers
        if self.teachers > private_rows:
            origin = "" if config.teachers.count else ", to suit the noise"
            raise UserError(
                f"teachers.count is {self.teachers}{origin}, more than the {private_rows} private rows; set "
                "far fewer"
            )

    def rehearse(self) -> Event | None:
        """If :meth:`start` will draw noise, look for mistakes first, and return the whole run's cost."""
        tables = self.tables
        if tables is None or not tables.learns_classes:
            return None
        tables.require_common_label()
        learners.try_networks(self.config, tables.input_schema, tables.public)

        # A job asks about equal rows once, and the charge must be for the plan that it then runs.
        aggregator = self._plan.aggregator
        assert aggregator.queries is not None
        queries = min(aggregator.queries, len(set(rows.digests(tables.public.numpy()))))
        self._plan = self._plan._replace(aggregator=replace(aggregator, queries=queries))
        job, _ = make_job(self.config, None, self._plan, tables.input_schema)
        return self.event(job)

    def start(self, journal: Journal = no_journal, *, dry_run: bool = False) -> StartedRun:
        """Learn a table's classes, on the job's ledger. In a dry run they are not noised, and so private."""
        ledger = None
        if self.tables is None:
            schema, data = None, self._data
        else:
            if not dry_run:
                ledger = Ledger(epsilon=self.config.privacy.epsilon, delta=self.config.privacy.delta)
            schema, data = self.tables.learn(ledger, journal)
        digest = digest_of_rows(*data.private.tensors, data.public, texts=data.ids)
        seed = derived_seed(self.config.seed, f"rows {digest}")
        job, _ = make_job(replace(self.config, seed=seed), self._teachers_folder, self._plan, schema, ledger)
        use_journal(job, journal)
        return StartedRun(job, data, schema, digest, seed, journal)

    @property
    def schema_charges(self) -> dict[str, Event]:
        """The charges that come before the teachers' answers, by their purposes."""
        return self.tables.statistics_budget.charges if self.tables else {}

    def event(self, job: pate.PATE) -> Event:
        """Return all that the run plans to spend."""
        return compose([*self.schema_charges.values(), job.curator.event])


def _with_queries_at_most(config: PateConfig, most: int) -> PateConfig:
    queries = config.aggregator.queries
    if queries is None:
        return config
    return replace(config, aggregator=replace(config.aggregator, queries=min(queries, most)))
