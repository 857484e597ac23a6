"""Joining the outputs of batches of one into what the model would have returned for the whole batch."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpsgd.nests import PLAIN, Skeleton, mapped


def taken_apart(output: Any) -> tuple[Skeleton, list[Tensor]]:
    skeleton, tensors = Skeleton.of(output, "output")
    if all(isinstance(value, PLAIN) for value in skeleton.others.values()):
        return skeleton, tensors
    return Skeleton.of(mapped(output, _without_cache, "output"), "output")


def _without_cache(path: str, leaf: Any) -> Any:
    """A Hugging Face cache serves only generation, and holds one example's tensors."""
    if isinstance(leaf, (Tensor, *PLAIN)):
        return leaf
    if any(kind.__name__.endswith("Cache") for kind in type(leaf).__mro__):
        return None
    raise TypeError(
        f"the model's {path} is a {type(leaf).__name__}, which cannot be joined into a batch; return its "
        "tensors, and make it outside the model"
    )


class Layout(NamedTuple):
    """Where the examples go in one output."""

    position: int = 0
    merged: int | None = None  # The first of two axes that then become one.
    reduction: str | None = None  # For an output with no example axis, such as a loss.

    def joined(self, stacked: Tensor) -> Tensor:
        if self.reduction is None:
            moved = stacked.movedim(0, self.position) if self.position else stacked
            whole = moved if self.merged is None else moved.flatten(self.merged, self.merged + 1)
            return whole.contiguous() if self.position else whole
        if self.reduction == "sum" or not len(stacked):
            return stacked.sum(0)
        return stacked.mean(0) if stacked.is_floating_point() else stacked[0]


def layout_of(path: str, one: Tensor, two: Tensor, axis: int, reduction: str) -> Layout:
    """From an output for one example, and for a batch that holds it twice.

    ``axis`` and ``reduction`` are what the user declared, and decide where the values cannot.
    """
    stacked = torch.stack([one, one])
    fitting = [
        each for each in _layouts(one.dim(), axis, reduction) if each.joined(stacked).shape == two.shape
    ]
    if not fitting:
        raise ValueError(
            f"the model's {path} has shape {tuple(one.shape)} for one example and {tuple(two.shape)} for "
            "two, so it mixes examples, which cannot then be clipped apart; return a result for each one"
        )
    expected = two.double().nan_to_num(0, 0, 0)
    errors = [
        float((each.joined(stacked).double().nan_to_num(0, 0, 0) - expected).norm()) for each in fitting
    ]
    close = 0.02 * float((expected - expected.mean() * (expected.numel() > 1)).norm())
    return next((each for each, error in zip(fitting, errors, strict=True) if error <= close), fitting[0])


def _layouts(rank: int, axis: int, reduction: str) -> Iterator[Layout]:
    """The likeliest first."""
    for merged in sorted(range(rank), key=lambda i: i != axis):
        # Each example's block in turn, as in (B * T, V); or each token's examples in turn, as in (T * B, V).
        yield from (Layout(merged + later, merged) for later in ((1, 0) if axis else (0, 1)))
    yield from map(Layout, sorted(range(rank + 1), key=lambda i: i != axis))  # After a squeeze().
    yield from (Layout(reduction=each) for each in (reduction, "mean", "sum"))
