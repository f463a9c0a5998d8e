"""Runs an epilogue as ATen ops: on a device with no kernels, in float64, and for empty products."""

from typing import NamedTuple

import torch

from fusepass.epilogue.bind import Bound
from fusepass.epilogue.evaluate import evaluate
from fusepass.runtime.launch import in_aten
from fusepass.runtime.problem import Plan, Problem, Size, Tensors
from fusepass.runtime.target import Route, Target


class _OnlyRoute(NamedTuple):
    is_library: bool = True


class Aten(Target):
    kind, has_kernels = "aten", False

    def __init__(self, reason: str) -> None:
        self.name, self._reason = f"as ATen ops: {reason}", reason

    def runs(self, problem: Problem) -> bool:
        return True

    def route(self, problem: Problem) -> Route:
        return _OnlyRoute()

    def product_plan(self, problem: Problem, route: Route) -> Plan:
        return lambda *tensors: in_aten(problem.bound, *tensors[: len(problem.inputs)])

    plan = product_plan  # a softmax needs no steps of its own

    def pointwise_plan(self, problem: Problem) -> Plan:
        def run(*tensors: torch.Tensor) -> Tensors:
            x, *second = (each.reshape(problem.shape) for each in tensors[: problem.products])
            return evaluate(problem.bound, x, tensors[problem.products : len(problem.inputs)], *second)

        return run

    def why_slower(self, bound: Bound, size: Size, ahead: bool) -> str | None:
        return self._reason


def find(device: torch.device) -> Aten:
    which = {
        "cuda": "this card, only for NVIDIA's from sm_80 on and AMD's MI200, MI300 and MI350",
        "cpu": "this CPU, only for those with AVX2, AVX-512 or NEON, where ATEN_CPU_CAPABILITY allows them",
    }
    return Aten(f"there are no kernels for {which.get(device.type, device.type)}")
