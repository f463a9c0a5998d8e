"""Runs an epilogue as ATen ops: on a device with no kernels, in float64, and for empty products."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import torch

from fusepass.runtime.problem import Empty, Problem
from fusepass.runtime.target import Algo, Heuristic, Target, why_no_kernel


class _OnlyAlgo(NamedTuple):
    is_library: bool = True
    parts: tuple[()] = ()

    def __str__(self) -> str:
        return "ATen"


class Aten(Target):
    kind, has_kernels, library = "aten", False, _OnlyAlgo()
    few_logits, shortest_chunk = 0, 1

    def __init__(self, reason: str) -> None:
        self.name, self._reason = f"as ATen ops: {reason}", reason

    def runs(self, problem: Problem) -> bool:
        return True

    def fingerprint(self) -> str:
        return "ATen"

    def kernels(self, problem: Problem) -> Sequence[Algo]:
        return ()

    def heuristic(self, problem: Problem) -> Heuristic:
        return Heuristic(why_no_kernel(problem) or self._reason, is_sure=True)

    def product_plan(self, problem: Problem, algo: Algo, empty: Empty | None = None) -> NoReturn:
        raise RuntimeError(self._reason)

    def pointwise_plan(self, problem: Problem, empty: Empty | None = None) -> NoReturn:
        raise RuntimeError(self._reason)


def find(device: torch.device) -> Aten:
    which = {
        "cuda": "this GPU, only for NVIDIA's from sm_80 on and AMD's MI200, MI300 and MI350, with Triton",
        "cpu": "this CPU, only for those with AVX2, AVX-512 or NEON, where ATEN_CPU_CAPABILITY allows them",
    }
    return Aten(f"there are no kernels for {which.get(device.type, device.type)}")
