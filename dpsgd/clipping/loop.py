"""The slow route, and the reference for the fast one: ordinary autograd on one example."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_leaves

from dpsgd.batches import Batch
from dpsgd.clipping.forward import Forward, Problem
from dpsgd.clipping.graph import nodes
from dpsgd.global_rngs import seeded_python_rngs


class _Plain(Forward):
    """Notes the tensors used while no graph is built, which is how a reentrant checkpoint first runs."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.hidden: dict[int, Tensor] = {}

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled():
            tensors = (t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor))
            self.hidden.update((id(t), t) for t in tensors if t.requires_grad and t.is_leaf)
        return func(*args, **kwargs)


def example_gradient(problem: Problem, example: Batch) -> dict[str, Tensor]:
    """The gradient of a batch of one, for the parameters that it reaches."""
    forward, parameters = _Plain(problem), list(problem.parameters.values())
    loss = forward.loss(example.nest(example.example(t[0] for t in example.load())))
    if not loss.requires_grad:
        return {}
    graph = list(nodes(loss))
    with seeded_python_rngs(problem.python_key):  # A checkpoint runs the model's code again.
        # A custom function may differentiate by itself, and autograd.grad would miss the parameters inside.
        if any(isinstance(node, BackwardCFunction) for node in graph):
            leaves = [node.variable for node in graph if type(node).__name__ == "AccumulateGrad"]
            grads = _by_backward(
                loss, parameters, [*leaves, *forward.hidden.values(), *problem.model.parameters()]
            )
        else:
            grads = list(torch.autograd.grad(loss, parameters, allow_unused=True))
    problem.guard.after_forward()
    return {name: g.to_dense() for name, g in zip(problem.parameters, grads, strict=True) if g is not None}


def _by_backward(loss: Tensor, parameters: list[Tensor], others: list[Tensor]) -> list[Tensor | None]:
    """The gradients by ``backward()``. No ``.grad`` keeps an unclipped one, and no hook is told of it."""
    with ExitStack() as stack:
        for leaf in {id(leaf): leaf for leaf in (*parameters, *others)}.values():
            stack.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
            if hooks := leaf._post_accumulate_grad_hooks:
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
        loss.backward()
        return [parameter.grad for parameter in parameters]
