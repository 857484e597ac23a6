"""Control of the global generators, on which dropout and augmentation draw.

Whoever knows their seeds knows which mask each position in the batch gets. Removing one example then
shifts the masks of all the rest, and moves the sum by many times the clipping bound.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from accountants import SecureRandom

# Where the Mersenne Twister's 624 words lie in the state of torch's CPU generator.
_STATE_BYTES, _TWISTER = 5056, slice(24, 24 + 624 * 8)


def generators(devices: Iterable[torch.device]) -> list[torch.Generator]:
    """torch's global generators for the CPU and for ``devices``."""
    found = [torch.default_generator]
    for device in dict.fromkeys(devices):
        if device.type == "mps":
            found.append(torch.mps._get_default_mps_generator())
        elif device.type != "cpu":
            found.append(torch.get_device_module(device).default_generators[device.index])
    return found


@contextmanager
def secret_torch_rngs(rng: SecureRandom, devices: Iterable[torch.device]) -> Iterator[None]:
    """Fork torch's global generators, and reseed them from ``rng``."""
    saved = [(generator, generator.get_state()) for generator in generators(devices)]
    try:
        for generator, _ in saved:
            generator.manual_seed(int.from_bytes(rng.secret(8)))
        # The CPU generator keeps 32 bits of a seed, which can be searched; so fill its whole state.
        state = torch.get_rng_state()
        if len(state) != _STATE_BYTES:
            raise RuntimeError(f"torch {torch.__version__} has an unknown generator; upgrade hushgrad")
        words = np.frombuffer(rng.secret(624 * 4), np.uint32).astype(np.uint64)
        state[_TWISTER] = torch.from_numpy(words.view(np.uint8))
        torch.set_rng_state(state)
        yield
    finally:
        for generator, state in saved:
            generator.set_state(state)
