"""The processes of one run, and what passes between them. Nothing is pickled."""

import atexit
import json
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from accountants import BudgetExceeded
from dpsgd import trees
from dpsgd.errors import CheckpointError, RankLost, reason

RANK_TIMEOUT = 600.0

_T = TypeVar("_T")
_PASSED_ON = (BudgetExceeded, CheckpointError, ValueError, TypeError)

# Groups of our own, for their timeout, and so that a script's collectives cannot pair with ours.
_GROUPS: dict[tuple[Any, str, float], Any] = {}


def launched() -> bool:
    """Whether this is one of several processes that torchrun, or the like, has started."""
    return os.environ.get("WORLD_SIZE", "1") != "1" and {"RANK", "MASTER_ADDR"} <= set(os.environ)


class Ranks:
    """Rank 0 leads: it alone charges the ledger and writes. With one rank, nothing is sent."""

    def __init__(self, *, join: bool = True, timeout: float = RANK_TIMEOUT) -> None:
        self.rank, self.count, self._timeout, self._backend = 0, 1, timeout, "gloo"
        if not (join and dist.is_available()):
            return
        if launched() and not dist.is_initialized():
            with self._watched():
                dist.init_process_group("gloo", timeout=timedelta(seconds=timeout))
            atexit.register(_leave)
        if dist.is_initialized():
            self.rank, self.count = dist.get_rank(), dist.get_world_size()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def on_nccl(self) -> bool:
        return self._backend == "nccl"

    def choose_backend(self, device: torch.device) -> None:
        """NCCL for the sums, if every rank has a GPU to itself."""
        if self.count > 1:
            card = device.type == "cuda" and dist.is_nccl_available()
            cards = self.from_each(
                lambda: card and f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}"
            )
            self._backend = "nccl" if all(cards) and len(set(cards)) == self.count else "gloo"

    def from_lead(self, work: Callable[[], _T]) -> _T:
        """Rank 0 does ``work``, and every rank gets its result or its error."""
        return work() if self.count == 1 else self._shared([0], work)[0]

    def from_each(self, work: Callable[[], _T]) -> list[_T]:
        """Every rank does ``work``, and gets all the results or an error."""
        return [work()] if self.count == 1 else self._shared(range(self.count), work)

    def gather(self, mine: Tensor) -> Tensor:
        """Every rank's CPU tensor of one size, stacked."""
        parts = [torch.empty_like(mine) for _ in range(self.count)]
        with self._watched():
            dist.all_gather(parts, mine, self._group("gloo"))
        return torch.stack(parts)

    def sum_(self, buckets: Sequence[Tensor]) -> None:
        """Add up each bucket over the ranks.

        Privacy:
            This waits even on a GPU. A reduction that failed leaves values with no noise, which an optimizer
            that had been queued behind it would apply.
        """
        if self.count == 1:
            return
        sent = [each if each.is_cuda and self.on_nccl else each.cpu() for each in buckets]
        with self._watched():
            groups = [self._group("nccl" if each.is_cuda else "gloo") for each in sent]
            works = [dist.all_reduce(t, group=g, async_op=True) for t, g in zip(sent, groups, strict=True)]
            for work in works:
                if not work.wait(timedelta(seconds=self._timeout)):
                    raise RuntimeError("the reduction was aborted")
        for bucket, total in zip(buckets, sent, strict=True):
            if total is not bucket:
                bucket.copy_(total)

    def _shared(self, senders: Sequence[int], work: Callable[[], _T]) -> list[_T]:
        result, failure, message = None, None, None
        if self.rank in senders:
            try:
                message = trees.pack({"result": (result := work())})
            except Exception as error:
                kind = next((i for i, kind in enumerate(_PASSED_ON) if isinstance(error, kind)), None)
                failure, message = error, trees.pack({"kind": kind, "error": str(error)})
        try:
            heard = [self._broadcast(message, sender) for sender in senders]
        finally:
            if failure is not None:
                raise failure
        for sender, said in zip(senders, heard, strict=True):
            if said is not None and "error" in said:
                raised = RankLost if said["kind"] is None else _PASSED_ON[said["kind"]]
                raise raised(f"on rank {sender}, {said['error']}")
        return [result if said is None else said["result"] for said in heard]  # type: ignore[misc]

    def _broadcast(self, message: tuple[Any, list[Tensor]] | None, sender: int) -> Any:
        """None for the sender."""

        def passed(tensor: Tensor) -> Tensor:
            if tensor.numel():
                with self._watched():
                    dist.broadcast(trees.raw(tensor), sender, self._group("gloo"))
            return tensor

        if self.rank == sender and message is not None:
            tree, tensors = message
            text = json.dumps([tree, [(str(t.dtype).removeprefix("torch."), t.shape) for t in tensors]])
            head = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
            for tensor in (torch.tensor([len(head)], device="cpu"), head, *tensors):
                passed(tensor)
            return None
        size = int(passed(torch.zeros(1, dtype=torch.int64, device="cpu")))
        tree, kinds = json.loads(passed(torch.empty(size, dtype=torch.uint8, device="cpu")).numpy().tobytes())
        empty = (torch.empty(shape, dtype=getattr(torch, dtype), device="cpu") for dtype, shape in kinds)
        return trees.unpack(tree, list(map(passed, empty)))

    def _group(self, backend: str) -> Any:
        if (key := (dist.group.WORLD, backend, self._timeout)) not in _GROUPS:
            if not _GROUPS:
                atexit.register(_GROUPS.clear)  # Their threads must end before Python does.
            _GROUPS[key] = dist.new_group(backend=backend, timeout=timedelta(seconds=self._timeout))
        return _GROUPS[key]

    @contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            cause = reason(error).rpartition("] ")[2].partition(". This is typically")[0]
            raise RankLost(
                f"another rank has died, or has not answered for {self._timeout:g} seconds ({cause}); start "
                "the ranks again, or raise rank_timeout if one is only slow"
            ) from None


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
