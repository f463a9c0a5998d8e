"""Under autocast a fused op casts what `linear` would: the operands, and the product's own bias."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch

from fusepass._torch import OpOverload, untraced
from fusepass.epilogue.expr import call
from fusepass.epilogue.primitives import CASTS
from fusepass.epilogue.program import SOFTMAXES, Output
from fusepass.epilogue.text import parse, promoted, to_text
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
        text = _with_fp32_results(text) if device == "cuda" else text
    with torch.autocast(device, enabled=False):
        return op(*operands, side, text)


@functools.lru_cache(maxsize=256)
def _with_fp32_results(text: str) -> str:
    """CUDA's autocast gives powers and the like in fp32, and a softmax or a sum that names no dtype."""
    text = promoted(text)
    epilogue = parse(text)
    outputs = tuple(
        Output(
            kind, call("to_f32", value) if kind in (*SOFTMAXES, "colsum") and value.op not in CASTS else value
        )
        for kind, value in epilogue.outputs
    )
    return text if outputs == epilogue.outputs else to_text(dataclasses.replace(epilogue, outputs=outputs))


for _op in OVERLOADS:
    for _device, _key in {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}.items():
        LIBRARY.impl(_op, functools.partial(_autocast, _op, _device), _key)
