"""Schedules for the noise multiplier and the clipping bound. A step is charged for the noise that it had."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from accountants import checks
from dpsgd.opacus.optimizers import DPOptimizer


class _Scheduler:
    _setting: ClassVar[str]

    def __init__(self, optimizer: DPOptimizer, *, last_epoch: int = -1) -> None:
        if not isinstance(optimizer, DPOptimizer):
            raise ValueError(
                f"optimizer is a {type(optimizer).__name__}; give the one that make_private returned"
            )
        self.optimizer, self.last_epoch = optimizer, last_epoch
        setattr(self, f"base_{self._setting}", getattr(optimizer, self._setting))
        self.step()

    def step(self) -> None:
        self.last_epoch += 1
        setattr(self.optimizer, self._setting, getattr(self, f"get_{self._setting}")())

    def state_dict(self) -> dict[str, Any]:
        """With the present value, so that a resumed schedule goes on from it, and without functions."""
        kept = {key: value for key, value in vars(self).items() if key != "optimizer" and not callable(value)}
        return kept | {"value": getattr(self.optimizer, self._setting)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        vars(self).update({key: value for key, value in state_dict.items() if key != "value"})
        if "value" in state_dict:
            setattr(self.optimizer, self._setting, state_dict["value"])

    def _decayed(self, gamma: float, every: int) -> float:
        due = self.last_epoch != 0 and self.last_epoch % every == 0
        return getattr(self.optimizer, self._setting) * (gamma if due else 1)


class _NoiseScheduler(_Scheduler):
    """A subclass gives ``get_noise_multiplier``."""

    _setting = "noise_multiplier"
    base_noise_multiplier: float


class _GradClipScheduler(_Scheduler):
    """A subclass gives ``get_max_grad_norm``."""

    _setting = "max_grad_norm"
    base_max_grad_norm: float


class _Decay(_Scheduler):
    def __init__(self, optimizer: DPOptimizer, *, step_size: int, gamma: float, last_epoch: int = -1) -> None:
        self.step_size = checks.whole("step_size", step_size, least=1)
        self.gamma = checks.positive("gamma", gamma)
        super().__init__(optimizer, last_epoch=last_epoch)


class StepNoise(_Decay, _NoiseScheduler):
    """Multiplies the noise by ``gamma`` at every ``step_size``-th call of ``step``."""

    def get_noise_multiplier(self) -> float:
        return self._decayed(self.gamma, self.step_size)


class StepGradClip(_Decay, _GradClipScheduler):
    """Multiplies the bound by ``gamma`` at every ``step_size``-th call of ``step``."""

    def get_max_grad_norm(self) -> float:
        return self._decayed(self.gamma, self.step_size)


class ExponentialNoise(StepNoise):
    def __init__(self, optimizer: DPOptimizer, *, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, step_size=1, gamma=gamma, last_epoch=last_epoch)


class ExponentialGradClip(StepGradClip):
    def __init__(self, optimizer: DPOptimizer, *, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, step_size=1, gamma=gamma, last_epoch=last_epoch)


class LambdaNoise(_NoiseScheduler):
    """The first noise multiplier, times ``noise_lambda`` of the number of calls of ``step``."""

    def __init__(
        self, optimizer: DPOptimizer, *, noise_lambda: Callable[[int], float], last_epoch: int = -1
    ) -> None:
        self.noise_lambda = noise_lambda
        super().__init__(optimizer, last_epoch=last_epoch)

    def get_noise_multiplier(self) -> float:
        return self.base_noise_multiplier * self.noise_lambda(self.last_epoch)


class LambdaGradClip(_GradClipScheduler):
    """The first bound, times ``scheduler_function`` of the number of calls of ``step``."""

    def __init__(
        self, optimizer: DPOptimizer, *, scheduler_function: Callable[[int], float], last_epoch: int = -1
    ) -> None:
        self.scheduler_function = scheduler_function
        super().__init__(optimizer, last_epoch=last_epoch)

    def get_max_grad_norm(self) -> float:
        return self.base_max_grad_norm * self.scheduler_function(self.last_epoch)
