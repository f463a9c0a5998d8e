"""The name of an epilogue in reports and node counts, such as `matmul+bias+gelu`."""

import itertools

from fusepass.epilogue.expr import ACCS, Expr, downstream, inputs, walk
from fusepass.epilogue.kinds import (
    COLSUM,
    DEPTH_ENDS,
    GATHER,
    INDICES,
    LABELS,
    LEFT,
    MATRIX,
    ROW_ENDS,
    ROWMAX,
    ROWSUM,
    ROWSUMEXP,
    SEED,
    SOFTMAXES,
    SideKind,
)
from fusepass.epilogue.primitives import (
    ACTIVATIONS,
    CASTS,
    CLAMPS,
    COMPARISONS,
    LOGIC,
    NAMED,
    PRIMITIVES,
    activation_of,
    full_name,
)
from fusepass.epilogue.program import Epilogue

# Casts, masks and stored slopes come and go with the dtype and with training; the label stays.
_UNNAMED = {
    *CASTS,
    *COMPARISONS,
    *LOGIC,
    "type_as",
    "detach",
    "slope",
    *(f"{name}_slope" for name in ACTIVATIONS),
}

WORDS = frozenset({"residual", "bias_grad", "gate", *PRIMITIVES} - _UNNAMED - {*NAMED, *CLAMPS})
_INDEX_WORDS = {GATHER: "gathered", ROW_ENDS: "grouped", DEPTH_ENDS: "grouped"}
_INT8_WORDS = "int8_weights", "int8"
# The other words of labels. Unlike `WORDS`, users' patterns may have these names.
FREE_WORDS = frozenset(
    ("product", "dropout", *_INDEX_WORDS.values(), *_INT8_WORDS, *map(str, SOFTMAXES))
).union(
    *((name, f"{name}_grad") for name in ("cross_entropy", "logsumexp", "softmax_sum", "argmax", ROWSUM.name))
)


def label(epilogue: Epilogue) -> str:
    # What only a row sum computes picks or weighs logits, and is a part of the loss.
    values = [value for kind, value in epilogue.outputs if kind is not ROWSUM]
    values = [value for value in values if not epilogue.results_read([value])]
    on_first, on_second = (downstream(values, [acc]) for acc in ACCS)
    if epilogue.is_gated and not any(map(activation_of, on_first)):
        on_first, on_second = on_second, on_first  # a packed weight may have its gate on the right
    named = on_first - _parts_of_activations(epilogue)
    words = ["matmul", *(_INDEX_WORDS[kind] for kind in INDICES if kind in epilogue.sides)]
    words += [_INT8_WORDS[epilogue.is_integer]] * bool(epilogue.int8)
    for step in epilogue.steps:
        if step not in named or step.op in _UNNAMED or epilogue.is_padding(step):
            continue
        others = [arg for arg in step.args if arg not in on_first]
        if _is_dropout(step, epilogue):
            words.append("dropout")
        elif step.op == "mul" and not on_second.isdisjoint(others):
            words.append("gate")
        elif step.op in ("add", "bias"):
            words.append(_addition({epilogue.side_kinds.get(each, MATRIX) for each in inputs(others)}))
        else:
            words.append("where" if step.op in CLAMPS else full_name(step))
    words += ["bias_grad" for output in epilogue.outputs if output.kind is COLSUM]
    words += [output.kind.name for output in epilogue.outputs if output.kind in SOFTMAXES]
    words += [_reduction(epilogue)] * epilogue.reduces_rows
    return "+".join(word for word, _ in itertools.groupby(words))


def backward_label(epilogue: Epilogue) -> str:
    """Of the node that differentiates a product with row reductions."""
    return f"matmul+{_reduction(epilogue)}_grad"


def label_with_grads(epilogue: Epilogue) -> str:
    """Of the node that computes a loss and its gradients together."""
    return f"{label(epilogue)}+{_reduction(epilogue)}_grad"


def _reduction(epilogue: Epilogue) -> str:
    if not any(output.kind is ROWMAX for output in epilogue.outputs):
        return ROWSUM.name
    if LABELS in epilogue.sides:
        return "cross_entropy"
    read = {epilogue.outputs[at].kind for at in epilogue.results_read(epilogue.values)}
    return "softmax_sum" if ROWSUMEXP in read else "argmax" if read else "logsumexp"


def _is_dropout(step: Expr, epilogue: Epilogue) -> bool:
    """Whether it multiplies by a mask that the kernel draws, or scales what that has kept."""
    if step.op == "mul" and step.args[1].op == "const":
        step = step.args[0]
    read = ({epilogue.side_kinds.get(each) for each in inputs([arg])} for arg in step.args)
    return step.op == "mul" and any(kinds == {SEED} for kinds in read)


def _addition(kinds: set[SideKind]) -> str:
    return "product" if LEFT in kinds else "residual" if MATRIX in kinds else "bias" if kinds else "add"


def _parts_of_activations(epilogue: Epilogue) -> set[Expr]:
    """The steps that spell out a user's activation, and such as the stored ReLU of a squared ReLU."""
    parts: set[Expr] = set()
    for step in epilogue.steps:
        formula = PRIMITIVES[step.op].formula
        if step.op in ("activation", "slope"):
            parts |= set(walk(step.args[:1])) - set(walk(step.args[1:]))
        elif formula and step.op in ACTIVATIONS:
            parts |= set(walk([formula(*step.args)])) - set(walk(step.args))
    return parts
