"""The slow route, and the reference for the fast one: ordinary autograd on one example."""

import torch
from torch import Tensor

from dpsgd.batches import Batch
from dpsgd.clipping.forward import Forward, Problem
from dpsgd.errors import UnsafeModel


def example_gradient(problem: Problem, example: Batch) -> dict[str, Tensor]:
    """The gradient of a batch of one, for the parameters that it reaches."""
    loss = Forward(problem).loss(example.nest(example.load()))
    if not loss.requires_grad:
        return {}
    _refuse_reentrant_checkpoints(loss)
    # Not backward(), which would leave an unclipped gradient in .grad for hooks to act on.
    grads = torch.autograd.grad(loss, list(problem.parameters.values()), allow_unused=True)
    return {name: g.to_dense() for name, g in zip(problem.parameters, grads, strict=True) if g is not None}


def _refuse_reentrant_checkpoints(loss: Tensor) -> None:
    """autograd.grad cannot see the parameters inside one, and may silently give them no gradient."""
    seen, pending = set(), [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        if type(node).__name__ == "CheckpointFunctionBackward":
            raise UnsafeModel("The model uses reentrant activation checkpointing. Pass use_reentrant=False.")
        seen.add(node)
        pending.extend(parent for parent, _ in node.next_functions)
