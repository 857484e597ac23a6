"""A call of the private module: the engine's forward pass now, and its backward pass with the loss's."""

import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dpsgd.clipping.deferred import Deferred
from dpsgd.nests import Skeleton
from dpsgd.opacus.arguments import Arguments, ExampleAxes, Split
from dpsgd.opacus.draws import Part
from dpsgd.opacus.optimizers import DPOptimizer
from dpsgd.opacus.outputs import Layout, layout_of, taken_apart

_Backward = Callable[[Sequence[Tensor | None]], None]


class _Bridge(torch.autograd.Function):
    """Where the user's graph ends. No gradient goes from it to a parameter or an input."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, outputs: list[Tensor], backward: _Backward) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.pending = [backward]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        if not ctx.pending:
            raise RuntimeError(
                "backward() was called twice on one forward pass, whose examples are already clipped; add "
                "the losses up and call it once, or call the model again"
            )
        ctx.pending.pop()(grads)
        return None, None, None


class Passes:
    """Calls ``function``, which is ``model`` or its ``forward``, for one optimizer."""

    def __init__(
        self,
        model: nn.Module,
        function: Callable[..., Any],
        optimizer: DPOptimizer,
        batch_first: bool,
        example_axes: Any,
    ) -> None:
        self._model, self._function, self.optimizer = model, function, optimizer
        self._axes, self._axis = ExampleAxes(model, batch_first, example_axes), 0 if batch_first else 1
        self._layouts: dict[Hashable, list[Layout]] = {}
        self._weights: dict[str, float] = {}
        self._inside = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._inside or not torch.is_grad_enabled():
            return self._function(*args, **kwargs)
        optimizer, arguments = self.optimizer, Arguments(args, kwargs, self._axes.names)
        optimizer.bypass = self._reason_to_bypass(arguments)
        if optimizer.bypass:
            return self._function(*args, **kwargs)
        part = optimizer.loader.yielded.source(leaf.tensor for leaf in arguments.leaves)
        split, self._inside = self._axes.split(arguments, part), True
        try:
            return self._forward(split, part)
        finally:
            self._inside = False

    def _reason_to_bypass(self, arguments: Arguments) -> str | None:
        """Such a call leaves ordinary gradients, on which the optimizer refuses to step."""
        for leaf in arguments.leaves:
            if leaf.tensor.requires_grad:
                return (
                    f"The model's argument {leaf.path} requires a gradient, which would not be clipped; "
                    "detach it, or move what makes it into the model"
                )
        if not (self._model.training or self.optimizer.waiting):
            return "The model is in evaluation mode, with no new batch; call model.train()"
        return None

    def _forward(self, split: Split, part: Part | None) -> Any:
        parameters, total = self.optimizer.begin()
        loader, batch = self.optimizer.loader, split.batch()
        deferred = Deferred(
            self._model,
            lambda examples: taken_apart(split.call(self._function, examples)),
            parameters,
            total,
            loader.streams.fresh(loader.ranks.rank),
        )
        if split.size:
            skeleton, outputs, live = deferred.forward(batch)
            example = tuple(tensor[:1] for tensor in batch.tensors)
        else:  # Few models take an empty batch, so shapes come from a made-up example.
            example = tuple(t.new_ones(1, *(max(n, 1) for n in t.shape[1:])) for t in batch.tensors)
            skeleton, found = deferred.plainly(tuple(t.clone() for t in example))
            outputs, live = [y.new_empty(0, *y.shape) for y in found], [y.is_floating_point() for y in found]
        layouts = self._layouts_of(skeleton, outputs, deferred, example)
        places = [i for i, differentiable in enumerate(live) if differentiable]

        def backward(found: Sequence[Tensor | None], count: int = len(outputs)) -> None:
            grads = [dict(zip(places, found, strict=True)).get(i) for i in range(count)]
            scale = split.size if self.optimizer.loss_reduction == "mean" else 1
            with self.optimizer.adding(part, split.size, parameters) as total:
                if split.size and not (part and part.made_up):
                    for path, layout, grad in zip(skeleton.paths, layouts, grads, strict=True):
                        if layout.reduction and grad is not None:
                            self._check_shared(path, grad[0] * scale)
                    deferred.backward(grads, scale, total)

        if places:
            anchor = torch.zeros((), requires_grad=True)
            bridged = _Bridge.apply(anchor, [outputs[i] for i in places], backward)  # type: ignore[no-untyped-call]
            for i, output in zip(places, bridged, strict=True):
                outputs[i] = output
        return skeleton.fill([layout.joined(y) for layout, y in zip(layouts, outputs, strict=True)])

    def _layouts_of(
        self, skeleton: Skeleton, outputs: list[Tensor], deferred: Deferred, example: tuple[Tensor, ...]
    ) -> list[Layout]:
        key = *skeleton.paths, *(tuple(n == 1 for n in y.shape[1:]) for y in outputs)
        if key in self._layouts:
            return self._layouts[key]
        (paths, ones), (_, twos) = (
            deferred.plainly(tuple(torch.cat([t] * n) for t in example)) for n in (1, 2)
        )
        if not len(outputs) == len(ones) == len(twos):
            raise ValueError(
                "the model returns other outputs with dropout off or for two examples; return one kind"
            )
        find = partial(layout_of, axis=self._axis, reduction=self.optimizer.loss_reduction)
        layouts = list(map(find, paths.paths, ones, twos))
        if not outputs or len(outputs[0]):  # A made-up example's values say little.
            self._layouts[key] = layouts
        return layouts

    def _check_shared(self, path: str, grad: Tensor) -> None:
        """Every example gets the one gradient of an output that has no example axis."""
        if grad.numel() > 1:
            raise ValueError(
                f"the loss uses the model's {path}, which has no example axis, so its gradient belongs to no "
                "one example; use it inside forward()"
            )
        weight = float(grad)
        rough = 4 * torch.finfo(grad.dtype).eps
        if not math.isclose(weight, self._weights.setdefault(path, weight), rel_tol=rough):
            warnings.warn(
                f"the model's {path} is one number for the batch, and its weight in each example's loss has "
                "changed. If that depends on the batch or its size, epsilon does not hold; scale it only by "
                "a constant or a fixed schedule, and see that loss_reduction is how the model reduces it",
                stacklevel=1,
            )
