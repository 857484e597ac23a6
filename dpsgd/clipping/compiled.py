"""Sending the fast route through ``torch.compile``.

Privacy:
    A shape of example has one graph, of one size, to which every pass is padded. So neither the size of the
    sample nor an example's place in it decides which kernels compute its gradient.
"""

from collections.abc import Hashable
from typing import Any, NoReturn

from torch import Tensor, nn

from dpsgd.clipping.compiled_pass import CompiledPass
from dpsgd.clipping.cuda_graph_capture import PythonState
from dpsgd.clipping.cuda_graph_replay import GraphCache, kernel_switches
from dpsgd.clipping.engine import Clipper, Refusal
from dpsgd.clipping.forward import LossFn
from dpsgd.clipping.named_variables import variables_of_modules, with_contents
from dpsgd.clipping.physical_batches import MEASURING_BATCH_SIZE, is_out_of_memory, large_sample, padded_size
from dpsgd.clipping.tape import WeightGradient
from dpsgd.clipping.vectorised import Vectorised
from dpsgd.data.batches import Batch
from dpsgd.errors import UnsafeModel, Unsupported, loop_reason
from dpsgd.torch_internals import is_compiler_error

_BUCKETS = 4  # About how many shapes a sample of padded rows is divided among.
_MAX_CHANGES = 4  # Of the model's Python values. Each costs another compilation.


def graphs_for(
    parameters: dict[str, Tensor], batch_size: int, *, cuda_graphs: bool, compile: bool
) -> "GraphCache | CompiledPasses | None":
    """Check those two of a trainer's arguments, and return what keeps the graphs that they ask for."""
    for name, value in (("cuda_graphs", cuda_graphs), ("compile", compile)):
        if not isinstance(value, bool):
            raise TypeError(f"{name} is {value!r}; it must be True or False")
    if cuda_graphs and compile:
        raise ValueError("compile and cuda_graphs are both True; choose one")
    if cuda_graphs:
        return GraphCache(parameters, batch_size)
    return CompiledPasses(batch_size) if compile else None


class CompiledPasses:
    """What is kept from step to step: a graph for each shape of example.

    Args:
        batch_size: The expected size of a sample.
    """

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.by_shapes: dict[Hashable, CompiledPass | None] = {}  # None for those that cannot be compiled.
        self.settled: set[Hashable] = set()  # Shapes whose routes need no more comparing.
        self.changes = 0
        self._state: PythonState | None = None
        self._setting: Hashable = None

    def clipper(self, *args: Any, **options: Any) -> Clipper:
        """Return the clipper for one step, from :class:`Clipper`'s arguments."""
        return CompiledClipper(self, *args, **options)

    def drop_if_changed(self, state: PythonState, setting: Hashable) -> None:
        """Drop the graphs if what they were traced from has changed."""
        if self._state is not None and state.same_as(self._state) and setting == self._setting:
            return
        if self._state is not None:  # Even with no graph, since whether there is one depends on the sample.
            self.changes += 1
        self.by_shapes = {}
        self.settled = set()
        self._state = state
        self._setting = setting


class CompiledClipper(Clipper):
    """Takes the fast route's gradients from a compiled graph. The checks run eagerly at first."""

    def __init__(
        self, passes: CompiledPasses, model: nn.Module, loss_fn: LossFn, *args: Any, **options: Any
    ) -> None:
        super().__init__(model, loss_fn, *args, **options)
        self._passes = passes
        model_values = [*self._context.guard.snapshot.values(), *self._context.parameters.values()]
        model_values += with_contents(variables_of_modules(model))
        state = PythonState(model_values, model, loss_fn, reads_host_tensors=True)
        passes.drop_if_changed(state, (self._setting, kernel_switches(self.devices[0])))

    def _size_limit(self, shapes: Hashable, num_examples: int) -> int | None:
        compiled = self._passes.by_shapes.get(shapes)
        if compiled is not None:
            return compiled.size
        limit = super()._size_limit(shapes, num_examples)
        if shapes in self._passes.by_shapes or limit is None:
            return limit
        return min(limit, MEASURING_BATCH_SIZE)  # The first pass must fit in the graph that follows it.

    def _halve(self, shapes: Hashable, size: int) -> NoReturn:
        compiled = self._passes.by_shapes.pop(shapes, None)
        self._passes.settled.discard(shapes)
        super()._halve(shapes, size if compiled is None else compiled.size)

    def _try_fast_route(
        self, batch: Batch, shapes: Hashable, *, measure: bool
    ) -> tuple[Vectorised, list[WeightGradient] | Refusal]:
        passes = self._passes
        if shapes in passes.settled and passes.by_shapes[shapes] is not None:
            fast = Vectorised(self._context)
            fast.batch_size = len(batch)
        else:
            fast, outcome = super()._try_fast_route(batch, shapes, measure=measure)
            if isinstance(outcome, Refusal):
                return fast, outcome
            if measure:
                self._record_memory(fast, outcome, shapes)
            if shapes not in passes.by_shapes:
                passes.by_shapes[shapes] = self._traced(fast, batch, shapes)
            if not self._compared:
                passes.settled.add(shapes)
            if passes.by_shapes[shapes] is None:
                return fast, outcome
            del outcome
        return self._run_compiled(fast, batch, shapes)

    def _traced(self, eager: Vectorised, batch: Batch, shapes: Hashable) -> CompiledPass | None:
        """Return the graph for these shapes, or warn and return None."""
        if self._passes.changes > _MAX_CHANGES:
            self._warn_of_eager("it or its loss has a Python value that keeps changing")
            return None
        try:
            return CompiledPass(eager.context, batch, self._graph_size(shapes))
        except (Exception, Unsupported) as error:
            if isinstance(error, UnsafeModel):
                raise
            self._warn_of_eager(loop_reason(error))
            return None

    def _graph_size(self, shapes: Hashable) -> int:
        usual = self._passes.batch_size / _BUCKETS if self._context.padded else self._passes.batch_size
        num_examples = large_sample(usual)
        limit = super()._size_limit(shapes, num_examples)
        assert limit is not None
        return max(padded_size(num_examples, limit), MEASURING_BATCH_SIZE)

    def _run_compiled(
        self, fast: Vectorised, batch: Batch, shapes: Hashable
    ) -> tuple[Vectorised, list[WeightGradient] | Refusal]:
        compiled = self._passes.by_shapes[shapes]
        assert compiled is not None
        try:
            return fast, compiled.run(batch)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if not is_compiler_error(error):
                return fast, Refusal(loop_reason(error), holds_for_all=False)
            self._passes.by_shapes[shapes] = None
            self._warn_of_eager(loop_reason(error))
        return super()._try_fast_route(batch, shapes, measure=False)

    def _warn_of_eager(self, reason: str) -> None:
        self._warn(f"is not compiled, which gives the same result more slowly. Reason: {reason}")
