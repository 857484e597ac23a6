"""Clipping and summing. The bound on one example's influence is enforced here and nowhere else."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from accountants import checks
from dpsgd.clipping.records import Record
from dpsgd.kernels.reference import squared_norms

# An example whose rounding allowance is above this share of its squared norm has its gradient formed
# directly. Below it, the allowance is added to the norm, which then errs upward by at most half of it.
_MOST_ALLOWANCE = 0.01
_ALIGNMENT = 64


def check_max_grad_norm(value: object) -> float:
    """The lower limit keeps the bound far above the norms that underflow when squared in float32."""
    return checks.number("max_grad_norm", value, "finite and at least 1e-12", lambda x: 1e-12 <= x < math.inf)


def working_dtype(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """No autocast, TF32 or bfloat16 products: what is summed must be what was measured."""
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        backends = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
        reduced = [backend for backend in backends if backend.fp32_precision not in ("ieee", "none")]
        if reduced:
            for backend in backends:
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            try:  # torch has an older switch too, and complains when the two disagree.
                stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision("highest")
            except RuntimeError:
                pass
            for backend in reduced:
                backend.fp32_precision = "ieee"
        yield


class ClippedSum:
    """A running sum of per-example gradients, each scaled to a norm of at most ``max_grad_norm``.

    Privacy:
        Adding an example moves :attr:`totals` by at most ``max_grad_norm`` in L2, up to the rounding of
        the sum. An example whose gradient is not finite adds zero. Call under :func:`full_precision`.
    """

    def __init__(self, parameters: Mapping[str, Tensor], max_grad_norm: float) -> None:
        self._bound = max_grad_norm
        # The totals are views of one flat buffer for each device and type, to be noised in one sweep.
        sizes: Counter[tuple[torch.device, torch.dtype]] = Counter()
        places = []
        for parameter in parameters.values():
            kind = parameter.device, working_dtype(parameter)
            places.append((kind, sizes[kind]))
            sizes[kind] += math.ceil(parameter.numel() / _ALIGNMENT) * _ALIGNMENT
        buffers = {kind: torch.zeros(size, device=kind[0], dtype=kind[1]) for kind, size in sizes.items()}
        self.buffers = list(buffers.values())
        self.totals = {
            name: buffers[kind][start : start + parameter.numel()].view(parameter.shape)
            for (name, parameter), (kind, start) in zip(parameters.items(), places, strict=True)
        }
        self.device = self.buffers[0].device
        wide = any(total.dtype == torch.float64 for total in self.buffers)
        self.dtype = torch.float64 if wide else torch.float32

    def add_records(self, records: Mapping[str, Record], size: int) -> Tensor:
        """Add ``size`` examples, and return their norms."""
        squared, allowance = torch.zeros(2, size, dtype=self.dtype, device=self.device)
        for record in records.values():
            part, slack = record.norms()
            squared += part.to(self.device)
            allowance += slack.to(self.device) if isinstance(slack, Tensor) else slack
        norms = (squared + allowance).sqrt()
        negligible = (1e-6 * min(self._bound, 1.0)) ** 2
        trusted = norms.isfinite() & (allowance <= _MOST_ALLOWANCE * squared + negligible)
        weights = torch.where(trusted, (self._bound / norms).clamp(max=1.0), 0.0)
        norms = torch.where(squared > 0, norms, 0.0)

        suspects = (~trusted).nonzero()[:, 0]
        for i in suspects.tolist():
            one = slice(i, i + 1)
            grads = {name: record.dense(self.totals[name].shape, one)[0] for name, record in records.items()}
            norms[i] = self.add_example(grads)
        for name, record in records.items():
            total = self.totals[name]
            (record.without(suspects) if len(suspects) else record).add_to(total, weights.to(total))
        return norms

    def add_example(self, grads: Mapping[str, Tensor]) -> Tensor:
        """Add one example's gradient, and return its norm."""
        grads = {name: g.to(self.totals[name].dtype) for name, g in grads.items() if g.numel()}
        scale, norm = 1.0, self._norm(grads)
        if norm == math.inf:  # Finite values can still overflow when squared.
            scale = max(float(grad.abs().max()) for grad in grads.values())
            grads = {name: grad / scale for name, grad in grads.items()}
            norm = self._norm(grads) if scale < math.inf else math.inf
        if 0 < norm < math.inf:
            for name, grad in grads.items():
                self.totals[name].add_(grad, alpha=min(scale, self._bound / norm))
        return torch.tensor(norm * scale, dtype=self.dtype, device=self.device)

    def _norm(self, grads: Mapping[str, Tensor]) -> float:
        parts = [squared_norms(grad.reshape(-1)).to(self.device, self.dtype) for grad in grads.values()]
        return math.sqrt(torch.stack(parts).sum()) if parts else 0.0
