"""Embeddings in a stack.

vmap joins the teachers' tables into one and shifts each teacher's ids, with no check. An id out of range
would then read and train another teacher's table. So a stack must never reach vmap's own rule.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode


class OwnTables(TorchFunctionMode):
    """Serves ``F.embedding`` from the teacher's own table. An id out of range gives NaN."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_lookup if func is F.embedding else func)(*args, **(kwargs or {}))


class NoJoinedTables(TorchDispatchMode):
    """For the rehearsal. It raises at a lookup that :class:`OwnTables` did not see, as from TorchScript."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.embedding.default:
            raise RuntimeError("an embedding does not go through F.embedding with plain arguments")
        return func(*args, **(kwargs or {}))


def _lookup(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if max_norm is not None or scale_grad_by_freq or sparse:
        raise RuntimeError("an embedding has max_norm, scale_grad_by_freq or sparse")
    ids = input.clamp(0, len(weight) - 1)
    found = weight.index_select(0, ids.flatten().long()).reshape(*ids.shape, weight.shape[1])
    if padding_idx is not None:
        found = torch.where((input == padding_idx % len(weight))[..., None], found.detach(), found)
    return found + torch.where(ids == input, 0.0, torch.nan).to(found.dtype)[..., None]
