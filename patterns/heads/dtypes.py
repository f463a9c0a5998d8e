"""Gives a loss its dtype. Where no cast fixes that, an exported one follows `.half()` and autocast."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Node

from fusepass.engine.nodes import op_name, val
from fusepass.epilogue.dtypes import Type, infer
from fusepass.epilogue.expr import Expr, inputs_of, walk
from fusepass.epilogue.kinds import LEFT
from fusepass.patterns.heads.reading import Reader
from fusepass.patterns.region.sides import Sides

# What autocast runs in fp32: on every device, and on CUDA alone.
_ALWAYS_FP32 = {
    f"aten.{name}" for name in ("cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss_forward", "kl_div")
}
_FP32_ON_CUDA = {f"aten.{name}" for name in ("sum", "softmax", "log_softmax", "logsumexp", "exp")}


def names_dtype(node: Node) -> bool:
    return any(isinstance(each, torch.dtype) for each in (*node.args, *node.kwargs.values()))


def dtype_rule(reader: Reader, node: Node) -> tuple[Callable[..., Tensor], list[Node]]:
    """A function that casts this node's fp32 value, and the tensors that it takes after that."""
    region, dtype, expr = reader.region, val(node).dtype, reader.value(node).expr
    weight, nodes = region.products[region.root].weight, reader.nodes_under([node])
    if (
        region.context.compiled
        or dtype != val(weight).dtype
        or any(map(names_dtype, (*region.members, *nodes)))
    ):
        return lambda x: x.to(dtype), []
    names = set(map(op_name, nodes))
    promotable = any(step.op == "type_as" and len(set(step.args)) == 1 for step in walk([expr]))
    rule = functools.partial(
        _like_unfused, bool(names & _ALWAYS_FP32), promotable or bool(names & _FP32_ON_CUDA)
    )
    return rule, [weight, *_widening_sides(expr, region.sides)]


def _like_unfused(always_fp32: bool, fp32_on_cuda: bool, x: Tensor, weight: Tensor, *sides: Tensor) -> Tensor:
    """Goes through ops that autocast treats as it does the unfused ones. On no values they launch nothing."""
    like = weight.new_empty((0, 1))
    if always_fp32:
        return x.type_as(like.prod(1))
    like = sum((side.new_empty(0) for side in sides), torch.linalg.vecdot(like, like))
    return x.type_as(like.cumsum(0) if fp32_on_cuda else like)


def _widening_sides(x: Expr, sides: Sides) -> list[Node]:
    """The side inputs that make the logits of a 16-bit product fp32 if they are fp32 themselves."""
    types = {each: sides.type_of(each) for each in inputs_of(x)}
    floats = [each for each, found in types.items() if found.dtype.is_floating_point]
    narrow = types | {each: Type(torch.bfloat16, types[each].rank) for each in floats}
    return [
        node
        for each in floats
        if each in sides.kinds
        and sides.kinds[each] is not LEFT
        and infer([x], narrow | {each: Type(torch.float32, types[each].rank)})[x].dtype == torch.float32
        for node in ([each.value] if isinstance(each.value, Node) else each.value.nodes)
    ]
