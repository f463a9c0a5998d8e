"""CPUs with AVX2, AVX-512 or NEON, in C++ that is compiled on first use."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fusepass._compat import _torch
from fusepass.cpu_kernels import arguments, choice, codegen, compiler, kernel
from fusepass.cpu_kernels.machine import Machine, Unit, this_machine
from fusepass.runtime import attention, settings, timing
from fusepass.runtime.code import Buffers, Code, HostCall, Pointer, allocating
from fusepass.runtime.links import Link
from fusepass.runtime.problem import Empty, Layout, Plan, Problem, Size
from fusepass.runtime.target import Algo, Heuristic, Target
from fusepass.runtime.verdicts import fallback

fallback.on_forgetting.append(compiler.forget_errors)

_ATTENTION = "attention_forward.cpp", "attention_backward.cpp"


class Cpu(Target):
    kind, library, takes_bare_products, checks_indices = "cpu", choice.LIBRARY, True, True
    links_products = narrows_weights = quantises_rows = True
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
        return Code(Buffers.of_results(problem), [self.linked([problem], algo or self.library, Link.ALONE)])

    def linked(self, problems: Sequence[Problem], algo: Any, link: Link) -> HostCall:
        given = [x for each in problems for x in arguments.numbers(each, algo, self.machine, link)]
        dtypes = [x for each in problems for x in _dtypes(each)]
        return self._host_call(self._kernel(*problems), given, dtypes, self._unit(problems[0]))

    def attention_heuristic(self, problem: Problem) -> Heuristic:
        return choice.attention_heuristic(problem, self.machine)

    def attention(self, call: attention.Call, results: Sequence[Layout]) -> HostCall:
        problem, given = call.problem(), arguments.for_attention(call, results)
        dtypes, unit = [x.dtype for x in (*call.tensors, *results)], self._unit(problem)
        driver = codegen.gemm_source(problem.bound.dtype, unit).replace(
            "gemm.cpp", _ATTENTION[bool(call.saved)]
        )
        own = kernel.Kernel(
            driver, (codegen.epilogue_source(problem),), tuple(self.machine.vectors), len(given), len(dtypes)
        )
        return self._host_call(own, given, dtypes, unit)

    def _host_call(
        self, own: kernel.Kernel, given: list[int], dtypes: list[torch.dtype], unit: Unit
    ) -> HostCall:
        in_cpp = functools.partial(own.in_cpp, self.machine.instructions(unit))
        python, pointers = f"{kernel.__name__}.{own!r}.function()", map(Pointer, range(len(dtypes)), dtypes)
        return HostCall([*given, *pointers], kernel.__name__, python, in_cpp, own.function)

    def sample_size(self, problem: Problem, algo: Algo | None) -> Size:
        """No size is compiled in. These end inside a tile, just past a block."""
        per_word = 4 if problem.bound.epilogue.is_integer else 1 if self._unit(problem) is Unit.VECTOR else 2
        batch, deepest = min(problem.batch, 2), 384 * per_word
        wanted = {"m": 5 if algo == choice.FEW_ROWS else 53, "n": 67, "k": deepest + 17}
        height, columns, depth = (1 if getattr(problem, name) == 1 else n for name, n in wanted.items())
        return Size(batch * height, columns, depth, batch)

    def compile_together(self, jobs: Sequence[tuple[Problem, Algo]], threads: int) -> None:
        for problem, _ in jobs:
            self._kernel(problem).compile_later()

    def finish_compiling(self) -> None:
        compiler.finish_compiling()

    def _plan(self, problem: Problem, algo: Any, empty: Empty | None) -> Plan:
        given = arguments.numbers(problem, algo, self.machine)
        run = functools.partial(self._kernel(problem).function(), *given)
        return allocating(problem, Buffers.of_results(problem), empty or _torch.empty_on_cpu, run)

    def _unit(self, problem: Problem) -> Unit:
        return Unit.VECTOR if problem.is_pointwise else self.machine.unit_for(choice.multiplied_in(problem))

    def _kernel(self, *problems: Problem) -> kernel.Kernel:
        first = problems[0]
        driver = (
            codegen.POINTWISE
            if first.is_pointwise
            else codegen.gemm_source(choice.element_of(first), self._unit(first), first.operands[1].dtype)
        )
        return kernel.Kernel(
            driver,
            tuple(map(codegen.epilogue_source, problems)),
            tuple(self.machine.vectors),
            sum(len(arguments.numbers(each, self.library, self.machine)) for each in problems),
            sum(len(_dtypes(each)) for each in problems),
        )


def _dtypes(problem: Problem) -> list[torch.dtype]:
    return [*(x.dtype for x in problem.inputs), *(dtype for _, dtype in Buffers.of_results(problem).fresh)]


def find(device: torch.device) -> Target | None:
    if device.type != "cpu" or (machine := this_machine()) is None:
        return None
    return Cpu(machine)


def fingerprint() -> str:
    return f"{this_machine()} {settings.allows_bf16()} {torch.get_num_threads()}"
