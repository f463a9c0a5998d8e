"""Says why a fused head still writes a tensor with a value for each row and class."""

from torch.fx import Node

from fusepass.engine.effects import reads_metadata_only
from fusepass.engine.nodes import describe, is_tensor, shape
from fusepass.engine.search import SEARCH_LIMIT, reached
from fusepass.ops.calls import call_of
from fusepass.patterns.aten.pointwise import read_step
from fusepass.patterns.aten.views import is_view

# With fewer classes, the logits are too small a part of a model to be worth a word or an argmax's kernel.
SMALLEST_VOCABULARY = 1024


def why_written(fused: Node) -> str | None:
    """None for a softmax that is itself the result."""
    epilogue, weight = call_of(fused).epilogue, call_of(fused).weights[0]
    columns = shape(weight)[-1] if epilogue.needs_whole_rows and is_tensor(weight) else 0
    if isinstance(columns, int) and columns < SMALLEST_VOCABULARY:
        return None
    whole = [at for at, (kind, _) in enumerate(epilogue.outputs) if kind.has_rows and kind.has_columns]
    results = [fused] if is_tensor(fused) else [item for item in fused.users if item.args[1] in whole]

    def passes_on(node: Node) -> bool:
        return node in results or is_view(node) or bool(read_step(node))

    found = reached(results, lambda node: node.users if passes_on(node) else (), SEARCH_LIMIT)
    ends = sorted(node for node in found if not passes_on(node) and not reads_metadata_only(node))
    if ends and ends[0].op != "output":
        what = "the whole softmax, so that is" if epilogue.has_softmax else "all the logits, so they are"
        return f"{describe(ends[0])} reads {what} written; a head can only gather, sum or max each row"
    if ends and not epilogue.has_softmax:
        return (
            "the logits are returned, so they are written; return only the loss. "
            "A prepared model does that in training mode, if it is given labels"
        )
    return None
