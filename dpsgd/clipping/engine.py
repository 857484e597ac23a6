"""Routing examples: in physical batches through the fast route where it holds, and else through the loop.

Privacy:
    The routes round differently, so an example's route follows from the model, the settings and that example
    alone. It takes the loop if ``physical_batch_size`` is 1, if a pass over it alone would fail, or if the
    routes differ on made-up examples of its shapes that take its branches. Otherwise it takes the fast route,
    however few examples share its pass.
"""

import gc
import re
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from accountants import SecureRandom, checks
from dpsgd.clipping.bare_squeeze import squeeze_problem
from dpsgd.clipping.filled_tensors import Rerun
from dpsgd.clipping.forward import ClipContext, Forward, LossFn
from dpsgd.clipping.gpu_sync import SyncPolicy
from dpsgd.clipping.gradients import nbytes
from dpsgd.clipping.guard import Guard, check_model
from dpsgd.clipping.loop import LoopPass
from dpsgd.clipping.model_cache import cache_of
from dpsgd.clipping.parameter_views import Weight
from dpsgd.clipping.physical_batches import (
    MemoryBudget,
    idle_size,
    is_out_of_memory,
    memory_budget,
    next_batch_size,
    next_padded_size,
    next_steady_size,
    padded,
)
from dpsgd.clipping.precision import full_precision
from dpsgd.clipping.refusals import may_depend_on_values
from dpsgd.clipping.route_check import Verdict, compare_routes, differs_on_made_up_examples, is_settled
from dpsgd.clipping.sums import ClippedSum, check_clipping, check_max_grad_norm
from dpsgd.clipping.tape import WeightGradient
from dpsgd.clipping.vectorised import Diverged, Vectorised
from dpsgd.data.batches import Batch
from dpsgd.errors import SlowPathWarning, UnsafeModel, Unsupported, loop_reason
from dpsgd.global_rngs import secret_torch_rngs
from dpsgd.gpu_transfers import upload
from dpsgd.torch_internals import compiler_is_loaded

_SQUEEZE_CHECKS = 3  # Logical batches. One example, or a layer that starts at zero, could hide the harm.
_ROUTES_DIFFER = "vmap's gradients differ from ordinary ones on this model"


def clipped_grad_sum(
    model: nn.Module,
    loss_fn: LossFn,
    batch: Any,
    *,
    max_grad_norm: float,
    clipping: str = "flat",
    physical_batch_size: int | None = None,
) -> tuple[dict[str, Tensor], Tensor]:
    """Clip each example's gradient to ``max_grad_norm`` in L2, and sum them.

    Args:
        model: The model. It and its ``.grad`` fields are left untouched.
        loss_fn: Called as ``loss_fn(model, batch)`` on one example, with a leading dimension of 1.
        batch: A tensor, or a tuple, list or dict of tensors, with B >= 0 examples first.
        max_grad_norm: The bound on the norm of each example's gradient.
        clipping: ``"flat"``, ``"per_layer"`` or ``"automatic"``, as in :class:`Trainer`.
        physical_batch_size: The most examples to run at once. By default, their memory decides.

    Returns:
        The sum for every trainable parameter by name, in float32 or wider, and the (B,) norms before
        clipping.

    Raises:
        UnsafeModel: If the model or the loss would let data escape the clipping.
        TypeError: If an argument or the loss is of the wrong type, or a parameter is complex.
        ValueError: If an argument is out of range, or the model has no trainable parameter.

    Privacy:
        Adding or removing an example moves the sum by at most ``max_grad_norm``, up to rounding. An example
        whose gradient is not finite adds zero. **No noise is added**, so both results are private.

    >>> model, x = nn.Linear(2, 1, bias=False), torch.tensor([[3.0, 4.0], [0.5, 0.0]])
    >>> grads, norms = clipped_grad_sum(model, lambda m, batch: m(batch), x, max_grad_norm=1.0)
    >>> grads["weight"], norms
    (tensor([[1.1000, 0.8000]]), tensor([5.0000, 0.5000]))
    """
    check_model(model, loss_fn)
    clipper = Clipper(
        model,
        loss_fn,
        trainable(model),
        max_grad_norm=max_grad_norm,
        clipping=clipping,
        rng=SecureRandom(),
        physical_batch_size=physical_batch_size,
    )
    examples = Batch.of(batch)
    sums, (norms,) = clipper.run(lambda: [examples])
    return sums.totals, norms


def trainable(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's parameters that require a gradient, by name."""
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def check_physical_batch_size(value: object) -> int | None:
    """Return ``value`` if it is None or a whole number of at least 1, and else raise."""
    return None if value is None else checks.whole("physical_batch_size", value, least=1)


def _check_differentiable(parameters: dict[str, Tensor]) -> None:
    if not parameters:
        raise ValueError("model has no trainable parameter; call requires_grad_() on those to train")
    for name, parameter in parameters.items():
        if parameter.is_complex():
            raise TypeError(f"{name} is {parameter.dtype}; store it as real, with torch.view_as_real")
    if torch.is_inference_mode_enabled():
        raise RuntimeError("torch.inference_mode() is on, and gradients are needed; leave that block")


class Halved(Exception):
    """Memory ran out, and the physical batch has been halved."""


class Refusal(NamedTuple):
    """Why a pass by the fast route cannot be used."""

    reason: str
    holds_for_all: bool  # Whether each of its examples would meet it alone.


class Clipper:
    """Takes the clipped sum of one logical batch. The other arguments are as in :func:`clipped_grad_sum`.

    Args:
        parameters: The parameters to differentiate, by name.
        rng: Reseeds torch's generators, for dropout and the like.
        sync_policy: Decides whether the host waits for a GPU's norms. Without one, it always does.
        python_key: Seeds Python's and NumPy's generators in every pass. By default it is drawn from ``rng``.
        padded: Whether the trainer has padded the rows.
        expected_size: The expected number of examples, by which a GPU's passes are sized.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        parameters: dict[str, Tensor],
        *,
        max_grad_norm: float,
        clipping: str,
        rng: SecureRandom,
        physical_batch_size: int | None = None,
        sync_policy: SyncPolicy | None = None,
        python_key: bytes | None = None,
        padded: bool = False,
        expected_size: float | None = None,
    ) -> None:
        _check_differentiable(parameters)
        self._max_grad_norm = check_max_grad_norm(max_grad_norm)
        self._clipping = check_clipping(clipping)
        self._physical_batch_size = check_physical_batch_size(physical_batch_size)
        self._expected_size = expected_size
        self._rng = rng
        guard = Guard(model, loss_fn, parameters)
        self._cache = cache_of(model)
        if not python_key:
            python_key = rng.secret(64)
        self._context = ClipContext(
            model, loss_fn, parameters, guard, python_key, self._cache.filled, self._cache.watched, padded
        )
        self._sync_policy = sync_policy
        self._waits = sync_policy is None or sync_policy.must_wait()
        self._looped_shapes: set[Hashable] = set()  # Those whose every example needs the loop.
        self._compared: set[Hashable] = set()  # The kinds of pass that have been compared with the loop.
        self._checked_squeezes: set[Hashable] = set()
        self._model_parameters = list(model.parameters())
        self.devices = list(dict.fromkeys(p.device for p in (*self._model_parameters, *parameters.values())))
        # What is trained, how and where: a change in any of it makes this a new model.
        self._setting: tuple[Any, ...] = (
            getattr(loss_fn, "__code__", type(loss_fn)),
            torch.is_autocast_enabled(self.devices[0].type),
            frozenset((name, p.dtype, p.device) for name, p in parameters.items()),
        )

    def run(self, read: Callable[[], Iterable[Batch]]) -> tuple[ClippedSum, list[Tensor]]:
        """Return the clipped sum over all the batches of ``read()``, and the norms of each batch.

        Privacy:
            Memory can run out with an example partly added. So the sum then starts again from zero, on the
            same examples, and each is counted exactly once.
        """
        torch.clear_autocast_cache()  # Around a whole run, it would hold the weights of the first step.
        while True:
            self._sum = self._zero_sum()
            self._sum.may_wait = self._waits
            self._memory_budget: MemoryBudget | None = None
            try:
                norms = [self._add_batch(batch) for batch in read()]
                break
            except Halved:
                del self._sum
            gc.collect()  # The failed pass's tensors are held in cycles through its traceback.
        self._context.guard.finish(wait=self._waits or not self._sum.queued)
        if self._sync_policy is not None and self._sum.queued and not self._sum.may_wait:
            self._sync_policy.record(self._sum.has_doubtful)
        return self._sum, norms

    def _zero_sum(self) -> ClippedSum:
        return ClippedSum(self._context.parameters, self._max_grad_norm, self._clipping)

    # Dividing a batch by branch, and into physical batches.

    def _add_batch(self, batch: Batch) -> Tensor:
        """Add every example of ``batch``, and return their norms."""
        norms = torch.zeros(len(batch), dtype=self._sum.dtype, device=self._sum.device)
        groups: deque[Tensor] = deque()
        if len(batch):
            groups.append(torch.arange(len(batch), device="cpu"))
        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            stack.enter_context(secret_torch_rngs(self._rng, self.devices))
            if compiler_is_loaded():  # Compiled code would hide its calls from the guard.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            try:
                while groups:
                    groups.extend(self._add_group(batch, groups.popleft(), norms))
            except Halved:
                self._context.guard.finish()
                raise
            except BaseException:
                self._context.guard.snapshot.restore()
                raise
        return norms

    def _add_group(self, batch: Batch, group: Tensor, norms: Tensor) -> list[Tensor]:
        """Add the rows ``group`` in physical batches. Return those that diverged, as a group a branch."""
        shapes = self._shapes_key(batch)
        branches = defaultdict(list)
        groups = []
        remaining = group
        while len(remaining):
            limit = self._size_limit(shapes, len(group))
            size = self._next_size(shapes, len(remaining), len(group), limit)
            rows = remaining[:size]
            remaining = remaining[size:]
            try:
                added = self._add_physical_batch(batch, rows, size, norms, shapes, measure=limit is None)
            except Diverged as diverged:
                values = diverged.values[: len(rows)]
                for value in values.unique().tolist():
                    branches[diverged.earlier_branches, value].append(rows[values == value])
                continue
            if not added:  # Narrow the fault down to the examples that cause it.
                for half in rows.chunk(2):
                    groups += self._add_group(batch, half, norms)
        return groups + [torch.cat(parts) for parts in branches.values()]

    def _shapes_key(self, batch: Batch) -> Hashable:
        """Return the key under which memory and refusals are remembered for examples of these shapes."""
        return self._setting, batch.example_shapes, batch.nesting

    def _size_limit(self, shapes: Hashable, num_examples: int) -> int | None:
        """Return the most examples to run at once, or None until their memory has been measured."""
        if self._memory_budget is None:
            self._memory_budget = memory_budget(self._model_parameters, self._sum.device)
        return self._cache.sizes.limit(shapes, num_examples, self._memory_budget, self._physical_batch_size)

    def _next_size(self, shapes: Hashable, remaining: int, num_examples: int, limit: int | None) -> int:
        """Return the size of the next pass. On a GPU, the examples that remain may be padded to it."""
        if not self._sum.queued:
            return next_batch_size(remaining, limit)
        if self._expected_size is None or limit is None:
            return next_padded_size(remaining, num_examples, limit)
        cheap = limit  # A size that the user asked for is kept at any cost.
        if self._physical_batch_size is None and shapes in self._cache.sizes.example_bytes:
            cheap = idle_size(self._cache.sizes.example_bytes[shapes], len(self._model_parameters))
        return next_steady_size(remaining, num_examples, limit, expected=self._expected_size, cheap=cheap)

    def _add_physical_batch(
        self, batch: Batch, rows: Tensor, size: int, norms: Tensor, shapes: Hashable, *, measure: bool
    ) -> bool:
        """Add ``rows``: by the fast route, padded to ``size``, or else by the loop.

        Returns:
            False, with nothing added, if the fast route failed in a way that only some of them may cause.
        """
        if shapes in self._looped_shapes or self._physical_batch_size == 1:
            self._loop(batch, rows, norms)
            return True
        try:
            fast, outcome = self._try_fast_route(batch.select(padded(rows, size)), shapes, measure=measure)
            if not isinstance(outcome, Refusal):
                if measure:
                    self._record_memory(fast, outcome, shapes)
                self._check_squeezes(fast, batch, rows)
                self._accept_pass(fast, outcome, rows, norms, shapes if measure else None)
                return True
        except Exception as error:
            if not is_out_of_memory(error) or size == 1:
                raise
            self._halve(shapes, size)
        if not outcome.holds_for_all and len(rows) > 1:
            return False
        if outcome.holds_for_all and not fast.branches:  # After a branch, it holds for that branch alone.
            self._looped_shapes.add(shapes)
        del fast
        self._loop(batch, rows, norms)
        self._warn_of_loop(outcome.reason)  # Only now: had the loop failed too, the model would be at fault.
        return True

    def _record_memory(self, fast: Vectorised, gradients: list[WeightGradient], shapes: Hashable) -> None:
        # Records take the place of activations, and the largest of those has two gradients.
        record_bytes = sum(nbytes(gradient.record) for gradient in gradients)
        peak_bytes = max(sum(fast.saved_sizes), record_bytes) + 2 * max(fast.saved_sizes)
        self._cache.sizes.example_bytes[shapes] = peak_bytes // fast.batch_size + 1

    def _halve(self, shapes: Hashable, size: int) -> NoReturn:
        half = self._cache.sizes.halve(shapes, size)
        self._warn(f"ran out of memory on {size} examples, and now runs at most {half} at once")
        raise Halved from None

    # The fast route.

    def _try_fast_route(
        self, batch: Batch, shapes: Hashable, *, measure: bool
    ) -> tuple[Vectorised, list[WeightGradient] | Refusal]:
        """Return a pass over ``batch``, with the examples' gradients or the reason that it has none."""
        context = self._context
        while True:
            fast = Vectorised(context, measure=measure)
            try:
                gradients = self._run_pass(fast, batch)
                self._waits |= fast.turns.taken  # Outside vmap, code that torch cannot see can read examples.
                self._check_against_loop(fast, batch, shapes)
                return fast, gradients
            except Rerun as rerun:
                context = replace(context, filled=rerun.filled)
            except (Exception, Unsupported) as error:
                if isinstance(error, UnsafeModel) or (is_out_of_memory(error) and len(batch) > 1):
                    raise
                return fast, Refusal(loop_reason(error), holds_for_all=not may_depend_on_values(error))
            finally:
                if self._sum.queued and not self._waits:
                    self._context.guard.snapshot.rewind()

    def _run_pass(self, fast: Vectorised, batch: Batch) -> list[WeightGradient]:
        return fast.run(batch)

    def _check_against_loop(self, fast: Vectorised, batch: Batch, shapes: Hashable) -> None:
        """Compare the routes, if the pass is of a new kind.

        Raises:
            Unsupported: If they differ on made-up examples.
            UnsafeModel: If they differ on private ones, which may not choose the route.
        """
        calls = frozenset(fast.calls)
        kind = (shapes, fast.branches, calls)
        if kind not in self._cache.needs_loop:
            on_cpu = all(device.type == "cpu" for device in self.devices)
            self._cache.needs_loop[kind] = on_cpu and differs_on_made_up_examples(fast, batch)
        if self._cache.needs_loop[kind]:
            raise Unsupported(_ROUTES_DIFFER)

        signature = (self._setting, calls)
        verdicts = self._cache.verdicts.setdefault(signature, [])
        if not is_settled(verdicts) and signature not in self._compared:
            self._waits = True
            verdicts.append(compare_routes(fast, batch, private=True))
            self._compared.add(signature)
        if Verdict.DIFFERENT in verdicts:
            raise UnsafeModel(
                f"{_ROUTES_DIFFER} ({type(self._context.model).__name__}) for some of the examples. Start "
                "afresh with physical_batch_size=1 in dpsgd.Trainer, which clips every example without vmap."
            )

    def _accept_pass(
        self,
        fast: Vectorised,
        gradients: list[WeightGradient],
        rows: Tensor,
        norms: Tensor,
        measured_shapes: Hashable | None,
    ) -> None:
        """Add a pass that has succeeded. ``measured_shapes`` are those whose memory it measured, if any."""
        padded_norms = self._add_gradients(fast, gradients, len(rows))
        norms[upload(rows, norms.device)] = padded_norms[: len(rows)]

    def _add_gradients(self, fast: Vectorised, gradients: list[WeightGradient], real: Tensor | int) -> Tensor:
        """Add the first ``real`` examples of a pass, and return the norms of all."""
        with full_precision(self._sum.device):
            return self._sum.add_batch(gradients, fast.batch_size, real)

    # The loop.

    def _loop(self, batch: Batch, rows: Tensor, norms: Tensor) -> None:
        self._waits = True
        for row in rows.tolist():
            self._run_example(batch, row, norms)

    def _run_example(self, batch: Batch, row: int, norms: Tensor) -> None:
        route = LoopPass(self._context)
        norms[row] = self._add_example(route.backward(route.forward(batch.select([row]), route.loss)))
        self._check_squeezes(route, batch, [row])

    def _add_example(self, grads: dict[str, Tensor]) -> Tensor:
        with full_precision(self._sum.device):
            return self._sum.add_example([(Weight(name), grad) for name, grad in grads.items()])

    # Warnings.

    def _check_squeezes(self, route: Forward, batch: Batch, rows: Tensor | list[int]) -> None:
        """Warn if a bare ``squeeze()`` in a pass changes the loss of the first of its ``rows``."""
        if not route.bare_squeezes:
            return
        key = (self._setting, frozenset(route.bare_squeezes))
        if key in self._checked_squeezes or self._cache.squeeze_checks[key] >= _SQUEEZE_CHECKS:
            return
        self._checked_squeezes.add(key)
        self._cache.squeeze_checks[key] += 1
        self._waits = True
        problem = squeeze_problem(self._context, batch.select(rows[:1]))
        if problem is not None:
            self._cache.squeeze_checks[key] = _SQUEEZE_CHECKS
            warnings.warn(f"{problem}.", stacklevel=2)

    def _warn_of_loop(self, refusal: str) -> None:
        self._warn(
            "is clipped in a loop over examples, which gives the same result more slowly (dpsgd.explain "
            f"suggests a remedy). Reason: {refusal}"
        )

    def _warn(self, message: str) -> None:
        """Give each warning once for a model, whatever its numbers, which vary between batches."""
        key = re.sub(r"\d+", "", message)
        if key not in self._cache.warned:
            self._cache.warned.add(key)
            warnings.warn(f"{type(self._context.model).__name__} {message}.", SlowPathWarning, stacklevel=2)
