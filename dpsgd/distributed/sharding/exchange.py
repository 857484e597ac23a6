"""Gathering weights and scattering sums on request, so that all the ranks make the same collective calls.

Ranks do not run the same passes: their samples differ in size, in shapes and in branches, and one may need
the loop. So no rank starts a collective by itself. It puts a request to a vote, which is one all-reduce of
one number. The least request wins, and every rank then makes that collective, whether it asked for it or not.
A rank that lost asks again, and one that has finished goes on voting until all have.

Ranks that run the same model ask for the same things in the same order, and so share each collective. One
that is ahead loses its votes until the others have caught up.

Privacy:
    A rank that serves another's reduction adds zeros, so a term is added only where it was computed. If any
    rank must start again, all do, from sums of zero. So no example is counted twice.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import TypeVar, cast

import torch
from torch import Tensor

from dpsgd.distributed.ranks import Ranks
from dpsgd.distributed.sharding.collectives import Collectives, ShardSums
from dpsgd.distributed.sharding.layout import Layout, ShardedParameter

_T = TypeVar("_T")


class _Request(IntEnum):
    """What a rank can vote for, in the order in which they win."""

    FAIL = 0
    START_AGAIN = 1
    GATHER_FORWARD = 2
    GATHER_BACKWARD = 3
    REDUCE = 4
    FINISH = 5


class StartAgain(BaseException):
    """Raised by a rank's work, it has every rank drop its sums and begin its own work again."""


class _Stopped(BaseException):
    """Unwinds a rank's work after a vote to stop. It is not an Exception, so a model cannot swallow it."""


class Exchange:
    """The collectives of one sharded model.

    Attributes:
        sums: Where the reductions of the present work go.
    """

    def __init__(self, layout: Layout, ranks: Ranks) -> None:
        self.sums = ShardSums({})
        self._layout = layout
        self._ranks = ranks
        self._collectives: Collectives | None = None  # While the ranks are together.
        self._outcome: _Request | Exception | None = None  # Once it is set, there are no more votes.

    def together(self, work: Callable[[], _T], trained: Mapping[str, ShardedParameter] | None = None) -> _T:
        """Call ``work``, which may gather and reduce as it likes, and then serve the other ranks.

        Every rank must call this, each with its own work. An error in any rank's is raised on all.

        Args:
            work: It is called again if any rank's raises :class:`StartAgain`.
            trained: The parameters that ``sums`` is to be made for.
        """
        if self._collectives is not None:
            return work()
        while True:
            self._outcome = None
            failure = None
            result = None  # An earlier try's holds its sums.
            try:
                self.sums = ShardSums(trained or {})
                self._collectives = Collectives(self._layout, self._ranks, self.sums)
                result = work()
                self._ask(_Request.FINISH)
            except _Stopped:
                pass
            except StartAgain:
                self._stop(_Request.START_AGAIN)
            except Exception as error:
                failure = error
                self._stop(_Request.FAIL)
            finally:
                self._collectives = None
                self.sums = ShardSums({})

            if self._outcome is _Request.FINISH:
                return cast(_T, result)
            if isinstance(self._outcome, Exception):
                raise failure or self._outcome
            if self._outcome is _Request.FAIL:
                self._share(failure)

    def gather(self, block: int, *, backward: bool) -> list[Tensor]:
        """Return the whole values of each parameter of a block."""
        parameters = self._layout.blocks[block].parameters
        chunks = [parameter.empty_chunks() for parameter in parameters]  # Before the vote, as this can fail.
        if backward:
            self._ask(_Request.GATHER_BACKWARD, self._reversed(block), chunks)
        else:
            self._ask(_Request.GATHER_FORWARD, block, chunks)
        return [parameter.join(own) for parameter, own in zip(parameters, chunks, strict=True)]

    @torch.no_grad()
    def reduce(self, block: int, totals: Mapping[str, Tensor]) -> None:
        """Add whole ``totals``, for each trained parameter of a block, to the ranks' ``sums``."""
        members = self.sums.members[block]
        self._ask(
            _Request.REDUCE, block, [member.end_to_end(totals[name]) for name, member in members.items()]
        )

    # Voting.

    def _ask(self, request: _Request, place: int = 0, tensors: Sequence[Tensor] | None = None) -> None:
        """Make each collective that wins a vote, until this one has. It alone is given ``tensors``."""
        if self._collectives is None:
            raise RuntimeError("a sharded weight was asked for while the other ranks were not listening")
        while self._outcome is None:
            try:
                winner = self._vote(request, place)
                has_won = winner == (request, place)
                self._carry_out(*winner, tensors if has_won else None)
            except Exception as error:  # The ranks are out of step, and nothing more may be sent.
                self._outcome = error
                break
            if has_won:
                return
        raise _Stopped

    def _stop(self, request: _Request) -> None:
        if self._outcome is None:
            self._outcome, _ = self._vote(request, 0)

    def _vote(self, request: _Request, place: int) -> tuple[_Request, int]:
        num_blocks = len(self._layout.blocks)
        winner, winning_place = divmod(self._ranks.least(request * num_blocks + place), num_blocks)
        return _Request(winner), winning_place

    def _carry_out(self, request: _Request, place: int, tensors: Sequence[Tensor] | None) -> None:
        assert self._collectives is not None
        if request is _Request.GATHER_FORWARD:
            self._collectives.all_gather(place, tensors)
        elif request is _Request.GATHER_BACKWARD:
            self._collectives.all_gather(self._reversed(place), tensors)
        elif request is _Request.REDUCE:
            self._collectives.reduce_scatter(place, tensors)
        else:
            self._outcome = request

    def _reversed(self, block: int) -> int:
        return len(self._layout.blocks) - 1 - block

    def _share(self, failure: Exception | None) -> None:
        def report() -> None:
            if failure is not None:
                raise failure

        self._ranks.run_on_all(report)
