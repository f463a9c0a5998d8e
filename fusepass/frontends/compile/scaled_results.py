"""Spares a fused node a result that is only another one times a number, as a LoRA adapter's gradient is.

The adapter's own products are far smaller than that result, so the number is applied after them.
"""

import math
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from fusepass._compat._torch import size_hint
from fusepass.engine.nodes import is_contiguous, op_name, val
from fusepass.engine.rewrite import origin
from fusepass.epilogue.kinds import STORE
from fusepass.frontends.compile.fused_nodes import drop_output
from fusepass.ops.calls import call_of
from fusepass.ops.gemm import is_fused

_VIEWS = ("aten.reshape", "aten.view", "aten.permute")


def scale_after_products(graph: Graph) -> None:
    for node in [node for node in graph.nodes if is_fused(node) and not call_of(node).epilogue.joined]:
        while _drop_one(node):
            pass


def _drop_one(fused: Node) -> bool:
    outputs = call_of(fused).epilogue.outputs
    items: dict[Any, Node] = {user.args[1]: user for user in fused.users if user.target is operator.getitem}
    for position, item in items.items():
        kind, value = outputs[position]
        if kind is not STORE or value.op != "mul" or value.args[1].op != "const":
            continue
        plain = next((each for at, each in items.items() if outputs[at] == (STORE, value.args[0])), None)
        # In fp16 the products could overflow without their scale.
        is_alike = plain and val(plain).dtype == val(item).dtype != torch.float16
        if plain and is_alike and (products := _small_products(item)):
            for product in products:
                _scale(product, value.args[1].value)
            fused.append(plain)
            item.replace_all_uses_with(plain)
            fused.graph.erase_node(item)
            drop_output(fused, position)
            return True
    return False


def _small_products(item: Node) -> list[Node]:
    """Those that read it, once each. Empty unless they are all that does."""
    found, readers = [], [(item, user) for user in item.users]
    for source, node in readers:
        if op_name(node) in _VIEWS:
            readers += [(node, user) for user in node.users]
        elif (
            node.target is torch.ops.aten.mm.default and node.args.count(source) == 1 and is_contiguous(node)
        ):
            found.append(node)
        else:
            return []
    return found if len(set(found)) == len(found) and sum(map(_size, found)) < _size(item) else []


def _size(node: Node) -> float:
    return size_hint(val(node).numel()) or math.inf


def _scale(product: Node, factor: float) -> None:
    with product.graph.inserting_after(product):
        scaled = product.graph.call_function(torch.ops.aten.mul.Tensor, (product, factor))
    scaled.meta = origin(product) | {"val": val(product) * factor}
    product.replace_all_uses_with(scaled, lambda user: user is not scaled)
