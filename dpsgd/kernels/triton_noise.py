"""The Triton kernel for noise: ChaCha20 (RFC 8439) and Box-Muller, fused with the division."""

import struct

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpsgd.kernels.reference import CHACHA_CONSTANTS, NORMALS_PER_BLOCK

NOISE_TILES = {"BLOCK": 128}


@triton.jit
def _mix(x, y, z, BITS: tl.constexpr):
    x += y
    z ^= x
    return x, (z << BITS) | (z >> (32 - BITS))


@triton.jit
def _quarter_round(a, b, c, d):
    a, d = _mix(a, b, d, 16)
    c, b = _mix(c, d, b, 12)
    a, d = _mix(a, b, d, 8)
    c, b = _mix(c, d, b, 7)
    return a, b, c, d


@triton.jit
def _four_words(ptr, zeros):
    return (
        zeros + tl.load(ptr).to(tl.uint32, bitcast=True),
        zeros + tl.load(ptr + 1).to(tl.uint32, bitcast=True),
        zeros + tl.load(ptr + 2).to(tl.uint32, bitcast=True),
        zeros + tl.load(ptr + 3).to(tl.uint32, bitcast=True),
    )


@triton.jit
def chacha20_words(state_ptr, counters):
    """The first 12 words of the block at each 64-bit counter, which replaces words 12 and 13 of the state."""
    zeros = tl.zeros(counters.shape, tl.uint32)
    s0, s1, s2, s3 = _four_words(state_ptr, zeros)
    s4, s5, s6, s7 = _four_words(state_ptr + 4, zeros)
    s8, s9, s10, s11 = _four_words(state_ptr + 8, zeros)
    _, _, x14, x15 = _four_words(state_ptr + 12, zeros)
    x12, x13 = counters.to(tl.uint32), (counters >> 32).to(tl.uint32)
    x0, x1, x2, x3, x4, x5, x6, x7, x8, x9, x10, x11 = s0, s1, s2, s3, s4, s5, s6, s7, s8, s9, s10, s11
    for _round in range(10):
        x0, x4, x8, x12 = _quarter_round(x0, x4, x8, x12)
        x1, x5, x9, x13 = _quarter_round(x1, x5, x9, x13)
        x2, x6, x10, x14 = _quarter_round(x2, x6, x10, x14)
        x3, x7, x11, x15 = _quarter_round(x3, x7, x11, x15)
        x0, x5, x10, x15 = _quarter_round(x0, x5, x10, x15)
        x1, x6, x11, x12 = _quarter_round(x1, x6, x11, x12)
        x2, x7, x8, x13 = _quarter_round(x2, x7, x8, x13)
        x3, x4, x9, x14 = _quarter_round(x3, x4, x9, x14)
    return (
        x0 + s0, x1 + s1, x2 + s2, x3 + s3, x4 + s4, x5 + s5,
        x6 + s6, x7 + s7, x8 + s8, x9 + s9, x10 + s10, x11 + s11,
    )  # fmt: skip


@triton.jit
def _add_pair(total_ptr, offsets, size, high, low, turn, std, divisor):
    uniform = high.to(tl.float32) * 2.0**-32 + (low.to(tl.float32) + 0.5) * 2.0**-64
    radius = std * tl.sqrt_rn(tl.maximum(-2.0 * tl.log(uniform), 0.0))
    angle = turn.to(tl.float32) * (6.283185307179586 * 2.0**-32)
    first = tl.load(total_ptr + offsets, mask=offsets < size)
    tl.store(total_ptr + offsets, (first + radius * tl.cos(angle)) / divisor, mask=offsets < size)
    second = tl.load(total_ptr + offsets + 4, mask=offsets + 4 < size)
    tl.store(total_ptr + offsets + 4, (second + radius * tl.sin(angle)) / divisor, mask=offsets + 4 < size)


@triton.jit(do_not_specialize=["size"])
def noised_mean_kernel(total_ptr, state_ptr, size, std, divisor, BLOCK: tl.constexpr):
    """total = (total + std * normal) / divisor. One ChaCha20 block per lane gives eight values."""
    counters = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    w0, w1, w2, w3, w4, w5, w6, w7, w8, w9, w10, w11 = chacha20_words(state_ptr, counters)
    _add_pair(total_ptr, counters * 8, size, w0, w4, w8, std, divisor)
    _add_pair(total_ptr, counters * 8 + 1, size, w1, w5, w9, std, divisor)
    _add_pair(total_ptr, counters * 8 + 2, size, w2, w6, w10, std, divisor)
    _add_pair(total_ptr, counters * 8 + 3, size, w3, w7, w11, std, divisor)


def initial_state(key: bytes, device: torch.device, nonce: tuple[int, int] = (0, 0)) -> Tensor:
    """In a tensor, since Triton may specialise on a scalar argument and write it to its cache."""
    packed = struct.pack("<4I32s4I", *CHACHA_CONSTANTS, key, 0, 0, *nonce)
    return torch.frombuffer(bytearray(packed), dtype=torch.int32).to(device)


def noised_mean_(total: Tensor, key: bytes, std: float, divisor: float) -> Tensor:
    if len(total):
        grid = (triton.cdiv(len(total), NOISE_TILES["BLOCK"] * NORMALS_PER_BLOCK),)
        with torch.cuda.device_of(total):
            noised_mean_kernel[grid](
                total, initial_state(key, total.device), len(total), float(std), float(divisor), **NOISE_TILES
            )
    return total
