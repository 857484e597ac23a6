"""A clipped sum that never holds more than a few parameters' totals, or gradients, at once."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from dpsgd import kernels
from dpsgd.clipping.flat_buffers import flat_zeros
from dpsgd.clipping.parameter_views import Weight
from dpsgd.clipping.precision import full_precision, working_dtype
from dpsgd.clipping.sums import ClippedSum
from dpsgd.clipping.tape import WeightGradient
from dpsgd.kernels.reference import squared_norms

Take = Callable[[Weight, Tensor], None]
Parts = Callable[[Take], None]  # Hands over one example's gradient, in parts that do not overlap.


class Store(Protocol):
    """Holds the totals of some parameters elsewhere. They are divided into numbered buckets."""

    @property
    def bucket_of(self) -> dict[str, int]:
        """Each parameter's bucket, by its name."""

    @property
    def sends(self) -> bool:
        """False if it drops whatever it is given, because only the norms are wanted."""

    def add(self, bucket: int, totals: Mapping[str, Tensor]) -> None:
        """Add these to the totals of all the bucket's parameters."""


class StreamedSum(ClippedSum):
    """Sends its terms to ``store`` a bucket at a time. ``buffers`` and ``totals`` hold only the rest.

    Privacy:
        A batch is clipped by :class:`ClippedSum`, whole, before any of it is sent. For a single example see
        :meth:`add_in_parts`.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], max_grad_norm: float, clipping: str, store: Store
    ) -> None:
        self._parameters = parameters
        self._store = store
        self._open_bucket: int | None = None
        self._open_totals: dict[str, Tensor] = {}
        super().__init__(parameters, max_grad_norm, clipping)

    def _allocate(self, parameters: Mapping[str, Tensor]) -> None:
        own = {name: parameter for name, parameter in parameters.items() if name not in self._store.bucket_of}
        self.buffers, self.totals = flat_zeros(own)
        self.device = next(iter(parameters.values())).device
        kinds = {(parameter.device, working_dtype(parameter)) for parameter in parameters.values()}
        self.dtype = torch.float64 if any(dtype == torch.float64 for _, dtype in kinds) else torch.float32
        self.queued = len(kinds) == 1 and kernels.runs_on(
            torch.zeros(1, dtype=self.dtype, device=self.device)
        )

    def add_example(self, grads: Sequence[tuple[Weight, Tensor]]) -> Tensor:
        def parts(take: Take) -> None:
            for weight, grad in sorted(grads, key=lambda part: self._bucket(part[0])):
                take(weight, grad)

        return self.add_in_parts(parts)

    def add_in_parts(self, parts: Parts) -> Tensor:
        """Clip and add one example, and return its norm. ``parts`` is called to measure, and again to add.

        Privacy:
            A GPU may not give the same values twice. So a part is added once at most, and no longer than it
            was measured, whatever the second call gives.
        """
        lengths: dict[Weight, float] = {}
        parts(lambda weight, grad: lengths.update({weight: _length(grad)}))
        lengths_by_group: list[list[float]] = [[] for _ in range(self._num_groups)]
        for weight, length in lengths.items():
            lengths_by_group[self._group_of[weight.name]].append(length)
        norms = [math.hypot(*group) for group in lengths_by_group]

        if all(map(math.isfinite, norms)) and (self._store.sends or self.totals):
            factors = self._factors(torch.tensor(norms, dtype=torch.float64, device="cpu")[:, None])
            parts(partial(self._add_part, lengths, factors[:, 0].tolist()))
            self._send()
        return torch.tensor(math.hypot(*norms), dtype=self.dtype, device=self.device)

    def _add_part(
        self, lengths: dict[Weight, float], factors: list[float], weight: Weight, grad: Tensor
    ) -> None:
        measured = lengths.pop(weight, 0.0)
        length = _length(grad)
        if not math.isfinite(length):
            return
        factor = factors[self._group_of[weight.name]]
        if length > measured:
            factor *= measured / length
        total = self._total(weight)
        with full_precision(total.device):
            if factor < torch.finfo(total.dtype).tiny:  # It would round coarsely, and perhaps upwards.
                total.add_(grad.double() * factor)
            else:
                total.add_(grad.to(total.dtype), alpha=factor)

    def _add_separately(
        self, chosen: Tensor, gradients: list[WeightGradient], factors: Tensor, norms: Tensor
    ) -> None:
        def parts_of(example: int, take: Take) -> None:
            for weight, record, _ in sorted(gradients, key=lambda gradient: self._bucket(gradient.weight)):
                shape = weight.shape_in(self._parameters[weight.name])
                take(weight, record.dense(shape, slice(example, example + 1))[0])

        for example in chosen.nonzero()[:, 0].tolist():
            norms[example] = self.add_in_parts(partial(parts_of, example))
            factors[:, example] = 0

    def _add_scaled(self, gradients: list[WeightGradient], factors: Tensor) -> None:
        by_bucket = defaultdict(list)
        while gradients:
            by_bucket[self._bucket(gradients[-1].weight)].append(gradients.pop())
        for bucket in sorted(by_bucket):
            super()._add_scaled(by_bucket.pop(bucket), factors)
            self._send()

    def _bucket(self, weight: Weight) -> int:
        return self._store.bucket_of.get(weight.name, -1)

    def _total(self, weight: Weight) -> Tensor:
        """Return where to add to a weight's total. That holds until another bucket's is asked for."""
        if weight.name in self.totals:
            return super()._total(weight)
        bucket = self._bucket(weight)
        if bucket != self._open_bucket:
            self._send()
            names = [name for name, other in self._store.bucket_of.items() if other == bucket]
            _, self._open_totals = flat_zeros({name: self._parameters[name] for name in names})
            self._open_bucket = bucket
        return weight.select(self._open_totals[weight.name])

    def _send(self) -> None:
        if self._open_bucket is not None:
            self._store.add(self._open_bucket, self._open_totals)
        self._open_bucket = None
        self._open_totals = {}


def _length(grad: Tensor) -> float:
    """Return the L2 norm, in float64 if the squares overflow."""
    if not grad.numel():
        return 0.0
    with full_precision(grad.device):
        squared = float(squared_norms(grad.reshape(-1).to(working_dtype(grad))))
        if squared == math.inf:
            squared = float(squared_norms(grad.reshape(-1).double()))
    return math.sqrt(squared)
