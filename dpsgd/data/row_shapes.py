"""What :func:`dpsgd.explain` says of rows that have many shapes, which cannot share a pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from accountants import SecureRandom
from dpsgd.data.batches import Batch
from dpsgd.data.padding import Padding
from dpsgd.data.reader import Reader

_READ_ROWS = 256
_FEW_SHAPES = 4
_ENOUGH_ROWS_OF_A_SHAPE = 16  # On average. With so many in a pass, Python's time for it matters little.


def read_some(dataset: object, padding: Padding | None) -> list[Batch]:
    """Read rows from all over ``dataset``, as training does, and return a batch for each shape."""
    reader = Reader(dataset, pad=padding)
    rows = torch.linspace(0, reader.size - 1, min(reader.size, _READ_ROWS), dtype=torch.float64).long()
    return list(reader.read(rows, SecureRandom(), [])) if reader.size else []


def shapes_advice(batches: Sequence[Batch], padding: Padding | None) -> list[str]:
    """Say how to speed up the rows of ``batches``, if they come in many shapes."""
    rows = sum(map(len, batches))
    shapes = len({(batch.nesting, batch.example_shapes) for batch in batches})
    if shapes <= _FEW_SHAPES or rows >= _ENOUGH_ROWS_OF_A_SHAPE * shapes:
        return []
    finding = f"A sample of {rows} rows has {shapes} shapes, and each shape takes a pass of its own."
    if padding is None:
        return [f"{finding} Give padding= to dpsgd.Trainer, and to explain, or crop the rows to one length."]
    return [
        f"{finding} Name every field whose length varies in padding, or use fewer lengths with "
        "dpsgd.Padding(..., multiple=)."
    ]


def looks_padded(batch: Batch) -> bool:
    """Say whether a tensor of ``batch`` seems to hold rows of several lengths that were padded to one."""
    tensors = [tensor for tensor in batch.tensors if tensor.dim() > 1 and tensor.numel()]
    return any(_has_padded_ends(tensor) or _has_padded_ends(tensor.flip(1)) for tensor in tensors)


def _has_padded_ends(rows: Tensor) -> bool:
    """Say whether one value fills the ends of the rows, to several depths, and stands nowhere else."""
    positions = rows.reshape(*rows.shape[:2], -1)
    fill = positions[:, -1, 0].cpu().double().mode().values.item()
    is_filled = (positions == fill).all(2).int()
    is_at_ends = bool((is_filled.diff(dim=1) >= 0).all())
    return is_at_ends and len(is_filled.sum(1).unique()) > 2
