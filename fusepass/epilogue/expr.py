"""Pointwise expressions. Equal expressions are one object, so sharing and comparing them is free."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()


class Expr:
    """A named input, a constant, or a primitive applied to other expressions."""

    __slots__ = ("__weakref__", "_inputs", "args", "op", "value")

    op: str  # "input", "const" or the name of a primitive
    args: tuple[Expr, ...]
    value: Any  # an input's name, a constant's number, or the name of a user's activation
    _inputs: tuple[Expr, ...] | None  # kept by `inputs_of`

    def __new__(cls, op: str, args: tuple[Expr, ...] = (), value: Any = None) -> Expr:
        # As keys, floats would confuse 0.0 with -0.0 and never find NaN again.
        key = (op, args, repr(value) if op == "const" else value)
        self = _interned.get(key)
        if self is None:
            self = super().__new__(cls)
            self.op, self.args, self.value, self._inputs = op, args, value, None
            self = _interned.setdefault(key, self)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.op, self.args, self.value)

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.args))})" if self.args else str(self.value)

    def __add__(self, other: Operand) -> Expr:
        return call("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return call("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return call("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return call("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return call("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return call("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return call("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return call("div", other, self)

    def __neg__(self) -> Expr:
        return call("neg", self)


Operand = Expr | float


def leaf(name: Hashable) -> Expr:
    return Expr("input", (), name)


def const(number: float) -> Expr:
    return Expr("const", value=float(number))


def call(op: str, *args: Operand, name: str | None = None) -> Expr:
    return Expr(op, tuple(arg if isinstance(arg, Expr) else const(arg) for arg in args), name)


def side(index: int) -> Expr:
    """The side input at this position of the op's `side` list."""
    return leaf(f"s{index}")


ACC = leaf("acc")
ACC2 = leaf("acc2")  # the second product of a gated op
ACCS = (ACC, ACC2)


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Every expression under the roots, once, arguments before their users."""
    order: dict[Expr, None] = {}
    # No recursion: written out in basic steps, a long epilogue is deeper than Python's stack.
    path: list[Expr] = []
    pending = [iter(roots)]
    while pending:
        for expr in pending[-1]:
            if not expr.args:
                order[expr] = None
            elif expr not in order:
                path.append(expr)
                pending.append(iter(expr.args))
                break
        else:
            pending.pop()
            if path:
                order[path.pop()] = None
    return list(order)


def inputs(roots: Iterable[Expr]) -> list[Expr]:
    return [expr for expr in walk(roots) if expr.op == "input"]


def inputs_of(root: Expr) -> tuple[Expr, ...]:
    """`inputs([root])`, found once: an expression never changes."""
    if not root.args:  # a leaf that held itself would be freed only by the garbage collector
        return (root,) if root.op == "input" else ()
    if root._inputs is None:
        root._inputs = tuple(inputs([root]))
    return root._inputs


def fold(roots: Iterable[Expr], visit: Callable[[Expr, list[T]], T]) -> dict[Expr, T]:
    """Calls `visit` on each expression with the results for its arguments."""
    results: dict[Expr, T] = {}
    for expr in walk(roots):
        results[expr] = visit(expr, [results[arg] for arg in expr.args])
    return results


def rebuilt(expr: Expr, args: Iterable[Expr]) -> Expr:
    args = tuple(args)
    return expr if args == expr.args else Expr(expr.op, args, expr.value)


def substitute(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    return fold([root], lambda expr, args: replacements.get(expr) or rebuilt(expr, args))[root]


def downstream(roots: Iterable[Expr], sources: Iterable[Expr]) -> set[Expr]:
    """The expressions under the roots that depend on a source, the sources included."""
    reached = set(sources)
    for expr in walk(roots):
        if not reached.isdisjoint(expr.args):
            reached.add(expr)
    return reached
