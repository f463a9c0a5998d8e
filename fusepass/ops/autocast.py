"""Under autocast a fused op casts what `linear` would: the operands, and the product's own bias."""

import dataclasses
import functools
from typing import Any

import torch

from fusepass._compat._torch import OpOverload, untraced
from fusepass.epilogue import expr
from fusepass.epilogue.dtypes import FLOATS
from fusepass.epilogue.kinds import COLSUM, LEFT, RIGHT, SOFTMAXES
from fusepass.epilogue.primitives import CASTS
from fusepass.epilogue.program import Output
from fusepass.epilogue.text import parse, promoted, to_text
from fusepass.ops.calls import FusedCall, read_call
from fusepass.ops.gemm import LIBRARY, OVERLOADS


@untraced
def _autocast(op: OpOverload, device: str, *args: Any) -> Any:
    call = read_call(args)
    # The bias needs no cast of its own: the `bias` step keeps the product's dtype.
    if call.epilogue.autocast:
        dtype = torch.get_autocast_dtype(device)
        factors = call.epilogue.sides_of(LEFT, RIGHT)
        sides = [_cast(x, dtype) if at in factors else x for at, x in enumerate(call.sides)]
        # PyTorch's grouped product ignores autocast.
        a, *weights = call.operands if call.epilogue.has_ends else (_cast(x, dtype) for x in call.operands)
        call = FusedCall(a, weights, sides, _with_fp32_results(call.text) if device == "cuda" else call.text)
    with torch.autocast(device, enabled=False):
        return op(*call.args)


def _cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype) if x.dtype in FLOATS else x


@functools.lru_cache(maxsize=256)
def _with_fp32_results(text: str) -> str:
    """CUDA's autocast gives powers and the like in fp32, and a softmax or a sum that names no dtype."""
    text = promoted(text)
    epilogue = parse(text)
    outputs = tuple(
        Output(
            kind,
            expr.call("to_f32", value) if kind in (*SOFTMAXES, COLSUM) and value.op not in CASTS else value,
        )
        for kind, value in epilogue.outputs
    )
    return text if outputs == epilogue.outputs else to_text(dataclasses.replace(epilogue, outputs=outputs))


for _op in OVERLOADS:
    for _device, _key in {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}.items():
        LIBRARY.impl(_op, functools.partial(_autocast, _op, _device), _key)
