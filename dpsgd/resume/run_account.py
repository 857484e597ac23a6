"""A run's place in its plan and on its ledger."""

import secrets
import warnings
from itertools import accumulate, pairwise
from typing import NamedTuple

from accountants import Ledger, runs, storage
from accountants.ledger import Reservation
from accountants.runs import NamedRun, Start
from accountants.storage import Charge, StepsPerStart
from accountants.streams import plan_label
from dpsgd.distributed.ranks import Ranks
from dpsgd.errors import CheckpointError
from dpsgd.mechanism.plan import Plan
from dpsgd.resume.terms import Terms


class RunPosition(NamedTuple):
    """All that a run needs, beside its ledger, to go on under the same reservation."""

    name: str
    steps_per_start: StepsPerStart
    noise_multiplier: float


class RunAccount:
    """Counts a run's steps, charges them to its reservation, and names its random stream.

    Privacy:
        No generator is saved or shared. Every start has a number that was on the disk before its first
        update, so even a seeded run never draws a stream twice. ``accountants.runs`` has the argument for
        what lost and redone steps cost.
    """

    def __init__(self, plan: Plan, terms: Terms, ledger: Ledger, ranks: Ranks) -> None:
        self._plan = plan
        self.terms = terms
        self.ledger = ledger
        self._ranks = ranks
        self._name = secrets.token_hex(16)
        self._earlier_steps: StepsPerStart = ()  # Those that came with the checkpoint.
        self._own_steps = 0  # Those of this start.
        self._start: Start | None = None
        self._reservation: Reservation | None = None

    @property
    def plan(self) -> Plan:
        """The plan that is charged. It is read-only, since the mechanism was made from it."""
        return self._plan

    @property
    def steps_taken(self) -> int:
        return sum(self._earlier_steps) + self._own_steps

    @property
    def started(self) -> bool:
        """Whether this process has its own start on the ledger."""
        return self._start is not None

    @property
    def reserved(self) -> bool:
        """Whether the plan is on the ledger, from this start or an earlier one."""
        return self._reservation is not None

    @property
    def position(self) -> RunPosition:
        return RunPosition(self._name, self._steps_per_start(), self.plan.schedule.noise_multiplier)

    def stream(self) -> str:
        """Name this process's random stream.

        Privacy:
            Under a seed, this name is all that keeps two runs from sharing noise and samples. Plans differ
            in their labels, runs on one ledger in their position, restarts in their number, and ranks in
            their rank.
        """
        start = self._start
        if start is None:  # Where the plan will be reserved, unless another program is first.
            position = self._ranks.run_on_rank_zero(lambda: len(self.ledger.charges))
            start = Start(position, number=0)
        plan = plan_label(
            self.plan.schedule.to_dict(),
            self.plan.max_grad_norm,
            self.plan.clipping,
            self.terms["views"],
            self.terms["rows_per_unit"],
        )
        name = f"{plan} run {start.position}"
        if start.number > 0:
            name += f" start {start.number}"
        if self._ranks.count > 1:
            name += f" rank {self._ranks.rank}"
        return name

    def require_step(self) -> None:
        """Raise ``BudgetExceeded`` if every planned step has been taken."""
        if self._reservation is not None and self.steps_taken >= self.plan.schedule.steps:
            self._reservation.require_step()

    def charge_step(self) -> None:
        """Count one more step, and spend the repeat of the charge that it begins, if it begins one."""
        assert self._reservation is not None
        while self._reservation.taken < self.plan.schedule.repeats_after(self.steps_taken + 1):
            self._reservation.spend()
        self._own_steps += 1

    # Taking up a run that has begun.

    def _adopt(self, position: RunPosition) -> None:
        # The noise that was reserved, since a calibration can differ a little between machines and releases.
        self._plan = self.plan.with_noise(position.noise_multiplier)
        self._name = position.name
        self._earlier_steps = position.steps_per_start

        # The ledger counts whole repeats for each start, so it would miss data in the rest of a split one.
        schedule = self.plan.schedule
        done = self.steps_taken
        steps_left = schedule.steps_left_in_repeat(done)
        if steps_left == 0:
            return
        if not schedule.resumes_within_a_repeat:
            raise CheckpointError(
                f"the run stopped after step {done}, among steps that mechanism {schedule.kind!r} charges "
                "together; resume from a checkpoint at the end of such a block"
            )
        if self._ranks.leads:
            warnings.warn(
                f"the run stopped after step {done}, in the middle of a round of mechanism "
                f"{schedule.kind!r}. So that epsilon stays as planned, the {steps_left} steps left in that "
                f"round, of the run's {schedule.steps}, use no data and have a gradient of zero",
                stacklevel=1,
            )

    def _take_reservation(self, ledger_position: int | None) -> None:
        if ledger_position is not None:
            repeats = self._as_repeats(self._earlier_steps)
            self._reservation = self._named_run().resume_reservation(ledger_position, repeats)

    def _require_room(self) -> None:
        self._named_run().check(self._as_repeats(self._earlier_steps))

    # The run as the ledger sees it.

    def _charge(self) -> Charge:
        event, repeats = self.plan.schedule.as_charge()
        return Charge(event, repeats, seeded=self.terms["seed"], people=self.terms["unit_ids"])

    def _named_run(self) -> NamedRun:
        return NamedRun(self.ledger, self._name, self._charge())

    def _ledger_text(self) -> str:
        return storage.text_of(runs.record_of(self.ledger))

    def _steps_per_start(self) -> StepsPerStart:
        """Return how many of the steps behind the present weights were taken in each start."""
        if self._start is None:
            return self._earlier_steps
        lost_starts = self._start.number - len(self._earlier_steps)
        return (*self._earlier_steps, *[0] * lost_starts, self._own_steps)

    def _as_repeats(self, steps_per_start: StepsPerStart) -> StepsPerStart:
        """Return the same counts in repeats of the charge, which are what the ledger calls steps."""
        steps_so_far = accumulate(steps_per_start, initial=0)
        repeats_so_far = map(self.plan.schedule.repeats_after, steps_so_far)
        return tuple(after - before for before, after in pairwise(repeats_so_far))
