"""Makes schedules into functions of real tensors, and keeps those for each signature. It decides nothing."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from fusepass.epilogue.bind import Bound, bind, bind_types, check_dense, check_sides
from fusepass.epilogue.dtypes import type_of
from fusepass.epilogue.evaluate import check_indices, evaluate_product
from fusepass.epilogue.expr import ACC, side
from fusepass.epilogue.kinds import MATRIX, ROW_REDUCTIONS, STORE
from fusepass.epilogue.products import as_rows
from fusepass.epilogue.program import Epilogue, Output
from fusepass.epilogue.text import EpilogueError
from fusepass.runtime import chunks, joins, library, settings
from fusepass.runtime.problem import ALIGNMENT, Plan, Problem, Tensors, describe
from fusepass.runtime.schedule import Gemm, Map, schedule_for
from fusepass.runtime.target import Algo, target_for, target_of
from fusepass.runtime.verdicts import fallback

MAX_PLANS = 1024

BARE = Epilogue((), (Output(STORE, ACC),), autocast=False)
_ADDED = Epilogue((MATRIX,), (Output(STORE, ACC + side(0)),), autocast=False)

_plans: dict[Hashable, Plan] = {}
_plans_lock = threading.Lock()


def planned(make: Callable[..., Plan], work: Hashable, *tensors: torch.Tensor) -> Plan:
    """`make(work, *tensors)`, which runs only for the first tensors with this signature."""
    try:
        layouts = [(x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % ALIGNMENT == 0) for x in tensors]
    except RuntimeError:  # a sparse tensor has no strides, and this says so
        check_dense(*tensors)
        raise
    key = make, work, settings.for_operand(tensors[0]), *layouts
    if (plan := _plans.get(key)) is None:
        plan = make(work, *tensors)
        with _plans_lock:
            if len(_plans) >= MAX_PLANS:
                del _plans[next(iter(_plans))]
            _plans[key] = plan
    return plan


def forget() -> None:
    with _plans_lock:
        _plans.clear()


def plan_for(problem: Problem, algo: Algo) -> Plan:
    """On this algorithm, whether or not its kernel has been checked."""
    if runs_in_chunks(problem, algo):
        return functools.partial(_in_chunks, problem, algo)
    if not target_of(problem).has_kernels:
        return functools.partial(_in_aten, problem)
    schedule = schedule_for(problem, algo)

    def ready(op: Any) -> Plan:
        if isinstance(op, Gemm):
            return target_of(problem).product_plan(dataclasses.replace(problem, bound=op.bound), op.algo)
        return functools.partial(_mapped, op) if isinstance(op, Map) else op

    (first, _), *others = schedule.instructions
    return ready(first) if isinstance(first, Gemm) and not others else schedule.run(ready)


def working_plan(problem: Problem, algo: Algo) -> Plan:
    """If the algorithm's kernel fails, the next takes its place, and at last the library."""
    make, kernels = functools.partial(plan_for, problem), fallback.kernels_from(problem, algo)
    return fallback.first_working(problem, kernels, make, lambda: make(target_of(problem).library))


def runs_in_chunks(problem: Problem, algo: Algo) -> bool:
    """A library would write the whole of a product that is only to be reduced."""
    return problem.bound.epilogue.reduces_rows and algo.is_library and not problem.holds_logits


def _in_aten(problem: Problem, a: torch.Tensor, b: torch.Tensor, *rest: torch.Tensor) -> Tensors:
    weights, sides = rest[: problem.products - 1], rest[problem.products - 1 :]
    if problem.checks_indices:
        check_indices(problem.bound.epilogue, sides, b.shape[-1])
    return evaluate_product(problem.bound, a, b, sides, *weights)


def _mapped(op: Map, *tensors: torch.Tensor) -> Tensors:
    spare = [] if op.overwritten is None else [tensors[op.overwritten]]
    return mapped(op.bound, *tensors, out=[x for x in spare if library.is_own(x)])


def mapped(bound: Bound, *tensors: torch.Tensor, out: Sequence[torch.Tensor] = ()) -> Tensors:
    """Runs an epilogue on products that are in memory. The first result may be written to `out`."""
    return planned(plan_pointwise, bound, *tensors)(*tensors, *out)


def plan_pointwise(bound: Bound, *tensors: torch.Tensor) -> Plan:
    count = len(tensors) - len(bound.side_dtypes)
    problem = describe(bound, tensors[:count], tensors[count:], is_pointwise=True)
    target = target_of(problem)
    return fallback.first_working(
        problem,
        [None] if target.has_kernels and not fallback.is_off(None) else [],
        lambda _: target.pointwise_plan(problem),
        lambda: lambda *given: Map(bound).in_aten(*given[: len(problem.inputs)]),
    )


def pointwise(x: torch.Tensor, sides: Sequence[torch.Tensor], epilogue: Epilogue) -> Tensors:
    """As `mapped`, for an epilogue whose dtypes are still to be settled."""
    return planned(_plan_unbound, epilogue, x, *sides)(x, *sides)


def _plan_unbound(epilogue: Epilogue, x: torch.Tensor, *sides: torch.Tensor) -> Plan:
    check_dense(x, *sides)
    check_sides(epilogue, sides, x.shape)
    if epilogue.is_gated:
        raise EpilogueError("an epilogue that reads acc2 needs two products, and this is one")
    return plan_pointwise(bind_types(epilogue, x.dtype, tuple(map(type_of, sides))), x, *sides)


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


def _in_chunks(
    problem: Problem, algo: Algo, a: torch.Tensor, b: torch.Tensor, *sides: torch.Tensor
) -> Tensors:
    bound, epilogue = problem.bound, problem.bound.epilogue
    if problem.checks_indices:
        check_indices(epilogue, sides, b.shape[1])
    parts = [
        on_algo(bound, algo, a, b[:, chunk], *chunks.in_columns(epilogue, sides, chunk))
        for chunk in chunks.column_chunks(a, b.shape[1], chunks.PARTS_UNFUSED)
    ]
    return joined(epilogue, parts)


def on_algo(
    bound: Bound,
    algo: Algo,
    a: torch.Tensor,
    b: torch.Tensor,
    *sides: torch.Tensor,
    out: Sequence[torch.Tensor] = (),
) -> Tensors:
    """One chunk of a product with row reductions, or of its backward.

    Its product is never rounded to 16 bits, on any algorithm. The backward subtracts the forward's maximum
    from it, and takes the exponential of any difference between the two. The first result may be written to
    `out`.
    """
    return planned(_plan_on_algo, (bound, algo), a, b, *sides)(a, b, *sides, *out)


def _plan_on_algo(work: tuple[Bound, Algo], a: torch.Tensor, b: torch.Tensor, *sides: torch.Tensor) -> Plan:
    bound, algo = work
    problem = describe(bound, (a, b), sides)
    # The algorithm's kernel may not serve this chunk, as TMA cannot the last few of an odd number of columns.
    kernels, make = fallback.kernels_from(problem, algo), functools.partial(plan_for, problem)
    return fallback.first_working(
        problem, kernels, make, lambda: functools.partial(_after_wide_product, bound)
    )


def _after_wide_product(bound: Bound, a: torch.Tensor, b: torch.Tensor, *rest: torch.Tensor) -> Tensors:
    count = len(bound.side_dtypes)
    product = a.new_empty((*a.shape[:-1], b.shape[1]), dtype=chunks.wide(a.dtype))
    _multiply_wide(as_rows(product), as_rows(a), b, False)
    sides = chunks.multiplied_out(bound.epilogue, rest[:count], {}, _multiply_wide)
    return mapped(chunks.reading_tiles(bound), product, *sides, out=rest[count:])


def _multiply_wide(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, add: bool) -> None:
    """With the library's product, unless that would have to widen both operands first."""
    target, inputs = target_for(a.device), (a, b, *[out] * add)
    if target.takes_bare_products and out.dtype != a.dtype:
        planned(plan_bare, out.dtype, *inputs)(*inputs, out)
    else:
        target.multiply_into(out, a, b, add)


def plan_bare(dtype: torch.dtype, a: torch.Tensor, b: torch.Tensor, *total: torch.Tensor) -> Plan:
    """A kernel for a @ b, added to `total` if there is one, and rounded only to `dtype`.

    The plan takes the tensor to write to after those.
    """
    bound = bind(_ADDED if total else BARE, a, b, total)
    problem = describe(dataclasses.replace(bound, output_dtypes=(dtype,)), (a, b), total)
    make = functools.partial(plan_for, problem)
    return fallback.first_working(problem, fallback.kernels_for(problem), make, lambda: bare_by_library)


def bare_by_library(a: torch.Tensor, b: torch.Tensor, *rest: torch.Tensor) -> Tensors:
    *total, out = rest
    target_for(a.device).multiply_into(out, a, b, bool(total))
    return (out,)
