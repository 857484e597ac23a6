"""A privacy filter: a stopping rule that holds even if each charge is sized by the earlier answers.

The first charge follows no answer, so it may fix the rule: a Renyi order, and a part of delta that is set
aside for (epsilon, delta) charges. The charges then fit if any of these holds.

1. There is only the first, and PLD says that it fits. If it fails 3, then every longer record does too, and
   those that pass 2 are pure; so nothing else is spent.
2. All are pure, and their epsilons add up to at most the budget. The loss of such a record never passes the
   budget, so it uses no delta.
3. Their divergences at that order add up to a figure that converts to at most the budget, and their own
   deltas to at most what was set aside (Feldman and Zrnic 2021; Whitehouse et al. 2023).
"""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from accountants import methods, rdp
from accountants.events import Composed, Event, tally
from accountants.losses import Floats, own_delta, pure_epsilon, reveals
from accountants.reductions import costlier, without_deltas

# The share of delta that is set aside, beyond the first charge's own. A tenth costs about 0.5% of epsilon.
_SHARE, _SHARE_IF_USED = 0.1, 0.5


class Filter(NamedTuple):
    order: float
    set_aside: float

    @classmethod
    def after(cls, first: Event, *, epsilon: float, delta: float) -> "Filter":
        """With the order that leaves the most room for Gaussian noise."""
        divergences, own = _costs(first)
        set_aside = min(own + (delta - own) * (_SHARE_IF_USED if own else _SHARE), delta)
        with np.errstate(all="ignore"):
            room = (epsilon - divergences - rdp.conversion(delta - set_aside)) / rdp.ORDERS
        return cls(float(rdp.ORDERS[np.nan_to_num(room, nan=-np.inf).argmax()]), set_aside)

    def reading(self, charges: Sequence[Event], delta: float) -> float:
        """What the rule holds against the budget."""
        whole = Composed(tuple(charges))
        if len(charges) <= 1:
            return methods.epsilon(whole, delta=delta)
        pure = math.fsum(count * pure_epsilon(query) for query, count in tally(whole).items())
        # Each by itself, since its price must be settled when it is charged.
        costs = [(count, *_costs(charge)) for charge, count in Counter(charges).items()]
        if math.fsum(count * own for count, _, own in costs) > self.set_aside * (1 + 1e-14):
            return pure
        at = int(np.flatnonzero(self.order == rdp.ORDERS)[0])
        total = math.fsum(count * divergences[at] for count, divergences, _ in costs)
        return min(pure, max(total + float(rdp.conversion(delta - self.set_aside)[at]), 0.0))

    def advice(self, charges: Sequence[Event]) -> str:
        """The end of a refusal, since this rule's figure can be far above PLD's."""
        if (own := math.fsum(_costs(charge)[1] for charge in charges)) > self.set_aside:
            return f", or less delta: charges have {own:g}, and this ledger allows {self.set_aside:g}"
        return (
            f". This ledger is adaptive, and counts at Renyi order {self.order:g}; a run with little noise "
            "is far cheaper as its first charge, or on a ledger with arithmetic='planned'"
        )


@functools.lru_cache(maxsize=4096)
def _costs(charge: Event) -> tuple[Floats, float]:
    """Its divergence at each order, and its own delta."""
    queries = tally(charge)
    if any(map(reveals, queries)):
        return np.full(len(rdp.ORDERS), np.inf), 0.0
    queries = costlier(queries)
    own = math.fsum(count * own_delta(query) for query, count in queries.items())
    with np.errstate(all="ignore"):
        return rdp.total(without_deltas(queries)[0]), own
