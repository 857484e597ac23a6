"""The clipping engine, run on a sharded model's proxies."""

import ctypes
import platform
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn

from dpsgd.clipping.engine import Clipper, Halved
from dpsgd.clipping.forward import LossFn
from dpsgd.clipping.loop import ReplayingLoop, is_plain
from dpsgd.clipping.parameter_views import Weight
from dpsgd.clipping.physical_batches import MemoryBudget, memory_budget
from dpsgd.clipping.streamed_sums import StreamedSum, Take
from dpsgd.clipping.sums import ClippedSum
from dpsgd.clipping.tape import WeightGradient
from dpsgd.clipping.vectorised import Vectorised
from dpsgd.data.batches import Batch
from dpsgd.distributed.sharding.exchange import Exchange, StartAgain
from dpsgd.distributed.sharding.weights import Proxies
from dpsgd.mechanism.memory import memory_of

# The loop keeps a gradient of up to this many values whole. A larger one is computed twice, in parts.
_WHOLE_GRADIENT_VALUES = 1 << 25
# Each pass gathers all the weights and scatters a whole sum, so on a CPU it is given more room than usual.
_CPU_PASS_BYTES = 1 << 30
_CPU_SHARE = 0.25  # Of a rank's memory, at most.


class ShardedSum(StreamedSum):
    """A clipped sum over one rank's examples for the plain parameters, and over all for its own chunks.

    Attributes:
        shards: Those chunks. They are whole once every rank has finished.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], max_grad_norm: float, clipping: str, store: "_Store"
    ) -> None:
        super().__init__(parameters, max_grad_norm, clipping, store)
        self.shards = store.exchange.sums


class _Store(NamedTuple):
    """Sends each block's totals to the ranks that own them, if it is to send any."""

    exchange: Exchange
    bucket_of: dict[str, int]
    sends: bool

    def add(self, bucket: int, totals: Mapping[str, Tensor]) -> None:
        if self.sends:
            self.exchange.reduce(bucket, totals)


class ShardedClipper(Clipper):
    """Clips this rank's examples. Every rank must call :meth:`run`, unless they are already ``together``.

    Args:
        only_norms: Whether to drop the sums of the sharded parameters, and send none.
    """

    def __init__(
        self,
        proxies: Proxies,
        exchange: Exchange,
        model: nn.Module,
        loss_fn: LossFn,
        parameters: dict[str, Tensor],
        *,
        only_norms: bool = False,
        **options: Any,
    ) -> None:
        self._proxies = proxies
        self._exchange = exchange
        self._sharded = proxies.sharded(parameters)
        self._only_norms = only_norms
        with proxies.installed():
            super().__init__(model, loss_fn, proxies.standing_for(parameters), **options)
        self._context = replace(self._context, lender=proxies)
        self._is_small = sum(parameter.numel() for parameter in parameters.values()) <= _WHOLE_GRADIENT_VALUES

    def run(self, read: Callable[[], Iterable[Batch]]) -> tuple[ClippedSum, list[Tensor]]:
        def work() -> tuple[ClippedSum, list[Tensor]]:
            self._proxies.snapshot = self._context.guard.snapshot
            try:
                with self._proxies.installed(self._context.parameters.values()):
                    return Clipper.run(self, read)
            finally:
                self._proxies.snapshot = None

        if not self._is_small and self.devices[0].type == "cpu":
            _return_free_memory()
        return self._exchange.together(work, None if self._only_norms else self._sharded)

    def _zero_sum(self) -> ClippedSum:
        blocks = {name: parameter.block for name, parameter in self._sharded.items()}
        store = _Store(self._exchange, blocks, sends=not self._only_norms)
        return ShardedSum(self._context.parameters, self._max_grad_norm, self._clipping, store)

    def _size_limit(self, shapes: Hashable, num_examples: int) -> int | None:
        device = self._sum.device
        if self._memory_budget is None and device.type == "cpu":
            room = int(min(_CPU_PASS_BYTES, _CPU_SHARE * memory_of(device)))
            self._memory_budget = MemoryBudget(memory_budget([], device).usual, room)
        return super()._size_limit(shapes, num_examples)

    def _halve(self, shapes: Hashable, size: int) -> NoReturn:
        """Have all the ranks start again, since the others hold part of what this one has added."""
        try:
            super()._halve(shapes, size)
        except Halved:
            self._context.guard.finish()
            raise StartAgain from None

    def _add_gradients(self, fast: Vectorised, gradients: list[WeightGradient], real: Tensor | int) -> Tensor:
        self._proxies.release()
        return super()._add_gradients(fast, gradients, real)

    def _run_example(self, batch: Batch, row: int, norms: Tensor) -> None:
        assert isinstance(self._sum, StreamedSum)
        route = ReplayingLoop(self._context)  # A checkpoint's second run needs its weights too.
        loss = route.forward(batch.select([row]), route.loss)

        def parts(take: Take) -> None:
            route.backward_in_parts(loss, lambda name, grad: take(Weight(name), grad), again=True)

        if self._is_small or not is_plain(loss):
            norms[row] = self._add_example(route.backward(loss))
        else:
            norms[row] = self._sum.add_in_parts(parts)
        self._proxies.release()
        self._check_squeezes(route, batch, [row])


def _return_free_memory() -> None:
    """Have glibc give back its heap's gaps, which gathered weights would widen from step to step."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
