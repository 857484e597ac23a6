"""The criterion that ghost mode returns."""

from typing import Any

from torch import Tensor, nn


class DPLossFastGradientClipping:
    """``criterion`` with no reduction, and then reduced over the batch to an ordinary tensor.

    Privacy:
        Class weights and ignored tokens are never counted over the batch, where they would couple examples.
        A criterion of the user's own must keep the examples apart itself.
    """

    def __init__(self, module: Any, optimizer: Any, criterion: Any, loss_reduction: str = "mean") -> None:
        self.module, self.optimizer = module, optimizer
        self.criterion, self.loss_reduction = criterion, loss_reduction
        if not hasattr(criterion, "reduction"):
            criterion.reduction = loss_reduction
        check_reduction(criterion, loss_reduction)

    def __call__(self, *args: Any, shape: tuple[int, ...] | None = None, **kwargs: Any) -> Tensor:
        """``shape`` is (examples, tokens, ...), for logits that were flattened."""
        reduction, self.criterion.reduction = self.criterion.reduction, "none"
        try:
            losses: Tensor = self.criterion(*args, **kwargs)
        finally:
            self.criterion.reduction = reduction
        if not losses.dim():
            raise ValueError(
                "criterion gave one number with reduction='none'; it must give each example's loss"
            )
        outputs = kwargs.get("input", args[0] if args else None)
        if isinstance(outputs, Tensor) and losses.numel() > outputs.numel():
            raise ValueError(
                f"criterion gave losses of {tuple(losses.shape)} for outputs of {tuple(outputs.shape)}, "
                "so it paired each output with other examples' targets; give them one shape"
            )
        if self.loss_reduction == "sum" or not losses.numel():
            return losses.sum()
        target = kwargs.get("target", args[1] if len(args) > 1 else None)
        if losses.dim() > 1 and not getattr(self.module, "batch_first", True):
            target = target.transpose(0, 1) if target is not None and target.shape == losses.shape else None
            losses = losses.transpose(0, 1)
        examples, expected = len(losses) if shape is None else shape[0], self.optimizer.examples
        if losses.requires_grad and expected not in (None, examples):
            raise ValueError(
                f"criterion gave {examples} losses for {expected} examples, so their mean would depend on "
                "the batch; for flattened logits pass it shape=logits.shape, with the examples first"
            )
        ignored = getattr(self.criterion, "ignore_index", None)
        if ignored is None or target is None or target.shape != losses.shape:
            return losses.mean()
        counts = (target.long() != ignored).reshape(examples, -1).sum(1).clamp(min=1)
        return (losses.reshape(examples, -1).sum(1) / counts).mean()


def check_reduction(criterion: Any, loss_reduction: str) -> None:
    if (own := getattr(criterion, "reduction", loss_reduction)) != loss_reduction:
        raise ValueError(
            f"criterion has reduction={own!r}, but loss_reduction is {loss_reduction!r}; match them"
        )


def check_independent(criterion: Any, loss_reduction: str) -> None:
    """For a criterion that the loop will call as it is."""
    if getattr(criterion, "reduction", None) in ("mean", "sum"):
        check_reduction(criterion, loss_reduction)
    weighted = isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss) and criterion.weight is not None
    if weighted and criterion.reduction == "mean":
        raise ValueError(
            "criterion has class weights, whose sum over the batch divides every example's loss; use "
            "grad_sample_mode='ghost' and the criterion that it returns, or reduction='none' and .mean()"
        )
