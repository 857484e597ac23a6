"""The arithmetic in which norms and sums are taken."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor


def working_dtype(parameter: Tensor) -> torch.dtype:
    return torch.float64 if parameter.dtype == torch.float64 else torch.float32


def wide_sum(tensor: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    """In float32 at least. A GPU widens the values as it reads them."""
    return tensor.sum(dim, dtype=working_dtype(tensor))


def autocast(x: Tensor) -> Tensor:
    """The copy that autocast would have a product save, which leaves ``x`` free to be overwritten."""
    enabled = torch.is_autocast_enabled(x.device.type) and x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(x.device.type)) if enabled else x


def _backends() -> list[Any]:
    return [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]


def _reduced_backends() -> list[Any]:
    return [backend for backend in _backends() if backend.fp32_precision not in ("ieee", "none")]


def is_reduced(device: torch.device) -> bool:
    return torch.is_autocast_enabled(device.type) or bool(_reduced_backends())


def full_precision(device: torch.device) -> AbstractContextManager[None]:
    """No autocast, TF32 or bfloat16 products: what is summed must be what was measured."""
    return _restored_precision(device) if is_reduced(device) else torch.no_grad()


@contextmanager
def _restored_precision(device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if reduced := _reduced_backends():
            for backend in _backends():
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            try:  # torch has an older switch too, and complains when the two disagree.
                stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision("highest")
            except RuntimeError:
                pass
            for backend in reduced:
                backend.fp32_precision = "ieee"
        yield
