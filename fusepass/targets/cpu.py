"""CPUs with AVX2, AVX-512 or NEON, in C++ that is compiled on first use."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fusepass._compat import _torch
from fusepass.cpu_kernels import choice, codegen, compiler, kernel
from fusepass.cpu_kernels.arguments import numbers
from fusepass.cpu_kernels.machine import Machine, Unit, this_machine
from fusepass.runtime import settings, timing
from fusepass.runtime.code import Buffers, Code, HostCall, Pointer, allocating
from fusepass.runtime.problem import Empty, Plan, Problem, Size
from fusepass.runtime.target import Algo, Heuristic, Target
from fusepass.runtime.verdicts import fallback

fallback.on_forgetting.append(compiler.forget_errors)


class Cpu(Target):
    kind, library, takes_bare_products, checks_indices = "cpu", choice.LIBRARY, True, True
    few_logits, shortest_chunk, deepest_repeated, typical_size = 2**20, 256, 128, 1024

    def __init__(self, machine: Machine) -> None:
        self.machine, self.name = machine, f"in C++ kernels for {machine.vectors.name}"
        self.timed_work = 2**29 * torch.get_num_threads()

    def fingerprint(self) -> str:
        return f"{timing.cpu_name()}, {torch.get_num_threads()} threads, {self.machine}"

    def kernels(self, problem: Problem) -> Sequence[Algo]:
        return choice.kernels(problem)

    def heuristic(self, problem: Problem) -> Heuristic:
        return choice.heuristic(problem, self.machine)

    def product_plan(self, problem: Problem, algo: Algo, empty: Empty | None = None) -> Plan:
        return self._plan(problem, algo, empty)

    def pointwise_plan(self, problem: Problem, empty: Empty | None = None) -> Plan:
        return self._plan(problem, self.library, empty)

    def can_emit(self, problem: Problem, algo: Algo | None, as_cpp: bool) -> bool:
        return True

    def code(self, problem: Problem, example: Problem, algo: Any) -> Code:
        buffers, own = Buffers.of_results(problem), self._kernel(problem)
        dtypes = [*(x.dtype for x in problem.inputs), *(dtype for _, dtype in buffers.fresh)]
        given = [
            *numbers(problem, algo or self.library, self.machine),
            *map(Pointer, range(len(dtypes)), dtypes),
        ]
        in_cpp = functools.partial(own.in_cpp, self.machine.instructions(self._unit(problem)))
        return Code(
            buffers, [HostCall(given, kernel.__name__, f"{kernel.__name__}.{own!r}.function()", in_cpp)]
        )

    def sample_size(self, problem: Problem, algo: Algo | None) -> Size:
        """No size is compiled in. These end inside a tile, just past a block."""
        batch, deepest = min(problem.batch, 2), 384 if self._unit(problem) is Unit.VECTOR else 768
        wanted = {"m": 5 if algo == choice.FEW_ROWS else 53, "n": 67, "k": deepest + 17}
        height, columns, depth = (1 if getattr(problem, name) == 1 else n for name, n in wanted.items())
        return Size(batch * height, columns, depth, batch)

    def compile_together(self, jobs: Sequence[tuple[Problem, Algo]], threads: int) -> None:
        for problem, _ in jobs:
            self._kernel(problem).compile_later()

    def finish_compiling(self) -> None:
        compiler.finish_compiling()

    def _plan(self, problem: Problem, algo: Any, empty: Empty | None) -> Plan:
        given = numbers(problem, algo, self.machine)
        run = functools.partial(self._kernel(problem).function(), *given)
        return allocating(problem, Buffers.of_results(problem), empty or _torch.empty_on_cpu, run)

    def _unit(self, problem: Problem) -> Unit:
        return Unit.VECTOR if problem.is_pointwise else self.machine.unit_for(problem.bound.dtype)

    def _kernel(self, problem: Problem) -> kernel.Kernel:
        driver = (
            codegen.POINTWISE
            if problem.is_pointwise
            else codegen.gemm_source(problem.bound.dtype, self._unit(problem))
        )
        counts = (
            len(numbers(problem, self.library, self.machine)),
            len(problem.inputs) + len(problem.bound.epilogue.results),
        )
        return kernel.Kernel(driver, codegen.epilogue_source(problem), tuple(self.machine.vectors), *counts)


def find(device: torch.device) -> Target | None:
    if device.type != "cpu" or (machine := this_machine()) is None:
        return None
    return Cpu(machine)


def fingerprint() -> str:
    return f"{this_machine()} {settings.allows_bf16()} {torch.get_num_threads()}"
