"""Tells `FlopCounterMode` of the products that the fused ops run. As in ATen, other steps count nothing."""

import math
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from fusepass.epilogue.kinds import DEPTH_ENDS, LEFT
from fusepass.ops.calls import read_call

_OPS = torch.ops.fusepass


@register_flop_formula([_OPS.gemm_epilogue, _OPS.gated_epilogue, _OPS.gemm_epilogue_backward], get_raw=True)
def _products(*args: Any, **_: Any) -> int:
    call = read_call(args)
    lefts = [call.sides[index] for index in call.epilogue.sides_of(LEFT)]
    groups = len(call.a) if DEPTH_ENDS in call.epilogue.sides else 1  # which share the depth among them
    # The ops that give gradients take `wanted` before their text, and run a product for a and one for b.
    count = len(call.weights) + sum(flag is True for flag in args[-2][:2])
    return 2 * math.prod(call.shape) * (count * call.a.shape[-1] + sum(x.shape[-1] for x in lefts)) // groups
