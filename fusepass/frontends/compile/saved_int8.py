"""Changes what the forward of a quantised model saves, so that its products can fuse in both graphs."""

import torch
from torch.fx import Node

from fusepass._compat._torch import size_key
from fusepass.engine.nodes import CAST_OPS, is_dense, op_name, val
from fusepass.engine.rewrite import erase_unused, origin
from fusepass.engine.search import reached
from fusepass.frontends.compile.links import Links, is_alias, is_overwritten
from fusepass.patterns.aten.pointwise import read_step

_CONVERT = torch.ops.prims.convert_element_type.default
_WIDENING = {*CAST_OPS, "aten.mul", "aten.sub"}
_MOST_WIDENING = 16  # nodes


def save_weights_in_int8(links: Links) -> None:
    """The partitioner saves a weight's floats for the backward. That gets the int8, and widens it again."""
    for saved, link in links.pairs():
        nodes = _widened_weight(saved) if link.users else []
        copies = {x: links.add(x, beside=link) for x in nodes if x.op == "placeholder"}
        for node in nodes[len(copies) :]:
            with link.graph.inserting_before(min(link.users)):
                copies[node] = link.graph.node_copy(node, copies.__getitem__)
            copies[node].meta = origin(node) | {"val": val(node)}
        if nodes:
            link.replace_all_uses_with(copies[saved])
            links.drop(link)


def save_sums_as_floats(links: Links) -> None:
    """No kernel writes int32, so a backward that only scales a product's sums gets them in fp32."""
    for saved, link in links.pairs():
        if op_name(saved) != "aten._int_mm" or not link.users:
            continue
        # The backward may repeat torchao's correction of the sums, under the forward's name for it.
        twins = [(x, y) for x in saved.users for y in link.users if (x.name, x.target) == (y.name, y.target)]
        is_corrected = len(link.users) == len(twins) == 1 and op_name(twins[0][0]) == "aten.sub"
        sums, read = twins[0] if is_corrected and val(twins[0][0]).dtype == torch.int32 else (saved, link)
        if not all(read_step(x) and val(x).dtype == torch.float32 for x in read.users):
            continue
        with sums.graph.inserting_after(sums):
            floats = sums.graph.call_function(_CONVERT, (sums, torch.float32))
        floats.meta = origin(sums) | {"val": val(sums).float()}
        read.replace_all_uses_with(links.add(floats, beside=link))
        erase_unused([read])
        links.drop(link)


def _widened_weight(saved: Node) -> list[Node]:
    """The inputs and then the ops that make it, if it is an int8 input with smaller ones applied to it."""

    def is_step(node: Node) -> bool:
        return is_alias(node) or op_name(node) in _WIDENING

    nodes = reached([saved], lambda x: x.all_input_nodes if is_step(x) else [], _MOST_WIDENING)
    given = [x for x in nodes if not is_step(x)]
    if len(nodes) >= _MOST_WIDENING or not all(map(is_dense, nodes)) or not val(saved).is_floating_point():
        return []
    whole = [val(x).dtype for x in given if size_key(val(x).numel()) == size_key(val(saved).numel())]
    are_inputs = all(x.op == "placeholder" and not is_overwritten(x) for x in given)
    return sorted(nodes) if are_inputs and whole == [torch.int8] else []
