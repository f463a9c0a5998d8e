"""Under autocast, has a kernel round an fp32 weight as it reads it, so that no 16-bit copy is written."""

import dataclasses
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fusepass.engine.nodes import CAST_OPS, op_name, size_keys, val
from fusepass.engine.rewrite import erase_unused, origin
from fusepass.engine.search import reached
from fusepass.epilogue.kinds import LEFT
from fusepass.epilogue.text import to_text
from fusepass.frontends.compile.links import Links, base_of, is_alias, is_overwritten, readers
from fusepass.ops.calls import FusedCall, call_of
from fusepass.ops.gemm import is_fused
from fusepass.runtime.dispatch.decisions import algo_of, decide
from fusepass.runtime.plans import BARE
from fusepass.runtime.target import target_for

aten = torch.ops.aten


def narrow_weights(graph: Graph) -> None:
    """A copy that another op needs anyway is cheaper to read than the weight."""
    for node in list(filter(is_fused, graph.nodes)):
        call = call_of(node)
        if all(map(_is_only_for_kernels, call.weights)) and _takes_kernel(call):
            rights = [at + 1 for at in call.epilogue.sides_of(LEFT) if _is_narrowed_with(call, at + 1)]
            sides = [_uncast(x, node) if at in rights else x for at, x in enumerate(call.sides)]
            node.args = _narrowed(call, node)._replace(sides=sides).args
            erase_unused(list(call.tensors))


def narrow_head(loss: Node) -> None:
    """For the op that takes a loss's gradients in the forward. The weight's then leaves it in fp32."""
    call = call_of(loss)
    if _cast_behind(call.weights[0]) and _takes_kernel(call):
        narrowed = _narrowed(call, loss)
        loss.args = *narrowed.operands, *loss.args[2:-1], narrowed.text
        erase_unused(list(call.weights))


def save_weights_uncast(links: Links) -> None:
    """The backward casts each weight itself, so that `narrow_weights` can take the cast in both graphs."""
    for saved, link in links.pairs():
        chain = _cast_behind(saved)
        if chain and link.users and all(map(_is_weight_of_kernels, (chain[0], link))):
            weight = links.add(chain[0].all_input_nodes[0], beside=link)
            link.replace_all_uses_with(_repeated(chain, weight, min(link.users)))
            links.drop(link)


def _cast_behind(node: Node) -> list[Node]:
    """The cast of an fp32 input of the graph, and the views from there to the node. Or nothing."""

    def source(each: Node) -> list[Node]:
        return each.all_input_nodes if is_alias(each) and op_name(each) not in CAST_OPS else []

    chain = reached([node], source)[::-1]
    if op_name(chain[0]) not in CAST_OPS or any(len(each.all_input_nodes) != 1 for each in chain):
        return []
    (weight,) = chain[0].all_input_nodes
    wide, narrow = val(weight), val(chain[0])
    is_narrowing = wide.dtype == torch.float32 and narrow.dtype in (torch.bfloat16, torch.float16)
    is_alike = wide.device == narrow.device and size_keys(wide.stride()) == size_keys(narrow.stride())
    fits = weight.op == "placeholder" and is_narrowing and is_alike and val(node).dtype == narrow.dtype
    return chain if fits and not is_overwritten(weight) and target_for(wide.device).narrows_weights else []


def _is_only_for_kernels(node: Node) -> bool:
    return bool(chain := _cast_behind(node)) and all(map(is_fused, readers(chain[0])))


def _is_narrowed_with(call: FusedCall, right: int) -> bool:
    return _is_only_for_kernels(call.sides[right]) and val(call.sides[right]).dtype == val(call.a).dtype


def _is_weight_of_kernels(copy: Node) -> bool:
    """A bare product is replaced only later, by this same decision."""
    for reader in (each for each in readers(copy) if each.op != "output"):
        if reader.target in (aten.mm.default, aten.addmm.default):
            call = FusedCall(reader.args[-2], reader.args[-1:], [], to_text(BARE))
            is_taken = (problem := call.foreseen()) and decide(problem, against_inductor=True).reason is None
        else:
            is_taken = is_fused(reader) and _takes_kernel(call := call_of(reader))
        if not is_taken or base_of(call.a) is copy:
            return False
    return True


def _takes_kernel(call: FusedCall) -> bool:
    """PyTorch's product needs the copy."""
    return (problem := call.foreseen()) is not None and not algo_of(problem).is_library


def _narrowed(call: FusedCall, reader: Node) -> FusedCall:
    text = to_text(dataclasses.replace(call.epilogue, autocast=False))
    return call._replace(weights=[_uncast(x, reader) for x in call.weights], text=text)


def _uncast(node: Node, reader: Node) -> Node:
    cast, *views = _cast_behind(node)
    return _repeated(views, cast.all_input_nodes[0], reader)


def _repeated(chain: list[Node], first: Node, reader: Node) -> Node:
    """The same ops on another first input, just before the reader."""
    with reader.graph.inserting_before(reader):
        for old in chain:
            target: Any = old.target
            first = reader.graph.call_function(target, (first, *old.args[1:]), old.kwargs)
            first.meta = origin(old) | {"val": target(*map_arg(first.args, val), **old.kwargs)}
    return first
