"""Which nodes write to memory, draw random numbers or otherwise care about order."""

import functools
import itertools
import operator

import torch
from torch.fx import Node

from fusepass._compat._torch import OpOverload, is_composite, schema
from fusepass.engine.nodes import arguments, op_name

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
# They update their running statistics, though their schemas do not say so.
_HIDDEN_WRITES = {"aten.batch_norm", "aten.instance_norm", "aten.native_batch_norm", "aten.cudnn_batch_norm"}
# Composite ops may return their input without their schemas saying so. These never do.
_FRESH_COMPOSITES = {f"aten.{name}" for name in ("linear", "matmul", "square", "relu6", "selu", "layer_norm")}
# These return their first input or a copy of it.
_HIDDEN_ALIASES = {"aten._unsafe_view", "aten.type_as", "aten.dropout"}
_PURE_FOREIGN = {"transformers.grouped_mm_fallback", "transformers.grouped_mm_fallback_backward"}
_PURE_FOREIGN |= {f"torchao.{name}_affine" for name in ("choose_qparams", "quantize", "dequantize")}
_NEVER_RANDOM = "aten._scaled_dot_product_flash_attention_for_cpu"  # it has the tag, but refuses dropout
_METADATA_READERS = {"aten.sym_size", "aten._assert_tensor_metadata"}


def reads_metadata_only(node: Node) -> bool:
    return op_name(node) in _METADATA_READERS


def has_one_reader(node: Node) -> bool:
    readers = itertools.filterfalse(reads_metadata_only, node.users)
    return len(list(itertools.islice(readers, 2))) == 1


def is_barrier(node: Node) -> bool:
    """Whether this node may change a tensor or a mode that another one sees. No fusion reaches across it."""
    if node.op in ("placeholder", "get_attr", "output") or node.target is operator.getitem:
        return False
    if not isinstance(node.target, OpOverload):
        return not isinstance(node.meta.get("val"), _NUMBERS)
    return op_name(node) in _HIDDEN_WRITES or (_writes(node.target) and not is_private_write(node))


def is_movable(node: Node) -> bool:
    """Whether this node may run later, or not at all, with no effect but on its own result."""
    if node.op != "call_function" or is_barrier(node):
        return False
    if not isinstance(node.target, OpOverload):
        return True
    known = node.target.namespace in ("aten", "prims", "fusepass") or op_name(node) in _PURE_FOREIGN
    return known and not _is_random(node) and (is_private_write(node) or bool(schema(node.target).returns))


def is_private_write(node: Node) -> bool:
    """Whether this writes to a tensor that nothing else can see, as in `linear(x).relu_()`."""
    return (
        isinstance(node.target, OpOverload) and _writes_only_self(node.target) and _is_private(node.args[0])
    )


def _is_private(node: object) -> bool:
    """Whether the node, and each one that it is a view of, has a single reader, back to a new tensor."""
    while isinstance(node, Node) and isinstance(node.target, OpOverload) and has_one_reader(node):
        if node.target.namespace != "aten":
            return op_name(node) in _PURE_FOREIGN
        aliases = any(result.alias_info for result in schema(node.target).returns)
        if not aliases and op_name(node) not in _HIDDEN_ALIASES:
            return op_name(node) in _FRESH_COMPOSITES or not is_composite(node.target)
        if aliases and not schema(node.target).arguments[0].alias_info:
            return False  # it returns its `out` argument
        node = node.args[0]
    return False


@functools.cache
def _writes_only_self(op: OpOverload) -> bool:
    written = [bool(each.alias_info and each.alias_info.is_write) for each in schema(op).arguments]
    # Export puts a detach_ after every torch.tensor(...).
    changes_view = torch.Tag.inplace_view in op.tags and op is not torch.ops.aten.detach_.default
    is_plain = op.namespace == "aten" and not changes_view
    return is_plain and written[:1] == [True] and not any(written[1:])


def _is_random(node: Node) -> bool:
    assert isinstance(node.target, OpOverload)
    return torch.Tag.nondeterministic_seeded in node.target.tags and not (
        is_idle_dropout(node) or op_name(node) == _NEVER_RANDOM
    )


def is_idle_dropout(node: Node) -> bool:
    if op_name(node) not in ("aten.dropout", "aten.dropout_"):
        return False
    _, probability, training = arguments(node)
    return not training or probability == 0


@functools.cache
def _writes(op: OpOverload) -> bool:
    return schema(op).is_mutable
