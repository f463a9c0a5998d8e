"""What keeps a head's calls from being brought together and replaced."""

from collections.abc import Collection

import torch
from torch.fx import Graph, Node

from fusepass._compat._torch import (
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    enter_autocast,
    exit_autocast,
    is_alias_of,
    set_grad_enabled,
    was_written,
)
from fusepass.frontends.compile.heads.nodes import called, is_without_grad, name, tensors

# Functions, tensor methods and Python operators that only compute a value, though no ATen op has their name.
_PURE = {
    *("float", "half", "bfloat16", "long", "int", "bool", "type", "getattr", "getitem", "ndimension"),
    *("truediv", "floordiv", "mod", "and_", "or_", "invert"),
}
_IN_PLACE_OPERATORS = {"setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "iand", "ior"}
_AUTOGRAD_STATE = {"retain_grad", "backward", "requires_grad_", "detach_", "record_stream", "set_"}
_SELECTIONS = {"getitem", "index", "masked_select", "nonzero"}


def has_special_autograd(graph: Graph) -> bool:
    """Forward mode and second derivatives need the plain ops, and inference mode has no backward to plan."""
    return any(
        called(node).endswith(("enter_dual_level", "enter_inference_mode")) or node.kwargs.get("create_graph")
        for node in graph.nodes
    )


def selects_by_data(call: Node) -> bool:
    by_mask = name(call) in _SELECTIONS and any(x.dtype == torch.bool for x in tensors(call))
    return by_mask or bool(call.meta.get("unbacked_bindings"))


def only_computes(call: Node) -> bool:
    """Whether it writes to no tensor and changes no mode."""
    return (_is_known(call) or called(call).startswith("_assert")) and not _may_write(call, tensors(call))


def why_not_move(call: Node) -> str | None:
    """Why this call, which follows from the product, cannot be traced and put off."""
    if selects_by_data(call):
        return f"{called(call)} picks rows or classes by their data; pick from each row's loss instead"
    if name(call) == "setitem":
        return "an assignment to an index changes the logits or the losses; use masked_fill or torch.where"
    if any(word in called(call) for word in ("redistribute", "full_tensor", "to_local")):
        return "the logits leave their DTensor before the loss; keep them in it, under loss_parallel()"
    if _is_known(call) and not (_is_in_place(call) and is_without_grad(call)):
        return None
    return f"{called(call)} reads the logits and may have a side effect; call it after the loss"


def why_not_pass(node: Node, read: Collection[torch.Tensor]) -> str | None:
    """Why calls that read these tensors cannot be put off until after this one."""
    if not node.op.startswith("call") or node.target in (enter_autocast, exit_autocast, set_grad_enabled):
        return None
    if (_is_known(node) or isinstance(node.target, HigherOrderOperator)) and not _may_write(node, read):
        return None
    return (
        f"{called(node)} may change a tensor or a mode between the product and the loss; move it out of there"
    )


def why_not_replace(calls: list[Node], inputs: list[Node], logits: Collection[Node]) -> str | None:
    """What the rest of the graph does that a fused head would not survive."""
    for user in (user for node in logits for user in node.users):
        # Stored logits are no longer on the loss's way back, so a hook on them would miss its gradient.
        if user.op != "output" and not _is_known(user):
            return f"{called(user)} may need the gradient of the logits; detach them for it"
    # The backward reads them again, and Dynamo's example values show them only as they end up.
    written = [x for call in calls for x in tensors(call, inputs) if was_written(x)]
    node = calls[-1].next
    while written and node.op != "output":
        if _may_write(node, written):
            return f"{called(node)} may later change an input of the head; write it out of place"
        node = node.next
    return None


def _is_known(node: Node) -> bool:
    """Whether the call has no effect but on its result and its tensors."""
    word = name(node)
    if not word or word in _AUTOGRAD_STATE or node.kwargs.get("out") is not None:
        return False
    if isinstance(node.target, OpOverload | OpOverloadPacket) or _is_functional(node):
        return True
    return hasattr(torch.ops.aten, word) or word in _PURE | _IN_PLACE_OPERATORS or word.startswith("sym_")


def _is_functional(node: Node) -> bool:
    return getattr(node.target, "__module__", None) == "torch.nn.functional"


def _is_in_place(node: Node) -> bool:
    word = name(node)
    return word in _IN_PLACE_OPERATORS or (word.endswith("_") and word not in _PURE)


def _may_write(node: Node, read: Collection[torch.Tensor]) -> bool:
    """A tensor's version tells whether any call wrote it, and a call's name whether this one could have."""
    # Such as relu(inplace=True) and embedding(max_norm=...), which their names do not give away.
    if not (_is_in_place(node) or _is_functional(node) or not _is_known(node)):
        return False
    return any(was_written(x) and is_alias_of(x, y) for x in tensors(node) for y in read)
