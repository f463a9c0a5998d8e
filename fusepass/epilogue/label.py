"""The name of an epilogue in reports and node counts, such as `matmul+bias+gelu`."""

from __future__ import annotations

import itertools

from fusepass.epilogue.expr import ACC, Expr, downstream, inputs, walk
from fusepass.epilogue.primitives import ACTIVATIONS, CASTS, COMPARISONS, LOGIC, PRIMITIVES
from fusepass.epilogue.program import Epilogue

# Casts, masks and stored slopes come and go with the dtype and with training; the label stays.
_UNNAMED = {*CASTS, *COMPARISONS, *LOGIC, *(f"{name}_slope" for name in ACTIVATIONS)}

WORDS = frozenset({"residual", "bias_grad", *PRIMITIVES} - _UNNAMED)


def label(epilogue: Epilogue) -> str:
    return "+".join(["matmul", *words(epilogue)])


def words(epilogue: Epilogue) -> list[str]:
    on_product = downstream(epilogue.values, [ACC])
    named = on_product - _parts_of_activations(epilogue)
    steps = [step for step in epilogue.steps if step in named and step.op not in _UNNAMED]
    found = [_word(step, epilogue, on_product) for step in steps]
    found += ["bias_grad" for output in epilogue.outputs if output.kind == "colsum"]
    return [word for word, _ in itertools.groupby(found)]


def _parts_of_activations(epilogue: Epilogue) -> set[Expr]:
    """Training may store one too, such as the ReLU inside a squared ReLU."""
    parts: set[Expr] = set()
    for step in epilogue.steps:
        formula = PRIMITIVES[step.op].formula
        if formula and step.op in ACTIVATIONS:
            parts |= set(walk([formula(*step.args)])) - set(walk(step.args))
    return parts


def _word(step: Expr, epilogue: Epilogue, on_product: set[Expr]) -> str:
    if step.op not in ("add", "bias"):
        return step.op
    kinds = {epilogue.side_kinds[each] for each in inputs(arg for arg in step.args if arg not in on_product)}
    if "tile" in kinds:
        return "residual"
    return "bias" if kinds else "add"
