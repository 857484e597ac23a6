"""Cross-entropy as the plain kernel, which vmap would spell out in a dozen operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:
    from dpsgd.clipping.vectorised import Vectorised


def _each_sum(values: Tensor, size: int) -> Tensor:
    return values if values.shape == (size,) else values.reshape(size, -1).sum(1)


def _cross_entropy(
    run: Vectorised,
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **other: Any,
) -> Any:
    if not run.takes(input, target) or not input.dim() or any(value is not None for value in other.values()):
        return NotImplemented
    if weight is not None and (not run.is_shared(weight) or weight.requires_grad):
        return NotImplemented
    shape = input.shape[:1] + input.shape[2:] if input.dim() > 1 else ()
    if target.shape != shape or reduction not in ("none", "sum", "mean"):
        return NotImplemented

    def batched(logits: Tensor, labels: Tensor) -> Tensor:
        if not shape:
            logits, labels = logits[:, None], labels[:, None]
        labels = labels.flatten(0, 1)
        options: dict[str, Any] = dict(
            weight=weight, ignore_index=ignore_index, label_smoothing=label_smoothing
        )
        losses = F.cross_entropy(logits.flatten(0, 1), labels, reduction="none", **options)
        if reduction == "none":
            return losses.view(run.batch_size, *shape)
        sums = _each_sum(losses, run.batch_size)
        if reduction == "sum":
            return sums
        labels = labels.long()  # In uint8, -100 would compare equal to 156.
        counted = labels != ignore_index
        shares = counted if weight is None else weight[labels * counted] * counted
        return sums / _each_sum(shares, run.batch_size)

    return run.unbatched(batched, input, target)


RULES: dict[Callable[..., Any], Callable[..., Any]] = {F.cross_entropy: _cross_entropy}
