"""The first part of ``hushgrad train``: read the data, divide the budget, and learn the schema."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from accountants import Ledger
from dpsgd.distributed.ranks import Ranks
from dpsgd.learning.finite import FiniteWeights
from hushgrad.config.schema import Config
from hushgrad.errors import UserError
from hushgrad.metrics import Floats
from hushgrad.preprocessing.private_statistics import PrivateStatistics
from hushgrad.tasks.base import DataSplit, PreparedTask
from hushgrad.train import dealing, sharding
from hushgrad.train.evaluation import scores_before
from hushgrad.train.lifecycle import OpenRun, RunLifecycle
from hushgrad.train.resume_record import ResumeRecord, require_settings
from hushgrad.train.setup import TrainingSetup


@dataclass(frozen=True)
class PreparedRun:
    """Everything that is settled before the first step."""

    setup: TrainingSetup
    task: PreparedTask
    rows: DataSplit  # For the trainer: ``task.train``, or the part of it that this rank was dealt.
    ledger: Ledger | None  # With the charges for the count and the statistics. A baseline has none.
    scores_before: Floats | None  # On the test rows, where the report compares with them.
    finite_weights: FiniteWeights


def prepare(config: Config, run: OpenRun) -> PreparedRun:
    """Make the model and the data sets, which are the same on every rank and at every resume."""
    if not run.ranks.leads:
        require_settings(config, run.record.settings, "rank 0's run", "give every rank the same settings")
    setup = _set_up(run.record.as_it_began(config), run)
    record = _agree_on_plan(setup, run)

    ledger = _ledger_with_count(setup)
    task = setup.prepare_task(_statistics(setup, run, ledger, record), run.ranks)

    # A task may derive its bound from the model, and processors can differ in that figure's last bits.
    max_grad_norm = run.on_rank_zero(lambda lifecycle: lifecycle.settle_max_grad_norm(task.max_grad_norm))
    task = replace(task, max_grad_norm=max_grad_norm)

    try:
        finite_weights = FiniteWeights(task.model, run.ranks)
    except ValueError as error:
        raise UserError(f"model.name is {setup.config.model.name}, whose {error}") from None

    with setup.running("scoring the model"):
        scores = sharding.on_rank_zero(task.model, run.ranks, lambda: scores_before(setup, task))
    rows = dealing.deal(task, run.ranks) if setup.deals_rows else task.train
    return PreparedRun(setup, task, rows, ledger, scores, finite_weights)


def _set_up(config: Config, run: OpenRun) -> TrainingSetup:
    def read_and_check() -> TrainingSetup:
        setup = TrainingSetup(config, run.record.key, run.ranks)
        setup.check_data()
        return setup

    if dealing.is_needed(config, run.ranks):
        return dealing.waiting_for_rank_zero(read_and_check, run.ranks)
    return read_and_check()


def _statistics(
    setup: TrainingSetup, run: OpenRun, ledger: Ledger | None, record: ResumeRecord
) -> PrivateStatistics:
    """Only rank 0 draws noise for the statistics. It shares the answers with ranks that read the files."""
    if not setup.task.reads_files:
        return PrivateStatistics()
    seed = None if run.lifecycle is None else run.lifecycle.noise_seed(setup.config.seed)
    readers = Ranks(join=False) if setup.deals_rows else run.ranks
    return PrivateStatistics(setup.plan.statistics, ledger, seed, record.answers, readers.run_on_rank_zero)


def _ledger_with_count(setup: TrainingSetup) -> Ledger | None:
    """Return the run's ledger, charged for the count of units if that is noised."""
    ledger = setup.new_ledger()
    if ledger is None:
        return None
    seeded = setup.config.seed is not None
    for event in setup.plan.count.charges.values():
        ledger.reserve(event, steps=1, seeded=seeded, people=setup.task.units.people).spend()
    return ledger


def _agree_on_plan(setup: TrainingSetup, run: OpenRun) -> ResumeRecord:
    """Give ``setup`` the plan and the held-out split of rank 0's first start, and return the run's record."""

    def settle_on_rank_zero(lifecycle: RunLifecycle) -> dict[str, Any]:
        lifecycle.settle_plan(setup)
        return asdict(lifecycle.record)

    # Rank 0 hashes the files, which ranks that have not read them would not wait for.
    waiting = replace(run, ranks=dealing.patient(run.ranks)) if setup.deals_rows else run
    fields = waiting.on_rank_zero(settle_on_rank_zero)
    record = run.record if run.ranks.leads else ResumeRecord(**fields)

    def follow_rank_zero() -> None:
        if not run.ranks.leads:
            record.apply_to(setup, "rank 0's", "give every rank the same files")

    run.ranks.run_on_all(follow_rank_zero)
    return record
