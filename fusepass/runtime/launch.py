"""Runs a fused product on real tensors. The first call with a signature makes a plan; the rest reuse it."""

import dataclasses
from collections.abc import Callable, Sequence

import torch

from fusepass.epilogue.bind import bind
from fusepass.epilogue.text import parse, to_text
from fusepass.runtime import chunks, plans
from fusepass.runtime.dispatch import decisions
from fusepass.runtime.dispatch.decisions import algo_of
from fusepass.runtime.problem import Plan, Problem, Tensors, describe
from fusepass.runtime.schedule import as_compiled
from fusepass.runtime.target import Algo, target_for, target_of
from fusepass.runtime.verdicts import fallback, store

# Each is told of every product that runs on a kernel, from any thread.
observers: list[Callable[[Problem], None]] = []

_BARE = to_text(plans.BARE)


def gemm(
    a: torch.Tensor, b: torch.Tensor, sides: Sequence[torch.Tensor], text: str, c: torch.Tensor | None = None
) -> Tensors:
    """The results for a [..., K] times b [K, N], or for a batch of each: contiguous, on any device.

    `c` is a gated op's second weight.
    """
    inputs, work = ((a, b, *sides), (text, 2)) if c is None else ((a, b, c, *sides), (text, 3))
    if observers:
        announce(_problem(work, inputs))
    return plans.planned(_plan_gemm, work, *inputs)(*inputs)


def _problem(work: tuple[str, int], inputs: Tensors) -> Problem:
    text, count = work
    bound = bind(parse(text), inputs[0], inputs[1], inputs[count:], *inputs[2:count])
    return describe(bound, inputs[:count], inputs[count:])


def _plan_gemm(work: tuple[str, int], *inputs: torch.Tensor) -> Plan:
    problem = _problem(work, inputs)
    return plans.working_plan(dataclasses.replace(problem, checks_indices=True), algo_of(problem))


def announce(problem: Problem) -> None:
    if target_of(problem).has_kernels:
        for observe in tuple(observers):
            observe(problem)


def multiply(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b`, on a kernel where that beats PyTorch's product."""
    broadcasts = b.dim() > 2 and a.shape[:-2] != b.shape[:-2]
    return gemm(a, b, (), _BARE)[0] if target_for(a.device).takes_bare_products and not broadcasts else a @ b


def multiply_into(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, add: bool) -> None:
    """As `Target.multiply_into`, on a kernel where that beats PyTorch's product."""
    target, inputs = target_for(a.device), (a, b, *[out] * add)
    if target.takes_bare_products:
        plans.planned(_plan_bare, out.dtype, *inputs)(*inputs, out)
    else:
        target.multiply_into(out, a, b, add)


def _plan_bare(dtype: torch.dtype, a: torch.Tensor, b: torch.Tensor, *total: torch.Tensor) -> Plan:
    # For any other dtype, PyTorch would have to widen both operands.
    if dtype == a.dtype and algo_of(_problem((_BARE, 2), (a, b))).is_library:
        return plans.bare_by_library
    return plans.plan_bare(dtype, a, b, *total)


def wide_product(a: torch.Tensor, b: torch.Tensor, total: torch.Tensor | None = None) -> torch.Tensor:
    """a @ b, not rounded to 16 bits. If there is a `total`, it is added to that in place."""
    out = a.new_empty((len(a), b.shape[1]), dtype=chunks.wide(a.dtype)) if total is None else total
    multiply_into(out, a, b, total is not None)
    return out


def foresee(problems: Sequence[Problem], threads: int) -> None:
    """Compiles side by side what these will need, as far as it is known without timing."""
    jobs: dict[torch.device, list[tuple[Problem, Algo]]] = {}
    for problem in problems:
        for algo in decisions.likely(problem):
            jobs.setdefault(problem.device, []).append((as_compiled(problem), algo))
    for device, own in jobs.items():
        target_for(device).compile_together(own, threads)


def forget_plans() -> None:
    """Makes later calls choose their algorithm again."""
    plans.forget()
    fallback.forget()
    store.forget()
