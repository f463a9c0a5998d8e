"""The replacement for a trained loss that takes its gradients ahead, in the forward."""

import math
from collections.abc import Sequence

import torch
from torch.fx import Node

from fusepass._compat._torch import size_hint
from fusepass.engine.nodes import val
from fusepass.engine.pattern import Emit
from fusepass.epilogue.text import to_text
from fusepass.ops.loss.forward_gradients import LOSS
from fusepass.patterns.heads.reductions import LossEnding
from fusepass.patterns.region.replacement import Replacement, emit_items
from fusepass.runtime.loss.row_chunks import why_not_ahead
from fusepass.runtime.target import target_for


def rows_and_depth(a: Node) -> tuple[int, int]:
    """In the example that was traced. A size that depends on data counts as 0."""
    *leading, depth = (size_hint(size) or 0 for size in val(a).shape)
    return math.prod(leading), depth


class ReplacementAhead(Replacement):
    _AHEAD = True
    _ending: LossEnding

    def why_unfit(self) -> str | None:
        if not self._ending.knows_derivatives:
            return "the loss's derivatives are known only in the backward"
        result = val(self._region.root)
        shortest = target_for(result.device).shortest_chunk if self._region.context.only_faster else None
        sizes = rows_and_depth(self._product.a)
        return why_not_ahead(self.epilogue, result.dtype, *sizes, shortest) or super().why_unfit()

    def _emit_results(self, a: Node, weights: Sequence[Node], sides: list[Node], emit: Emit) -> list[Node]:
        factors, vals = self._ending.emit_factors(a, self._sizes, emit), self._vals(val(a))
        counted, text = self._ending.emit_counted(a, self._sizes, emit), to_text(self.epilogue)
        call = emit(LOSS, a, *weights, sides, factors, counted, text, val=[*vals, vals[0].new_empty(())])
        *columns, zero = emit_items(call, emit)
        (loss,) = self._ending.emit_results(columns, self._sizes, emit)
        zero = emit(torch.ops.aten.type_as.default, zero, loss, val=val(loss).clone())
        return [emit(torch.ops.aten.add.Tensor, loss, zero, val=val(loss))]
