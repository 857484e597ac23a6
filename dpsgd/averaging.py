"""An exponential moving average of the weights. It reads only noised weights, so it costs no privacy."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from accountants import checks
from dpsgd.clipping.precision import working_dtype


class Average:
    """After step t, the decay is ``min(decay, t / (t + 9))``, so that the first weights soon fade."""

    def __init__(self, decay: float) -> None:
        self._decay = checks.number("ema_decay", decay, "above 0 and below 1", lambda x: 0 < x < 1)
        self.values: dict[str, Tensor] = {}  # In float32 or wider, or small updates would round away.
        self.applied = False

    @torch.no_grad()
    def update(self, parameters: Mapping[str, Tensor], step: int) -> None:
        for name, parameter in parameters.items():
            self.values[name] = (
                self.values[name].to(parameter.device)
                if name in self.values
                else parameter.to(working_dtype(parameter), copy=True)
            )
        means = [self.values[name] for name in parameters]
        latest = [each.to(mean.dtype) for each, mean in zip(parameters.values(), means, strict=True)]
        torch._foreach_lerp_(means, latest, 1 - min(self._decay, step / (step + 9)))

    @contextmanager
    def swapped_in(self, parameters: Mapping[str, Tensor]) -> Iterator[None]:
        """In place, since the optimizer and any CUDA graph hold these very tensors."""
        held = {name: each.detach() for name, each in parameters.items() if name in self.values}
        saved, before = {name: each.clone() for name, each in held.items()}, self.applied
        try:
            self.applied = True
            for name, each in held.items():
                each.copy_(self.values[name])
            yield
        finally:
            for name, each in held.items():
                each.copy_(saved[name])
            self.applied = before
