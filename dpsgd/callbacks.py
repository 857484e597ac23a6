"""Evaluation and logging between steps. What they write is private: keep it out of a release."""

from __future__ import annotations

import json
import math
import os
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from accountants import checks

if TYPE_CHECKING:
    from dpsgd.trainer import Trainer

__all__ = ["Callback", "Evaluate", "JsonLines", "TensorBoard"]

Metrics = Mapping[str, float]


class Callback:
    """Override any of these. They run on every rank; a plain function of the trainer is an ``after_step``."""

    def start(self, trainer: Trainer) -> None:
        """Before the first update that this process makes, once the plan is reserved."""

    def after_step(self, trainer: Trainer) -> Metrics | None:
        """May return numbers to log."""
        return None

    def log(self, trainer: Trainer, metrics: Metrics) -> None:
        """After every step, with all that the callbacks returned for it."""

    def state_dict(self) -> dict[str, Any]:
        """Kept in each checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class Evaluate(Callback):
    """Logs ``measure(model)``, a dict of numbers, every so many steps and at the end.

    It runs on rank 0, in evaluation mode, without gradients, and on the moving average if there is one.

    Privacy:
        Nothing here is noised or charged. Measure on public data, or keep the results private.
    """

    def __init__(self, measure: Callable[[nn.Module], Metrics], *, every: int) -> None:
        if not callable(measure):
            raise TypeError(f"measure is {measure!r:.80}; it must be a function of the model")
        self._measure, self._every = measure, checks.whole("every", every, least=1)

    def after_step(self, trainer: Trainer) -> Metrics | None:
        if trainer.rank or not _due(trainer, self._every):
            return None
        modes = [(module, module.training) for module in trainer.model.modules()]
        try:
            with trainer.averaged(), torch.no_grad():
                return self._measure(trainer.model.eval())
        finally:
            for module, mode in modes:
                module.training = mode


class _Logger(Callback):
    """Writes on rank 0: every so many steps, at the end, and whenever a callback has returned numbers."""

    def __init__(self, path: str | os.PathLike[str], every: int, *, is_folder: bool) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"path is {path!r}; it must be the name of a {'folder' if is_folder else 'file'}")
        self._path, self._every = Path(path).expanduser().resolve(), checks.whole("every", every, least=1)
        nearest = next(each for each in (self._path, *self._path.parents) if each.exists())
        if nearest.is_dir() != (is_folder or nearest != self._path):
            kind = "folder" if nearest.is_dir() else "file"
            raise ValueError(f"path is {path}, but {nearest} is a {kind}; give another")

    def log(self, trainer: Trainer, metrics: Metrics) -> None:
        if trainer.rank == 0 and (metrics or _due(trainer, self._every)):
            own = {"epoch": trainer.steps_taken * trainer.sample_rate, "epsilon": trainer.ledger.epsilon()}
            if (rate := trainer.optimizer.param_groups[0].get("lr")) is not None:
                own["learning_rate"] = float(rate)
            self._write(trainer.steps_taken, own | {k: v for k, v in metrics.items() if k not in own})

    def _write(self, step: int, values: Metrics) -> None:
        raise NotImplementedError


class JsonLines(_Logger):
    """Appends a line with ``step``, ``epoch``, ``epsilon``, ``learning_rate`` and any metrics.

    A value that is not finite is null. On a resume, the lines of the steps that were lost are dropped.
    """

    def __init__(self, path: str | os.PathLike[str], *, every: int = 100) -> None:
        super().__init__(path, every, is_folder=False)
        self._kept: dict[str, Any] | None = None

    def start(self, trainer: Trainer) -> None:
        kept, self._kept = self._kept, None
        if trainer.rank == 0:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                if kept and kept == self._mark(kept["size"]):  # Or else this is some other file.
                    file.truncate(kept["size"])

    def state_dict(self) -> dict[str, Any]:
        return self._kept or self._mark(None)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._kept = state

    def _mark(self, size: int | None) -> dict[str, Any]:
        content = self._path.read_bytes()[:size] if self._path.is_file() else b""
        return {"name": self._path.name, "size": len(content), "crc": zlib.crc32(content)}

    def _write(self, step: int, values: Metrics) -> None:
        finite = {key: value if math.isfinite(value) else None for key, value in values.items()}
        size = self._path.stat().st_size if self._path.exists() else 0
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"step": step, **finite} | {"step": step}) + "\n")
        except OSError:
            with suppress(OSError):  # A full disk takes half a line.
                os.truncate(self._path, size)
            raise


class TensorBoard(_Logger):
    """The same figures as scalars, in a folder. It needs the tensorboard package."""

    def __init__(self, path: str | os.PathLike[str], *, every: int = 100) -> None:
        super().__init__(path, every, is_folder=True)
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise ImportError("TensorBoard needs its package; pip install 'hushgrad[tensorboard]'") from None
        self._open, self._writer = SummaryWriter, None

    def start(self, trainer: Trainer) -> None:
        if trainer.rank == 0:
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._writer = self._open(str(self._path), purge_step=trainer.steps_taken + 1)  # type: ignore[assignment]

    def log(self, trainer: Trainer, metrics: Metrics) -> None:
        super().log(trainer, metrics)
        if self._writer is not None and trainer.steps_taken == trainer.steps:
            self._writer.close()

    def _write(self, step: int, values: Metrics) -> None:
        writer: Any = self._writer
        for key, value in values.items():
            writer.add_scalar(key, value, step)
        writer.flush()


class _Function(Callback):
    def __init__(self, function: Callable[[Trainer], Any]) -> None:
        self._function = function

    def after_step(self, trainer: Trainer) -> Metrics | None:
        result = self._function(trainer)
        return result if isinstance(result, Mapping) else None


def checked(callbacks: Iterable[Any]) -> list[Callback]:
    if not isinstance(callbacks, list | tuple):
        raise TypeError(f"callbacks is {callbacks!r:.80}; it must be a list")
    for i, each in enumerate(callbacks):
        if isinstance(each, type) or not (isinstance(each, Callback) or callable(each)):
            raise TypeError(f"callbacks[{i}] is {each!r:.80}; give a Callback, or a function of the trainer")
    return [each if isinstance(each, Callback) else _Function(each) for each in callbacks]


def run_after_step(callbacks: list[Callback], trainer: Trainer) -> None:
    metrics: dict[str, float] = {}
    for callback in callbacks:
        result = callback.after_step(trainer)
        try:
            metrics |= {str(key): float(value) for key, value in ({} if result is None else result).items()}
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise TypeError(
                f"{type(callback).__name__.lstrip('_')} returned {result!r:.120}; return a dict of numbers, "
                "such as {'accuracy': 0.9}"
            ) from None
    for callback in callbacks:
        callback.log(trainer, metrics)


def _due(trainer: Trainer, every: int) -> bool:
    return trainer.steps_taken % every == 0 or trainer.steps_taken == trainer.steps
