"""Tells `FlopCounterMode` of the products that the fused ops run. As in ATen, other steps count nothing."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

_OPS = torch.ops.fusepass


@register_flop_formula([_OPS.gemm_epilogue, _OPS.gemm_epilogue_backward])
def _gemm(a: Sequence[int], b: Sequence[int], *rest: Any, **_: Any) -> int:
    # The ops that give gradients take `wanted` before their text, and run a product for a and one for b.
    wanted = [flag for flag in rest[-2][:2] if flag is True]
    return (1 + len(wanted)) * 2 * math.prod(a) * b[-1]


@register_flop_formula(_OPS.gated_epilogue)
def _gated(a: Sequence[int], b: Sequence[int], *rest: Any, **_: Any) -> int:
    return 2 * 2 * math.prod(a) * b[-1]
