"""``training.shard``: dividing a task's model among the ranks, and bringing it together to be published."""

import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor, nn

from dpsgd import serialisation
from dpsgd.distributed.ranks import Ranks
from dpsgd.sharded_modules import is_sharded, sharded_modules
from hushgrad.errors import UserError
from hushgrad.models.adapters import merge_deferred

if TYPE_CHECKING:
    from dpsgd.distributed.sharding.model import ShardedModel

_T = TypeVar("_T")
_LARGE_TABLE = 1 << 24  # Values.
_16_BITS = (torch.bfloat16, torch.float16)


def place(model: nn.Module, device: torch.device, ranks: Ranks | None, *, in_bfloat16: bool) -> None:
    """Put a model on ``device`` in float32, and shard it among ``ranks`` that torchrun has started.

    A pretrained model comes as a map of its files. One layer at a time is read, widened and cut to this
    rank's share, so no rank holds all of it.
    """
    if ranks is None or not ranks.is_launched:
        _widen(model, device)
        return
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # Slow to import.

    mesh = ranks.mesh(device)
    if device.type == "cuda" and not ranks.on_nccl:
        raise UserError("training.shard is true, which needs a GPU for each process; start fewer processes")
    # Autocast alone would keep a bfloat16 copy of every layer for the backward pass.
    precision = MixedPrecisionPolicy(torch.bfloat16 if in_bfloat16 else None, cast_forward_inputs=False)
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    for module in (*_layers(model, uses), model):
        _widen(module, device)
        scalars = {parameter for parameter in module.parameters() if parameter.dim() == 0}
        fully_shard(module, mesh=mesh, mp_policy=precision, ignored_params=scalars)


def on_rank_zero(model: nn.Module, ranks: Ranks, work: Callable[[], _T]) -> _T | None:
    """Call ``work``, which runs ``model``, on rank 0 alone. Every rank must call this."""
    if sharded_modules(model):
        return _sharded(model, ranks).on_rank_zero(work)
    return work() if ranks.leads else None


def bring_together(model: nn.Module, ranks: Ranks, folder: Path | None) -> None:
    """Make rank 0's model a plain one on the CPU, whose weights are mapped from files in its ``folder``.

    The files have no names, so they go when the process does. Every rank must call this.
    """

    def mapped(weight: Tensor) -> Tensor:
        if not weight.numel():
            return weight.cpu()
        with tempfile.NamedTemporaryFile(dir=folder) as file:
            file.write(serialisation.as_bytes(weight).numpy().data)
            file.flush()
            flat = torch.from_file(os.fspath(file.name), True, weight.numel(), dtype=weight.dtype)
        return flat.view(weight.shape)

    _sharded(model, ranks).unshard_on_rank_zero(mapped)
    if ranks.leads:
        model.cpu()


def _sharded(model: nn.Module, ranks: Ranks) -> "ShardedModel":
    from dpsgd.distributed.sharding.model import ShardedModel

    return ShardedModel(model, ranks)


def _layers(module: nn.Module, uses: Counter[nn.Parameter]) -> Iterator[nn.Module]:
    """Yield the outermost members of lists, and any large table, if they share no parameter with the rest."""
    for child in module.children():
        own_uses = Counter(parameter for _, parameter in child.named_parameters(remove_duplicate=False))
        is_member = isinstance(module, nn.ModuleList | nn.Sequential)
        is_callable = not isinstance(child, nn.ModuleList | nn.ModuleDict)
        is_large = sum(parameter.numel() for parameter in child.parameters(recurse=False)) >= _LARGE_TABLE
        shares_none = all(uses[parameter] == count for parameter, count in own_uses.items())
        if (is_member or is_large) and is_callable and own_uses and shares_none:
            yield child
        else:
            yield from _layers(child, uses)


def _widen(module: nn.Module, device: torch.device) -> None:
    for tensor in chain(module.parameters(), module.buffers()):
        if not is_sharded(tensor):
            dtype = torch.float32 if tensor.dtype in _16_BITS else tensor.dtype
            tensor.data = tensor.data.to(device, dtype).contiguous()
    merge_deferred(module)
