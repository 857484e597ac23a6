"""A ``state_dict`` as JSON and tensors, so that it can be stored and sent without pickle.

No library does this job. ``torch.save`` and torch's collectives for objects use pickle, and safetensors takes
only a flat table of tensors, which an optimizer's state is not. The same form also carries messages between
ranks. For sharded weights use ``torch.distributed.checkpoint`` rather than growing this module, but mind that
its metadata file is a pickle.

In the JSON, None, booleans, numbers and text stand for themselves. Anything else is a list that begins with a
tag. Checkpoints store the tags, so they must keep their spelling.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS = {"counter": Counter, "ordered": OrderedDict, "dict": dict}


class Code:
    """Stands for a function or a constant of the program's, which :func:`with_code` puts back."""


def pack(value: Any, name: str = "state") -> tuple[Any, list[Tensor]]:
    """Split ``value`` into plain values for JSON, and the tensors that those refer to by index.

    >>> unpack(*pack({0: (1.5, Counter([3])), "steps": np.arange(2)}))
    {0: (1.5, Counter({3: 1})), 'steps': array([0, 1])}

    Args:
        value: Tensors, arrays, numbers, text and bytes, in Python's usual containers.
        name: What errors call it.

    Returns:
        The plain values, and the tensors. Tied tensors are listed once.

    Raises:
        TypeError: If something in ``value`` could be stored only with pickle.
    """
    packer = _Packer()
    tree = packer.pack(value, name)
    return tree, packer.tensors


class _Packer:
    """Turns values into plain ones, and collects their tensors."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._indices: dict[Hashable, int] = {}

    def pack(self, value: Any, where: str) -> Any:
        if _is_code(value):
            return ["code"]
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Tensor) and value.layout == torch.strided and value.is_complex():
            # safetensors lacks most complex types.
            return ["complex", self._index_of(torch.view_as_real(value.detach().resolve_conj()))]
        if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized:
            return ["tensor", self._index_of(value)]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "c":
            return ["complex array", self.pack(torch.tensor(value), where), isinstance(value, np.generic)]
        if isinstance(value, complex):
            return ["complex number", value.real, value.imag]
        if isinstance(value, Tensor) and value.is_sparse:
            sparse = value.coalesce()
            indices = self._index_of(sparse.indices())
            values = self._index_of(sparse.values())
            return ["sparse", indices, values, list(value.shape)]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            is_scalar = isinstance(value, np.generic)
            return ["array", self._index_of(torch.from_numpy(np.array(value))), is_scalar]
        if isinstance(value, bytes):
            return ["bytes", value.hex()]
        if isinstance(value, deque):
            return ["deque", self.pack(list(value), where), value.maxlen]
        if isinstance(value, Mapping):
            pairs = []
            for key, item in value.items():
                pairs.append([self.pack(key, where), self.pack(item, f"{where}[{key!r}]")])
            return [_mapping_tag(value), *pairs]
        for tag, sequence_type in _SEQUENCES.items():
            if isinstance(value, sequence_type):
                items = [self.pack(item, f"{where}[{i}]") for i, item in enumerate(value)]
                return [tag, *items]
        raise TypeError(
            f"{where} is a {type(value).__name__}, which cannot be stored without pickle; keep that "
            "state_dict to tensors, numbers, text, and lists and dicts of them"
        )

    def _index_of(self, tensor: Tensor) -> int:
        identity = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if identity not in self._indices:
            self._indices[identity] = len(self.tensors)
            self.tensors.append(tensor.detach())
        return self._indices[identity]


def _is_code(value: Any) -> bool:
    if isinstance(value, Code | Enum | PurePath | torch.dtype | torch.device):
        return True
    return callable(value) and not isinstance(value, torch.nn.Module)


def _mapping_tag(value: Mapping[Any, Any]) -> str:
    for tag, mapping_type in _MAPPINGS.items():
        if isinstance(value, mapping_type):
            return tag
    return "dict"


def unpack(tree: Any, tensors: list[Tensor]) -> Any:
    """Rebuild a value from the two results of :func:`pack`. Code comes back as a :class:`Code`."""
    match tree:
        case ["code"]:
            return Code()
        case ["tensor", index]:
            return tensors[index]
        case ["complex", index]:
            return torch.view_as_complex(tensors[index].contiguous())
        case ["complex array", tensor, is_scalar]:
            array = unpack(tensor, tensors).numpy()
            return array[()] if is_scalar else array
        case ["complex number", real, imaginary]:
            return complex(real, imaginary)
        case ["sparse", indices, values, shape]:
            return torch.sparse_coo_tensor(tensors[indices], tensors[values], shape, check_invariants=True)
        case ["array", index, is_scalar]:
            array = tensors[index].numpy()
            return array[()] if is_scalar else array
        case ["bytes", text]:
            return bytes.fromhex(text)
        case ["deque", items, maxlen]:
            return deque(unpack(items, tensors), maxlen)
        case [tag, *pairs] if tag in _MAPPINGS:
            return _MAPPINGS[tag]({unpack(key, tensors): unpack(item, tensors) for key, item in pairs})
        case [tag, *items]:
            return _SEQUENCES[tag](unpack(item, tensors) for item in items)
    return tree


def with_code(stored: Any, fresh: Any) -> Any:
    """Return ``stored``, with each :class:`Code` replaced by what ``fresh`` has in its place, or by None."""
    if isinstance(stored, Code):
        return fresh
    if isinstance(stored, dict):
        if not isinstance(fresh, Mapping):
            fresh = {}
        return type(stored)({key: with_code(item, fresh.get(key)) for key, item in stored.items()})
    if isinstance(stored, list | tuple):
        if not isinstance(fresh, list | tuple) or len(fresh) != len(stored):
            fresh = [None] * len(stored)
        return type(stored)(map(with_code, stored, fresh))
    return stored


def as_bytes(tensor: Tensor) -> Tensor:
    """Return a tensor's bytes, in main memory. They share its memory if it is contiguous there."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)
