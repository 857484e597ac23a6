"""Refusing a forward pass that stores data in the model, where it would escape clipping and noise."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from operator import is_
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from dpsgd.errors import UnsafeModel

_MODULE_OWN = frozenset(vars(nn.Module()))
_DEPTH = 3  # How far into an attribute's lists, dicts and objects the guard looks.
_LONGEST = 4096  # A longer container is watched, but the things in it are not.
_ATOMS = (bool, int, float, str, type(None))
_REMEDY = "Move that update out of the forward pass, and base it on public data or the weights alone"

_IN_PLACE_OPERATORS = frozenset(
    ["__set__", "__setitem__"]
    + [f"__i{op}__" for op in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")]
    + [f"__i{op}__" for op in ("and", "or", "xor", "lshift", "rshift")]
)


def _modules(model: nn.Module, loss_fn: object) -> Iterator[tuple[str, nn.Module]]:
    yield from model.named_modules()
    holder = getattr(loss_fn, "__self__", loss_fn)
    if isinstance(holder, nn.Module):
        yield from holder.named_modules(set(model.modules()), prefix="loss_fn")


def _refuse(path: str, module: nn.Module, problem: str) -> NoReturn:
    raise UnsafeModel(f"{f'Module {path!r}' if path else 'The model'} ({type(module).__name__}) {problem}.")


def check_model(model: nn.Module, loss_fn: object) -> None:
    """Refuse what is known to be unsafe without running it."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    if not callable(loss_fn) or isinstance(loss_fn, nn.modules.loss._Loss):
        raise TypeError(
            f"loss_fn is a {type(loss_fn).__name__}; it must be a function of (model, batch), such as "
            "lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])"
        )
    for path, module in _modules(model, loss_fn):
        if problem := _known_problem(module):
            _refuse(path, module, problem)


def _known_problem(module: nn.Module) -> str | None:
    if isinstance(module, _BatchNorm) and module.training:
        return (
            "is in training mode, where it learns from the data without noise. Replace it with "
            "nn.GroupNorm or nn.LayerNorm, or call .eval() on it to keep its present statistics"
        )
    if isinstance(module, _InstanceNorm) and module.training and module.track_running_stats:
        return "stores statistics of the data without noise. Build it with track_running_stats=False"
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
        return f"has max_norm={module.max_norm}, which rewrites the rows that the data uses. Set it to None"
    if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
        return "has no weights yet. Run the model once on zeros to create them"
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return "would combine gradients outside the clipping. Pass the module that it wraps, in one process"
    return None


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """The memory behind ``tensor``, seen through vmap."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.untyped_storage() if tensor.layout == torch.strided else None


@dataclass(frozen=True, slots=True)
class _Place:
    path: str
    module: nn.Module
    name: str


class Guard:
    """Watches the model's state during one logical batch.

    Writes to its tensors are stopped before they happen, so parameters need no copy. Writes that cannot
    be seen coming (TorchScript, NumPy) are caught in buffers by comparing them with a copy.

    Privacy:
        Each forward pass starts from the same state, and the model is left in it. A stored tensor, array or
        float is refused. Other Python values, such as a counter or a cached shape, are put back.
    """

    def __init__(self, model: nn.Module, loss_fn: object, parameters: dict[str, Tensor]) -> None:
        check_model(model, loss_fn)
        self._containers: list[tuple[_Place, Any, Any]] = []
        self._versions: list[tuple[_Place, Tensor, int]] = []
        self._copies: list[tuple[_Place, Tensor, Tensor]] = []
        self._arrays: list[tuple[_Place, Any, Any]] = []
        self._storages: dict[int, _Place] = {}
        self._seen: set[int] = set()
        for path, module in _modules(model, loss_fn):
            own = _Place(path, module, "")
            tables: list[Any] = [module._parameters, module._buffers, module._modules]
            for table in (vars(module), *tables):
                if isinstance(table, dict):  # TorchScript has tables of its own kind.
                    self._containers.append((own, table, table.copy()))
            for name, value in chain(vars(module).items(), tables[0].items(), tables[1].items()):
                if name not in _MODULE_OWN and not isinstance(value, _ATOMS):
                    self._watch(_Place(path, module, name), value, _DEPTH)
        for name, parameter in parameters.items():
            self._watch(_Place("", model, name), parameter, _DEPTH)

    def owns(self, storage: torch.UntypedStorage) -> bool:
        return storage.data_ptr() in self._storages

    def before(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Refuse a torch call that is about to write to the model's tensors."""
        for target in _written(getattr(func, "__name__", ""), args, kwargs):
            storage = storage_of(target) if isinstance(target, Tensor) else None
            if storage is not None and (place := self._storages.get(storage.data_ptr())):
                self.restore()
                self._refuse_write(place)

    def after_forward(self) -> None:
        """Put back whatever was rebound, and refuse if it could hold data."""
        if place := self._restore_containers():
            self.restore()
            self._refuse_write(place)

    def finish(self) -> None:
        """The last check, before the sums may be used."""
        if place := self.restore():
            self._refuse_write(place)

    def restore(self) -> _Place | None:
        """Undo every change that can be undone, and say where one was."""
        found = self._restore_containers()
        for place, tensor, copy in self._copies:
            if not _same_values(tensor, copy):
                if tensor.shape == copy.shape and tensor.dtype == copy.dtype:
                    tensor.data.copy_(copy)
                else:
                    tensor.data = copy.clone()
                found = found or place
        for place, array, copy in self._arrays:
            if array.tobytes() != copy.tobytes():
                array[...] = copy
                found = found or place
        return found or next((place for place, t, version in self._versions if t._version != version), None)

    def _refuse_write(self, place: _Place) -> NoReturn:
        problem = f"changes {place.name!r} in its forward pass, which can store data without noise"
        _refuse(place.path, place.module, f"{problem}. {_REMEDY}")

    def _watch(self, place: _Place, value: Any, depth: int) -> None:
        if isinstance(value, _ATOMS) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            storage = storage_of(value)
            if storage is not None and storage.data_ptr():
                self._storages.setdefault(storage.data_ptr(), place)
            if not value.is_inference():
                self._versions.append((place, value, value._version))
            if storage is not None and not isinstance(value, nn.Parameter):
                self._copies.append((place, value, value.detach().clone()))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable:
                self._arrays.append((place, value, value.copy()))
        elif depth and isinstance(value, dict | list | set | deque | tuple):
            if not isinstance(value, tuple):
                self._containers.append((place, value, value.copy()))
            if len(value) <= _LONGEST:
                for item in value.values() if isinstance(value, dict) else value:
                    self._watch(place, item, depth - 1)
        elif depth == _DEPTH and hasattr(value, "__dict__") and not callable(value):
            self._watch(place, vars(value), depth - 1)

    def _restore_containers(self) -> _Place | None:
        found = None
        for place, live, saved in self._containers:
            mapping = isinstance(live, dict)
            now, then = (live.values(), saved.values()) if mapping else (live, saved)
            if len(live) == len(saved) and all(map(is_, now, then)):
                continue
            before = saved if mapping else dict(enumerate(saved))
            for key, value in live.items() if mapping else enumerate(live):
                name = place.name or str(key)
                if name not in _recomputed(place.module) and self._holds_data(value, before.get(key)):
                    found = found or _Place(place.path, place.module, name)
            live.clear()
            (live.update if isinstance(live, dict | set) else live.extend)(saved)
        return found

    def _holds_data(self, value: Any, old: Any, depth: int = _DEPTH) -> bool:
        if value is old or id(value) in self._seen:
            return False
        if isinstance(value, float | np.floating):
            return not (isinstance(old, float) and value == old)
        if depth and isinstance(value, dict | list | set | deque | tuple):
            items = value.values() if isinstance(value, dict) else value
            return any(self._holds_data(item, None, depth - 1) for item in items)
        return isinstance(value, Tensor | np.ndarray)


def _written(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that the torch function ``name`` writes to."""

    def argument(position: int, key: str) -> Any:
        return args[position] if position < len(args) else kwargs.get(key)

    if (name.endswith("_") and not name.endswith("__")) or name in _IN_PLACE_OPERATORS:
        targets = args[0] if args else next(iter(kwargs.values()), None)
    elif name in ("batch_norm", "instance_norm"):
        # torch.batch_norm and F.batch_norm put the statistics in different places, but not the flag.
        updates = argument(5, "training" if name == "batch_norm" else "use_input_stats")
        tracked = args[3:5] if len(args) > 8 else (argument(1, "running_mean"), argument(2, "running_var"))
        targets = tracked if updates else ()
    elif not kwargs:
        return []
    elif kwargs.get("inplace"):
        targets = argument(0, "input")
    elif kwargs.get("max_norm") is not None:
        targets = argument(1, "weight")
    else:
        targets = kwargs.get("out")
    return list(targets) if isinstance(targets, list | tuple) else [targets]


def _recomputed(module: nn.Module) -> set[str]:
    """Attributes that torch itself rebuilds from the parameters before each call."""
    names = {"_flat_weights"} if isinstance(module, nn.RNNBase) else set()
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm | SpectralNorm):
            names.add(hook.name)
        elif isinstance(hook, BasePruningMethod):
            names.add(hook._tensor_name)
    return names


def _same_values(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())
