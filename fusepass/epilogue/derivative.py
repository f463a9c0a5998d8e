"""Differentiates an epilogue: what its forward kernel must also store, and the pointwise backward."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple

import torch

from fusepass.epilogue.bind import step_types
from fusepass.epilogue.dtypes import Type
from fusepass.epilogue.expr import (
    ACC,
    ACCS,
    Expr,
    call,
    const,
    downstream,
    fold,
    inputs,
    leaf,
    rebuilt,
    side,
    substitute,
    walk,
)
from fusepass.epilogue.kinds import COLSUM, LEFT, MATRIX, SCALAR, STORE, SideKind
from fusepass.epilogue.primitives import CAST_TO, CASTS, COMPARISONS, LOGIC, PRIMITIVES, Derivative, expand
from fusepass.epilogue.program import Epilogue, Output

# Past this many extra tiles it is cheaper to store the accumulator and repeat the pointwise steps.
MAX_SAVED = 2
# The steps that a rounding error can turn into a different gradient altogether.
_JUMPS = frozenset({*COMPARISONS, "relu", "leaky_relu_slope", "hardswish_slope"})

_X = leaf("x")
# What a derivative can do to a constant gradient; a cast leaves it as it is.
_ON_NUMBERS: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
}


class Source(NamedTuple):
    """Where the backward finds one of its inputs: the gradient of an output, an output, or a side input."""

    kind: Literal["grad", "output", "side"]
    position: int


class Forward(NamedTuple):
    epilogue: Epilogue  # the original outputs, then those that only the backward reads
    saved: tuple[Source, ...]
    differentiable: tuple[bool, ...]  # for each original output
    stored: Mapping[Expr, Expr]  # how the backward reads each value that it does not compute again
    # What eager would not have saved. The program is free to overwrite that before the backward.
    copied: frozenset[Source]


class Backward(NamedTuple):
    epilogue: Epilogue
    sources: tuple[Source, ...]  # the first is read as the accumulator, the others as side inputs
    # For each product and each side input: an output of `epilogue`, a gradient to pass on as it is, or None.
    results: tuple[int | Source | None, ...]


def gradients(seeds: Iterable[tuple[Expr, Expr]], targets: Iterable[Expr]) -> list[Expr | None]:
    """Reverse-mode differentiation. `seeds` pairs each result with its gradient."""
    seeds, targets = list(seeds), list(targets)
    roots = expand((value for value, _ in seeds), keep=lambda op: _derivative(op) is not None)
    needed = downstream(roots, targets)
    totals: dict[Expr, Expr] = {}

    def add(expr: Expr, grad: Expr | None) -> None:
        if grad is not None and expr in needed:
            totals[expr] = totals[expr] + grad if expr in totals else grad

    for root, (_, grad) in zip(roots, seeds, strict=True):
        add(root, grad)
    for expr in reversed(walk(roots)):
        if expr in totals and expr.args:
            derivative = _derivative(expr.op)
            assert derivative is not None
            for arg, part in zip(expr.args, derivative(totals[expr], expr, *expr.args), strict=True):
                add(arg, part)
    return [totals.get(target) for target in targets]


def _derivative(op: str) -> Derivative | None:
    return _named_derivative if op == "activation" else PRIMITIVES[op].derivative


def _named_derivative(grad: Expr, result: Expr, value: Expr, x: Expr) -> list[Expr | None]:
    formula = substitute(value, {x: _X})
    if inputs([formula]) != [_X]:
        return [grad, None]  # not a function of x alone, so there is no one slope to store
    return [None, named_gradient(result.value, formula, grad, x)]


def named_gradient(name: str, formula: Expr, grad: Expr, x: Expr) -> Expr:
    """The gradient through a user's activation, whose formula has one input."""
    (variable,), seed = inputs([formula]), leaf("seed")
    (slope,) = gradients([(formula, seed)], [variable])
    slope = folded(substitute(slope or const(0), {seed: const(1), variable: x}))
    return call("grad", grad, call("slope", slope, x, name=name), name=name)


def folded(root: Expr) -> Expr:
    """Does the arithmetic on numbers alone, for which the text form has no place."""

    def visit(expr: Expr, args: list[Expr]) -> Expr:
        if expr.op == "mul" and const(1) in args:
            return args[args[0] is const(1)]
        if args and all(arg.op == "const" for arg in args):
            return const(_ON_NUMBERS.get(expr.op, lambda x: x)(*(arg.value for arg in args)))
        return rebuilt(expr, args)

    (basic,) = expand([root], keep=lambda op: not op.endswith("grad"))
    return fold([basic], visit)[basic]


@functools.lru_cache(maxsize=256)
def plan_forward(epilogue: Epilogue, wanted: tuple[bool, ...], dtype: torch.dtype) -> Forward:
    """`wanted` says which gradients are needed: those of both products, then each side input's."""
    seeds = _seeds(epilogue, [value.op not in (*COMPARISONS, *LOGIC) for value in epilogue.values])
    roots = [grad for grad in _gradients(seeds, wanted) if grad is not None]
    outputs = list(epilogue.outputs)
    needs = _forward_values(roots, [grad for _, grad in seeds], epilogue.accumulators)
    tiles = {need: _tile_for(need, outputs, dtype) for need in needs}
    if sum(tile not in outputs for tile in tiles.values()) > MAX_SAVED:
        tiles = (_sums(needs, epilogue) or tiles) if LEFT in epilogue.sides else _products(needs, dtype)
    outputs += [tile for tile in tiles.values() if tile not in outputs]
    places = {value: Source("output", outputs.index(tile)) for value, tile in tiles.items()}
    stored = {value: _read_back(value, tiles[value], at, dtype) for value, at in places.items()}
    reading = _reading(roots, epilogue, stored)
    read = [each.value for each in inputs(reading)]
    on_grad = downstream(reading, [grad for _, grad in seeds])
    repeated = inputs(step for step in walk(reading) if step.args and step not in on_grad)
    # Eager keeps the halves of a joined result by themselves.
    halves = {at for right in epilogue.joined for at in (right - 1, right)}
    returned = [
        at
        for value, at in places.items()
        if at.position < len(epilogue.outputs) and (value not in needs or at.position in halves)
    ]
    return Forward(
        dataclasses.replace(epilogue, outputs=tuple(outputs)),
        tuple(source for source in read if source.kind != "grad"),
        tuple(Source("grad", index) in read for index in range(len(epilogue.outputs))),
        stored,
        frozenset([*returned, *(each.value for each in repeated if each.value.kind == "side")]),
    )


@functools.lru_cache(maxsize=256)
def plan_backward(
    epilogue: Epilogue,
    wanted: tuple[bool, ...],
    given: tuple[bool, ...],
    dtype: torch.dtype,
    side_types: tuple[Type, ...],
) -> Backward:
    """`given` says which outputs received a gradient; `dtype` is the product's."""
    forward = plan_forward(epilogue, wanted, dtype)
    kinds: list[SideKind] = [MATRIX, MATRIX, *epilogue.sides]
    wide = _with_fp32_gradient(epilogue, dtype, side_types)
    outputs: dict[Output, int] = {}
    results: list[int | Source | None] = []
    for index, grad in enumerate(_gradients(_seeds(epilogue, given), wanted)):
        if grad is None:
            results.append(None)
        elif grad.op == "input" and kinds[index] in (MATRIX, LEFT):
            results.append(grad.value)
        else:
            (grad,) = _reading([grad], epilogue, forward.stored)
            if index < len(ACCS) and dtype in CAST_TO:
                grad = call(CAST_TO[dtype], grad)
            elif index - len(ACCS) in wide:
                grad = call("to_f32", grad)
            output = Output(STORE if kinds[index].has_rows else COLSUM, grad)
            results.append(outputs.setdefault(output, len(outputs)))
    return Backward(*_number_inputs(list(outputs), epilogue), tuple(results))


def _with_fp32_gradient(epilogue: Epilogue, dtype: torch.dtype, side_types: tuple[Type, ...]) -> list[int]:
    """The side inputs whose gradient, in the dtype of its terms, could overflow where eager's does not.

    Eager gives it the dtype of the steps that read the input, and sums a scalar's at once, not by columns.
    """
    types, wide = step_types(epilogue, dtype, side_types), []
    for index, kind in enumerate(epilogue.sides):
        read_as = {types[step].dtype for step in epilogue.steps if side(index) in step.args}
        if torch.float64 not in read_as and (torch.float32 in read_as or kind is SCALAR):
            wide.append(index)
    return wide


def _seeds(epilogue: Epilogue, given: Iterable[bool]) -> list[tuple[Expr, Expr]]:
    return [(epilogue.values[index], leaf(Source("grad", index))) for index, flag in enumerate(given) if flag]


def _gradients(seeds: list[tuple[Expr, Expr]], wanted: tuple[bool, ...]) -> list[Expr | None]:
    targets = [*ACCS, *map(side, range(len(wanted) - len(ACCS)))]
    return [grad if flag else None for grad, flag in zip(gradients(seeds, targets), wanted, strict=True)]


def _forward_values(roots: list[Expr], grads: list[Expr], products: list[Expr]) -> list[Expr]:
    """The largest parts of the backward that depend on the product but on no gradient: slopes and masks."""
    on_grad, on_product = downstream(roots, grads), downstream(roots, products)
    args = (arg for expr in walk(roots) if expr in on_grad for arg in expr.args)
    return list(dict.fromkeys(arg for arg in args if arg in on_product and arg not in on_grad))


def _tile_for(need: Expr, outputs: list[Output], dtype: torch.dtype) -> Output:
    is_fp16 = dtype == torch.float16 or (dtype != torch.float64 and "to_f16" in {x.op for x in walk([need])})
    is_wide = is_fp16 and is_steep(need) and Output(STORE, need) not in outputs
    return Output(STORE, call("to_f32", need) if is_wide else need)


def is_steep(value: Expr) -> bool:
    """Whether it may overflow fp16 where the gradient does not, as the `exp` inside a softplus does at 11."""

    def visit(expr: Expr, args: list[bool]) -> bool:
        grows = expr.op == "exp" or (expr.op == "div" and expr.args[1].op != "const")
        return grows or (any(args) and expr.op in ("add", "sub", "mul", "div", "neg", "where", "slope"))

    return fold([value], visit)[value]


def _products(needs: list[Expr], dtype: torch.dtype) -> dict[Expr, Output]:
    """The tiles from which the backward can compute these values again."""
    read, on_product = [acc for acc in ACCS if acc in inputs(needs)], downstream(needs, ACCS)
    if dtype != torch.float64 and any(step.op in _JUMPS for step in on_product):
        # Unrounded, so that the backward finds the very masks that the forward did.
        return {acc: Output(STORE, call("to_f32", acc)) for acc in read}
    # Eager's gradients come from the rounded product too, and a tile in fp32 would rule out the fast forms.
    repeated = Epilogue((), tuple(Output(STORE, need) for need in needs))
    return {value: Output(STORE, value) for value in map(repeated.linear, read)}


def _sums(needs: list[Expr], epilogue: Epilogue) -> dict[Expr, Output]:
    """As `_products`, for those that are added to side products. Empty if rounding them would lose a mask."""
    steps, on_product = walk(needs), downstream(needs, epilogue.accumulators)
    if any(step.op in _JUMPS for step in on_product):
        return {}
    sums = []
    for value in (acc for acc in ACCS if acc in steps):
        while len(readers := [step for step in steps if value in step.args]) == 1 and value not in needs:
            if readers[0].op not in ("bias", "add", *CASTS):
                break
            value = readers[0]
        sums.append(value)
    rest = inputs(substitute(need, dict.fromkeys(sums, _X)) for need in needs)
    return (
        {value: Output(STORE, value) for value in sums} if set(rest).isdisjoint(epilogue.accumulators) else {}
    )


def _read_back(value: Expr, tile: Output, source: Source, dtype: torch.dtype) -> Expr:
    """A product that was stored unrounded keeps its dtype, to which the forward's comparisons rounded."""
    if tile.value is value or dtype.itemsize > 2:
        return leaf(source)
    return call("type_as", leaf(source), call(CAST_TO[dtype], leaf(source)))


def _reading(roots: list[Expr], epilogue: Epilogue, stored: Mapping[Expr, Expr]) -> list[Expr]:
    """The roots, with each input and each stored value named by its Source."""
    known = {side(index): leaf(Source("side", index)) for index in range(len(epilogue.sides))} | dict(stored)
    named = fold(roots, lambda expr, args: known.get(expr) or rebuilt(expr, args))
    return [named[root] for root in roots]


def _number_inputs(outputs: list[Output], forward: Epilogue) -> tuple[Epilogue, tuple[Source, ...]]:
    values = [output.value for output in outputs]
    sources = sorted((each.value for each in inputs(values)), key=lambda source: source.kind != "grad")
    names = {leaf(source): side(index - 1) if index else ACC for index, source in enumerate(sources)}
    renamed = fold(values, lambda expr, args: names.get(expr) or rebuilt(expr, args))
    kinds: tuple[SideKind, ...] = tuple(
        forward.sides[each.position] if each.kind == "side" else MATRIX for each in sources[1:]
    )
    return Epilogue(kinds, tuple(Output(kind, renamed[value]) for kind, value in outputs)), tuple(sources)
