"""Decides whether an epilogue may run on the parts of a product that have yet to be added up."""

import functools

from fusepass.epilogue.expr import ACCS, Expr, downstream, inputs, side, walk
from fusepass.epilogue.primitives import CASTS, expand
from fusepass.epilogue.program import Epilogue


@functools.lru_cache(maxsize=256)
def addends(epilogue: Epilogue) -> frozenset[int] | None:
    """The side inputs that, together with the products, the epilogue is linear in. None if it is not linear.

    Given parts of these and the whole of every other side input, it computes a part of each output.
    """
    roots = expand(epilogue.values)
    on_product = downstream(roots, ACCS)
    parts, factors = set(roots), []
    for expr in reversed(walk(roots)):
        if expr in parts and expr.op != "input":
            linear = _linear_arguments(expr, on_product)
            if linear is None:
                return None
            parts.update(expr.args[at] for at in linear)
            factors += [arg for at, arg in enumerate(expr.args) if at not in linear]
    if not parts.union(ACCS).isdisjoint(inputs(factors)):
        return None
    return frozenset(index for index in range(len(epilogue.sides)) if side(index) in parts)


def _linear_arguments(expr: Expr, on_product: set[Expr]) -> tuple[int, ...] | None:
    """The positions of the arguments that a step is linear in while the others are held fixed."""
    if expr.op == "const":
        return () if expr.value == 0 else None
    if expr.op == "mul":
        return (1,) if expr.args[1] in on_product or expr.args[0].op == "const" else (0,)
    if expr.op in ("neg", "div", *CASTS):
        return (0,)
    return {"add": (0, 1), "sub": (0, 1), "where": (1, 2)}.get(expr.op)
