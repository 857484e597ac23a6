"""Moving one block's weights or sums between the ranks.

A rank's chunks of a block lie end to end, and are sent a *parcel* at a time. So the memory that this takes is
small and fixed, and is set aside beforehand: a rank can always make a collective that the others have begun.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dpsgd.distributed.ranks import Ranks
from dpsgd.distributed.sharding.layout import Layout, ShardedParameter

# torch 2.13 renamed both.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

_WIDEST = 8  # Bytes in a value. A parcel ends at a multiple of this.


class ShardSums:
    """This rank's chunks of the clipped sums, with a flat buffer for each block that is trained.

    Args:
        trained: The sharded parameters that are trained, by name.
    """

    def __init__(self, trained: Mapping[str, ShardedParameter]) -> None:
        self.members: dict[int, dict[str, ShardedParameter]] = {}
        for name, parameter in trained.items():
            self.members.setdefault(parameter.block, {})[name] = parameter
        self.buffers: dict[int, Tensor] = {}
        for block, members in self.members.items():
            shards = [parameter.local for parameter in members.values()]
            is_wide = any(parameter.dtype == torch.float64 for parameter in members.values())
            size = sum(parameter.room for parameter in members.values())
            self.buffers[block] = shards[0].new_zeros(size, dtype=torch.float64 if is_wide else torch.float32)

    def as_gradients(self) -> dict[str, Tensor]:
        """Return the buffers' values by name, each as a ``DTensor`` that is like its parameter."""
        gradients = {}
        for block, members in self.members.items():
            chunks = self.buffers[block].split([parameter.room for parameter in members.values()])
            for (name, parameter), chunk in zip(members.items(), chunks, strict=True):
                gradients[name] = parameter.sharded_like(parameter.own_part(chunk).to(parameter.shards.dtype))
        return gradients


class _Piece(NamedTuple):
    """The part of one parameter's chunks that is in a parcel."""

    position: int  # Of the parameter, in its block.
    values: slice  # Which of each chunk's values it has.
    rows: Tensor  # Where they are in the parcel, with a row for each rank.


class Collectives:
    """The all-gather and the reduce-scatter of a block. Every rank must make each, in the same order.

    Args:
        sums: Where the reductions go.
    """

    def __init__(self, layout: Layout, ranks: Ranks, sums: ShardSums) -> None:
        self._layout = layout
        self._ranks = ranks
        self._sums = sums
        self._count = layout.mesh.shape[-1]
        self._position = dist.get_rank(layout.shard_group)
        # gloo's own all-gather and reduce-scatter copy all that they send, and take 3 to 5 times as long.
        self._on_gloo = layout.device.type == "cpu"

        row_sizes = [sum(p.room * p.dtype.itemsize for p in block.parameters) for block in layout.blocks]
        row_sizes += [buffer.nbytes for buffer in sums.buffers.values()]
        self._row_bytes = min(
            max(row_sizes), _parcel_bytes(layout.device) // self._count // _WIDEST * _WIDEST
        )
        self._rows_received = self._count if self._on_gloo else 1
        size = (self._count + self._rows_received) * self._row_bytes
        self._scratch = torch.empty(size, dtype=torch.uint8, device=layout.device)

    @torch.no_grad()
    def all_gather(self, block: int, chunks: Sequence[Tensor] | None) -> None:
        """Send this rank's chunks of a block. Fill each parameter's ``chunks``, if given, with every rank's.

        Privacy:
            The scratch memory may still hold sums with no noise. A short chunk's padding stays in the storage
            of the joined weight, all of which ``torch.save`` writes, so it is cleared.
        """
        parameters = self._layout.blocks[block].parameters
        for _, rows, pieces in self._parcels(parameters, [parameter.dtype for parameter in parameters]):
            for piece in pieces:
                own = parameters[piece.position].local.reshape(-1)[piece.values]
                _copy_padded(piece.rows[self._position], own)
            if self._on_gloo:
                self._run(*(partial(dist.broadcast, row, group_src=owner) for owner, row in enumerate(rows)))
            else:
                self._run(partial(_all_gather, rows.view(-1), rows[self._position]))
            if chunks is not None:
                for piece in pieces:
                    chunks[piece.position][:, piece.values] = piece.rows

    @torch.no_grad()
    def reduce_scatter(self, block: int, totals: Sequence[Tensor] | None) -> None:
        """Add every rank's ``totals`` to the sums. Each has a parameter's chunks, end to end."""
        parameters = list(self._sums.members[block].values())
        buffer = self._sums.buffers[block]
        for start, rows, pieces in self._parcels(parameters, [buffer.dtype] * len(parameters)):
            sent = rows.zero_().view(buffer.dtype)
            if totals is not None:
                for piece in pieces:
                    _copy_chunks(
                        piece, totals[piece.position], parameters[piece.position].chunk_shape.numel()
                    )
            spare = self._scratch[self._count * self._row_bytes :].view(buffer.dtype)
            received = spare[: self._rows_received * sent.shape[1]].view(self._rows_received, -1)
            collective = dist.all_to_all_single if self._on_gloo else _reduce_scatter
            self._run(partial(collective, received.view(-1), sent.view(-1)))
            own_sums = buffer.narrow(0, start // buffer.itemsize, sent.shape[1])
            for row in received:
                own_sums += row

    def _parcels(
        self, parameters: Sequence[ShardedParameter], dtypes: Sequence[torch.dtype]
    ) -> Iterator[tuple[int, Tensor, list[_Piece]]]:
        """Yield where each parcel starts in a rank's bytes, its scratch memory, and its pieces."""
        sizes = [parameter.room * dtype.itemsize for parameter, dtype in zip(parameters, dtypes, strict=True)]
        for start in range(0, sum(sizes), self._row_bytes):
            width = min(self._row_bytes, sum(sizes) - start)
            rows = self._scratch[: self._count * width].view(self._count, width)
            pieces = []
            offset = -start  # Of a parameter's chunk, from the start of the parcel.
            for position, (parameter, dtype) in enumerate(zip(parameters, dtypes, strict=True)):
                first = max(offset, 0)
                last = min(offset + parameter.chunk_shape.numel() * dtype.itemsize, width)
                if first < last:
                    values = slice((first - offset) // dtype.itemsize, (last - offset) // dtype.itemsize)
                    pieces.append(_Piece(position, values, rows[:, first:last].view(dtype)))
                offset += sizes[position]
            yield start, rows, pieces

    def _run(self, *collectives: Callable[..., Any]) -> None:
        group = self._layout.shard_group
        self._ranks.wait_for(lambda: [collective(group=group, async_op=True) for collective in collectives])


def _parcel_bytes(device: torch.device) -> int:
    """Return the size of a parcel, with all the ranks' rows. A CPU's is meant to stay in its cache."""
    return 8 << 20 if device.type == "cpu" else 256 << 20


def _copy_padded(row: Tensor, values: Tensor) -> None:
    row[: len(values)] = values
    if len(values) < len(row):
        row[len(values) :] = 0


def _copy_chunks(piece: _Piece, total: Tensor, chunk_size: int) -> None:
    """Fill a piece from the chunks that lie end to end in ``total``. The last may be short, or missing."""
    num_full = len(total) // chunk_size
    full, short = total.tensor_split([num_full * chunk_size])
    piece.rows[:num_full] = full.view(num_full, chunk_size)[:, piece.values]
    if len(short):
        _copy_padded(piece.rows[num_full], short[piece.values])
