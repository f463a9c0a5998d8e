"""The places where the compiler left the model's code to Python, so that nothing there could fuse."""

import os
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:
    from fusepass._compat._graph_breaks import Stop

_CHECKPOINT_SETTING = "skip_fwd_side_effects_in_bwd_under_checkpoint"
_CHECKPOINT = (
    "a checkpointed layer changes Python state, so it runs uncompiled; compile with fusepass.prepare(model), "
    f"or set torch._dynamo.config.{_CHECKPOINT_SETTING} = True"
)
_BRANCH = "the code branches on a tensor's value; use torch.where or torch.cond"
_MASK = (
    "a result's size depends on data, as when a mask picks rows; pass fullgraph=True, "
    "or set torch._dynamo.config.capture_dynamic_output_shape_ops = True"
)
_HINT = re.compile(r"Hint: (.+?)\.?(?:\. |$)", re.MULTILINE)
# Dynamo compiles what follows a graph break as a function of its own.
_RESUMED = re.compile(r"^torch_dynamo_resume_in_(.+)_at_\d+$")


class GraphBreak(TypedDict):
    source: str  # "path:line" of the cause
    reason: str
    skipped: list[str]  # the functions that it keeps from being compiled at all, each with its place


def graph_breaks_of(stops: Iterable["Stop"]) -> list[GraphBreak]:
    """One for each cause, though Dynamo stops at it once for each function that leads there."""
    found: dict[tuple[str, str], GraphBreak] = {}
    for message, path, line, function in stops:
        source, reason = f"{path}:{line}", _reason(message)
        entry = found.setdefault((source, reason), GraphBreak(source=source, reason=reason, skipped=[]))
        if function:
            name = _RESUMED.sub(r"the rest of \1", function.name)
            entry["skipped"].append(f"{name} ({os.path.basename(function.path)}:{function.line})")
    return sorted(found.values(), key=lambda each: (each["reason"] != _CHECKPOINT, not each["skipped"]))


def _reason(message: str) -> str:
    if _CHECKPOINT_SETTING in message:
        return _CHECKPOINT
    if message.startswith(("generic_jump", "Data-dependent branching")):
        return _BRANCH
    if "capture_dynamic_output_shape_ops" in message:
        return _MASK
    cause, hint = message.partition("\n")[0], _HINT.search(message)
    return f"PyTorch says: {cause}" + (f". {hint[1]}" if hint else "")
