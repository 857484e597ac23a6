"""What each kernel computes, in PyTorch. These also serve the devices that Triton does not."""

import functools
import math
import struct

import torch
from torch import Tensor

CHACHA_CONSTANTS = struct.unpack("<4I", b"expand 32-byte k")
NORMALS_PER_BLOCK = 8

_NORM_BLOCK = 2048
_GRAM_TILE = 128  # On a CPU, smaller tiles lose more in efficiency than the triangle saves.
_WORD = 0xFFFFFFFF
_NOISE_BLOCKS = 1 << 18  # Bounds the memory of the int64 temporaries.


def squared_norms(x: Tensor) -> Tensor:
    """The sum of squares along the last axis.

    In blocks, because ``vector_norm`` adds in sequence on a CPU, and on a long row stops seeing small terms.
    """
    width = x.shape[-1]
    if width <= _NORM_BLOCK:
        return torch.linalg.vector_norm(x, dim=-1).square_()
    whole = width // _NORM_BLOCK * _NORM_BLOCK
    blocks = (x if whole == width else x[..., :whole]).view(*x.shape[:-1], whole // _NORM_BLOCK, _NORM_BLOCK)
    total = torch.linalg.vector_norm(blocks, dim=-1).square_().sum(-1)
    return total if whole == width else total.add_(squared_norms(x[..., whole:]))


def gram_block(width: int) -> int:
    """How many terms of a dot product are added in sequence. Near sqrt(width) has the least worst error."""
    return 128 * math.ceil(math.sqrt(width) / 128)


def gram_error(length: int, rows: int, columns: int, dtype: torch.dtype) -> float:
    """To first order, :func:`gram_norms` errs by at most this times ``(sum_t |left_t| |right_t|)^2``.

    A sum in which no term is rounded more than n times errs by at most n half-ulps of its unsigned total.
    """
    dots = sum(min(n, gram_block(n) + math.ceil(n / gram_block(n))) for n in (rows, columns))
    return (dots + 4 * math.log2(length) + 4) * torch.finfo(dtype).eps / 2


def gram_norms(left: Tensor, right: Tensor) -> Tensor:
    """``|left[b].T @ right[b]|^2`` without forming that product: (B, T, P), (B, T, D) -> (B,)."""
    parts = []
    for start in range(0, left.shape[1], _GRAM_TILE):  # The upper triangle, a strip of tokens at a time.
        strip = gram(left[:, start:], _GRAM_TILE).mul_(gram(right[:, start:], _GRAM_TILE))
        if strip.shape[2] > _GRAM_TILE:
            strip[..., _GRAM_TILE:] *= 2
        parts.append(strip.sum((1, 2)))
    return parts[0] if len(parts) == 1 else torch.stack(parts, 1).sum(1)


def gram(x: Tensor, rows: int | None = None) -> Tensor:
    """``x[b, :rows] @ x[b].T``, added in the blocks that :func:`gram_error` assumes."""
    block = gram_block(x.shape[2])
    products = map(torch.bmm, x[:, :rows].split(block, 2), x.mT.split(block, 1))
    return functools.reduce(Tensor.add_, products)


def tile_norms(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """``left[b].T @ right[b]`` and its squared norm: (B, T, P), (B, T, D) -> (B, P, D), (B,)."""
    grads = torch.bmm(left.mT, right)
    return grads, squared_norms(grads.flatten(1))


def chacha20(key: bytes, counters: Tensor, nonce: tuple[int, int] = (0, 0)) -> Tensor:
    """The ChaCha20 block at each counter: (N,) -> (16, N) words, as int64.

    This is RFC 8439, with the first word of its nonce used as the high half of a 64-bit counter.
    """
    words = [*CHACHA_CONSTANTS, *struct.unpack("<8I", key), 0, 0, *nonce]
    start = torch.tensor(words, device=counters.device)[:, None].repeat(1, len(counters))
    start[12], start[13] = counters & _WORD, counters >> 32

    def mix(x: Tensor, y: Tensor, z: Tensor, bits: int) -> tuple[Tensor, Tensor]:
        x = (x + y) & _WORD
        z = z ^ x
        return x, ((z << bits) | (z >> (32 - bits))) & _WORD

    a, b, c, d = start.split(4)
    for turn in (-1, 1) * 10:
        for first, second in ((16, 12), (8, 7)):
            a, d = mix(a, b, d, first)
            c, b = mix(c, d, b, second)
        b, c, d = b.roll(turn, 0), c.roll(2 * turn, 0), d.roll(3 * turn, 0)  # Columns <-> diagonals.
    return (torch.cat([a, b, c, d]) + start) & _WORD


def noised_mean_(total: Tensor, key: bytes, std: float, divisor: float) -> Tensor:
    """``total = (total + std * normal) / divisor``, for a flat float32 ``total`` and a key used only here.

    Block n gives values 8n to 8n + 7. Pair i takes its radius from words i and 4 + i, 64 bits in all, and
    its angle from word 8 + i; the cosine is value i and the sine value 4 + i.
    """
    for i, part in enumerate(total.split(_NOISE_BLOCKS * NORMALS_PER_BLOCK)):
        counters = i * _NOISE_BLOCKS + torch.arange(-(-len(part) // NORMALS_PER_BLOCK), device=total.device)
        high, low, turn, _ = chacha20(key, counters).float().split(4)
        uniform = high * 2.0**-32 + (low + 0.5) * 2.0**-64
        radius, angle = (-2 * uniform.log()).clamp(min=0).sqrt(), turn * (2 * math.pi * 2.0**-32)
        normals = torch.cat([radius * angle.cos(), radius * angle.sin()]).T.flatten()
        part.add_(normals[: len(part)], alpha=std).div_(divisor)
    return total
