"""Keeping what ``training_step`` sees out of Lightning's logs and metrics."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from dpsgd.clipping.graph import nodes
from dpsgd.clipping.snapshot import unwrap
from dpsgd.errors import UnsafeModel

_ABSENT = object()


class Muting:
    """Privacy: a logged value or a metric's state would reach the logs, a scheduler and the checkpoints."""

    def __init__(self) -> None:
        self._dropped: set[str] = set()
        self._warned: set[str] = set()
        # What every metric gives. It has a gradient so that a loss that uses it can be told.
        self._unknown = torch.full((), torch.nan, device="cpu", requires_grad=True)
        self._given = False

    @contextmanager
    def of(self, model: nn.Module) -> Iterator[None]:
        saved = []
        for path, module in model.named_modules():
            for name, function in self._stand_ins(path, module).items():
                saved.append((vars(module), name, vars(module).get(name, _ABSENT)))
                vars(module)[name] = function
        try:
            yield
        finally:
            for attributes, name, old in saved:
                attributes.pop(name) if old is _ABSENT else attributes.update({name: old})
        if new := sorted(self._dropped - self._warned):
            self._warned |= self._dropped
            warnings.warn(
                f"training_step's {', '.join(new)} would reveal the training data, and will not be recorded; "
                "log and monitor validation metrics instead",
                stacklevel=1,
            )

    def checked(self, loss: Any) -> Any:
        given, self._given = self._given, False
        if given and isinstance(loss, Tensor):
            with torch._C.DisableTorchFunction():
                leaves = [getattr(node, "variable", None) for node in nodes(unwrap(loss).grad_fn)]
            if any(each is self._unknown for each in (loss, *leaves)):
                raise UnsafeModel(
                    "the loss uses a torchmetrics Metric, which stores the data that it sees. Use its form "
                    "in torchmetrics.functional."
                )
        return loss

    def _stand_ins(self, path: str, module: nn.Module) -> dict[str, Any]:
        if isinstance(module, Metric):
            return dict.fromkeys(("forward", "update", "compute", "reset"), partial(self._metric, path))
        if isinstance(module, MetricCollection):  # It would take its metrics, all unchanged, to be alike.
            return {"update": partial(self._metric, path)}
        if hasattr(type(module), "log_dict"):
            return {"log": self._log, "log_dict": self._log_dict}
        return {}

    def _metric(self, path: str, *args: Any, **kwargs: Any) -> Tensor:
        self._dropped.add(f"metric {path}")
        self._given = True
        return self._unknown

    def _log(self, name: str, *args: Any, **kwargs: Any) -> None:
        self._dropped.add(repr(name))

    def _log_dict(self, dictionary: Any, *args: Any, **kwargs: Any) -> None:
        self._dropped.update(map(repr, dictionary.keys()))
