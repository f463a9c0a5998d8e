"""The random numbers that Inductor draws from a seed, in ATen's integer ops. They are Philox 4x32-10."""

import torch
from torch import Tensor

_FACTORS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_LOW, _POSITIVE = 2**32 - 1, 2**31 - 1
_SCALE = 4.6566127342e-10  # the largest that keeps the result below 1 in fp32


def uniform(seed: Tensor, rows: int, columns: int, top: int = 0) -> Tensor:
    """Those of a contiguous matrix, from its row `top` on."""
    offsets = torch.arange(top * columns, (top + rows) * columns, device=seed.device).view(rows, columns)
    return (as_in_cpp if seed.is_cpu else as_in_triton)(seed.reshape(()), offsets)


def as_in_cpp(seed: Tensor, offsets: Tensor) -> Tensor:
    return (_first_word(seed & _LOW, offsets) & _POSITIVE).float() * _SCALE


def as_in_triton(seed: Tensor, offsets: Tensor) -> Tensor:
    word = _first_word(seed, offsets)
    return torch.where(word > _POSITIVE, _LOW - word, word).float() * _SCALE


def _first_word(seed: Tensor, offsets: Tensor) -> Tensor:
    """Words lie in the low halves of int64s. A product may wrap round, and still has all its 64 bits."""
    a = offsets & _LOW
    b = c = d = torch.zeros_like(a)
    for turn in range(10):
        p, q = a * _FACTORS[0], c * _FACTORS[1]
        low, high = seed + turn * _KEY_STEPS[0], (seed >> 32) + turn * _KEY_STEPS[1]
        a, b, c, d = ((q >> 32) ^ b ^ low) & _LOW, q, ((p >> 32) ^ d ^ high) & _LOW, p
    return a
