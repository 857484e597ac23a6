"""The Renyi accountant, at Opacus's orders."""

from collections.abc import Sequence

import numpy as np

from accountants import checks, rdp
from accountants.events import tally
from dpsgd.opacus.accountants.accountant import IAccountant


class RDPAccountant(IAccountant):
    DEFAULT_ALPHAS = [tenths / 10 for tenths in range(11, 110)] + list(range(12, 64))

    @classmethod
    def mechanism(cls) -> str:
        return "rdp"

    def get_epsilon(self, delta: float, alphas: Sequence[float] | None = None) -> float:
        return self.get_privacy_spent(delta=delta, alphas=alphas)[0]

    def get_privacy_spent(
        self, *, delta: float, alphas: Sequence[float] | None = None
    ) -> tuple[float, float]:
        """Epsilon, and the order that gave it."""
        delta, most = checks.positive_delta(delta), rdp.ORDERS[-1]
        given = self.DEFAULT_ALPHAS if alphas is None else alphas
        allowed = f"above 1 and at most {most:g}"
        orders = np.array([checks.number("an alpha", a, allowed, lambda x: 1 < x <= most) for a in given])
        if not len(orders):
            raise ValueError("alphas is empty; give at least one order, or leave it out")
        queries = tally(self.event)
        if not queries:
            return 0.0, 0.0
        if any(noise == 0 and rate and steps for noise, rate, steps in self.history):
            return float("inf"), float("nan")
        with np.errstate(all="ignore"):
            # A log moment is convex in the order, so between two known orders it lies under their chord.
            moments = np.interp(orders, [1, *rdp.ORDERS], [0, *((rdp.ORDERS - 1) * rdp.total(queries))])
        found = np.nan_to_num(moments, nan=np.inf, posinf=np.inf) / (orders - 1)
        found += rdp.conversion(delta, orders=orders)
        return max(float(found.min()), 0.0), float(orders[found.argmin()])
