"""Deciding how many examples to run at once."""

import ctypes
import math
import os
import platform
from collections.abc import Hashable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dpsgd.clipping.autograd_graph import nodes
from dpsgd.kernels.first_use_check import free_bytes
from dpsgd.torch_internals import DROPPED, node_outputs, saved_values

# On a CPU, small physical batches stay in cache. But each costs Python's time for every layer and a sweep
# over all the weights, so a larger model gets more room, until that cost is shared by enough examples.
_CACHED_BYTES = 64 << 20
_ROOMY_BYTES = 184 << 20
_BYTES_PER_TENSOR = 7 << 18
_WEIGHT_MULTIPLE = 4
_ENOUGH_EXAMPLES = 32

MEASURING_BATCH_SIZE = 2  # Examples in the physical batch that measures memory for a new shape.
_GPU_SHARE = 2 / 3  # Of the free memory. The rest is for temporaries, and for what the optimizer allocates.
# On a GPU, sizes are rounded up to this many significant bits, which wastes under 2% on average.
_SIZE_BITS = 6
_IDLE_BYTES_PER_TENSOR = 32 << 20
_SPREAD = 2.5  # Standard deviations of a sample's size.

USUAL_BLOCK_BYTES = 32 << 20  # The largest that glibc would come to reuse by itself.
_LARGE_BLOCK_BYTES = 256 << 20
_KEPT_BYTES = 512 << 20
# The numbers of mallopt's options, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


class MemoryBudget(NamedTuple):
    """The bytes that a physical batch may take."""

    usual: int
    maximum: int  # For examples so large that too few fit in the usual bytes.

    def batch_size(self, example_bytes: int, num_examples: int) -> int:
        """Return how many examples of this size to run at once, out of ``num_examples``."""
        # A sample that is only a little larger than enough is not worth a second pass.
        enough = num_examples if num_examples <= 1.5 * _ENOUGH_EXAMPLES else _ENOUGH_EXAMPLES
        usual_size = self.usual // example_bytes
        if num_examples <= 1.25 * usual_size:
            enough = max(enough, num_examples)
        stretched_size = min(self.maximum // example_bytes, enough)
        return max(usual_size, stretched_size, 1)


def memory_budget(parameters: list[nn.Parameter], device: torch.device) -> MemoryBudget:
    """Return the budget on ``device`` of a model with these parameters."""
    if device.type == "cuda":
        share = int(_GPU_SHARE * free_bytes(device))
        return MemoryBudget(share, share)
    _keep_freed_memory()
    weight_bytes = sum(parameter.nbytes for parameter in parameters)
    maximum = max(_ROOMY_BYTES, _BYTES_PER_TENSOR * len(parameters), _WEIGHT_MULTIPLE * weight_bytes)
    return MemoryBudget(_CACHED_BYTES, maximum)


class PhysicalSizes:
    """What has been measured of one model's memory, for each shape of example."""

    def __init__(self) -> None:
        self.example_bytes: dict[Hashable, int] = {}
        self._ceilings: dict[Hashable, int] = {}  # Set when memory runs out.

    def limit(
        self, shapes: Hashable, num_examples: int, budget: MemoryBudget, requested: int | None
    ) -> int | None:
        """Return the most examples to run at once, or None until their memory has been measured."""
        limit = requested
        if limit is None and shapes in self.example_bytes:
            limit = budget.batch_size(self.example_bytes[shapes], num_examples)
        ceiling = self._ceilings.get(shapes)
        if limit is None:
            return ceiling
        if ceiling is None:
            return limit
        return min(limit, ceiling)

    def halve(self, shapes: Hashable, failed_size: int) -> int:
        """Keep to half of a size that ran out of memory, and return that half."""
        self._ceilings[shapes] = failed_size // 2
        return self._ceilings[shapes]


def next_batch_size(remaining: int, limit: int | None) -> int:
    """Return how many examples to run next. Batches are full, so the peak does not vary with the sample."""
    size = limit if limit else MEASURING_BATCH_SIZE
    return min(size, remaining)


def next_padded_size(remaining: int, num_examples: int, limit: int | None) -> int:
    """Return the size of a GPU's next physical batch. If fewer examples remain, they are padded to it."""
    if not limit:
        return max(next_batch_size(remaining, limit), 2)
    size = padded_size(num_examples, limit)
    if remaining > size / 2:
        return size
    return padded_size(remaining, size)


def next_steady_size(remaining: int, num_examples: int, limit: int, *, expected: float, cheap: int) -> int:
    """As :func:`next_padded_size`, but keep to one size wherever a pass of up to ``cheap`` examples will do.

    Privacy:
        A GPU picks its kernels, and so every example's rounding, by the size of the pass, and has the most
        to pick from for a small one. So a small pass is sized by the ``expected`` size of a sample, or by
        ``cheap``, and not by how many examples were drawn.
    """
    whole_sample = padded_size(large_sample(expected), limit)
    if whole_sample <= cheap:
        return whole_sample
    return max(next_padded_size(remaining, num_examples, limit), padded_size(max(cheap, 1), limit))


def idle_size(example_bytes: int, num_tensors: int) -> int:
    """Return about how many examples a GPU can run while Python queues a pass over so many tensors."""
    return _IDLE_BYTES_PER_TENSOR * num_tensors // example_bytes


def large_sample(expected: float) -> int:
    """Return a size that one Poisson sample in about 160 passes, to size a graph by."""
    return math.ceil(expected + _SPREAD * math.sqrt(expected))


def padded_size(num_examples: int, limit: int) -> int:
    """Return a size that shares the examples evenly among physical batches of at most ``limit``.

    It is one of few distinct sizes, since cuDNN plans anew for each size that it meets.
    """
    limit -= limit % _spacing(limit)
    num_batches = math.ceil(num_examples / limit)
    size = math.ceil(num_examples / num_batches)
    rounded_up = size + -size % _spacing(size)
    return min(max(rounded_up, 2), limit)


def _spacing(size: int) -> int:
    """Return the distance between the allowed sizes near ``size``."""
    return 1 << max(size.bit_length() - _SIZE_BITS, 0)


def padded(rows: Tensor, size: int) -> Tensor:
    """Return ``rows`` with the last repeated up to ``size``, so that padding takes no branch of its own."""
    if len(rows) == size:
        return rows
    return torch.cat([rows, rows[-1:].expand(size - len(rows))])


def saved_sizes(outputs: list[Tensor], model: nn.Module, num_checkpoints: int) -> list[int]:
    """Return the bytes of each tensor that the backward pass needs, less the weights and their casts.

    What the checkpoints have dropped comes back a block at a time, and is estimated as one tensor.
    """
    # A cast or a transposed copy of a weight is known by its shape.
    weight_shapes = {tuple(sorted(parameter.shape)) for parameter in model.parameters()}
    model_addresses = {tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())}
    sizes = {}
    dropped_bytes = 0
    for node in nodes(*(output.grad_fn for output in outputs)):
        values = list(saved_values(node))
        if any(value is DROPPED for value in values):
            dropped_bytes += sum(
                math.prod(output.shape) * output.dtype.itemsize for output in node_outputs(node)
            )
        for value in values:
            if not isinstance(value, Tensor) or value.layout != torch.strided:
                continue
            storage = value.untyped_storage()
            if storage.data_ptr() not in model_addresses and tuple(sorted(value.shape)) not in weight_shapes:
                sizes[storage.data_ptr()] = storage.nbytes()
    return [*sizes.values(), dropped_bytes // max(num_checkpoints, 1)]


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation failed. Only CUDA's allocator has an error class of its own."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    signs = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed", "bad_alloc")
    return isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)


def keep_large_blocks() -> None:
    """Have glibc also reuse blocks as large as a whole batch's outputs, which a user's loss will copy."""
    _keep_freed_memory()  # First, so that it is cached, and a later call does not lower the limit again.
    _keep_freed_memory(_LARGE_BLOCK_BYTES)


@cache
def _keep_freed_memory(largest_block: int = USUAL_BLOCK_BYTES) -> None:
    """Stop glibc from returning each pass's memory to the system, for the next to fault in page by page."""
    tuned_by_user = "GLIBC_TUNABLES" in os.environ or any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] != "glibc" or tuned_by_user:
        return
    mallopt = ctypes.CDLL(None).mallopt
    if mallopt(_M_MMAP_THRESHOLD, largest_block):
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
