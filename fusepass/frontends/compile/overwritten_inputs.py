"""Keeps a compiled backward from reading a tensor that has been overwritten since the forward read it.

The forward itself may overwrite an input: PyTorch's partitioner may compute `h + x` again in the backward,
although `x.add_(1)` followed it. And before the backward, the caller may overwrite any input or result. Eager
then raises if it saved that tensor, and otherwise gives the gradient at the old values.
"""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from fusepass.engine.nodes import is_tensor, shape, size_keys, val
from fusepass.engine.rewrite import origin
from fusepass.engine.search import reached
from fusepass.frontends.compile.links import Links, base_of, is_alias, is_overwritten, readers
from fusepass.ops.gemm import is_fused
from fusepass.ops.snapshots import SNAPSHOT

aten = torch.ops.aten

_RECOMPUTED = (CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE)


def keep_readers_of_overwritten_inputs(joint: Graph) -> None:
    """Forbids computing them again. They are saved only if the backward needs them."""
    writes = joint.find_nodes(op="call_function", target=aten.copy_.default)
    for write in (write for write in writes if not _is_backward(write)):
        for reader in readers(write.all_input_nodes[0]):
            if reader not in writes and reader.op != "output" and not _is_backward(reader):
                _save(reader)


def drop_needless_snapshots(joint: Graph, user_outputs: int) -> None:
    """The caller can overwrite only inputs and results. A checkpoint reads those anew, as in eager."""
    results: Any = joint.output_node().args[0]
    returned = {base_of(node) for node in results[:user_outputs] if isinstance(node, Node)}
    for snapshot in joint.find_nodes(op="call_function", target=SNAPSHOT):
        (source,) = snapshot.all_input_nodes
        base = base_of(source)
        if not _is_recomputed(snapshot):
            if base.op != "call_function" or base in returned:
                _save(snapshot)
                continue
            _save(base)
        snapshot.replace_all_uses_with(source)
        joint.erase_node(snapshot)


def saved_by_eager(joint: Graph) -> set[str]:
    """The names of the inputs that autograd's own formulas read, or a checkpoint does."""
    return {
        node.name
        for node in joint.find_nodes(op="placeholder")
        if any(_is_backward(reader) or _is_recomputed(reader) for reader in readers(node))
    }


def guard_saved_tensors(links: Links, by_eager: Collection[str]) -> None:
    """Inductor returns each view as a tensor with a version of its own, which no write ever moves.

    So the tensor that the caller holds is saved in the view's place, or else a copy is.
    """
    returned = {base_of(node): node for node in links.returned if isinstance(node, Node)}
    for saved, link in links.pairs():
        if base_of(saved).target is SNAPSHOT:  # now that it is a result, Inductor keeps a plain copy
            base_of(saved).target = aten.clone.default
        base, has_fused_reader = base_of(saved), any(map(is_fused, readers(link)))
        if not is_tensor(saved) or 0 in shape(saved) or is_overwritten(base):
            continue
        if base.op == "placeholder":
            is_held, needs_copy = True, base.name not in by_eager and (saved is not base or has_fused_reader)
        else:
            is_held = base in links.returned
            needs_copy = base in returned and not is_held and (has_fused_reader or _is_fused_result(base))
        if needs_copy and (copy := _copy_of(saved)):
            links.swap(link, copy)
        elif is_held and saved is not base:
            _view_in_backward(saved, link, links.add(base, beside=link), links)


def _is_fused_result(node: Node) -> bool:
    return is_fused(node.all_input_nodes[0] if node.target is operator.getitem else node)


def _copy_of(node: Node) -> Node | None:
    """None if that would have other strides, as the copy of an expanded tensor has."""
    example = val(node).clone()
    if size_keys(example.stride()) != size_keys(val(node).stride()):
        return None
    with node.graph.inserting_before(node.graph.output_node()):
        copy = node.graph.call_function(aten.clone.default, (node,))
    copy.meta = origin(node) | {"val": example}
    return copy


def _view_in_backward(view: Node, link: Node, base: Node, links: Links) -> None:
    """With dynamic sizes among its arguments the view stays saved, and its base serves only as the check."""
    *chain, _ = reached([view], lambda node: node.all_input_nodes[:1] if is_alias(node) else ())
    if any(len(node.all_input_nodes) > 1 for node in chain):
        return
    with link.graph.inserting_before(min(link.users, default=link.graph.output_node())):
        for node in reversed(chain):
            base = link.graph.call_function(node.target, (base, *node.args[1:]), node.kwargs)  # type: ignore[arg-type]
            base.meta = origin(node) | {"val": node.meta["val"]}
    link.replace_all_uses_with(base)
    links.drop(link)


def _save(node: Node) -> None:
    node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)  # a checkpoint's own choice stands


def _is_recomputed(node: Node) -> bool:
    return node.meta.get("recompute") in _RECOMPUTED


def _is_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")
