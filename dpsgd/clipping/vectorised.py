"""The fast route: the forward pass under vmap, then one ordinary backward pass.

Each example is a batch of one under vmap, so no operation can mix examples. Wherever a parameter is used,
a rule records the use, or else a stride-0 ``(B, ...)`` leaf stands in for the parameter and receives the
per-example gradients.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack as _outside_vmap
from torch.autograd.graph import disable_saved_tensors_hooks

from dpsgd.batches import Batch
from dpsgd.clipping.corrections import CORRECTIONS
from dpsgd.clipping.forward import Forward, Problem
from dpsgd.clipping.provenance import Provenance
from dpsgd.clipping.records import Dense, Use
from dpsgd.clipping.rules import RULES, Unsupported
from dpsgd.clipping.snapshot import storage_of, unwrap

# These carry no gradient, so they may see the real parameter.
_NO_GRADIENT = frozenset(
    [Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.detach, Tensor.is_floating_point]
    + [getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "is_cuda", "data")]
)
_REQUIRES_GRAD, _GRAD_FN = (getattr(Tensor, name).__get__ for name in ("requires_grad", "grad_fn"))
_TO_PYTHON = frozenset([Tensor.__bool__, Tensor.item, Tensor.__int__, Tensor.__index__])
_DIFFERENTIATES = frozenset([torch.autograd.grad, torch.autograd.backward, Tensor.backward])

_warn_of_vmap_fallbacks = _functorch._set_vmap_fallback_warning_enabled  # type: ignore[attr-defined]


class Diverged(BaseException):
    """Examples take different Python branches. Not an Exception, so that a model cannot swallow it."""

    def __init__(self, values: Tensor) -> None:
        self.values = values


class _Tap(torch.autograd.Function):
    """Hands the gradient of ``y`` to ``record``. A tensor hook would be lost after an in-place ReLU."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, anchor: Tensor, x: Tensor, record: Any) -> Tensor:
        ctx.record = record
        ctx.save_for_backward(x)  # So that autograd notices if x is overwritten.
        ctx.mark_dirty(y)  # Returns y itself, which the model may then change in place.
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        ctx.record(*ctx.saved_tensors, grad)
        return grad, None, None, None


class Vectorised(Forward):
    """One pass over one physical batch. Raises :class:`Diverged`, or whatever vmap refuses with."""

    def __init__(self, problem: Problem, *, measure: bool = False) -> None:
        super().__init__(problem)
        self.uses: dict[str, list[Use]] = defaultdict(list)
        self.calls: set[Hashable] = set()
        self.dtypes = {parameter.dtype for parameter in problem.parameters.values()}
        self._allocated: dict[int, int] | None = {} if measure else None
        # By identity, since a loss may hold a parameter outside the module tree.
        self._names = {id(parameter): name for name, parameter in problem.parameters.items()}
        self._leaves: dict[str, Tensor] = {}
        self._stand_ins: dict[str, Tensor] = {}
        # Every tap depends on the anchor, so asking for its gradient runs them all.
        self._anchor = torch.zeros((), requires_grad=True)
        self._provenance = Provenance(self.generators)
        self.branched = False

    @property
    def allocated(self) -> int:
        """Roughly the bytes that the forward pass held, if it was asked to measure them."""
        return sum((self._allocated or {}).values())

    def run(self, batch: Batch, *, randomness: str = "different") -> None:
        """Fill :attr:`uses`."""
        self.batch_size = len(batch)
        for name, parameter in self.problem.parameters.items():
            if parameter._backward_hooks:
                raise Unsupported(f"{name} has a gradient hook")

        def one(*tensors: Tensor) -> Tensor:
            self._level = _functorch.maybe_get_level(tensors[0])
            example = [t[None] for t in tensors]
            self._provenance.mark(t for t in example if not t.is_floating_point())
            return self.loss(batch.nest(example))

        with ExitStack() as stack:
            # A checkpoint would recompute after vmap has ended.
            stack.enter_context(disable_saved_tensors_hooks("the model uses activation checkpointing"))
            # That warning asks for a bug report to PyTorch, about a vmap that the user never called.
            _warn_of_vmap_fallbacks(False)
            stack.callback(_warn_of_vmap_fallbacks, True)
            losses = torch.vmap(one, randomness=randomness)(*batch.load())
        if not losses.requires_grad:
            return
        parameters = self.problem.parameters
        wanted = [self._anchor, *self._leaves.values(), *parameters.values()]
        grads = iter(torch.autograd.grad(losses, wanted, torch.ones_like(losses), allow_unused=True)[1:])
        for name, grad in zip(self._leaves, grads, strict=False):
            if grad is not None:
                self.uses[name].append(Dense.of(grad.to_dense()))
        for name, grad in zip(parameters, grads, strict=True):
            if grad is not None:
                raise Unsupported(f"{name} is used where it cannot be intercepted, such as in TorchScript")

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in _NO_GRADIENT:
            return func(*args, **kwargs)
        # vmap's tensors deny being in the graph, and a model would then skip its gradient hooks.
        if func == _REQUIRES_GRAD:
            return unwrap(args[0]).requires_grad
        if func == _GRAD_FN and unwrap(args[0]).grad_fn is not None:
            raise Unsupported("the model has a gradient hook or reads grad_fn")
        if func in _DIFFERENTIATES or _functorch.maybe_current_level() != self._level:
            raise Unsupported("the loss takes derivatives or uses torch.func itself")
        self.calls.add(func)
        if func in _TO_PYTHON and _functorch.is_batchedtensor(args[0]):
            return func(self._common_value(args[0]))
        states = self._provenance.before(args, kwargs)
        rule = RULES.get(func) or CORRECTIONS.get(func)
        result = NotImplemented if rule is None else rule(self, *args, **kwargs)
        if result is NotImplemented:
            result = func(*self.swap(args), **{key: self.swap(value) for key, value in kwargs.items()})
        self._provenance.after(states, result)
        if self._allocated is not None:
            for part in result if isinstance(result, tuple) else [result]:
                storage = storage_of(part) if isinstance(part, Tensor) else None
                if storage is not None and not self.problem.guard.snapshot.owner(part):
                    self._allocated[storage.data_ptr()] = storage.nbytes()
        return result

    # What rules are built from.

    def name_of(self, value: Any) -> str | None:
        """The name of ``value`` if it is a trained parameter whose gradient is being recorded."""
        return self._names.get(id(value)) if torch.is_grad_enabled() else None

    def swap(self, value: Any) -> Any:
        """``value``, with each trained parameter in it replaced by its stand-in."""
        if type(value) in (list, tuple):
            return type(value)(map(self.swap, value))
        name = self.name_of(value)
        if name is None:
            return value
        if name not in self._stand_ins:
            with _outside_vmap():
                self._leaves[name] = value.detach().expand(self.batch_size, *value.shape).requires_grad_()
            self._stand_ins[name] = _functorch._add_batch_dim(self._leaves[name], 0, self._level)
        return self._stand_ins[name]

    def unbatched(self, run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """``run`` on all the examples' ``x`` at once. It must not mix them."""
        x = self._unwrapped(self.swap(x))
        with _outside_vmap():
            y = run(x)
        return _functorch._add_batch_dim(y, 0, self._level)

    def tap(self, y: Tensor, x: Tensor, record: Callable[[Tensor, Tensor], None]) -> Tensor:
        """``y``, which will call ``record(x, gradient of y)`` in the backward pass."""
        self.dtypes.add(y.dtype)
        return _Tap.apply(y, self._anchor, x.detach(), record)  # type: ignore[no-untyped-call]

    def _unwrapped(self, x: Tensor) -> Tensor:
        """``x`` for every example: (B, *x.shape)."""
        return _functorch._remove_batch_dim(x, self._level, self.batch_size, 0)

    def _common_value(self, x: Tensor) -> Tensor:
        if not self._provenance.is_fixed(x):  # Decided before looking at the value.
            raise Unsupported("the model branches on a tensor that may be random")
        if x.is_floating_point() or x.numel() != 1:
            raise Unsupported("the model turns a tensor into a Python number")
        self.branched = True
        values = self._unwrapped(x).reshape(-1).cpu()
        if not (values == values[0]).all():
            raise Diverged(values)
        return values[0]
