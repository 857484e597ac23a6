"""A budget, and the record of what has been drawn from it."""

import math

from accountants import checks, methods
from accountants.events import Composed, Event, tally
from accountants.statement import round_up


class BudgetExceeded(RuntimeError):
    """A charge was refused. Nothing was recorded, and nothing may be released."""


class Reservation:
    """Budget set aside for ``steps`` repeats of ``event``. :meth:`Ledger.reserve` makes one."""

    def __init__(self, event: Event, steps: int) -> None:
        self._event, self._steps, self._taken = event, steps, 0

    @property
    def taken(self) -> int:
        return self._taken

    @property
    def planned(self) -> Event:
        return self._event * self._steps if self._steps > 1 else self._event

    @property
    def spent(self) -> Event:
        return self._event * self._taken

    def require_step(self) -> None:
        if self._taken >= self._steps:
            raise BudgetExceeded(
                f"all {self._steps} planned steps have been taken; further steps need a new plan, "
                "charged to the same ledger"
            )

    def spend(self) -> None:
        """Charge one step. The whole plan is known to fit, so this needs no accounting."""
        self.require_step()
        self._taken += 1


class Ledger:
    """Charges against one data set, which together stay within (``epsilon``, ``delta``).

    ``epsilon=math.inf`` keeps the record and sets no limit.

    Privacy:
        Charges are composed by PLD. That is valid while the size of a charge does not depend on earlier
        answers; what is asked may depend on them freely.

    >>> from accountants import Gaussian
    >>> ledger = Ledger(epsilon=3.0, delta=1e-5)
    >>> ledger.spend(Gaussian(2.0))
    >>> round(ledger.epsilon(), 2)
    1.99
    """

    def __init__(self, *, epsilon: float, delta: float) -> None:
        self._budget = checks.number("epsilon", epsilon, "a number above 0", lambda x: x > 0)
        self._delta = checks.delta(delta)
        self._reservations: list[Reservation] = []
        self._seeded = False

    @property
    def budget(self) -> float:
        return self._budget

    @property
    def delta(self) -> float:
        return self._delta

    @property
    def charges(self) -> tuple[Event, ...]:
        """Every charge in order, with a plan counted in full."""
        return tuple(reservation.planned for reservation in self._reservations)

    @property
    def seeded(self) -> bool:
        """Whether any plan drew its randomness from a seed."""
        return self._seeded

    def epsilon(self) -> float:
        """An upper bound on what has been spent so far."""
        spent = Composed(tuple(reservation.spent for reservation in self._reservations))
        # Each bound has its own slack, and a part of the plan never costs more than the whole.
        return min(methods.epsilon(spent, delta=self._delta), self.planned_epsilon())

    def planned_epsilon(self) -> float:
        """An upper bound that counts every plan in full, however early it stopped. Publish this one."""
        return methods.epsilon(Composed(self.charges), delta=self._delta)

    def check(self, event: Event) -> None:
        """Raise :class:`BudgetExceeded` unless ``event`` fits beside all that is spent or reserved."""
        tally(event)
        if self._budget == math.inf:
            return
        total = methods.epsilon(Composed((*self.charges, event)), delta=self._delta)
        if not total <= self._budget:
            raise BudgetExceeded(
                f"this charge would bring epsilon from {round_up(self.planned_epsilon())} to "
                f"{round_up(total)}, past the budget of {self._budget:g} at delta {self._delta:g}; "
                "use more noise or fewer steps"
            )

    def spend(self, event: Event) -> None:
        """Charge ``event``, or raise :class:`BudgetExceeded` and record nothing."""
        self.reserve(event, steps=1).spend()

    def reserve(self, event: Event, *, steps: int, seeded: bool = False) -> Reservation:
        """Set aside ``event * steps`` for good, to be spent a step at a time."""
        self.check(event * checks.whole("steps", steps, least=1))
        self._reservations.append(Reservation(event, steps))
        self._seeded |= seeded
        return self._reservations[-1]

    def __repr__(self) -> str:
        return f"<Ledger: epsilon {round_up(self.epsilon())} of {self._budget:g} at delta {self._delta:g}>"
