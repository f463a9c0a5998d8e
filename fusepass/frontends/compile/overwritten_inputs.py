"""Keeps a compiled backward from reading an input that the forward has since overwritten.

PyTorch's partitioner may compute `h + x` again in the backward, although `x.add_(1)` followed it.
"""

import operator

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from fusepass.engine.effects import reads_metadata_only


def keep_readers_of_overwritten_inputs(joint: Graph) -> None:
    """Forbids computing them again. They are saved only if the backward needs them."""
    writes = joint.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    pending = [write.all_input_nodes[0] for write in writes if not _is_backward(write)]
    while pending:
        for reader in pending.pop().users:
            if (
                reader in writes
                or reader.op == "output"
                or _is_backward(reader)
                or reads_metadata_only(reader)
            ):
                continue
            if _is_alias(reader):
                pending.append(reader)
            else:  # a checkpoint's own choice stands, as it does in eager
                reader.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _is_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def _is_alias(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or node.target is operator.getitem
