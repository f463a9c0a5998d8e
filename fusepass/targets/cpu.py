"""CPUs with AVX2, AVX-512 or NEON, in C++ that is compiled on first use."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from fusepass.cpu_kernels import blocks, choice, compiler, plans
from fusepass.cpu_kernels.machine import Machine, this_machine
from fusepass.epilogue.bind import bind
from fusepass.epilogue.expr import ACC, side
from fusepass.epilogue.kinds import STORE, TILE
from fusepass.epilogue.program import Epilogue, Output
from fusepass.runtime import launch, settings, timing
from fusepass.runtime.choosing import fallback
from fusepass.runtime.problem import Empty, Plan, Problem, Size, Tensors, describe
from fusepass.runtime.target import Prior, Route, Target, target_of

KERNELS = [str(route) for route in choice.Route if not route.is_library]

_PRODUCT = Epilogue((), (Output(STORE, ACC),))
_ADDED = Epilogue((TILE,), (Output(STORE, ACC + side(0)),))


fallback.on_forgetting.append(compiler.forget_errors)


class Cpu(Target):
    kind, library, takes_bare_products = "cpu", choice.Route.LIBRARY, True
    few_logits, shortest_chunk, deepest_repeated = 2**20, 256, 128
    call_seconds = 100e-6  # in a model, where other kernels have pushed it out of the caches

    def __init__(self, machine: Machine) -> None:
        self.machine, self.name = machine, f"in C++ kernels for {machine.vectors.name}"
        self.timed_work = 2**29 * torch.get_num_threads()

    def fingerprint(self) -> str:
        return f"{timing.cpu_name()}, {torch.get_num_threads()} threads, {self.machine}"

    def kernels(self, problem: Problem) -> Sequence[Route]:
        return choice.kernels(problem, self.machine)

    def prior(self, problem: Problem) -> Prior:
        return choice.prior(problem, self.machine)

    def product_plan(self, problem: Problem, route: Any, empty: Empty | None = None) -> Plan:
        return plans.product_plan(problem, route, self.machine, empty)

    def pointwise_plan(self, problem: Problem, empty: Empty | None = None) -> Plan:
        return plans.pointwise_plan(problem, self.machine, empty)

    def sample_size(self, problem: Problem, route: Route | None) -> Size:
        """No size is compiled in. These end inside a tile, just past a block."""
        batch, height = min(problem.batch, 2), 5 if route is choice.Route.FEW_ROWS else blocks.SUMMED_ROWS + 5
        deepest = blocks.tiling_for(self.machine, problem.bound.dtype).deepest
        wanted = {"height": height, "columns": 67, "depth": deepest + 17}
        height, columns, depth = (1 if getattr(problem, name) == 1 else n for name, n in wanted.items())
        return Size(batch * height, columns, depth, batch)

    def compile_together(self, jobs: Sequence[tuple[Problem, Route]], threads: int) -> None:
        for problem, _ in jobs:
            plans.compile_later(problem, self.machine)

    def finish_compiling(self) -> None:
        compiler.finish_compiling()

    def multiply(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if b.dim() > 2 and a.shape[:-2] != b.shape[:-2]:  # it broadcasts
            return a @ b
        return launch.planned(_plain_plan, a.dtype, a, b)(a, b)[0]

    def multiply_into(self, out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, add: bool) -> None:
        inputs = a, b, *[out] * add
        launch.planned(_plain_plan, out.dtype, *inputs)(*inputs, out)


def _plain_plan(dtype: torch.dtype, a: torch.Tensor, b: torch.Tensor, *total: torch.Tensor) -> Plan:
    """For a @ b, added to `total` if there is one, and rounded only to `dtype`. It may be given a result."""
    bound = bind(_ADDED if total else _PRODUCT, a, b, total)
    problem = describe(dataclasses.replace(bound, output_dtypes=(dtype,)), (a, b), total)
    kernels = fallback.kernels_for(problem)
    if dtype == a.dtype:  # PyTorch would have to widen both operands for any other
        decision = launch.decide(describe(bind(_PRODUCT, a, b, ()), (a, b), ()))
        kernels = [] if decision.reason else fallback.kernels_for(problem, decision.route)
    make = functools.partial(target_of(problem).product_plan, problem)
    return fallback.first_working(problem, kernels, make, lambda: _by_pytorch)


def _by_pytorch(a: torch.Tensor, b: torch.Tensor, *rest: torch.Tensor) -> Tensors:
    if not rest:
        return (a @ b,)
    *total, out = rest
    return (out.addmm_(a.to(out.dtype), b.to(out.dtype), beta=len(total)),)


def find(device: torch.device) -> Target | None:
    if device.type != "cpu" or (machine := this_machine()) is None:
        return None
    return Cpu(machine)


def fingerprint() -> str:
    return f"{this_machine()} {settings.allows_bf16()} {torch.get_num_threads()}"
