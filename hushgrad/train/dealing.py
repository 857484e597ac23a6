"""The data of a sharded run. Rank 0 alone reads the files, and *deals* each rank the rows that it samples.

Privacy:
    Rank 0 divides the units, as the trainer does. So no two ranks can disagree on whose a row is, and a rank
    that asks for another's row gets an error.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Subset

from dpsgd.data.people import People
from dpsgd.distributed.ranks import Ranks
from dpsgd.distributed.sampling import shard_of
from hushgrad.config.schema import Config
from hushgrad.files.spool import Spool
from hushgrad.tasks import task_class
from hushgrad.tasks.base import DataSplit, PreparedTask, Task

_T = TypeVar("_T")

_ROWS_IN_A_ROUND = 2048  # For all the ranks together.
_PATIENCE = 1e6  # Seconds. Reading takes as long as the files need, and a rank that dies is noticed at once.

_Columns = dict[str | int, tuple[NDArray[Any], NDArray[np.int64]]]  # Each field's values, and their shapes.


def is_needed(config: Config, ranks: Ranks) -> bool:
    """Say whether rank 0 deals the rows. Built-in data and a user's own data set are opened on every rank."""
    return config.training.shard and ranks.count > 1 and task_class(config.data.name).can_be_dealt


def patient(ranks: Ranks) -> Ranks:
    """Return the ranks without their timeout, for while rank 0 reads the files."""
    return ranks.with_timeout(_PATIENCE)


def waiting_for_rank_zero(work: Callable[[], _T], ranks: Ranks) -> _T:
    """Call ``work`` on every rank, and return its own result once all are done, or raise any rank's error."""
    results: list[_T] = []
    patient(ranks).run_on_all(lambda: results.append(work()))
    return results[0]


def prepare_in_turn(task: Task, prepare: Callable[[], PreparedTask], ranks: Ranks) -> PreparedTask:
    """Call ``prepare`` on rank 0, and then on the others, which are given what it has learnt."""
    on_rank_zero: list[PreparedTask] = []

    def lead() -> tuple[dict[str, Any], bool]:
        on_rank_zero.append(prepare())
        return on_rank_zero[0].metadata, on_rank_zero[0].test is not None

    def follow() -> PreparedTask:
        if ranks.leads:
            return on_rank_zero[0]
        return replace(prepare(), test=DataSplit(None) if has_test_rows else None)

    task.lead_metadata, has_test_rows = patient(ranks).run_on_rank_zero(lead)
    return waiting_for_rank_zero(follow, ranks)


def deal(task: PreparedTask, ranks: Ranks) -> DataSplit:
    """Return training rows of the whole length, of which this rank holds only those of its own units."""
    length, people = ranks.run_on_rank_zero(lambda: (len(task.train.dataset), task.train.people))
    unit_of_row = np.arange(length) if people is None else People(people, length, 1).person_of_row
    units = int(unit_of_row.max(initial=-1)) + 1
    ends = [shard_of(units, rank, ranks.count).stop for rank in range(ranks.count)]
    owners = np.searchsorted(ends, unit_of_row, side="right")
    rows_by_rank = [np.flatnonzero(owners == rank) for rank in range(ranks.count)]

    def read(part: slice) -> list[_Columns]:
        return [_as_columns([_stored(task, row) for row in rows[part]]) for rows in rows_by_rank]

    spools: dict[str | int, _FieldSpool] = {}

    def keep(columns: _Columns) -> None:
        for key, (values, shapes) in columns.items():
            if key not in spools:
                spools[key] = _FieldSpool(Spool(values.dtype), Spool(np.int64, shapes.shape[1]))
            spools[key].values.extend(values)
            spools[key].shapes.extend(shapes)

    step = _ROWS_IN_A_ROUND // ranks.count + 1
    for start in range(0, max(map(len, rows_by_rank)), step):
        ranks.run_on_all(partial(keep, ranks.scatter(partial(read, slice(start, start + step)))))
    fields = {key: spool.finish() for key, spool in spools.items()}
    return DataSplit(DealtRows(length, rows_by_rank[ranks.rank], fields, task.example_of), people)


def _stored(task: PreparedTask, row: int) -> Any:
    rows: Subset[Any] = task.train.dataset
    whole: Any = rows.dataset
    read = whole.__getitem__ if task.example_of is None else whole.stored
    return read(int(rows.indices[row]))


def _as_columns(rows: Sequence[Any]) -> _Columns:
    """Put rows, which are dicts or tuples of arrays, end to end."""
    if not rows:
        return {}
    columns: _Columns = {}
    for key in rows[0] if isinstance(rows[0], Mapping) else range(len(rows[0])):
        arrays = [np.asarray(row[key])[None] for row in rows]  # So that a scalar has a shape too.
        shapes = np.array([array.shape for array in arrays], np.int64)
        columns[key] = np.concatenate([array.ravel() for array in arrays]), shapes
    return columns


class _Field(NamedTuple):
    """One field of every row, mapped from a temporary file."""

    values: NDArray[Any]
    shapes: NDArray[np.int64]
    ends: NDArray[np.int64]

    def of_row(self, position: int) -> torch.Tensor:
        start = self.ends[position - 1] if position else 0
        return torch.tensor(self.values[start : self.ends[position]].reshape(self.shapes[position][1:]))


class _FieldSpool(NamedTuple):
    values: Spool
    shapes: Spool

    def finish(self) -> _Field:
        shapes = self.shapes.finish()
        return _Field(self.values.finish(), shapes, shapes.prod(axis=1).cumsum())


class DealtRows:
    """A data set of ``length`` rows, of which only ``own_rows`` can be read."""

    def __init__(
        self,
        length: int,
        own_rows: NDArray[np.intp],
        fields: Mapping[str | int, _Field],
        example_of: Callable[[Any], Any] | None,
    ) -> None:
        self.own_rows = own_rows
        self._length = length
        self._fields = fields
        self._example_of = example_of

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, row: int) -> Any:
        position = int(np.searchsorted(self.own_rows, row))
        if position == len(self.own_rows) or self.own_rows[position] != row:
            raise IndexError(f"row {row} was dealt to another rank")
        fields = {key: field.of_row(position) for key, field in self._fields.items()}
        stored = tuple(fields.values()) if 0 in fields else fields
        return stored if self._example_of is None else self._example_of(stored)
