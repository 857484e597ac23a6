"""Routing examples: in physical batches through the fast route where it holds, and else through the loop."""

import math
import re
import sys
import warnings
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from accountants import SecureRandom
from dpsgd.batches import Batch
from dpsgd.clipping.forward import LossFn, Problem
from dpsgd.clipping.guard import Guard, check_model
from dpsgd.clipping.loop import example_gradient
from dpsgd.clipping.records import merge, nbytes
from dpsgd.clipping.rules import Unsupported
from dpsgd.clipping.selfcheck import Verdict, compare_routes
from dpsgd.clipping.sums import ClippedSum, check_max_grad_norm, full_precision
from dpsgd.clipping.vectorised import Diverged, Vectorised
from dpsgd.errors import SlowPathWarning, UnsafeModel, reason
from dpsgd.global_rngs import secret_torch_rngs

_FIRST_BATCH = 4  # Examples in the physical batch that measures memory for a new shape.
_CPU_BYTES = 64 << 20
_MOST_COMPARISONS = 5  # Logical batches in which to wait for every gradient to be non-zero once.


@dataclass
class _Learnt:
    """What is known about a model. It decides the route, and is kept outside the model."""

    verdicts: dict[Hashable, list[Verdict]] = field(default_factory=dict)
    example_bytes: dict[Hashable, int] = field(default_factory=dict)
    warned: set[str] = field(default_factory=set)


_LEARNT: WeakKeyDictionary[nn.Module, _Learnt] = WeakKeyDictionary()

# glibc keeps free memory up to twice the largest block under 32 MiB that it has freed. Without one such
# block, the changing sizes of Poisson batches have it return pages and fault them in again at every step.
torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def clipped_grad_sum(
    model: nn.Module, loss_fn: LossFn, batch: Any, *, max_grad_norm: float
) -> tuple[dict[str, Tensor], Tensor]:
    """Clip each example's gradient to ``max_grad_norm`` in L2, and sum them.

    ``batch`` is a tensor, or a tuple, list or dict of tensors, with B >= 0 examples first.
    ``loss_fn(model, batch)`` is given one example, with a leading dimension of 1.

    Returns:
        The sum for every trainable parameter by name, in float32 or wider, and the (B,) norms before
        clipping. The model and its ``.grad`` fields are untouched.

    Privacy:
        Adding or removing an example moves the sum by at most ``max_grad_norm``, up to rounding. An example
        whose gradient is not finite adds zero. **No noise is added**, so both results are private.

    >>> model, x = nn.Linear(2, 1, bias=False), torch.tensor([[3.0, 4.0], [0.5, 0.0]])
    >>> grads, norms = clipped_grad_sum(model, lambda m, batch: m(batch), x, max_grad_norm=1.0)
    >>> grads["weight"], norms
    (tensor([[1.1000, 0.8000]]), tensor([5.0000, 0.5000]))
    """
    check_model(model, loss_fn)
    parameters: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
    clipper = Clipper(model, loss_fn, parameters, max_grad_norm=max_grad_norm, rng=SecureRandom())
    norms = clipper.add(Batch.of(batch))
    return clipper.finish().totals, norms


class Clipper:
    """The clipped sum of one logical batch, which may arrive in pieces."""

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        parameters: dict[str, Tensor],
        *,
        max_grad_norm: float,
        rng: SecureRandom,
        physical_batch_size: int | None = None,
    ) -> None:
        if not parameters:
            raise ValueError("model has no trainable parameter; call requires_grad_() on those to train")
        for name, parameter in parameters.items():
            if parameter.is_complex():
                raise TypeError(f"{name} is {parameter.dtype}; store it as real, with torch.view_as_real")
        if torch.is_inference_mode_enabled():
            raise RuntimeError("torch.inference_mode() is on, and gradients are needed; leave that block")
        self._sum = ClippedSum(parameters, check_max_grad_norm(max_grad_norm))
        self._problem = Problem(model, loss_fn, parameters, Guard(model, loss_fn, parameters), rng.secret(64))
        self._rng, self._physical_batch_size = rng, physical_batch_size
        self._learnt = _LEARNT.setdefault(model, _Learnt())
        self._refused: set[Hashable] = set()
        self._compared: set[Hashable] = set()
        # What is trained, how and where: a change in any of it makes this a new model.
        self._setting: tuple[Any, ...] = (
            getattr(loss_fn, "__code__", type(loss_fn)),
            torch.is_autocast_enabled(self._sum.device.type),
            frozenset((name, p.dtype, p.device) for name, p in parameters.items()),
        )
        self.devices = list(dict.fromkeys(p.device for p in (*model.parameters(), *parameters.values())))

    def add(self, batch: Batch) -> Tensor:
        """Add every example of ``batch``, and return their norms."""
        norms = torch.zeros(len(batch), dtype=self._sum.dtype, device=self._sum.device)
        pending = [torch.arange(len(batch), device="cpu")] if len(batch) else []
        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            stack.enter_context(secret_torch_rngs(self._rng, self.devices))
            if "torch._dynamo" in sys.modules:  # Compiled code would hide its calls from the guard.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            try:
                while pending:
                    pending += self._add_some(batch, pending.pop(), norms)
            except BaseException:
                self._problem.guard.snapshot.restore()
                raise
        return norms

    def finish(self) -> ClippedSum:
        self._problem.guard.finish()
        return self._sum

    def _add_some(self, batch: Batch, rows: Tensor, norms: Tensor) -> list[Tensor]:
        """Add ``rows``, or return them in groups to try again."""
        shapes = (self._setting, batch.example_shapes)
        if shapes in self._refused or len(rows) == 1:
            self._loop(batch, rows, norms, None)
            return []
        most = self._physical_batch_size or self._fitting(shapes)
        if most is None and len(rows) > _FIRST_BATCH + 1:
            return [rows[_FIRST_BATCH:], rows[:_FIRST_BATCH]]
        if most is not None and len(rows) > most:
            return list(rows.tensor_split(math.ceil(len(rows) / most)))

        fast, refusal = Vectorised(self._problem, measure=most is None), None
        try:
            fast.run(batch.select(rows))
            self._verify(fast, batch.select(rows))
        except Diverged as branch:
            return [rows[branch.values == value] for value in branch.values.unique()]
        except UnsafeModel:
            raise
        except (Exception, Unsupported) as error:
            refusal = reason(error)
        if refusal is not None:
            if not fast.branched:  # Or else it is this branch's alone, and must not change others' route.
                self._refused.add(shapes)
            del fast
            self._loop(batch, rows, norms, refusal)
            return []
        with full_precision(self._sum.device):
            totals = self._sum.totals
            records = {
                name: merge(fast.uses.pop(name), totals[name].shape, totals[name].dtype)
                for name in list(fast.uses)
            }
            norms[rows] = self._sum.add_records(records, len(rows))
        if most is None:
            held = fast.allocated + sum(map(nbytes, records.values()))
            self._learnt.example_bytes[shapes] = held // len(rows) + 1
        return []

    def _verify(self, fast: Vectorised, batch: Batch) -> None:
        """Compare the routes whenever a pass calls a new set of functions, as a new branch does."""
        signature = (self._setting, frozenset(fast.calls))
        verdicts = self._learnt.verdicts.setdefault(signature, [])
        unsettled = set(verdicts) <= {Verdict.SAME_SO_FAR} and len(verdicts) < _MOST_COMPARISONS
        if unsettled and signature not in self._compared:
            try:
                verdicts.append(compare_routes(self._problem, batch))
            except Diverged:
                verdicts.append(Verdict.DIFFERENT)
            self._compared.add(signature)
        if Verdict.DIFFERENT in verdicts:
            raise Unsupported("vmap's gradients differ from ordinary ones on this model")

    def _fitting(self, shapes: Hashable) -> int | None:
        """The most examples to run at once, or None until their memory has been measured."""
        example_bytes = self._learnt.example_bytes.get(shapes)
        if example_bytes is None:
            return None
        device = self._sum.device
        if device.type == "cuda":
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            room = (torch.cuda.mem_get_info(device)[0] + cached) // 3
        else:
            # Small batches stay in cache, but each one costs a pass over all the weights.
            room = max(_CPU_BYTES, 8 * sum(p.nbytes for p in self._problem.model.parameters()))
        return max(room // example_bytes, 1)

    def _loop(self, batch: Batch, rows: Tensor, norms: Tensor, refusal: str | None) -> None:
        for row in rows.split(1):
            grads = example_gradient(self._problem, batch.select(row))
            with full_precision(self._sum.device):
                norms[row] = self._sum.add_example(grads)
        # Only now: had the loop failed too, the fault would be the model's. Sizes vary between batches.
        if refusal and (kind := re.sub(r"\d+", "", refusal)) not in self._learnt.warned:
            self._learnt.warned.add(kind)
            warnings.warn(
                f"{type(self._problem.model).__name__} is clipped in a loop over examples, which gives the "
                f"same result more slowly. Reason: {refusal}.",
                SlowPathWarning,
                stacklevel=2,
            )
