"""Checks of the objects that a trainer is given."""

import inspect

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from accountants import Ledger, checks
from accountants.ledger import check_ledger


def check_optimizer(optimizer: object) -> None:
    """Refuse anything but an optimizer that can step on a dense gradient alone."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer is a {type(optimizer).__name__}; it must be a torch.optim.Optimizer")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    needs_closure = closure is not None and closure.default is inspect.Parameter.empty
    if needs_closure or isinstance(optimizer, torch.optim.SparseAdam):
        raise TypeError(
            f"optimizer is {type(optimizer).__name__}, which needs more than a dense gradient; "
            "use one such as SGD or Adam"
        )


def check_delta(delta: float | None, ledger: Ledger | None) -> float:
    """Check both arguments, and return the run's delta, which is the ledger's unless another is given."""
    if ledger is not None:
        check_ledger(ledger)
        if delta is None:
            delta = ledger.delta
    return checks.positive_delta(delta)


def check_interval(checkpoint: object, every: object) -> int | None:
    """Return the number of steps between checkpoints, or None if it is not given."""
    if every is None:
        return None
    if checkpoint is None:
        raise ValueError(f"checkpoint_every is {every!r}, but checkpoint is None; give it a folder")
    return checks.whole("checkpoint_every", every, least=1)


def check_scheduler(scheduler: object) -> None:
    """Refuse a scheduler that cannot be stepped without arguments. None is allowed."""
    if isinstance(scheduler, ReduceLROnPlateau):
        raise TypeError(
            "scheduler is ReduceLROnPlateau, which needs a metric; leave it out, and step it yourself "
            "between calls to trainer.step() with a metric from public data"
        )
    if scheduler is not None and not callable(getattr(scheduler, "step", None)):
        raise TypeError(f"scheduler is a {type(scheduler).__name__}; it must have a step() method")


def check_parameters(model: nn.Module, parameters: dict[str, Tensor]) -> None:
    """Refuse trained ``parameters`` of which none is the model's."""
    trained = {id(parameter) for parameter in parameters.values()}
    if not any(id(parameter) in trained for parameter in model.parameters()):
        raise ValueError("optimizer holds no trainable parameter of model; build it from model.parameters()")
