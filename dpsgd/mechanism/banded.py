"""Banded correlated noise with cyclic Poisson sampling (Choquette-Choo et al., arXiv 2306.08153).

Write b for the bands, x[t] for the clipped sum of step t, and s for ``noise_multiplier * max_grad_norm``. The
strategy C is lower-triangular with b bands, and no column of it has a norm over 1. Step t releases
g[t] = x[t] + s (C^-1 z)[t], for independent standard Gaussian z.

Privacy:
    **One start.** The g up to any step are a function of y = C x + s z up to that step, so consider y.

    1. Each unit draws its group by itself. So a data set and its neighbour can be given the same groups, and
       it is enough to prove the claim for each value of them, even if the attacker knows it. Equal groups
       would not do, since removing one unit would move others.
    2. Let the differing unit be in group k. It can be sampled only at steps k, k + b, k + 2b and so on, on a
       fresh coin each time, with probability ``group_rate``. Its gradient at step t enters y only through
       column t of C, which is zero outside rows t to t + b - 1. These blocks of rows do not overlap.
    3. Give the attacker the other units' coins too. Their part of C x can then be worked out from the earlier
       y, and subtracted. What is left of a block is fresh noise, plus on a coin a vector of norm at most
       ``max_grad_norm`` that is fixed before the block begins. That is one ``repeated_event``.
    4. The first n steps meet at most ceil(n / b) of the unit's blocks, which is ``repeats_after(n)``.

    The argument holds if each value of the gradient has a strategy of its own, so long as each has b bands
    and columns of norm at most 1. So ranks need not fit the same coefficients. And a history may be cleared
    at any time, if the groups are kept: that only sets some entries of C to zero.

    **A resume.** Neither noise nor groups are saved, so a new start has new groups and an empty history. If
    it sampled the rest of a round that an earlier start began, a unit could have two turns in that round, one
    in its old group and one in its new. So it does not. Until the next multiple of b, its samples are empty
    and its gradients are zero, whatever the data are. From there it is a run of its own, on the lower right
    corner of C, and steps 1 to 4 apply to it. Its groups, coins and noise are independent of every other
    start's, and it depends on those only through the weights that it is given. So the starts compose, and
    each costs the rounds that *begin* among its steps. ``RunAccount`` counts just those for each start, and
    they add up to ``repeats_after(steps)`` wherever the crashes fall. A resume thus costs no epsilon, but up
    to b - 1 steps of learning. Nothing passes between starts but the checkpoint, so the number of ranks and
    the order of the rows may change.

    The moment of a stop may follow from the results so far. A block's vector is fixed before the block
    begins, so cutting it short only withholds part of one ``repeated_event``. Every block of every start is
    that same event, so the whole is at most the planned number of them, whichever start each falls in.

    **Steps after the checkpoint.** What a start did after the checkpoint is independent noise on later rows
    of y. If it stayed private, all that is released is a function of the rows before, and it costs nothing.
    If it was released, the ledger holds the rounds that had begun by then (``accountants.runs``), which
    cover those steps by step 4. Every round that the new start begins is counted beside them.

    **A step that fails** and is tried again has released nothing, so only its last coins count. If its noise
    had reached the history, that is cleared.

    **Floating point.** ``dpsgd.mechanism.noise_history`` has that argument.
"""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from accountants import SecureRandom
from accountants.banded_strategy import strategy_row
from accountants.training import BandedGaussian
from dpsgd.mechanism import noise
from dpsgd.mechanism.noise_history import NoiseHistory


class BandedMechanism:
    """Runs one start of a :class:`BandedGaussian` schedule, from whichever step it is first asked for."""

    def __init__(self, schedule: BandedGaussian) -> None:
        self.schedule = schedule
        self._first_step_with_data: int | None = None
        self._groups: dict[range, list[NDArray[np.intp]]] = {}  # The members of each, for this rank's shard.
        self._history = NoiseHistory(schedule.bands - 1)

    def sample(self, step: int, shard: range, rng: SecureRandom) -> NDArray[np.intp]:
        """Return a Poisson sample of those units of ``shard`` whose group has its turn."""
        if self._ends_an_earlier_round(step):
            return np.empty(0, np.intp)
        members = self._groups_of(shard, rng)[step % self.schedule.bands]
        # The planned rate, since the group's size depends on the data.
        return members[rng.poisson_sample(len(members), sample_rate=self.schedule.group_rate)]

    def noised_mean_(
        self, step: int, owned: Sequence[Tensor], *, max_grad_norm: float, rng: SecureRandom
    ) -> None:
        """Add this step's row of the correlated noise, round, and divide by the expected batch size."""
        schedule = self.schedule
        std = schedule.noise_multiplier * max_grad_norm
        if self._ends_an_earlier_round(step):
            for total in owned:
                total.zero_()
        elif schedule.bands == 1 or std == 0:
            noise.noised_mean_(owned, std=std, divisor=schedule.batch_size, rng=rng)
        else:
            row = strategy_row(schedule.bands, schedule.steps, step)
            self._history.noised_mean_(step, owned, row, std=std, divisor=schedule.batch_size, rng=rng)

    def _ends_an_earlier_round(self, step: int) -> bool:
        """Say whether ``step`` is in a round that began before this mechanism was made."""
        if self._first_step_with_data is None:
            self._first_step_with_data = self.schedule.repeats_after(step) * self.schedule.bands
        return step < self._first_step_with_data

    def _groups_of(self, shard: range, rng: SecureRandom) -> list[NDArray[np.intp]]:
        if not self._groups:
            self._groups[shard] = _draw_groups(shard, self.schedule.bands, rng)
        if shard not in self._groups:
            raise RuntimeError("the units have changed since their groups were drawn; make a new trainer")
        return self._groups[shard]

    def __reduce__(self) -> NoReturn:
        raise TypeError("banded noise cannot be saved or copied, as it would give away the gradients")


def _draw_groups(shard: range, count: int, rng: SecureRandom) -> list[NDArray[np.intp]]:
    """Give each unit a group independently, and return the members of each group in order."""
    group_of_unit = rng.words(len(shard), np.uint32) % count
    sizes = np.bincount(group_of_unit, minlength=count)
    return np.split(shard.start + np.argsort(group_of_unit, kind="stable"), np.cumsum(sizes)[:-1])
