"""GPUs and Triton's interpreter. Triton itself is imported only when a kernel is needed."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from fusepass.epilogue.kinds import LEFT
from fusepass.runtime.code import Code
from fusepass.runtime.problem import Empty, Plan, Problem, Size
from fusepass.runtime.target import Algo, Heuristic, Target
from fusepass.targets.triton import choice, user_check
from fusepass.triton_kernels import catalog
from fusepass.triton_kernels.codegen import user_forms
from fusepass.triton_kernels.common import algos, gpus

TANH_APPROX_ERROR = 2**-11  # all that the PTX manual promises of `tanh.approx.f32`


class Triton(Target):
    library = algos.LIBRARY

    def __init__(self, gpu: gpus.Gpu) -> None:
        self.gpu, interprets = gpu, gpu is gpus.INTERPRETER
        self.kind = "interpreter" if interprets else "gpu"
        self.name = f"{'in' if interprets else 'on'} {gpu.name}"
        if interprets:
            self.few_logits, self.shortest_chunk = 0, 1
        else:
            self.deepest_repeated = choice.DEEPEST_REPEATED
        if gpu.vendor == gpus.NVIDIA:
            self.tanh_error = TANH_APPROX_ERROR

    def draws_masks(self, dtype: torch.dtype) -> bool:
        return self.gpu.arch != gpus.HOPPER or dtype.itemsize > 2

    def fingerprint(self) -> str:
        forms = (f"{form.step!r} {inspect.getsource(form.function.fn)}" for form in user_forms.defined())
        return f"{self.gpu} Triton {gpus.triton_version()} {sorted(forms)}"

    def kernels(self, problem: Problem) -> Sequence[Algo]:
        user_check.catch_up(problem.device)
        plausible = choice.heuristic(problem, self.gpu).algos
        return [*plausible, *(each for each in catalog.algos(problem, self.gpu) if each not in plausible)]

    def heuristic(self, problem: Problem) -> Heuristic:
        plausible, doubt = choice.heuristic(problem, self.gpu)
        # A tiny product's time is the host's, which timing leaves out.
        is_sure = not plausible or self.gpu is gpus.INTERPRETER or choice.is_tiny(problem)
        return Heuristic(doubt, is_sure, plausible=len(plausible))

    def product_plan(self, problem: Problem, algo: Any, empty: Empty | None = None) -> Plan:
        return _plans().product_plan(problem, algo, self.gpu, empty)

    def pointwise_plan(self, problem: Problem, empty: Empty | None = None) -> Plan:
        user_check.catch_up(problem.device)
        return _plans().pointwise_plan(problem, self.gpu, empty)

    def can_emit(self, problem: Problem, algo: Any, as_cpp: bool) -> bool:
        """Inductor compiles in other processes, and cannot launch Gluon or pass it a tensor map."""
        from fusepass.triton_kernels.codegen.printer import has_users_forms  # imports Triton

        if as_cpp and self.gpu is gpus.INTERPRETER:
            return False
        if has_users_forms(problem.bound) and not problem.is_packaged:  # a package takes their own steps
            return False
        epilogue = problem.bound.epilogue
        compiled_in = [problem.sides[at].columns for at in epilogue.sides_of(LEFT)]
        compiled_in += [problem.groups] * epilogue.has_ends
        return algo is None or (algo.name == "portable" and all(isinstance(n, int) for n in compiled_in))

    def code(self, problem: Problem, example: Problem, algo: Any) -> Code:
        user_check.catch_up(problem.device)
        return _plans().code(problem, example, algo, self.gpu)

    def sample_size(self, problem: Problem, algo: Algo | None) -> Size:
        if self.gpu is not gpus.INTERPRETER:
            return super().sample_size(problem, algo)
        batch = min(problem.batch, 2)  # the interpreter compiles nothing, and pays for each tile
        return Size(batch * 5, 7, 9, batch)

    def compile_together(self, jobs: Sequence[tuple[Problem, Any]], threads: int) -> None:
        if self.gpu is not gpus.INTERPRETER:
            _plans().compile_together(jobs, self.gpu, threads)

    def multiply_into(self, out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, add: bool) -> None:
        # Once cuBLAS may sum in fp16, ATen refuses it an fp32 result.
        sums_in_fp16 = a.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
        if out.dtype == a.dtype or not a.is_cuda or sums_in_fp16:
            super().multiply_into(out, a, b, add)
        elif add:
            torch.addmm(out, a, b, out.dtype, out=out)
        else:
            torch.mm(a, b, out.dtype, out=out)


def _plans() -> Any:
    from fusepass.triton_kernels.common import plans  # imports Triton

    return plans


def find(device: torch.device) -> Triton | None:
    gpu = gpus.gpu_of(device)
    return Triton(gpu) if gpu else None
