"""Under autocast a fused op casts what `linear` would: the operands, and the product's own bias."""

from __future__ import annotations

import functools
from typing import Any

import torch

from fusepass._torch import OpOverload, untraced
from fusepass.epilogue.text import parse
from fusepass.ops.gemm import LIBRARY, OVERLOADS


@untraced
def _autocast(op: OpOverload, device: str, *args: Any) -> Any:
    *operands, side, text = args
    # The bias needs no cast of its own: the `bias` step keeps the product's dtype.
    if parse(text).autocast:
        dtype = torch.get_autocast_dtype(device)
        operands = [
            x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in operands
        ]
    with torch.autocast(device, enabled=False):
        return op(*operands, side, text)


for _op in OVERLOADS:
    for _device, _key in {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}.items():
        LIBRARY.impl(_op, functools.partial(_autocast, _op, _device), _key)
