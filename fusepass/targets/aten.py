"""Runs an epilogue as ATen ops: on a device with no kernels, in float64, and for empty products."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from fusepass.epilogue.bind import Bound
from fusepass.epilogue.evaluate import evaluate
from fusepass.runtime.launch import in_aten
from fusepass.runtime.problem import Plan, Problem, Size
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
        return functools.partial(in_aten, problem.bound)

    plan = product_plan  # a softmax needs no steps of its own

    def pointwise_plan(self, problem: Problem) -> Plan:
        return lambda x, *rest: evaluate(problem.bound, x, rest[: len(problem.sides)])

    def why_slower(self, bound: Bound, size: Size, ahead: bool) -> str | None:
        return self._reason


def find(device: torch.device) -> Aten:
    which = "this card, only for NVIDIA's from sm_80 on" if device.type == "cuda" else device.type
    return Aten(f"there are no kernels for {which}")
