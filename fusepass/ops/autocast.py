"""Under autocast the fused op casts what `linear` would: the operands, and the product's own bias."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from fusepass._torch import OpOverload
from fusepass.epilogue.text import parse
from fusepass.ops.gemm import LIBRARY, OVERLOADS, Tensors


def _autocast(
    op: OpOverload, device: str, a: torch.Tensor, b: torch.Tensor, side: Sequence[torch.Tensor], epilogue: str
) -> torch.Tensor | Tensors:
    # The bias needs no cast of its own: the `bias` step keeps the product's dtype.
    if parse(epilogue).autocast:
        dtype = torch.get_autocast_dtype(device)
        a, b = (x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in (a, b))
    with torch.autocast(device, enabled=False):
        return op(a, b, side, epilogue)


for _op in OVERLOADS.values():
    for _device, _key in {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}.items():
        LIBRARY.impl(_op, functools.partial(_autocast, _op, _device), _key)
