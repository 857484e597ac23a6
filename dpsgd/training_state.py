"""What training changes, apart from the ledger: its update, and its state for checkpoints and ranks."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dpsgd import serialisation
from dpsgd.averaging import Average
from dpsgd.callbacks import Callback
from dpsgd.sharded_modules import is_sharded, reshard, sharded_modules
from dpsgd.torch_internals import copy_module_versions, foreach_copy_


class TrainingState:
    """The objects that a step changes. It updates them together, and saves and loads them together.

    Args:
        model: The model.
        optimizer: Its optimizer, which may hold parameters from outside the model too.
        scheduler: A learning rate scheduler, or None. One can be given later, with :meth:`assign_scheduler`.
        average: The moving average of the weights, if one is kept.
        callbacks: The callbacks, whose state is saved with the rest.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        scheduler: Any,
        average: Average | None,
        callbacks: list[Callback],
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.average = average
        self.callbacks = callbacks
        self.is_sharded = bool(sharded_modules(model))
        # The loaded state of a scheduler that has yet to be assigned.
        self._pending_scheduler: dict[str, Any] | None = None

    def optimizer_parameters(self) -> dict[str, Tensor]:
        """Return the optimizer's parameters, by their names in the model if they have them."""
        if self.is_sharded:
            reshard(self.model)
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        by_id = {}
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                by_id[id(parameter)] = parameter
        by_name = {}
        for position, (key, parameter) in enumerate(by_id.items()):
            by_name[names.get(key, f"optimizer[{position}]")] = parameter
        return by_name

    def trainable_parameters(self) -> dict[str, Tensor]:
        """Return those of the optimizer's parameters that require a gradient."""
        return {
            name: parameter
            for name, parameter in self.optimizer_parameters().items()
            if parameter.requires_grad
        }

    def drop_gradients(self) -> None:
        """Clear the gradient of every parameter that the optimizer holds."""
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def update(self, parameters: dict[str, Tensor], means: list[Tensor], step: int) -> None:
        """Step the optimizer on ``means``, the noised gradients, and then the scheduler and the average."""
        self.drop_gradients()  # The optimizer must meet none but ours, even on a frozen parameter.
        set_gradients(list(parameters.values()), means)
        self.optimizer.step()
        if self.scheduler is not None:
            self.scheduler.step()
        if self.average is not None:
            self.average.update(parameters, step)

    @contextmanager
    def holding(self, average: Average) -> Iterator[None]:
        """Give the model the averaged weights within the block."""
        with average.swapped_in(self.optimizer_parameters()):
            try:
                yield
            finally:
                if self.is_sharded:  # What FSDP2 has gathered in the block would outlast it.
                    reshard(self.model)

    def state(self) -> dict[str, Any]:
        """Return everything that :meth:`load` needs. Checkpoints store it, keys and all."""
        if self.is_sharded:
            reshard(self.model)
        weights = self.model.state_dict()
        return {
            "model": weights,
            "others": self._tensors_outside(weights),
            "parameters": self._group_layout(self.optimizer.param_groups),
            "trained": list(self.trainable_parameters()),
            "optimizer": {"kind": type(self.optimizer).__name__, "state": self.optimizer.state_dict()},
            "scheduler": self._scheduler_state(),
            "average": None if self.average is None else self.average.values,
            "callbacks": {key: callback.state_dict() for key, callback in self._named_callbacks().items()},
        }

    def difference(self, state: Mapping[str, Any]) -> str | None:
        """Say why ``state`` cannot be loaded, or return None if it can."""
        if difference := _weights_difference(self.model.state_dict(), state["model"]):
            return difference
        optimizer_class = type(self.optimizer).__name__
        if optimizer_class != state["optimizer"]["kind"]:
            return f"optimizer is {optimizer_class}, not {state['optimizer']['kind']}"
        groups = [*self.optimizer.param_groups, *self._groups_added(state)]
        if self._group_layout(groups) != state["parameters"]:
            return "optimizer has other parameters, or other groups of them"
        if state["average"] is not None and self.average is None:
            return "ema_decay is missing"
        return self._scheduler_difference(state["scheduler"])

    @torch.no_grad()
    def load(self, state: Mapping[str, Any]) -> None:
        """Restore a result of :meth:`state`, in which :meth:`difference` has found nothing."""
        self.load_model(state)
        self._load_optimizer(state)
        if self.average is not None:
            self.average.values = {} if state["average"] is None else dict(state["average"])
        for key, callback in self._named_callbacks().items():
            if key in state["callbacks"]:
                _load_into(callback, state["callbacks"][key])
        self._pending_scheduler = state["scheduler"]
        self.assign_scheduler(self.scheduler)

    def assign_scheduler(self, scheduler: Any) -> None:
        """Take ``scheduler`` as the run's, and give it any state that was loaded for it.

        Raises:
            ValueError: If that state is of another class of scheduler.
        """
        self.scheduler = scheduler
        stored = self._pending_scheduler
        if scheduler is None or stored is None:
            return
        if difference := self._scheduler_difference(stored):
            raise ValueError(f"this is not the run that was resumed: {difference}; make it as it was")
        _load_into(scheduler, stored["state"])
        # Making a scheduler resets the learning rates, so they are restored with its state.
        for group, settings in zip(self.optimizer.param_groups, stored["groups"], strict=True):
            group.update(serialisation.with_code(settings, group))
        self._pending_scheduler = None

    def require_scheduler(self) -> None:
        """Raise ``ValueError`` if the run that was resumed had a scheduler, and none has been assigned."""
        if self._pending_scheduler is not None:
            scheduler_class = self._pending_scheduler["kind"]
            raise ValueError(
                f"scheduler is None, but the run that was resumed had a {scheduler_class}; give it one"
            )

    @torch.no_grad()
    def load_model(self, state: Mapping[str, Any]) -> None:
        """Restore only the model's part of ``state``."""
        fresh = self.model.state_dict()
        weights = serialisation.with_code(state["model"], fresh)
        copy_module_versions(fresh, weights)
        self.model.load_state_dict(weights)
        for name, tensor in self._tensors_outside(fresh).items():
            stored = state["others"].get(name)
            if stored is None or stored.shape != tensor.shape:
                continue  # Some are caches, whose size varies.
            stored_alike = stored.to(tensor)
            if torch.equal(stored_alike, tensor):
                continue
            if 0 in tensor.stride():  # An expanded tensor cannot be written to.
                tensor.data = stored_alike
            else:
                tensor.copy_(stored)

    def _load_optimizer(self, state: Mapping[str, Any]) -> None:
        for group in self._groups_added(state):
            self.optimizer.add_param_group(group)
        for name, parameter in self.optimizer_parameters().items():
            parameter.requires_grad_(name in state["trained"])
        _load_into(self.optimizer, state["optimizer"]["state"])

    def _scheduler_state(self) -> dict[str, Any] | None:
        if self._pending_scheduler is not None:
            return self._pending_scheduler
        if self.scheduler is None:
            return None
        scheduler_class = type(self.scheduler).__name__
        if not (hasattr(self.scheduler, "state_dict") and hasattr(self.scheduler, "load_state_dict")):
            raise TypeError(
                f"scheduler is a {scheduler_class}, which cannot be saved; add state_dict and load_state_dict"
            )
        settings = []
        for group in self.optimizer.param_groups:
            settings.append({key: value for key, value in group.items() if key != "params"})
        return {"kind": scheduler_class, "state": self.scheduler.state_dict(), "groups": settings}

    def _scheduler_difference(self, stored: Mapping[str, Any] | None) -> str | None:
        if stored is None or self.scheduler is None:
            return None
        scheduler_class = type(self.scheduler).__name__
        if scheduler_class != stored["kind"]:
            return f"scheduler is {scheduler_class}, not {stored['kind']}"
        return None

    def _tensors_outside(self, weights: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return what the model's state dict, ``weights``, leaves out.

        That is buffers that are not persistent, plain tensors on modules, and parameters outside the model.
        """
        tensors = dict(self.model.named_buffers()) | self.optimizer_parameters()
        for path, module in self.model.named_modules():
            for name, attribute in vars(module).items():
                if type(attribute) is Tensor and not attribute.requires_grad and not attribute.is_meta:
                    tensors[f"{path}.{name}"] = attribute
        return {
            name: tensor
            for name, tensor in tensors.items()
            if name not in weights and tensor.layout == torch.strided and not is_sharded(tensor)
        }

    def _group_layout(self, groups: list[dict[str, Any]]) -> list[list[Any]]:
        """Return ``(name, *shape)`` for each parameter in each of the optimizer's ``groups``."""
        parameters = self.optimizer_parameters() | dict(self.model.named_parameters())
        names = {id(parameter): name for name, parameter in parameters.items()}
        layout = []
        for group in groups:
            layout.append([(names[id(parameter)], *parameter.shape) for parameter in group["params"]])
        return layout

    def _groups_added(self, state: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Return the parameter groups that the optimizer gained in the course of the stored run."""
        parameters = dict(self.model.named_parameters())
        groups = []
        for layout in state["parameters"][len(self.optimizer.param_groups) :]:
            names = [name for name, *_shape in layout]
            groups.append({"params": [parameters[name] for name in names if name in parameters]})
        return groups

    def _named_callbacks(self) -> dict[str, Callback]:
        """Name the callbacks by class, so that adding or dropping a logger does not shift the others."""
        counts: Counter[str] = Counter()
        named = {}
        for callback in self.callbacks:
            class_name = type(callback).__name__
            counts[class_name] += 1
            named[f"{class_name} {counts[class_name]}"] = callback
        return named


def set_gradients(parameters: list[Tensor], means: list[Tensor]) -> None:
    """Make ``means`` the gradients. Each is laid out as its parameter is, which fused optimizers need."""
    destinations = []
    sources = []
    for parameter, mean in zip(parameters, means, strict=True):
        if mean.dtype == parameter.dtype and mean.stride() == parameter.stride():
            parameter.grad = mean
        else:
            grad = torch.empty_like(parameter)
            parameter.grad = grad
            destinations.append(grad)
            sources.append(mean)
    if destinations:
        foreach_copy_(destinations, sources)


def _load_into(target: Any, stored: Any) -> None:
    """Load a stored state dict. Its functions and constants are taken from the target's present one."""
    target.load_state_dict(serialisation.with_code(stored, target.state_dict()))


def _weights_difference(weights: Mapping[str, Any], stored_weights: Mapping[str, Any]) -> str | None:
    current = _shapes(weights)
    stored = _shapes(stored_weights)
    for name in (*current, *stored):
        if current.get(name) != stored.get(name):
            return f"the model's {name} is {current.get(name, 'missing')}, not {stored.get(name, 'absent')}"
    return None


def _shapes(weights: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: f"{tuple(value.shape)} {value.dtype}" if isinstance(value, Tensor) else "an object"
        for name, value in weights.items()
    }
