"""Joining the process group of a run that torchrun, or the like, has started."""

import atexit
import os
import secrets
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist


def under_launcher() -> bool:
    """Return whether a launcher has started this process, with others or alone."""
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= set(os.environ)


def launched() -> bool:
    """Return whether this is one of several processes that a launcher has started."""
    return under_launcher() and os.environ["WORLD_SIZE"] != "1"


def join_process_group(timeout: timedelta) -> None:
    """Make the default process group, which is left when the program ends.

    Its keys go under a name of this start's own, since torchrun's store keeps the addresses of ranks that
    have died.
    """
    store, rank, count = next(dist.rendezvous("env://", timeout=timeout))  # type: ignore[attr-defined]
    store.set_timeout(timeout)
    name = _announce_name(store, count, timeout) if rank == 0 else _ask_for_name(store, rank)
    own_store = dist.PrefixStore(name, store)  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=own_store, rank=rank, world_size=count, timeout=timeout)
    atexit.register(_leave)


def _announce_name(store: Any, count: int, timeout: timedelta) -> str:
    """Answer every greeting in the store, stale or not, until all the living ranks have heard the name."""
    name = secrets.token_hex(8)
    deadline = time.monotonic() + timeout.total_seconds()
    while store.add(f"{name}/heard", 0) < count - 1:
        if time.monotonic() > deadline:
            raise RuntimeError("timed out while the ranks were starting")
        for rank in range(1, count):
            key = f"hushgrad/greeting/{rank}"
            if store.check([key]):
                greeting = store.get(key).decode()
                store.set(f"hushgrad/answer/{greeting}", name)
        time.sleep(0.02)
    return name


def _ask_for_name(store: Any, rank: int) -> str:
    greeting = secrets.token_hex(8)  # New, so that an answer to a dead rank cannot be taken for ours.
    store.set(f"hushgrad/greeting/{rank}", greeting)
    name = store.get(f"hushgrad/answer/{greeting}").decode()
    store.add(f"{name}/heard", 1)
    return name


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
