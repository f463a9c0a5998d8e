"""The built-in activations, as people write them out.

Operand order and grouping do not matter, and each spelling's gradient is derived from it. So a spelling
is listed only if it calls other functions than the rest do.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

Spelling = Callable[[Tensor], Tensor]


def _cubic(x: Tensor) -> Tensor:
    return math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)


# Keyed by the activation's name in the epilogue language.
SPELLINGS: dict[str, tuple[Spelling, ...]] = {
    # clamp(x, min=0), maximum(x, 0) and where(x > 0, x, 0) differ from ReLU at NaN or in the gradient at 0.
    # They fuse as written.
    "relu": (),
    "gelu": (lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))),),
    "gelu_tanh": (
        lambda x: 0.5 * x * (1 + torch.tanh(_cubic(x))),
        lambda x: x * torch.sigmoid(2 * _cubic(x)),
    ),
}
