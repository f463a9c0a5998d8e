"""Attention under the backend: where it is found, and how its op becomes a call of the kernel.

PyTorch's fused attention is replaced in Inductor's last graphs. With dropout, a CPU has only the written-out
form, whose probabilities autograd would save. So that is replaced in Dynamo's graph, with its backward.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule

from fusepass._compat import _inductor, _lowering, _torch
from fusepass.epilogue.dtypes import FLOATS
from fusepass.frontends.compile.lowering import deciding, emit, inlined
from fusepass.ops.attention import BACKWARD, FORWARD, as_pytorch, read_call
from fusepass.ops.gemm import LIBRARY
from fusepass.runtime import attention
from fusepass.runtime.attention import Call
from fusepass.runtime.dispatch.attention import decide
from fusepass.runtime.problem import Layout, known
from fusepass.runtime.target import target_for

LIBRARY.define(
    "attention_with_dropout(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, "
    "float dropout_p=0.0, bool is_causal=False, *, float? scale=None, bool enable_gqa=False) -> Tensor"
)


def take_dropout(module: GraphModule) -> None:
    """Points the calls with dropout at an op that chooses as it is traced, when autocast has had its say."""
    for node in module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        dropout = node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p")
        example = node.meta.get("example_value")
        if (
            isinstance(dropout, float)
            and 0 < dropout < 1
            and type(example) is _torch.FakeTensor
            and example.is_cpu
        ):
            node.target = torch.ops.fusepass.attention_with_dropout.default
    module.recompile()


def _with_dropout(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    sides = [] if mask is None else [mask]
    if _can_take(q, k, v, mask, scale):
        if torch.is_autocast_enabled("cpu"):
            dtype = torch.get_autocast_dtype("cpu")
            q, k, v, *sides = (x.to(dtype) if x.dtype in FLOATS else x for x in (q, k, v, *sides))
        form = as_pytorch(q.shape[-1], sides[0].dtype if sides else None, is_causal, scale)
        form = form._replace(dropout=dropout, order=(0, 1, 2, 3))
        call = Call(form, q, k, sides, v).map(Layout.of)
        if not any(decide(call, is_backward, against_pytorch=False).reason for is_backward in (False, True)):
            return FORWARD(str(form), q, k, sides, v, _inductor.draw_seed(q.device))[0]
    return F.scaled_dot_product_attention(
        q, k, v, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _can_take(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> bool:
    """Dynamo has run the call on examples, so it is valid. But PyTorch also broadcasts q, k and v."""
    if any(x.dim() != 4 or x.dtype not in FLOATS for x in (q, k, v)) or (
        mask is not None and mask.requires_grad
    ):
        return False
    alike = (
        (q.shape[0], k.shape[0]),
        (k.shape[0], v.shape[0]),
        (k.shape[1], v.shape[1]),
        (q.shape[1] % k.shape[1], 0),
    )
    is_sized = all(_torch.size_hint(size) for x in (q, k, v) for size in x.shape)
    return (
        is_sized
        and all(known(x == y) for x, y in alike)
        and (scale is not None or isinstance(q.shape[3], int))
    )


LIBRARY.impl("attention_with_dropout", _with_dropout, "CompositeImplicitAutograd")


def _lower(*args: Any) -> Sequence[Any]:
    call = read_call(*args)
    # Inductor would give T5's bias the order of its table, with the heads innermost, which is slow to read.
    for side in call.sides:
        _lowering.prefer_contiguous(side)
    call = call.map(_lowering.in_memory)
    layouts = call.map(_layout)
    with deciding():
        # Inductor may have given a side input other strides than its example had, and so another kernel.
        if decide(layouts, bool(call.saved), against_pytorch=False).reason:
            return inlined(functools.partial(_in_aten, call), *call.tensors)
    results = [_lowering.allocate_permuted(*each, layouts.q.device) for each in layouts.results()]
    kernel = target_for(layouts.q.device).attention(layouts, list(map(_layout, results)))
    emit([kernel], call.tensors, results)
    return results


def _layout(x: Any) -> Layout:
    return Layout(*_lowering.layout_of(x))


def _in_aten(like: Call, q: Tensor, k: Tensor, *rest: Tensor) -> list[Tensor]:
    count = len(like.sides)
    call = Call(like.form, q, k, rest[:count], rest[count], rest[count + 1], rest[count + 2 :])
    return [x.to(result.dtype) for x, result in zip(attention.in_aten(call), call.results(), strict=True)]


_lowering.register(FORWARD, _lower)
_lowering.register(BACKWARD, _lower)
