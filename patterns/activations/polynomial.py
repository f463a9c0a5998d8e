"""A normal form in which spellings of one function are equal, whatever their operand order and grouping.

An expression is multiplied out into a polynomial. Its variables are the activation's input, the incoming
gradient, and atoms: calls such as `tanh(p)` on smaller polynomials.
"""

import math
from collections import defaultdict
from collections.abc import Mapping

from fusepass.epilogue.expr import Expr, fold
from fusepass.epilogue.primitives import ACTIVATIONS, CASTS, CLAMPS, expand

# Maps each term, a sorted tuple of variables, to its coefficient.
Polynomial = dict[tuple[int, ...], float]

X: Polynomial = {(0,): 1.0}
GRAD: Polynomial = {(1,): 1.0}

# Coefficients this close are the same number in fp32. Anything further off is another function.
_TOLERANCE = 2.0**-22
_MAX_TERMS = 64
# Written out, these would equal a `maximum` or a `where` that has another gradient at the kink.
_KINKED = frozenset({"relu", *CLAMPS})
# Each is a gradient times a slope, whatever it makes of an infinite gradient.
_SCALINGS = frozenset({"grad", *(f"{name}_grad" for name in ACTIVATIONS if name != "relu")})


def close(p: Polynomial, q: Polynomial) -> bool:
    return p.keys() == q.keys() and all(math.isclose(p[term], q[term], rel_tol=_TOLERANCE) for term in p)


def is_one(number: float) -> bool:
    return math.isclose(number, 1, rel_tol=_TOLERANCE)


def is_plain_product(p: Polynomial) -> bool:
    return len(p) == 1 and all(len(term) <= 2 and max(term, default=0) < 2 for term in p)


def ratio(p: Polynomial, q: Polynomial) -> float | None:
    """The number c with p = c * q, if there is one."""
    if not p or p.keys() != q.keys():
        return None
    term = max(q, key=lambda each: abs(q[each]))
    return p[term] / q[term] if close(p, _scale(q, p[term] / q[term])) else None


def _scale(p: Polynomial, factor: float) -> Polynomial:
    return {term: coefficient * factor for term, coefficient in p.items()}


def _add(p: Polynomial, q: Polynomial) -> Polynomial:
    # A term that cancels stays, as a zero: x - x is not 0 for every x, so it must not match as if it were.
    return {term: p.get(term, 0.0) + q.get(term, 0.0) for term in p | q}


def _multiply(p: Polynomial, q: Polynomial) -> Polynomial:
    product: Polynomial = defaultdict(float)
    for left, a in p.items():
        for right, b in q.items():
            product[tuple(sorted(left + right))] += a * b
    return dict(product)


class Atoms:
    """The atoms of the known activations. An expression with any other cannot be one of them."""

    def __init__(self) -> None:
        self._known: list[tuple[str, list[Polynomial]]] = []

    def normal_form(
        self,
        expr: Expr,
        variables: Mapping[Expr, Polynomial],
        own_cast: str = "to_f32",
        *,
        learn: bool = False,
    ) -> Polynomial | None:
        """`own_cast` rounds to the input's dtype, as every eager op does: it makes no other function."""

        def visit(each: Expr, args: list[Polynomial | None]) -> Polynomial | None:
            if each.op in CASTS:
                return args[0] if each.op in ("to_f32", own_cast) else None
            if not each.args:
                return variables[each] if each.op == "input" else {(): each.value} if each.value else {}
            known = [arg for arg in args if arg is not None]
            result = self._step(each.op, known, learn) if len(known) == len(args) else None
            return result if result is not None and len(result) <= _MAX_TERMS else None

        (basic,) = expand([expr], keep=lambda op: op in _KINKED or op in _SCALINGS)
        return fold([basic], visit)[basic]

    def is_algebraic(self, p: Polynomial) -> bool:
        """Whether arithmetic and square roots alone can compute it."""
        atoms = (self._known[variable - 2] for term in p for variable in term if variable >= 2)
        return all(op in ("inverse", "sqrt") and all(map(self.is_algebraic, args)) for op, args in atoms)

    def _step(self, op: str, args: list[Polynomial], learn: bool) -> Polynomial | None:
        if op == "add":
            return _add(*args)
        if op == "sub":
            return _add(args[0], _scale(args[1], -1))
        if op == "neg":
            return _scale(args[0], -1)
        if op == "mul" or op in _SCALINGS:
            return _multiply(*args)
        if op == "where":  # the condition is an atom that is 0 or 1
            return _add(_multiply(args[0], args[1]), _multiply(_add({(): 1.0}, _scale(args[0], -1)), args[2]))
        if op == "div" and args[1].keys() == {()} and args[1][()]:
            return _scale(args[0], 1 / args[1][()])
        if op == "div":
            inverse = self._atom("inverse", args[1:], learn)
            return inverse and _multiply(args[0], inverse)
        if op == "sigmoid":
            power = self._atom("exp", [_scale(args[0], -1)], learn)
            return power and self._atom("inverse", [_add({(): 1.0}, power)], learn)
        return self._atom(op, args, learn)

    def _atom(self, op: str, args: list[Polynomial], learn: bool) -> Polynomial | None:
        for variable, (known_op, known_args) in enumerate(self._known, start=2):
            if op == known_op and all(map(close, args, known_args)):
                return {(variable,): 1.0}
        if not learn:
            return None
        self._known.append((op, args))
        return self._atom(op, args, learn)
