"""The processes of one run, and what passes between them. Nothing is pickled."""

import atexit
import copy
import json
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from accountants import BudgetExceeded
from dpsgd import serialisation
from dpsgd.distributed.launch import join_process_group, launched, under_launcher
from dpsgd.errors import CheckpointError, RankLost, RankTimeout, reason

RANK_TIMEOUT = 600.0

_T = TypeVar("_T")
_Message = tuple[Any, list[Tensor]]  # As ``serialisation.pack`` gives it.

# The errors that the other ranks raise as they are. Any other reaches them as RankLost.
_PASSED_ON = {error.__name__: error for error in (BudgetExceeded, CheckpointError, ValueError, TypeError)}

# Groups of our own, for their timeout, and so that a script's collectives cannot pair with ours.
_GROUPS: dict[tuple[Any, str, float], Any] = {}


class Ranks:
    """This process's place among the ranks. With one rank, nothing is sent.

    Rank 0 leads: it alone charges the ledger and writes. Every method that communicates must be called by
    all the ranks, in the same order.
    """

    def __init__(self, *, join: bool = True, timeout: float = RANK_TIMEOUT) -> None:
        self.rank = 0
        self.count = 1
        self._timeout = timeout
        self._backend = "gloo"
        self._subgroup: Any = None
        self.is_launched = False  # Whether there are several ranks, or a launcher has started this one alone.
        if not (join and dist.is_available()):
            return
        if launched() and not dist.is_initialized():
            with self._raising_rank_lost():
                join_process_group(timedelta(seconds=timeout))
        if dist.is_initialized():
            self.rank = dist.get_rank()
            self.count = dist.get_world_size()
        self.is_launched = self.count > 1 or under_launcher()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def on_nccl(self) -> bool:
        return self._backend == "nccl"

    def choose_backend(self, device: torch.device) -> None:
        """Use NCCL for the sums, if every rank has a GPU to itself."""
        cards = self.run_on_all(lambda: _card_name(device))
        all_distinct = None not in cards and len(set(cards)) == self.count
        self._backend = "nccl" if all_distinct else "gloo"

    def mesh(self, device: torch.device) -> Any:
        """Return a ``DeviceMesh`` of all the ranks, on the backend that suits ``device``."""
        from torch.distributed.device_mesh import DeviceMesh

        self.choose_backend(device)
        with self._raising_rank_lost():
            if not dist.is_initialized():  # A rank that is alone has had no need of a group.
                join_process_group(timedelta(seconds=self._timeout))
            return DeviceMesh.from_group(self._group(self._backend), device.type)

    def among(self, group: Any) -> "Ranks":
        """Return the ranks of a group, for :meth:`sum_` and :meth:`share_`. None is this rank alone."""
        members = copy.copy(self)
        members._subgroup = group
        members.rank = 0 if group is None else dist.get_rank(group)
        members.count = 1 if group is None else dist.get_world_size(group)
        return members

    def with_timeout(self, timeout: float) -> "Ranks":
        """Return the same ranks, which wait that many seconds for each other."""
        ranks = copy.copy(self)
        ranks._timeout = timeout
        return ranks

    def run_on_rank_zero(self, work: Callable[[], _T]) -> _T:
        """Call ``work`` on rank 0 alone, and give every rank its result or its error."""
        if self.count == 1:
            return work()
        return self._run_and_share([0], work)[0]

    def run_on_all(self, work: Callable[[], _T]) -> list[_T]:
        """Call ``work`` on every rank, and give each all the results, or an error."""
        if self.count == 1:
            return [work()]
        return self._run_and_share(range(self.count), work)

    def scatter(self, work: Callable[[], Sequence[_T]]) -> _T:
        """Call ``work`` on rank 0, and give each rank its own item of the result alone, or the error."""
        messages: list[_Message] = []
        self.run_on_rank_zero(lambda: messages.extend(map(serialisation.pack, work())))
        if not self.leads:
            item: _T = self._receive(partial(dist.recv, src=0))
            return item
        for rank in range(1, self.count):
            self._send(messages[rank], partial(dist.send, dst=rank))
        item = serialisation.unpack(*messages[0])
        return item

    def barrier(self) -> None:
        """Wait until every rank has come this far."""
        self.run_on_all(lambda: None)

    def gather(self, tensor: Tensor) -> Tensor:
        """Return every rank's CPU ``tensor``, stacked. They must have one shape."""
        parts = [torch.empty_like(tensor) for _ in range(self.count)]
        with self._raising_rank_lost():
            dist.all_gather(parts, tensor, self._group("gloo"))
        return torch.stack(parts)

    def least(self, number: int) -> int:
        """Return the least of every rank's ``number``."""
        if self.count == 1:
            return number
        value = torch.tensor([number], device="cpu")
        with self._raising_rank_lost():
            dist.all_reduce(value, dist.ReduceOp.MIN, self._group("gloo"))
        return int(value)

    def wait_for(self, start: Callable[[], Sequence[Any]]) -> None:
        """Call ``start``, and wait for the collectives that it has started."""
        with self._raising_rank_lost():
            for exchange in start():
                self._wait(exchange)

    def sum_(self, buckets: Sequence[Tensor]) -> None:
        """Add up each bucket over the ranks, in place."""
        if self.count > 1:
            self._exchange_([(dist.all_reduce, bucket) for bucket in buckets])

    def share_(self, buckets: Sequence[tuple[int, Tensor]]) -> None:
        """Overwrite each bucket with the values that it has on the rank that is given beside it."""
        if self.count > 1:
            self._exchange_([(partial(dist.broadcast, group_src=owner), bucket) for owner, bucket in buckets])

    def _exchange_(self, jobs: Sequence[tuple[Callable[..., Any], Tensor]]) -> None:
        """Run each collective on its bucket, in place and all at once.

        Privacy:
            This waits even on a GPU. An exchange that failed leaves values with no noise, which an optimizer
            that had been queued behind it would apply.
        """
        stays_on_gpu = self.on_nccl or self._subgroup is not None
        sent = [bucket if bucket.is_cuda and stays_on_gpu else bucket.cpu() for _, bucket in jobs]
        with self._raising_rank_lost():
            groups = [self._subgroup or self._group("nccl" if values.is_cuda else "gloo") for values in sent]
            exchanges = [
                collective(values, group=group, async_op=True)
                for (collective, _), values, group in zip(jobs, sent, groups, strict=True)
            ]
            for exchange in exchanges:
                self._wait(exchange)
        for (_, bucket), values in zip(jobs, sent, strict=True):
            if values is not bucket:
                bucket.copy_(values)

    def _wait(self, exchange: Any) -> None:
        if not exchange.wait(timedelta(seconds=self._timeout)):
            raise RuntimeError("the exchange was aborted")

    def _run_and_share(self, senders: Sequence[int], work: Callable[[], _T]) -> list[_T]:
        """Call ``work`` on each of ``senders``, and return their results on every rank."""
        outcome: dict[str, Any] = {}
        message: _Message = (None, [])
        failure = None
        if self.rank in senders:
            try:
                outcome = {"result": work()}
                message = serialisation.pack(outcome)
            except Exception as error:
                failure = error
                message = serialisation.pack({"type": _type_to_pass_on(error), "error": str(error)})

        outcomes = {}
        try:
            for sender in senders:
                if sender == self.rank:
                    self._send(message, partial(dist.broadcast, src=sender))
                    outcomes[sender] = outcome
                else:
                    outcomes[sender] = self._receive(partial(dist.broadcast, src=sender))
        finally:
            if failure is not None:  # It says more than a lost connection would.
                raise failure

        for sender, outcome in outcomes.items():
            if "error" in outcome:
                error_type = _PASSED_ON.get(outcome["type"], RankLost)
                raise error_type(f"on rank {sender}, {outcome['error']}")
        return [outcome["result"] for outcome in outcomes.values()]

    def _send(self, message: _Message, transfer: Callable[..., Any]) -> None:
        """Send the length of a JSON header, then the header, then the tensors that it describes."""
        tree, tensors = message
        layouts = [(str(tensor.dtype).removeprefix("torch."), tensor.shape) for tensor in tensors]
        header = torch.frombuffer(bytearray(json.dumps([tree, layouts]).encode()), dtype=torch.uint8)
        length = torch.tensor([len(header)], device="cpu")
        for tensor in (length, header, *tensors):
            self._transfer_(tensor, transfer)

    def _receive(self, transfer: Callable[..., Any]) -> Any:
        def next_tensor(shape: Any, dtype: torch.dtype) -> Tensor:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
            self._transfer_(tensor, transfer)
            return tensor

        length = int(next_tensor(1, torch.int64))
        header = next_tensor(length, torch.uint8)
        tree, layouts = json.loads(header.numpy().tobytes())
        tensors = [next_tensor(shape, getattr(torch, dtype)) for dtype, shape in layouts]
        return serialisation.unpack(tree, tensors)

    def _transfer_(self, tensor: Tensor, transfer: Callable[..., Any]) -> None:
        if tensor.numel():
            with self._raising_rank_lost():
                transfer(serialisation.as_bytes(tensor), group=self._group("gloo"))

    def _group(self, backend: str) -> Any:
        key = (dist.group.WORLD, backend, self._timeout)
        if key not in _GROUPS:
            if not _GROUPS:
                atexit.register(_GROUPS.clear)  # Their threads must end before Python does.
            _GROUPS[key] = dist.new_group(backend=backend, timeout=timedelta(seconds=self._timeout))
        return _GROUPS[key]

    @contextmanager
    def _raising_rank_lost(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            # gloo puts its source line in brackets before the cause, and general advice after it.
            cause = reason(error).rpartition("] ")[2]
            cause = cause.partition(". This is typically")[0]
            if "time" in cause.lower():
                problem = f"another rank has not answered for {self._timeout:g} seconds ({cause})"
                raise RankTimeout(problem) from None
            raise RankLost(f"another rank has ended ({cause}); see its log, and resume") from None


def _card_name(device: torch.device) -> str | None:
    """Return a name that no other GPU has, or None if NCCL cannot use ``device``."""
    if device.type != "cuda" or not dist.is_nccl_available():
        return None
    return f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}"


def _type_to_pass_on(error: Exception) -> str | None:
    for name, error_type in _PASSED_ON.items():
        if isinstance(error, error_type):
            return name
    return None
