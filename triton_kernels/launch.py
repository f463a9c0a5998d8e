"""Runs a fused product on real tensors. The first call with a signature makes a plan; the rest reuse it."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Sequence

import torch

from fusepass.epilogue.bind import Bound, bind, bind_types
from fusepass.epilogue.dtypes import type_of
from fusepass.epilogue.evaluate import check_labels, evaluate, evaluate_product
from fusepass.epilogue.program import ROW_REDUCTIONS, SOFTMAXES, Epilogue
from fusepass.epilogue.text import EpilogueError, parse
from fusepass.triton_kernels import _torch, cards, choice, chunks, joins
from fusepass.triton_kernels.problem import ALIGNMENT, Plan, Problem, Tensors, describe
from fusepass.triton_kernels.routes import CUBLAS, MEDIUM, Route, candidates

MAX_PLANS = 1024

# Each is told of every product that runs on a kernel, from any thread.
observers: list[Callable[[Problem], None]] = []

_plans: dict[Hashable, tuple[Plan, Problem | None]] = {}
_plans_lock = threading.Lock()


def gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    sides: Sequence[torch.Tensor],
    text: str,
    c: torch.Tensor | None = None,
    *,
    spent: tuple[int, ...] = (),
) -> tuple[torch.Tensor, ...]:
    """The results for a [..., K] times b [K, N], or for a batch of each: contiguous, on any device.

    `c` is a gated op's second weight. A result is fresh, or in the memory of one of the `spent` sides.
    """
    inputs = (a, b, *sides) if c is None else (a, b, c, *sides)
    key = _signature((text, c is None, spent), inputs)
    plan, problem = _plans.get(key) or _remember(key, *_plan_gemm(a, b, sides, text, c, spent))
    if observers and problem:
        announce(problem)
    return plan(*inputs)


def foresee(
    operands: Sequence[torch.Tensor],
    sides: Sequence[torch.Tensor],
    text: str,
    device: torch.device,
    threads: int,
) -> None:
    """Has other threads compile what `gemm` will need, for tensors on `device` that are laid out as these."""
    from fusepass.triton_kernels import plans, softmax  # imports Triton

    a, b, *c = operands
    problem = dataclasses.replace(
        describe(bind(parse(text), a, b, sides, *c), operands, sides), device=device
    )
    if (card := card_for(problem)) and (route := choice.route(problem, card)) != CUBLAS:
        if places := problem.bound.epilogue.positions(*SOFTMAXES):
            problem = softmax.with_reductions(problem, places)
        plans.compile_later(problem, route, card, threads)


def announce(problem: Problem) -> None:
    for observe in tuple(observers):
        observe(problem)


def pointwise(x: torch.Tensor, sides: Sequence[torch.Tensor], epilogue: Epilogue) -> tuple[torch.Tensor, ...]:
    """Like `gemm`, with the accumulator read from x [..., N]."""
    return planned(_plan_unbound, epilogue, x, *sides)(x, *sides)


def joined(epilogue: Epilogue, parts: Sequence[Tensors]) -> Tensors:
    """The results of a product with row reductions, from those of each chunk of its columns."""
    if len(parts) == 1:
        return parts[0]
    places = epilogue.positions(*ROW_REDUCTIONS)
    join = joins.of_two(tuple(epilogue.outputs[index].kind for index in places))
    reduced, *others = (tuple(part[index] for index in places) for part in parts)
    for other in others:
        reduced = pointwise(reduced[0], (*reduced[1:], *other), join)
    found = dict(zip(places, reduced, strict=True))
    outputs = enumerate(zip(*parts, strict=True))
    return tuple(found[index] if index in found else torch.cat(each, -1) for index, each in outputs)


def planned(make: Callable[..., Plan], work: Hashable, *tensors: torch.Tensor) -> Plan:
    """`make(work, *tensors)`, which runs only for the first tensors with this signature."""
    key = _signature((make, work), tensors)
    plan, _ = _plans.get(key) or _remember(key, make(work, *tensors), None)
    return plan


def route_of(bound: Bound, a: torch.Tensor, b: torch.Tensor, sides: Sequence[torch.Tensor]) -> Route | None:
    """The route that `gemm` takes for these tensors; None for ATen."""
    problem = describe(bound, (a, b), sides)
    card = card_for(problem)
    return choice.route(problem, card) if card else None


def on_route(
    bound: Bound, route: Route | None, a: torch.Tensor, b: torch.Tensor, *sides: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """One chunk of a product with row reductions, or of its backward.

    Its product is never rounded to 16 bits, on any route. The backward subtracts the forward's maximum from
    it, and takes the exponential of any difference between the two.
    """
    if route is None:
        return in_aten(bound, a, b, *sides)
    operands: tuple[torch.Tensor, ...] = (a, b)
    if route == CUBLAS:
        operands = (chunks.wide_product(a.reshape(-1, a.shape[-1]), b).view(*a.shape[:-1], -1),)
    return planned(_plan_on_route, (bound, route), *operands, *sides)(*operands, *sides)


def forget_plans() -> None:
    """Makes later calls choose their route again."""
    with _plans_lock:
        _plans.clear()


def _signature(epilogue: Hashable, tensors: tuple[torch.Tensor, ...]) -> Hashable:
    first = tensors[0]
    key = [
        epilogue,
        first.dtype is torch.float32 and _torch.allows_tf32(),
        first.is_cpu and cards.interpreting(),
    ]
    for tensor in tensors:
        if tensor.layout is not torch.strided:
            raise EpilogueError(f"a fused product takes dense tensors, not {tensor.layout}")
        key += (
            tensor.shape,
            tensor.stride(),
            tensor.dtype,
            tensor.device,
            tensor.data_ptr() % ALIGNMENT == 0,
        )
    return tuple(key)


def _remember(key: Hashable, plan: Plan, problem: Problem | None) -> tuple[Plan, Problem | None]:
    with _plans_lock:
        if len(_plans) >= MAX_PLANS:
            del _plans[next(iter(_plans))]
        _plans[key] = plan, problem
    return plan, problem


def in_aten(bound: Bound, a: torch.Tensor, b: torch.Tensor, *rest: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """A plan for any product, once it is given `bound`."""
    weights = len(rest) - len(bound.side_dtypes)
    return evaluate_product(bound, a, b, rest[weights:], *rest[:weights])


def card_for(problem: Problem) -> cards.Card | None:
    """None where ATen does the work: the kernels compute in fp32, and an empty product has no tiles."""
    if any(
        matrix.dtype == torch.float64 or 0 in (matrix.batch, matrix.rows, matrix.columns)
        for matrix in problem.inputs
    ):
        return None
    return cards.card_of(problem.device)


def _plan_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    sides: Sequence[torch.Tensor],
    text: str,
    c: torch.Tensor | None,
    spent: tuple[int, ...],
) -> tuple[Plan, Problem | None]:
    """The plan, and the problem for observers. They run it again and again, so in it no side is spent."""
    bound = bind(parse(text), a, b, sides, c)
    problem = describe(bound, (a, b) if c is None else (a, b, c), sides)
    card = card_for(problem)
    if card:
        plan = plan_for(dataclasses.replace(problem, spent=spent), choice.route(problem, card), card)
    else:
        plan = _in_chunks(bound, None) if bound.epilogue.reduces_rows else functools.partial(in_aten, bound)
    if "labels" in bound.epilogue.sides:
        plan = functools.partial(_with_checked_labels, bound.epilogue, plan)
    return plan, problem if card else None


def _with_checked_labels(
    epilogue: Epilogue, plan: Plan, a: torch.Tensor, b: torch.Tensor, *sides: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    check_labels(epilogue, sides, b.shape[-1], at_once=a.is_cpu)
    return plan(a, b, *sides)


def plan_for(problem: Problem, route: Route, card: cards.Card) -> Plan:
    from fusepass.triton_kernels import plans, softmax  # imports Triton

    if problem.bound.epilogue.has_softmax:
        return softmax.plan(problem, route, card)
    if problem.bound.epilogue.reduces_rows and route == CUBLAS and not problem.kept:
        return _in_chunks(problem.bound, route)
    return plans.product_plan(problem, route, card)


def _in_chunks(bound: Bound, route: Route | None) -> Plan:
    run = functools.partial(on_route, bound, route)

    def plan(a: torch.Tensor, b: torch.Tensor, *sides: torch.Tensor) -> tuple[torch.Tensor, ...]:
        columns = chunks.column_chunks(a, b.shape[1], chunks.PARTS_UNFUSED)
        return joined(bound.epilogue, chunks.forward(run, bound.epilogue, columns, a, b, *sides))

    return plan


def _plan_on_route(work: tuple[Bound, Route], first: torch.Tensor, *rest: torch.Tensor) -> Plan:
    from fusepass.triton_kernels import plans  # imports Triton

    bound, route = work
    if route == CUBLAS:
        return plan_pointwise(bound, first, *rest)
    problem = describe(bound, (first, rest[0]), rest[1:])
    card = cards.card_of(problem.device)
    assert card is not None
    # TMA cannot serve the last few of an odd number of columns.
    return plans.product_plan(problem, route if route in candidates(problem, card) else MEDIUM, card)


def _plan_unbound(epilogue: Epilogue, x: torch.Tensor, *sides: torch.Tensor) -> Plan:
    if len(sides) != len(epilogue.sides):
        raise EpilogueError(f"the epilogue reads {len(epilogue.sides)} side inputs, but got {len(sides)}")
    if epilogue.is_gated:
        raise EpilogueError("an epilogue that reads acc2 needs two products, and this is one")
    return plan_pointwise(bind_types(epilogue, x.dtype, tuple(map(type_of, sides))), x, *sides)


def plan_pointwise(bound: Bound, x: torch.Tensor, *sides: torch.Tensor) -> Plan:
    """After the sides, the plan may be given a tensor that it is free to write its first result to."""
    problem, count = describe(bound, (x,), sides), len(sides)
    card = card_for(problem)
    if card is None:
        return lambda x, *rest: evaluate(bound, x, rest[:count])
    from fusepass.triton_kernels import plans  # imports Triton

    return plans.pointwise_plan(problem, card)
