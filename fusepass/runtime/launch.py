"""Runs a fused product on real tensors. The first call with a signature makes a plan; the rest reuse it."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence

import torch

from fusepass.epilogue.bind import Bound, bind, bind_types, check_dense, check_sides
from fusepass.epilogue.dtypes import type_of
from fusepass.epilogue.evaluate import check_labels, evaluate_product
from fusepass.epilogue.kinds import DEPTH_ENDS, GATHER, LABELS, ROW_ENDS, ROW_REDUCTIONS
from fusepass.epilogue.products import as_rows, check_ends
from fusepass.epilogue.program import Epilogue
from fusepass.epilogue.text import EpilogueError, parse
from fusepass.runtime import chunks, joins, library, settings, softmax
from fusepass.runtime.choosing import decisions, fallback, self_check, store
from fusepass.runtime.choosing.decisions import Decision
from fusepass.runtime.problem import ALIGNMENT, Plan, Problem, Tensors, describe
from fusepass.runtime.target import Route, target_for, target_of

MAX_PLANS = 1024

# Each is told of every product that runs on a kernel, from any thread.
observers: list[Callable[[Problem], None]] = []

_plans: dict[Hashable, tuple[Plan, Problem | None]] = {}
_plans_lock = threading.Lock()


def gemm(
    a: torch.Tensor, b: torch.Tensor, sides: Sequence[torch.Tensor], text: str, c: torch.Tensor | None = None
) -> tuple[torch.Tensor, ...]:
    """The results for a [..., K] times b [K, N], or for a batch of each: contiguous, on any device.

    `c` is a gated op's second weight.
    """
    inputs = (a, b, *sides) if c is None else (a, b, c, *sides)
    key = _signature((text, c is None), inputs)
    plan, problem = _plans.get(key) or _remember(key, *_plan_gemm(a, b, sides, text, c))
    if observers and problem:
        announce(problem)
    return plan(*inputs)


def decide(problem: Problem, against_inductor: bool = False) -> Decision:
    """What runs for the problem. The first of its case may check and time kernels."""
    return decisions.decide(problem, plan_for, against_inductor)


def foresee(problems: Sequence[Problem], threads: int) -> None:
    """Compiles side by side what `gemm` will need for these, as far as it is known without timing."""
    jobs: dict[torch.device, list[tuple[Problem, Route]]] = {}
    for problem in problems:
        for route in decisions.likely(problem):
            jobs.setdefault(problem.device, []).append((self_check.as_compiled(problem), route))
    for device, own in jobs.items():
        target_for(device).compile_together(own, threads)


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


def route_of(bound: Bound, a: torch.Tensor, b: torch.Tensor, sides: Sequence[torch.Tensor]) -> Route:
    """The route that `gemm` takes for these tensors."""
    return _route(describe(bound, (a, b), sides))


def on_route(
    bound: Bound,
    route: Route,
    a: torch.Tensor,
    b: torch.Tensor,
    *sides: torch.Tensor,
    out: Sequence[torch.Tensor] = (),
) -> tuple[torch.Tensor, ...]:
    """One chunk of a product with row reductions, or of its backward.

    Its product is never rounded to 16 bits, on any route. The backward subtracts the forward's maximum from
    it, and takes the exponential of any difference between the two. The first result may be written to `out`.
    """
    return planned(_plan_on_route, (bound, route), a, b, *sides)(a, b, *sides, *out)


def forget_plans() -> None:
    """Makes later calls choose their route again."""
    with _plans_lock:
        _plans.clear()
    fallback.forget()
    store.forget()


def _signature(epilogue: Hashable, tensors: tuple[torch.Tensor, ...]) -> Hashable:
    key = [epilogue, settings.for_operand(tensors[0])]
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


def _in_aten(bound: Bound, a: torch.Tensor, b: torch.Tensor, *rest: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """A plan for any product, once it is given `bound`."""
    weights = len(rest) - len(bound.side_dtypes)
    return evaluate_product(bound, a, b, rest[weights:], *rest[:weights])


def _plan_gemm(
    a: torch.Tensor, b: torch.Tensor, sides: Sequence[torch.Tensor], text: str, c: torch.Tensor | None
) -> tuple[Plan, Problem | None]:
    """The plan, and the problem for observers."""
    bound = bind(parse(text), a, b, sides, c)
    problem = describe(bound, (a, b) if c is None else (a, b, c), sides)
    plan = chosen_plan(problem)
    if LABELS in bound.epilogue.sides:
        plan = functools.partial(_with_checked_labels, bound.epilogue, plan)
    for at in bound.epilogue.sides_of(ROW_ENDS, DEPTH_ENDS):
        plan = functools.partial(_with_checked_ends, len(problem.operands) + at, plan)
    if GATHER in bound.epilogue.sides:
        plan = functools.partial(
            _with_checked_rows, len(problem.operands) + bound.epilogue.sides.index(GATHER), plan
        )
    return plan, problem if target_of(problem).has_kernels else None


def _with_checked_labels(
    epilogue: Epilogue, plan: Plan, a: torch.Tensor, b: torch.Tensor, *sides: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    check_labels(epilogue, sides, b.shape[-1], at_once=a.is_cpu)
    return plan(a, b, *sides)


def _route(problem: Problem) -> Route:
    route = decide(problem).route
    assert route is not None
    return route


def chosen_plan(problem: Problem) -> Plan:
    """On the route that is decided for the problem. If its kernel fails, the next takes its place."""
    route, make = _route(problem), functools.partial(plan_for, problem)
    kernels = [] if route.is_library else fallback.kernels_for(problem, route)
    return fallback.first_working(problem, kernels, make, lambda: make(target_of(problem).library))


def _with_checked_ends(at: int, plan: Plan, *tensors: torch.Tensor) -> Tensors:
    check_ends(tensors[at])
    return plan(*tensors)


def _with_checked_rows(at: int, plan: Plan, *tensors: torch.Tensor) -> Tensors:
    """Indexing fails as eager's does, and leaves a kernel contiguous numbers that are not negative."""
    rows = torch.arange(len(tensors[0]), device=tensors[0].device)[tensors[at]]
    return plan(*tensors[:at], rows, *tensors[at + 1 :])


def plan_for(problem: Problem, route: Route) -> Plan:
    """On this route, whether or not its kernel has been checked."""
    target, epilogue = target_of(problem), problem.bound.epilogue
    if epilogue.reduces_rows and route.is_library and not problem.holds_logits:
        return _in_chunks(problem.bound, route)
    if not target.has_kernels:
        return functools.partial(_in_aten, problem.bound)
    first = softmax.first_step(problem, route.is_library) if epilogue.has_softmax else problem
    if route.is_library:
        product, finish = library.plan(first, fallback.pointwise_plan), None
    else:
        product, finish = target.product_plan(first, route), fallback.pointwise_plan
    return softmax.plan(problem, product, finish) if epilogue.has_softmax else product


def _in_chunks(bound: Bound, route: Route) -> Plan:
    run = functools.partial(on_route, bound, route)

    def plan(a: torch.Tensor, b: torch.Tensor, *sides: torch.Tensor) -> tuple[torch.Tensor, ...]:
        columns = chunks.column_chunks(a, b.shape[1], chunks.PARTS_UNFUSED)
        return joined(bound.epilogue, chunks.forward(run, bound.epilogue, columns, a, b, *sides))

    return plan


def _plan_on_route(work: tuple[Bound, Route], a: torch.Tensor, b: torch.Tensor, *sides: torch.Tensor) -> Plan:
    bound, route = work
    problem = describe(bound, (a, b), sides)
    # The route's kernel may not serve this chunk, as TMA cannot the last few of an odd number of columns.
    kernels = [] if route.is_library else fallback.kernels_for(problem, route)
    make = functools.partial(target_of(problem).product_plan, problem)
    return fallback.first_working(
        problem, kernels, make, lambda: functools.partial(_after_wide_product, bound)
    )


def _after_wide_product(bound: Bound, a: torch.Tensor, b: torch.Tensor, *rest: torch.Tensor) -> Tensors:
    count = len(bound.side_dtypes)
    product = chunks.wide_product(as_rows(a), b).view(*a.shape[:-1], b.shape[1])
    sides = chunks.multiplied_out(bound.epilogue, rest[:count], {})
    return planned(plan_pointwise, chunks.reading_tiles(bound), product, *sides)(
        product, *sides, *rest[count:]
    )


def _plan_unbound(epilogue: Epilogue, x: torch.Tensor, *sides: torch.Tensor) -> Plan:
    check_dense(x, *sides)
    check_sides(epilogue, sides, x.shape)
    if epilogue.is_gated:
        raise EpilogueError("an epilogue that reads acc2 needs two products, and this is one")
    return plan_pointwise(bind_types(epilogue, x.dtype, tuple(map(type_of, sides))), x, *sides)


def plan_pointwise(bound: Bound, x: torch.Tensor, *sides: torch.Tensor) -> Plan:
    """After the sides, the plan may be given a tensor that it is free to write its first result to."""
    problem = describe(bound, (x,), sides)
    return fallback.pointwise_plan(problem)
