"""CPUs with AVX2, AVX-512 or NEON, in C++ that is compiled on first use."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusepass.cpu_kernels import choice, plans
from fusepass.cpu_kernels.compiler import CompileError
from fusepass.cpu_kernels.machine import Machine, this_machine
from fusepass.epilogue.bind import Bound, bind
from fusepass.epilogue.expr import ACC, side
from fusepass.epilogue.kinds import STORE, TILE
from fusepass.epilogue.program import Epilogue, Output
from fusepass.runtime import launch, library, settings
from fusepass.runtime.problem import Plan, Problem, Size, describe
from fusepass.runtime.target import Target, target_of
from fusepass.targets.aten import Aten

_PRODUCT = Epilogue((), (Output(STORE, ACC),))
_ADDED = Epilogue((TILE,), (Output(STORE, ACC + side(0)),))

# Why compiling failed. From then on the process runs new fused products in ATen.
failures: list[str] = []


class Cpu(Target):
    kind = "cpu"
    shortest_chunk, deepest_repeated = choice.SHORTEST_CHUNK, choice.DEEPEST_REPEATED

    def __init__(self, machine: Machine) -> None:
        self.machine, self.name = machine, f"in C++ kernels for {machine.vectors.name}"

    def route(self, problem: Problem) -> choice.Route:
        return choice.route(problem, self.machine)

    def product_plan(self, problem: Problem, route: Any) -> Plan:
        if route.is_library:
            return library.plan(problem, self.pointwise_plan)
        return _compiled(
            lambda: plans.product_plan(problem, route, self.machine), Aten.product_plan, problem, route
        )

    def pointwise_plan(self, problem: Problem) -> Plan:
        return _compiled(lambda: plans.pointwise_plan(problem, self.machine), Aten.pointwise_plan, problem)

    def compile_together(self, jobs: Sequence[tuple[Problem, Any]], threads: int) -> None:
        for problem, _ in jobs:
            plans.compile_later(problem, self.machine)

    def multiply(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        broadcasts = b.dim() > 2 and a.shape[:-2] != b.shape[:-2]
        if broadcasts or not self.speeds_up(a.dtype, _size(a, b)):
            return a @ b
        return launch.planned(_plain_plan, a.dtype, a, b)(a, b)[0]

    def multiply_into(self, out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, add: bool) -> None:
        if out.dtype == a.dtype and not self.speeds_up(a.dtype, _size(a, b)):
            return super().multiply_into(out, a, b, add)
        inputs = a, b, *[out] * add
        (result,) = launch.planned(_plain_plan, out.dtype, *inputs)(*inputs, out)
        if result is not out:  # ATen ran it
            out.copy_(result)
        return None

    def why_slower(self, bound: Bound, size: Size, ahead: bool) -> str | None:
        return choice.why_slower(bound, size, self.machine)

    def speeds_up(self, dtype: torch.dtype, size: Size) -> bool:
        return choice.speeds_up(dtype, size, self.machine)


def _size(a: torch.Tensor, b: torch.Tensor) -> Size:
    return Size(a.shape[:-1].numel(), b.shape[-1], a.shape[-1], b.shape[:-2].numel(), b.stride(-2) == 1)


def _compiled(make: Callable[[], Plan], in_aten: Callable[..., Plan], *arguments: Any) -> Plan:
    try:
        return make()
    except CompileError as error:
        if not failures:
            warnings.warn(f"fusepass runs fused nodes as ATen ops, which is slower: {error}", stacklevel=1)
        failures.append(str(error))
        return in_aten(Aten(failures[0]), *arguments)


def _plain_plan(dtype: torch.dtype, a: torch.Tensor, b: torch.Tensor, *total: torch.Tensor) -> Plan:
    """For a @ b, added to `total` if there is one, and rounded only to `dtype`."""
    bound = bind(_ADDED if total else _PRODUCT, a, b, total)
    problem = describe(dataclasses.replace(bound, output_dtypes=(dtype,)), (a, b), total)
    return target_of(problem).product_plan(problem, choice.kernel_route(problem))


def find(device: torch.device) -> Target | None:
    if device.type != "cpu" or (machine := this_machine()) is None:
        return None
    return Aten(failures[0]) if failures else Cpu(machine)


def fingerprint() -> str:
    return f"{this_machine()} {settings.allows_bf16()} {failures[:1]}"
