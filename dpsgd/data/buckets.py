"""The few lengths to which rows of many lengths are padded.

Privacy:
    A row's bucket follows from its own lengths, the model and the device, and never from another row.
"""

from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

_SPECIAL_POSITIONS = 2  # How many of its positions a model may keep for tokens of its own.
_FEWEST_POSITIONS = 12  # A smaller table is taken for something else, such as one of token types.


class Buckets(NamedTuple):
    """The lengths are ``smallest``, then multiples of twice that, and then ever further apart.

    Attributes:
        smallest: The first bucket.
        per_doubling: How many buckets long rows get, whose padding costs more than another pass does.
        limits: Ascending lengths that a model may be unable to pass. No row is padded across one.
    """

    smallest: int
    per_doubling: int
    limits: tuple[int, ...] = ()

    def round_up(self, length: int) -> int:
        """Return the bucket of a field of this length.

        >>> [GPU_BUCKETS.round_up(length) for length in (3, 65, 129, 257, 513, 3000)]
        [64, 128, 256, 384, 768, 3072]
        """
        step = self.smallest
        if length > self.smallest:
            power_of_two_below = 1 << (length - 1).bit_length() - 1
            step = max(2 * self.smallest, power_of_two_below // self.per_doubling)
        bucket = max(length + -length % step, step)
        next_limit = bisect_left(self.limits, length)
        return min([bucket, *self.limits[next_limit : next_limit + 1]])

    def least_length(self, lengths: Iterable[int]) -> int:
        """Return the length that the shorter fields of a row with these ``lengths`` are counted as having.

        Each pair of buckets costs a pass, so a row with a long field does not use the smallest bucket.
        """
        return min(max(lengths, default=0), self.smallest + 1)


CPU_BUCKETS = Buckets(smallest=16, per_doubling=8)
# A GPU takes thousands of tokens in the time that Python needs to queue one more pass.
GPU_BUCKETS = Buckets(smallest=64, per_doubling=2)


def is_on_gpu(model: nn.Module) -> bool:
    """Return whether any of the model is on a GPU."""
    return any(parameter.is_cuda for parameter in model.parameters())


def buckets_for(model: nn.Module) -> Buckets:
    """Return the buckets of the model's device. None passes what could be its number of positions."""
    limits = {count - kept for count in _position_counts(model) for kept in range(_SPECIAL_POSITIONS + 1)}
    buckets = GPU_BUCKETS if is_on_gpu(model) else CPU_BUCKETS
    return buckets._replace(limits=tuple(sorted(limits)))


def _position_counts(model: nn.Module) -> set[int]:
    """Return every size in the model that could be the most positions that a row can take."""
    counts = set()
    virtual_tokens = 0  # Those that peft's prompt tuning puts before a row.
    for module in model.modules():
        positions = getattr(vars(module).get("config"), "max_position_embeddings", None)
        if isinstance(positions, int):
            counts.add(positions)
        elif isinstance(module, nn.Embedding):
            counts.add(module.num_embeddings)
        elif not type(module).__module__.startswith(("torch.nn", "transformers.")):
            tables = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
            counts.update(size for table in tables if table.dim() > 1 for size in table.shape)
        for adapter in (vars(module).get("_peft_config") or {}).values():
            virtual_tokens = max(virtual_tokens, getattr(adapter, "num_virtual_tokens", 0))
    return {count - virtual_tokens for count in counts if count >= _FEWEST_POSITIONS}
