"""The engine's passes in two halves, with the user's own loss between them."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from accountants import SecureRandom
from dpsgd.clipping.engine import Clipper
from dpsgd.clipping.forward import Forward
from dpsgd.clipping.guard import Guard
from dpsgd.clipping.loop import LoopPass
from dpsgd.clipping.physical_batches import USUAL_BLOCK_BYTES, keep_large_blocks
from dpsgd.clipping.sums import ClippedSum
from dpsgd.clipping.tape import WeightGradient
from dpsgd.clipping.vectorised import Vectorised
from dpsgd.data.batches import Batch
from dpsgd.data.containers import Skeleton
from dpsgd.errors import Unsupported, loop_reason
from dpsgd.global_rngs import secret_torch_rngs

# Runs the model on a batch of one example, and takes its output apart.
Call = Callable[[Any], tuple[Skeleton, list[Tensor]]]


class _WaitingPass(NamedTuple):
    """A forward pass whose graph waits for the gradients of its outputs."""

    rows: Tensor
    outputs: list[Tensor]  # Each has these rows first.
    skeleton: Skeleton
    route: Vectorised | LoopPass
    measured_shapes: Hashable | None = None

    @property
    def example_shapes(self) -> list[torch.Size]:
        return [output.shape[1:] for output in self.outputs]


class SplitPassClipper(Clipper):
    """One forward pass of a batch, routed as any other, whose graphs wait for the outputs' gradients.

    Privacy:
        An example's outputs depend on that example alone, and its gradient on its own rows of theirs. Those
        come from the user's loss, which must not let one example change another's.
    """

    def __init__(
        self,
        model: nn.Module,
        call: Call,
        parameters: dict[str, Tensor],
        total: ClippedSum,
        rng: SecureRandom,
    ) -> None:
        # The bound is the sum's own, and the loss serves only to compare the routes.
        loss_fn = partial(_uneven_loss, call)
        super().__init__(model, loss_fn, parameters, max_grad_norm=1.0, clipping="flat", rng=rng)
        self._call = call
        self._sum = total
        self._passes: list[_WaitingPass] = []
        self._latest_outputs: list[Tensor] = []  # Of a vectorised pass that is yet to be accepted.

    def forward(self, batch: Batch) -> tuple[Skeleton, list[Tensor], list[bool]]:
        """Run the model on each example of ``batch``, and keep the graphs for :meth:`backward`.

        Returns:
            The structure of the output; its tensors, each (B, *its shape for one example); and whether each
            of those can be differentiated.

        Raises:
            ValueError: If the examples' outputs differ in structure or in shape.
        """
        self.run(lambda: [batch])
        first = self._passes[0]
        for waiting in self._passes:
            if waiting.skeleton != first.skeleton or waiting.example_shapes != first.example_shapes:
                raise ValueError(
                    "the model's output differs between examples in its shapes or in its Python values, so "
                    "it cannot be joined into a batch; return tensors, padded to the length of the input, "
                    "as pad_packed_sequence does with total_length="
                )

        # For each output, the part of it that each pass made.
        parts_by_output = list(zip(*(waiting.outputs for waiting in self._passes), strict=True))
        if any(map(_needs_large_block, parts_by_output)):
            keep_large_blocks()
        with torch.no_grad():
            outputs = [
                parts[0].detach() if len(parts) == 1 else torch.cat(parts) for parts in parts_by_output
            ]
        order = torch.cat([waiting.rows for waiting in self._passes])
        if (order.diff() < 0).any():  # The batch was split by branch.
            outputs = [output[order.argsort()] for output in outputs]
        differentiable = [any(part.requires_grad for part in parts) for parts in parts_by_output]
        return first.skeleton, outputs, differentiable

    def backward(self, grads: Sequence[Tensor | None], scale: float, total: ClippedSum) -> None:
        """Clip the gradients that follow from ``scale`` times the outputs' ``grads``, and add to ``total``.

        Raises:
            RuntimeError: If the backward pass turns out to need the loop, for which it is too late.
        """
        self._sum = total
        context = self._context
        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            if any(_runs_the_model_again(waiting.route) for waiting in self._passes):
                # Hooks and checkpoints run the model's code again, which may have been changed since.
                context = replace(context, guard=Guard(context.model, context.loss_fn, context.parameters))
                stack.callback(context.guard.finish)
                stack.enter_context(secret_torch_rngs(self._rng, self.devices))
            while self._passes:  # The last first, while its tensors are in cache.
                rows, outputs, _, route, measured_shapes = self._passes.pop()
                outputs, output_grads = _outputs_with_grads(outputs, grads, rows, scale)
                if not outputs:
                    continue
                route.context = context
                if isinstance(route, LoopPass):
                    self._add_example(route.backward(_loss_with_gradients(outputs, output_grads)))
                    continue
                gradients = _vectorised_backward(route, outputs, output_grads)
                del outputs, output_grads  # The sum can use their memory.
                if measured_shapes is not None:  # Again, with the records that the backward pass has made.
                    self._record_memory(route, gradients, measured_shapes)
                self._add_gradients(route, gradients, len(rows))

    def call_without_graph(self, example: Any) -> tuple[Skeleton, list[Tensor]]:
        """Return the output of an ordinary call, with no dropout or graph, to learn shapes from."""
        with torch.no_grad(), secret_torch_rngs(SecureRandom(seed=0), self.devices):
            try:
                return self._call_watched(Forward(replace(self._context, dropout=False)), example)
            finally:
                self._context.guard.finish()

    def _call_watched(self, route: Forward, example: Any) -> tuple[Skeleton, list[Tensor]]:
        with route.watching():
            return self._call(example)

    def _output_tensors(self, route: Forward, example: Any) -> list[Tensor]:
        """Return the tensors of the model's output, and set its structure aside."""
        self._latest_skeleton, tensors = self._call_watched(route, example)
        return tensors

    # Where a Clipper would differentiate a pass and add it, this one keeps the pass.

    def _zero_sum(self) -> ClippedSum:
        return self._sum

    def _run_pass(self, fast: Vectorised, batch: Batch) -> list[WeightGradient]:
        self._latest_outputs = fast.forward(batch, partial(self._output_tensors, fast))
        return []

    def _accept_pass(
        self,
        fast: Vectorised,
        gradients: list[WeightGradient],
        rows: Tensor,
        norms: Tensor,
        measured_shapes: Hashable | None,
    ) -> None:
        outputs = [_without_padding(output, len(rows)) for output in self._latest_outputs]
        self._latest_outputs = []
        self._passes.append(_WaitingPass(rows, outputs, self._latest_skeleton, fast, measured_shapes))

    def _run_example(self, batch: Batch, row: int, norms: Tensor) -> None:
        self._latest_outputs = []  # Frees the graph of a vectorised pass that was refused.
        route = LoopPass(self._context)
        outputs = route.forward(batch.select([row]), partial(self._output_tensors, route))
        rows = torch.tensor([row], device="cpu")
        outputs = [output[None] for output in outputs]
        self._passes.append(_WaitingPass(rows, outputs, self._latest_skeleton, route))

    def _check_squeezes(self, route: Forward, batch: Batch, rows: Tensor | list[int]) -> None:
        """Leave this to the caller, since the user's loss is out of sight."""

    def _halve(self, shapes: Hashable, size: int) -> NoReturn:
        raise torch.OutOfMemoryError(
            "the batch does not fit in memory; split it with BatchMemoryManager, or lower its "
            "max_physical_batch_size"
        )


def _runs_the_model_again(route: Vectorised | LoopPass) -> bool:
    return isinstance(route, LoopPass) or route.num_checkpoints > 0 or route.turns.taken


def _needs_large_block(parts: Sequence[Tensor]) -> bool:
    return parts[0].is_cpu and sum(part.nbytes for part in parts) > USUAL_BLOCK_BYTES


def _without_padding(output: Tensor, size: int) -> Tensor:
    return output if len(output) == size else output[:size]


def _outputs_with_grads(
    outputs: list[Tensor], grads: Sequence[Tensor | None], rows: Tensor, scale: float
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the outputs of a pass that have a gradient, and its ``rows`` of those gradients, scaled."""
    used_outputs = []
    output_grads = []
    for output, grad in zip(outputs, grads, strict=True):
        if grad is not None and output.requires_grad:
            used_outputs.append(output)
            output_grads.append(_cast(_rows_of(grad, rows) * scale, output.dtype))
    return used_outputs, output_grads


def _loss_with_gradients(outputs: list[Tensor], output_grads: list[Tensor]) -> Tensor:
    """Return a scalar whose gradients for ``outputs`` are ``output_grads``."""
    terms = [(output * grad).sum() for output, grad in zip(outputs, output_grads, strict=True)]
    return torch.stack(terms).sum()


def _vectorised_backward(
    route: Vectorised, outputs: list[Tensor], output_grads: list[Tensor]
) -> list[WeightGradient]:
    try:
        return route.backward(outputs, output_grads)
    except Unsupported as error:
        raise RuntimeError(
            f"the backward pass cannot be clipped: {loop_reason(error)}; use dpsgd.Trainer, "
            "which can run such a batch again"
        ) from None


def _rows_of(grad: Tensor, rows: Tensor) -> Tensor:
    """Return ``grad[rows]``, without a copy if the rows are consecutive."""
    first = int(rows[0])
    last = int(rows[-1])
    consecutive = last - first + 1 == len(rows) and bool((rows.diff() == 1).all())
    return grad[first : last + 1] if consecutive else grad[rows]


def _cast(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """Return ``grad`` in ``dtype``.

    Its last bits depend on the batch's size, and must not decide a tie in 16 bits. So the last six are
    rounded away first.
    """
    if grad.dtype == torch.float32 and dtype.itemsize < 4:
        rounded = ((grad.view(torch.int32) + 0x20) & ~0x3F).view(torch.float32)
        grad = torch.where(grad.isfinite(), rounded, grad)
    return grad.to(dtype)


def _uneven_loss(call: Call, model: nn.Module, example: Any) -> Tensor:
    """Return a loss that gives every output value a gradient of its own."""
    _, outputs = call(example)
    terms = []
    for output in outputs:
        if output.is_floating_point():
            coefficients = torch.arange(1, output.numel() + 1, device=output.device).sin().view(output.shape)
            terms.append((output * coefficients).sum().cpu())
    return sum(terms, torch.zeros((), device="cpu"))
