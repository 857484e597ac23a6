"""A random stream for each teacher, even inside one stacked model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from accountants.global_rngs import seeded_python_rngs

# The number of trailing axes over which each of these drops a whole channel.
_CHANNEL_DROPOUTS: dict[Any, int] = {F.dropout1d: 1, F.dropout2d: 2, F.dropout3d: 3}


@contextmanager
def own_generators(key: bytes, device: torch.device | None = None) -> Iterator[None]:
    """Fork every global generator, and reseed it from a 64-byte ``key``."""
    cards = [device] if device is not None and device.type != "cpu" else []
    seed = int.from_bytes(key[:8])
    with torch.random.fork_rng(cards, device_type=cards[0].type if cards else "cpu"), seeded_python_rngs(key):
        torch.default_generator.manual_seed(seed)
        for card in cards:
            with torch.accelerator.device_index(card.index):
                torch.get_device_module(card).manual_seed(seed)
        yield


class OwnStreams(TorchFunctionMode):
    """Serves dropout and ``torch.rand``, ``randn`` and ``randint`` from the stream of the teacher that asks.

    Under vmap, ``position`` is the teacher's place in ``streams``. vmap refuses any other random function.
    """

    def __init__(self, streams: Sequence[np.random.Generator], position: Tensor) -> None:
        super().__init__()
        self._streams, self._position = streams, position

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout or func in _CHANNEL_DROPOUTS:
            return self._dropout(func, *args, **kwargs)
        if kwargs.keys() <= {"dtype", "device"}:
            if func in (torch.rand_like, torch.randn_like):
                like = {"dtype": args[0].dtype, "device": args[0].device}
                return self._floats(func is torch.randn_like, args[0].shape, **like | kwargs)
            if func in (torch.rand, torch.randn) and args:
                shape = args[0] if isinstance(args[0], Sequence) else args
                return self._floats(func is torch.randn, shape, **kwargs)
            if func is torch.randint and len(args) > 1:
                low, high = args[0] if len(args) == 3 else 0, args[-2]
                values = self._draw(lambda stream: stream.integers(low, high, size=tuple(args[-1])))
                return values.to(kwargs.get("device") or "cpu", kwargs.get("dtype"))
        return func(*args, **kwargs)

    def _dropout(
        self, kind: Any, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        if not training or p == 0:
            return input
        shared = min(_CHANNEL_DROPOUTS.get(kind, 0), max(input.ndim - 2, 0))  # Trailing axes with one draw.
        shape = (*input.shape[: input.ndim - shared], *[1] * shared)
        mask = (self._floats(False, shape, device=input.device) >= p).to(input.dtype) * (
            1 / (1 - p) if p < 1 else 0
        )
        return input.mul_(mask) if inplace else input * mask

    def _floats(self, normal: bool, shape: Sequence[int], dtype: Any = None, device: Any = None) -> Tensor:
        method = np.random.Generator.standard_normal if normal else np.random.Generator.random
        values = self._draw(lambda stream: method(stream, tuple(shape), dtype=np.float32))
        return values.to(device or "cpu", dtype or torch.get_default_dtype())

    def _draw(self, draw: Callable[[np.random.Generator], Any]) -> Tensor:
        every = torch.from_numpy(np.stack([draw(stream) for stream in self._streams]))
        return every.index_select(0, self._position.reshape(1))[0]
