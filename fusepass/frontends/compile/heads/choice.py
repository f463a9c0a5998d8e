"""Whether the backend fuses a head. A dynamic size counts as large, so the first batch has no say."""

import math
from typing import NamedTuple

from torch.fx import Node

from fusepass._compat._torch import size_hint
from fusepass.engine.nodes import shape, val
from fusepass.ops.calls import FusedCall, call_of
from fusepass.runtime.dispatch.decisions import decide, decide_in_chunks
from fusepass.runtime.target import target_of
from fusepass.runtime.verdicts import samples

FEWEST_ROWS = 2048
_DYNAMIC_ROWS = 8192
_FEW_LOGITS = 2**20  # too few to matter to memory


class Preference(NamedTuple):
    only_faster: bool
    for_memory: bool = False

    def allows_forward_gradients(self, node: Node) -> bool:
        """Where the graph alone decides, a loss with few rows in its example repeats the product."""
        *leading, depth = (size_hint(size) or 0 for size in val(call_of(node).a).shape)
        return self.only_faster or self.for_memory or math.prod(leading) >= max(2 * depth, FEWEST_ROWS)

    def why_not(self, node: Node, trains: bool, why_repeated: str | None) -> str | None:
        """`why_repeated` says why the backward of a trained loss would compute the product again."""
        call = call_of(node)
        logits = _rows(call) * (size_hint(val(call.weights[0]).shape[1]) or _DYNAMIC_ROWS)
        if not self.only_faster or (self.for_memory and logits >= _FEW_LOGITS):
            return None
        reason = _why_slower(call, trains and call.epilogue.reduces_rows, why_repeated)
        return f"{reason}; {_advice(call, logits)}" if reason and logits >= _FEW_LOGITS else reason


def _is_static(call: FusedCall) -> bool:
    return all(isinstance(size, int) for size in shape(call.a)[:-1])


def _rows(call: FusedCall) -> int:
    return math.prod(shape(call.a)[:-1]) if _is_static(call) else _DYNAMIC_ROWS


def _why_slower(call: FusedCall, is_trained_loss: bool, why_repeated: str | None) -> str | None:
    if (problem := call.foreseen()) is None:
        return "the number of its rows depends on data, so fusing cannot be expected to be faster"
    if not _is_static(call):
        problem = samples.resized(problem, problem.size._replace(rows=_DYNAMIC_ROWS))
    if reason := decide_in_chunks(problem).reason:
        return reason
    if is_trained_loss and why_repeated and problem.k > target_of(problem).deepest_repeated:
        return f"training this head fused would take one more product, because {why_repeated}"
    if call.epilogue.has_stages or (is_trained_loss and not why_repeated):
        return None
    return decide(problem, against_inductor=True).reason


def _advice(call: FusedCall, logits: int) -> str:
    stake = f"{logits * val(call.a).dtype.itemsize / 2**20:,.0f} MiB of logits"
    stake += "" if _is_static(call) else f" for every {_DYNAMIC_ROWS} rows"
    return f'pass options={{"fusepass.prefer": "memory"}} to fuse it anyway, since it has {stake}'
