"""Taking rows apart, and stacking them, with little Python for each.

A step may read thousands of small rows. So a row is only described and copied as it is read. It is checked
by :func:`~dpsgd.data.batches.flatten` if its description is new, and becomes tensors a column at a time.
"""

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import StackDataset

from dpsgd.data.batches import Nesting, Signature, flatten, holds_numbers, signature_of
from dpsgd.gpu_transfers import gather

Pad = Callable[[Any], Any]
Leaves = list[Any]  # A row's tensors, arrays, numbers and lists of numbers, in order.

_NUMBERS = frozenset([int, float, bool])
_ROWS_IN_A_FETCH = 64


@dataclass(frozen=True, eq=False)
class Layout:
    """What rows that can be stacked have in common. It is hashed by identity, which is quick."""

    nesting: Nesting
    dtypes: tuple[torch.dtype, ...]
    nbytes: int

    def stack(self, rows: Sequence[Leaves]) -> list[Tensor]:
        """Stack the first leaves of all the rows, then their second leaves, and so on."""
        columns = zip(*rows, strict=True)
        return [_stacked(column, dtype) for column, dtype in zip(columns, self.dtypes, strict=True)]


def read_rows(dataset: Any, rows: list[int], pad: Pad | None) -> Iterator[tuple[Layout, Leaves]]:
    """Yield the layout and the leaves of each of ``rows``. Those of equal signature get the same layout.

    Privacy:
        The leaves are copied at once, since a data set that reuses one buffer would make every example its
        last. Only a plain list runs no code that could do so. A row's dtypes follow from that row alone.

    Raises:
        TypeError: If a row holds no tensor, or something that cannot become one.
    """
    copy = pad is not None or type(dataset) not in (list, tuple)
    by_description: dict[Hashable, Layout] = {}
    by_signature: dict[Signature, Layout] = {}
    for value in _values(dataset, rows):
        if pad is not None:
            value = pad(value)
        leaves: Leaves = []
        description = _describe((value,), leaves, copy)
        layout = by_description.get(description)
        if layout is None:
            layout = by_description[description] = _layout_of(value, by_signature)
        yield layout, leaves


def stack_like_rows(dataset: Any, rows: list[int], most_bytes: int) -> tuple[Nesting, list[Tensor]] | None:
    """Stack rows a column at a time, if they are flat dicts or tuples of like tensors.

    That is known of a plain list, and of a ``StackDataset`` of tensors. The result is what :func:`read_rows`
    leads to, with no Python for each row. For other rows it is None.
    """
    if rows and type(dataset) is StackDataset:
        return _gather_columns(dataset, rows, most_bytes)
    if rows and type(dataset) is list:
        return _stack_list(dataset, rows, most_bytes)
    return None


def _gather_columns(dataset: Any, rows: list[int], most_bytes: int) -> tuple[Nesting, list[Tensor]] | None:
    columns = dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets
    if set(map(type, columns)) != {Tensor}:
        return None
    layout = _layout_of(dataset[rows[0]], {})
    if layout.nbytes * len(rows) > most_bytes:
        return None
    row_numbers = torch.from_numpy(np.array(rows))
    return layout.nesting, gather(tuple(column.detach() for column in columns), row_numbers, device=None)


def _stack_list(dataset: list[Any], rows: list[int], most_bytes: int) -> tuple[Nesting, list[Tensor]] | None:
    values = list(map(dataset.__getitem__, rows))
    kinds = set(map(type, values))
    if kinds == {dict} and len(set(map(tuple, values))) == 1:
        columns = list(zip(*map(dict.values, values), strict=True))
    elif kinds == {tuple} and len(set(map(len, values))) == 1:
        columns = list(zip(*values, strict=True))
    else:
        return None
    for column in columns:
        if set(map(type, column)) != {Tensor} or len(set(map(attrgetter("dtype"), column))) > 1:
            return None
    layout = _layout_of(values[0], {})
    if layout.nbytes * len(rows) > most_bytes:
        return None
    try:
        return layout.nesting, [torch.stack(column).detach() for column in columns]
    except RuntimeError:  # Their shapes differ.
        return None


def _values(dataset: Any, rows: list[int]) -> Iterator[Any]:
    """Yield ``dataset[row]`` for each row.

    Privacy:
        Rows are fetched together only from a Hugging Face data set with no format. A transform is given all
        the rows of a fetch, and may pad them to the longest.
    """
    table_type = getattr(sys.modules.get("datasets"), "Dataset", None)
    if type(dataset) is table_type and dataset.format["type"] is None:
        for start in range(0, len(rows), _ROWS_IN_A_FETCH):
            yield from dataset.__getitems__(rows[start : start + _ROWS_IN_A_FETCH])
    else:
        for row in rows:  # Not map(), which would take a StopIteration in the data set for the end.
            yield dataset[row]


def _describe(values: Iterable[Any], leaves: Leaves, copy: bool) -> Hashable:
    """Append the leaves in ``values`` to ``leaves``. Return a key that decides their signature."""
    keys: list[object] = []
    for value in values:
        kind = type(value)
        if kind is Tensor:
            keys.append((value.shape, value.dtype))
            leaves.append(value.clone() if copy else value)
        elif kind in _NUMBERS:
            keys.append(kind)
            leaves.append(value)
        elif kind is list and (item_types := frozenset(map(type, value))) <= _NUMBERS:
            keys.append((len(value), item_types))
            leaves.append(value.copy() if copy else value)
        elif kind is dict or isinstance(value, Mapping):
            keys.append((dict, tuple(value), _describe(value.values(), leaves, copy)))
        elif isinstance(value, tuple) or (isinstance(value, list) and not holds_numbers(value)):
            keys.append((kind, _describe(value, leaves, copy)))
        elif kind is np.ndarray or isinstance(value, np.generic):
            keys.append((np.ndarray, value.shape, value.dtype))
            leaves.append(np.array(value))
        elif value is None:
            keys.append(None)
        else:
            keys.append(_describe_rare(value, leaves))
    return tuple(keys)


def _describe_rare(value: Any, leaves: Leaves) -> Hashable:
    try:
        tensor = _as_tensor(value)
    except TypeError:
        return object()  # A new description, so that the row is checked and the error names the field.
    leaves.append(tensor.clone())
    return tensor.shape, tensor.dtype


def _layout_of(value: Any, known: dict[Signature, Layout]) -> Layout:
    tensors: list[Tensor] = []
    nesting = flatten(value, tensors, "dataset[i]")
    if not tensors:
        raise TypeError("dataset[i] holds no tensor; return a tensor, or a tuple or dict of them")
    dtypes = tuple(tensor.dtype for tensor in tensors)
    layout = Layout(nesting, dtypes, sum(tensor.nbytes for tensor in tensors))
    return known.setdefault(signature_of(nesting, tensors), layout)


def _stacked(column: tuple[Any, ...], dtype: torch.dtype) -> Tensor:
    """Stack leaves that would each become a tensor of one shape and of ``dtype``."""
    kinds = set(map(type, column))
    if kinds == {Tensor}:
        return torch.stack(column).detach()
    if kinds == {np.ndarray}:
        return torch.from_numpy(np.array(column, order="C"))
    if kinds <= {list, *_NUMBERS}:
        wide = np.float64 if dtype.is_floating_point else np.int64
        try:
            return torch.from_numpy(np.array(column, wide)).to(dtype)  # NumPy reads lists far quicker.
        except OverflowError:
            pass  # It is refused below.
    return torch.stack([_as_tensor(leaf) for leaf in column])


def _as_tensor(leaf: Any) -> Tensor:
    tensors: list[Tensor] = []
    flatten(leaf, tensors, "a value in dataset[i]")
    return tensors[0]
