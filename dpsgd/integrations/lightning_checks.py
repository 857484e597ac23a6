"""The settings of Lightning that a private run cannot honour."""

import inspect
import warnings
from typing import Any

_PACKAGES = ("lightning.", "pytorch_lightning.")
_CALLBACKS = {
    "BatchSizeFinder": "would change the plan; leave it out, since a step splits its batch to fit in memory",
    "LearningRateFinder": "reads the training loss, which is private; run it on public data",
    "GradientAccumulationScheduler": "would change the plan's batch; give a fixed accumulate_grad_batches",
    "ThroughputMonitor": "measures the batches, which are private; leave it out",
    "SpikeDetection": "reads the training loss, which is private; leave it out",
}


def check_fit(trainer: Any, module: Any, *, shared_ledger: bool) -> None:
    strategy = trainer.strategy
    spawns = "_MultiProcessingLauncher" in _names(strategy.launcher)
    known = type(strategy).__name__ in ("SingleDeviceStrategy", "DDPStrategy")
    refusals = {
        "automatic_optimization is False, so training_step would update on a gradient that was not clipped; "
        "return the loss from it, or use dpsgd.Trainer": not module.automatic_optimization,
        "training_step takes dataloader_iter, but batches are secret Poisson samples; take batch": (
            "dataloader_iter" in inspect.signature(module.training_step).parameters
        ),
        "the module has its own backward, which a private step replaces; put the change in the loss": (
            _overrides(module, "backward")
        ),
        f"precision is {trainer.precision!r}, whose loss scaler skips a step when one example overflows; use "
        "'bf16-mixed'": getattr(trainer.precision_plugin, "scaler", None) is not None,
        f"strategy is a {type(strategy).__name__}, which takes over the gradients; use 'ddp'": not known,
        "strategy spawns its processes, whose ledger would be lost with them; use 'ddp'": spawns,
        "strategy has a communication hook, but the ranks add up their noised sums themselves; use 'ddp'": (
            getattr(strategy, "_ddp_comm_hook", None) is not None
        ),
        f"overfit_batches is {trainer.overfit_batches}, which validates on training batches without noise; "
        "debug on public data": trainer.overfit_batches,
        f"reload_dataloaders_every_n_epochs is {trainer.reload_dataloaders_every_n_epochs}, but a plan is "
        "for one data set; call fit for each, on one ledger": trainer.reload_dataloaders_every_n_epochs,
        "fast_dev_run is on, and would spend a whole run's budget from the ledger file; try it on public "
        "data, with no ledger": trainer.fast_dev_run and shared_ledger,
    }
    for problem, found in refusals.items():
        if found:
            raise ValueError(problem)
    for callback in trainer.callbacks:
        if "StochasticWeightAveraging" in _names(callback) and callback.pl_module_contains_batch_norm(module):
            raise ValueError(
                "callbacks has a StochasticWeightAveraging, which would learn BatchNorm's statistics from "
                "the data; use WeightAveraging"
            )
        for name in _CALLBACKS.keys() & _names(callback):
            raise ValueError(f"callbacks has a {name}, which {_CALLBACKS[name]}")


def warn_of_batch_hooks(trainer: Any, module: Any, ours: object) -> None:
    for holder in (module, *trainer.callbacks):
        for name in ("on_train_batch_start", "on_train_batch_end", "on_before_backward"):
            if holder is not ours and _overrides(holder, name):
                warnings.warn(
                    f"{type(holder).__name__}.{name} is given a blank batch and a loss of zero, since the "
                    "real ones are private; to change an example, use on_after_batch_transfer",
                    stacklevel=1,
                )


def _names(value: object) -> set[str]:
    return {kind.__name__ for kind in type(value).__mro__}


def _overrides(holder: object, name: str) -> bool:
    return not str(getattr(getattr(holder, name), "__module__", "")).startswith(_PACKAGES)
