"""A record of the state that modules hold, to find changes in it and undo them."""

import sys
import weakref
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import is_
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from dpsgd.clipping.library_state import recomputed
from dpsgd.clipping.origins import DRAWN, Origins, is_fake, storage_of
from dpsgd.sharded_modules import is_sharded
from dpsgd.torch_internals import (
    CompiledModule,
    buffer_table,
    child_table,
    compiled_attributes,
    compiled_module,
    foreach_copy_,
    parameter_table,
    tensor_version,
    unwrap,
    without_interception,
)

_BASE_ATTRIBUTES = frozenset(vars(nn.Module()))  # Those that every module has.
_HOOK_TABLES = [name for name, value in vars(nn.Module()).items() if "hooks" in name and value == {}]
_MAX_DEPTH = 4  # How many lists, dicts and objects deep an attribute is followed.
_MAX_LENGTH = 4096  # A longer container is watched, but the things in it are not.
_MAX_BYTES = 1 << 24  # A larger array or tensor attribute is likely a data set, and is not copied.
_ATOMS = (bool, int, float, str, type(None))
_CONTAINERS = (dict, list, set, deque, tuple)
# Their objects are loggers, optimizers, threads and the like, which are not ours to put back.
_LIBRARIES = (
    (sys.stdlib_module_names - {"__main__"})
    | {"torch", "numpy", "tqdm", "dpsgd", "accountants"}
    | {"lightning", "lightning_fabric", "pytorch_lightning"}
)
_ABSENT = object()


class Place(NamedTuple):
    """An attribute of a module. The name is empty for the module's own tables of attributes."""

    path: str
    module: nn.Module
    name: str

    def or_named(self, name: str) -> "Place":
        """Return this place, with ``name`` if it has none."""
        return self if self.name else self._replace(name=name)


class _Change(NamedTuple):
    """A value that a forward pass has bound in place of another."""

    place: Place
    new: Any
    old: Any


class Rebindings(NamedTuple):
    """What a pass had left in the model when that was put back."""

    origins: Origins
    containers: list[tuple[Any, Any]]  # Each with a copy of what it held.
    buffers: list[tuple[Place, Tensor]]  # Those that were lent, each with its values.


class Snapshot:
    """The state of some modules at one time.

    Parameters are not copied, so a write to one can be seen here but not undone.

    Args:
        modules: The modules, each with its path.
        extra: Values to watch that the modules may not hold.

    Attributes:
        origins: What the present pass has computed without its examples.
        overwritten: The buffers that it has been lent, each with its copy.
    """

    def __init__(self, modules: Iterable[tuple[str, nn.Module]], extra: Iterable[tuple[Place, Any]]) -> None:
        # An entry of these four is a place, the live object, and what was saved of it. They are plain tuples
        # because a step makes several for every module.
        self._containers: list[tuple[Place, Any, Any]] = []
        self._fields: list[tuple[Place, Any, dict[str, Any]]] = []  # Attributes that are in no __dict__.
        self._versions: list[tuple[Place, Tensor, int]] = []
        self._copies: list[tuple[Place, Any, Any]] = []  # Of tensors and arrays.

        self._requires_grad: dict[Tensor, bool] = {}  # Of those that a pass has frozen or thawed.
        self._places_by_address: dict[int, Place] = {}
        self._lent: set[Place] = set()  # The buffers that some pass was allowed to overwrite.
        self.overwritten: dict[Place, tuple[Tensor, Tensor]] = {}
        self._parameter_addresses: set[int] = set()
        self.origins = Origins(self._places_by_address)
        self._next_hook_id = RemovableHandle.next_id
        modules = list(modules)
        self._seen: dict[int, Any] = {id(module): module for _, module in modules}
        for path, module in modules:
            self._add_module(path, module)
        for place, value in extra:
            self._add(place, value, _MAX_DEPTH)

    def owner(self, value: Any) -> Place | None:
        """Return where the model holds the memory behind ``value``, if that is a tensor and it does."""
        storage = storage_of(value) if isinstance(value, Tensor) else None
        if storage is None or is_fake(storage):
            return None
        return self._places_by_address.get(storage.data_ptr())

    def watch_as(self, values: Tensor, parameter: Tensor) -> None:
        """Count the memory of ``values``, while it lasts, as that of the parameter that will hold it."""
        place = self.owner(parameter)
        storage = values.untyped_storage()
        if place is not None and storage.data_ptr():
            self._places_by_address[storage.data_ptr()] = place
            weakref.finalize(storage, self._places_by_address.pop, storage.data_ptr(), None)

    def sources(self, tensor: Tensor) -> list[Place]:
        """Return where the model holds the tensors that ``tensor`` came from, if it came from no example."""
        places = map(self._places_by_address.get, self.origins.of(tensor) or ())
        return [place for place in places if place is not None]

    def keep_copy(self, tensor: Tensor) -> None:
        """Copy a tensor of the model's whose memory is about to be shared with code that torch cannot see."""
        place = self.owner(tensor)
        if place is None or unwrap(tensor) is not tensor:
            return
        if not any(isinstance(live, Tensor) and live.is_set_to(tensor) for _, live, _ in self._copies):
            self._copies.append((place, tensor, tensor.detach().clone()))

    def lend(self, place: Place) -> bool:
        """Let the present pass overwrite a buffer, if it can be put back. Return whether it may."""
        buffer = buffer_table(place.module).get(place.name)
        if buffer is None or self.owner(buffer) != place:
            return False
        if buffer.untyped_storage().nbytes() != buffer.nbytes:  # Its copy would not cover every view.
            return False
        for _, live, copy in self._copies:
            if live is buffer:
                self.overwritten[place] = (buffer, copy)
                self._lent.add(place)
                return True
        return False

    def keep_requires_grad(self, tensor: Tensor) -> None:
        """Note whether a tensor of the model's is frozen, as a pass is about to change that."""
        if id(tensor) in self._seen and tensor.is_leaf:
            self._requires_grad.setdefault(tensor, tensor.requires_grad)

    def values(self) -> Iterator[Any]:
        """Yield everything that the modules hold."""
        for _, _, saved in chain(self._containers, self._fields):
            if isinstance(saved, dict):
                yield from saved.values()
            else:
                yield from saved

    def restore_bindings(self, undone: Rebindings | None = None) -> Place | None:
        """Put back whatever was rebound, and return the first place where the new value is no mere cache.

        What is undone is added to ``undone``, for :meth:`redo`.
        """
        self._drop_new_hooks()
        while self.overwritten:
            place, (buffer, copy) = self.overwritten.popitem()
            with without_interception():
                if undone is not None:
                    undone.buffers.append((place, buffer.detach().clone()))
                _write_back(buffer, copy)
        while self._requires_grad:
            tensor, requires_grad = self._requires_grad.popitem()
            tensor.requires_grad = requires_grad
        changes = self._restore_containers(undone) + self._restore_fields()
        stores = (
            place
            for place, new, old in changes
            if self._is_stored(new, old, _MAX_DEPTH) and place.name not in recomputed(place.module)
        )
        first_store = next(stores, None)
        self.origins = Origins(self._places_by_address)
        return first_store

    def redo(self, undone: Rebindings) -> None:
        """Leave the modules as a pass did, until the next :meth:`restore_bindings`."""
        self.origins = undone.origins
        for container, contents in undone.containers:
            _refill(container, contents)
        for place, values in undone.buffers:
            if self.lend(place):
                _write_back(self.overwritten[place][0], values)

    def undo_rebindings(self) -> bool:
        """Put back whatever was rebound, and return whether anything was, even a counter or a cache."""
        return bool(self._restore_containers() + self._restore_fields())

    def rewind(self) -> None:
        """Put back the copied tensors that are on a GPU, without waiting to see whether they changed."""
        targets = []
        sources = []
        for _, live, copy in self._copies:
            if _rewindable(live, copy):
                targets.append(live.data)
                sources.append(copy)
        if targets:
            foreach_copy_(targets, sources)

    def restore(self, *, wait: bool = True) -> Place | None:
        """Undo every change that can be undone, and return the place of the first change, if there was one.

        Without ``wait``, a GPU's tensors are put back by :meth:`rewind`, and not compared.
        """
        changed = self.restore_bindings()
        if not wait:
            self.rewind()
        for place, live, copy in self._copies:
            rewound = not wait and _rewindable(live, copy)
            if rewound or _same_values(live, copy):
                continue
            _write_back(live, copy)
            if changed is None:
                changed = place
        if changed is not None:
            return changed
        for place, tensor, version in self._versions:
            if tensor_version(tensor) != version and place not in self._lent:
                return place
        return None

    # Taking the snapshot.

    def _add_module(self, path: str, module: nn.Module) -> None:
        place = Place(path, module, "")
        self._containers.append((place, vars(module), vars(module).copy()))
        if isinstance(module, torch.jit.ScriptModule):
            compiled = compiled_module(module)
            fields = compiled_attributes(compiled)
            self._fields.append((place, compiled, fields))
            attributes = list(fields.items())
        else:
            parameters = parameter_table(module)
            buffers = buffer_table(module)
            for table in (parameters, buffers, child_table(module)):
                self._containers.append((place, table, table.copy()))
            attributes = list(parameters.items())
            attributes += [item for item in vars(module).items() if item[0] not in _BASE_ATTRIBUTES]
            attributes += buffers.items()
        for name, value in attributes:
            if not isinstance(value, _ATOMS):
                self._add(Place(path, module, name), value, _MAX_DEPTH)

    def _add(self, place: Place, value: Any, depth: int) -> None:
        if isinstance(value, _ATOMS) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self._add_tensor(place, value)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.nbytes <= _MAX_BYTES:
                self._copies.append((place, value, value.copy()))
        elif isinstance(value, nn.Module):
            self._add_unregistered_module(place, value)
        elif depth > 0:
            add_holder = self._add_container if isinstance(value, _CONTAINERS) else self._add_object
            for item in add_holder(place, value):
                self._add(place, item, depth - 1)

    def _add_unregistered_module(self, place: Place, root: nn.Module) -> None:
        """Record a module that is no child of its holder, such as one in a plain list."""
        prefix = f"{place.path}.{place.name}".lstrip(".")
        for path, module in root.named_modules(prefix=prefix):
            if module is root or id(module) not in self._seen:
                self._seen[id(module)] = module
                self._add_module(path, module)

    def _add_tensor(self, place: Place, tensor: Tensor) -> None:
        self._containers.append((place, vars(tensor), vars(tensor).copy()))
        if not tensor.is_inference():
            self._versions.append((place, tensor, tensor_version(tensor)))
        storage = None if is_sharded(tensor) else storage_of(tensor)  # A DTensor has no memory of its own.
        if storage is None or not storage.data_ptr():
            return
        self._places_by_address.setdefault(storage.data_ptr(), place)
        if isinstance(tensor, nn.Parameter):
            self._parameter_addresses.add(storage.data_ptr())
            return
        is_buffer = place.name in buffer_table(place.module)
        if not is_buffer and storage.data_ptr() in self._parameter_addresses:  # As an 8-bit layer holds.
            return
        if tensor.nbytes <= _MAX_BYTES or is_buffer:
            self._copies.append((place, tensor, tensor.detach().clone()))

    def _add_container(self, place: Place, container: Any) -> Iterable[Any]:
        """Record a container, and return those of its items that are to be watched too."""
        if not isinstance(container, tuple):
            self._containers.append((place, container, container.copy()))
        if len(container) > _MAX_LENGTH:
            return ()
        return container.values() if isinstance(container, dict) else container

    def _add_object(self, place: Place, value: Any) -> Iterable[Any]:
        """Record an object if it is the user's, and return the values of its attributes."""
        if not _is_users_object(value):
            return ()
        slots = _slots(value)
        if slots:
            self._fields.append((place, value, slots))
        attributes = getattr(value, "__dict__", None)
        if type(attributes) is not dict:
            return slots.values()
        return chain(slots.values(), self._add_container(place, attributes))

    # Finding and undoing changes.

    def _drop_new_hooks(self) -> None:
        """Remove the hooks that a pass has added.

        transformers adds some on first use, and with its flag put back would add them at every pass.
        """
        first_new_id = self._next_hook_id
        self._next_hook_id = RemovableHandle.next_id
        if first_new_id == self._next_hook_id:
            return
        for module in self._seen.values():
            if not isinstance(module, nn.Module):
                continue
            for name in _HOOK_TABLES:
                table = vars(module).get(name, {})
                new_ids = [key for key in table if isinstance(key, int) and key >= first_new_id]
                for key in new_ids:
                    del table[key]

    def _restore_containers(self, undone: Rebindings | None = None) -> list[_Change]:
        changes = []
        for place, live, saved in self._containers:
            if len(live) == len(saved):
                if isinstance(live, dict):
                    unchanged = all(map(is_, live.values(), saved.values()))
                else:
                    unchanged = all(map(is_, live, saved))
                if unchanged:
                    continue
            old_items = _by_key(saved)
            changes.append(_Change(place, None, None))  # Even if it has only been emptied.
            for key, value in _by_key(live).items():
                changes.append(_Change(place.or_named(str(key)), value, old_items.get(key)))
            if undone is not None:
                undone.containers.append((live, live.copy()))
            _refill(live, saved)
        return changes

    def _restore_fields(self) -> list[_Change]:
        changes = []
        for place, holder, saved in self._fields:
            is_compiled = isinstance(holder, CompiledModule)
            for name, old in saved.items():
                new = holder.getattr(name) if is_compiled else getattr(holder, name, _ABSENT)
                if new is old:
                    continue
                changes.append(_Change(place.or_named(name), new, old))
                if is_compiled:
                    holder.setattr(name, old)
                elif old is _ABSENT:
                    object.__delattr__(holder, name)
                else:
                    object.__setattr__(holder, name, old)
        return changes

    def _is_stored(self, new: Any, old: Any, depth: int) -> bool:
        """Return whether ``new`` is, or contains, something that the next pass would not simply build again.

        That is a value from an example or a random draw, an update of ``old``, or a new parameter.
        """
        if new is old or id(new) in self._seen:
            return False
        if isinstance(new, float | np.floating):
            return bool(new != old) if isinstance(old, float | np.floating) else self.origins.saw_numbers
        if isinstance(new, np.ndarray):
            is_update = isinstance(old, np.ndarray) and old.shape == new.shape
            return (is_update or self.origins.saw_numbers) and not _same_values(new, old)
        if isinstance(new, Tensor):
            return not self._is_cache(new, old) and not _same_values(new, old)
        if isinstance(new, nn.Module):
            return any(id(parameter) not in self._seen for parameter in new.parameters())
        if depth == 0 or not isinstance(new, _CONTAINERS):
            return False
        old_items = _by_key(old) if isinstance(old, _CONTAINERS) else {}
        return any(self._is_stored(item, old_items.get(key), depth - 1) for key, item in _by_key(new).items())

    def _is_cache(self, new: Tensor, old: Any) -> bool:
        """Return whether ``new`` follows from shapes, constants and the model, and not from ``old``."""
        origin = self.origins.of(new)
        if origin is None or DRAWN in origin or isinstance(new, nn.Parameter):
            return False
        if not isinstance(old, Tensor):
            return True
        if (new.shape, new.dtype, new.device) != (old.shape, old.dtype, old.device):  # Extended, or cast.
            return True
        return origin.isdisjoint(self.origins.of(old) or ())


def _is_users_object(value: Any) -> bool:
    if isinstance(value, SimpleNamespace | Namespace):
        return True
    return not is_library(type(value).__module__) and not isinstance(value, type)


def is_library(module_name: object) -> bool:
    """Return whether a Python module belongs to a library whose state is not the model's."""
    return str(module_name).partition(".")[0] in _LIBRARIES


def _slots(value: Any) -> dict[str, Any]:
    """Return the values of an object's ``__slots__``, with ``_ABSENT`` for those that are not set."""
    slots = {}
    for base in type(value).__mro__:
        if "__slots__" not in vars(base):
            continue
        for name, member in vars(base).items():
            if isinstance(member, MemberDescriptorType):
                slots[name] = getattr(value, name, _ABSENT)
    return slots


def _by_key(container: Any) -> dict[Any, Any]:
    return container if isinstance(container, dict) else dict(enumerate(container))


def _refill(container: Any, saved: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in saved.items():
            container[key] = value
    elif isinstance(container, set):
        container.update(saved)
    else:
        container.extend(saved)


def _write_back(live: Any, copy: Any) -> None:
    if isinstance(live, np.ndarray):
        live[...] = copy
    elif live.shape == copy.shape and live.dtype == copy.dtype:
        live.data.copy_(copy)
    else:
        live.data = copy.clone()


def _rewindable(live: Any, copy: Any) -> bool:
    """Return whether ``live`` is a GPU's tensor over which its copy can simply be written."""
    if type(live) is not Tensor or not live.is_cuda or live.is_inference():
        return False
    # A copy has the strides of its source only if no two of those values share memory.
    return live.shape == copy.shape and live.stride() == copy.stride() and live.dtype == copy.dtype


def _same_values(a: Tensor | np.ndarray[Any, Any], b: Any) -> bool:
    """Return whether two arrays or ordinary tensors are known to be equal, taking NaN as equal to NaN."""
    if isinstance(a, np.ndarray):
        return isinstance(b, np.ndarray) and a.tobytes() == b.tobytes()
    if not isinstance(b, Tensor) or unwrap(a) is not a or a.layout != torch.strided:
        return False
    if a.shape != b.shape or a.dtype != b.dtype or a.device != b.device:
        return False
    if torch.equal(a, b):
        return True
    both_nan = a.isnan() & b.isnan()
    return bool(((a == b) | both_nan).all())
