"""The hot operations: a Triton kernel for float32 CUDA tensors, and a PyTorch reference for the rest."""

import importlib
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dpsgd.errors import SlowPathWarning, reason
from dpsgd.kernels import reference

_MODULES = {"gram_norms": "triton_norms", "tile_norms": "triton_norms", "noised_mean_": "triton_noise"}


def runs_on(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.dtype == torch.float32


def gram_norms(left: Tensor, right: Tensor) -> Tensor:
    return _choose("gram_norms", left)(left, right)


def tile_norms(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    return _choose("tile_norms", left)(left, right)


def noised_mean_(total: Tensor, key: bytes, std: float, divisor: float) -> Tensor:
    return _choose("noised_mean_", total)(total, key, std, divisor)


def _choose(name: str, tensor: Tensor) -> Callable[..., Any]:
    return _checked(name, tensor.device) if runs_on(tensor) else getattr(reference, name)


@cache
def _checked(name: str, device: torch.device) -> Callable[..., Any]:
    """The kernel, if on this device it builds and matches its reference on made-up values."""
    expected = getattr(reference, name)

    def arguments() -> tuple[Any, ...]:
        values = torch.randn(2, 3, 70, 150, generator=torch.Generator().manual_seed(0)).to(device)
        if name == "noised_mean_":
            return values.view(-1)[:5001], bytes(range(32)), 2.0, 3.0
        return values[0], values[1, :, :, :37]

    try:
        kernel = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
        torch.testing.assert_close(kernel(*arguments()), expected(*arguments()), rtol=1e-5, atol=2e-4)
    except Exception as error:
        warnings.warn(
            f"The Triton kernel {name} is unusable on {device}, so PyTorch does its job. "
            f"Reason: {reason(error)}.",
            SlowPathWarning,
            stacklevel=2,
        )
        return expected
    return kernel
