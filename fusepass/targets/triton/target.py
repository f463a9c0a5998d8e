"""NVIDIA cards and Triton's interpreter. Triton itself is imported only when a kernel is needed."""

from typing import Any

import torch

from fusepass.epilogue.bind import Bound
from fusepass.runtime.problem import Plan, Problem, Size
from fusepass.runtime.target import Target
from fusepass.targets.triton import choice
from fusepass.targets.triton.choice import fingerprint
from fusepass.triton_kernels.common import cards, routes

__all__ = ["Triton", "find", "fingerprint"]


class Triton(Target):
    def __init__(self, card: cards.Card) -> None:
        self.card, interprets = card, card is cards.INTERPRETER
        self.kind = "interpreter" if interprets else "gpu"
        self.name = f"{'in' if interprets else 'on'} {card.name}"
        self.deepest_repeated = None if interprets else choice.DEEPEST_REPEATED

    def route(self, problem: Problem) -> routes.Route:
        return choice.route(problem, self.card)

    def route_for_chunk(self, problem: Problem, route: Any) -> routes.Route:
        # TMA cannot serve the last few of an odd number of columns.
        return route if route in routes.candidates(problem, self.card) else routes.MEDIUM

    def product_plan(self, problem: Problem, route: Any) -> Plan:
        return _plans().product_plan(problem, route, self.card)

    def pointwise_plan(self, problem: Problem) -> Plan:
        return _plans().pointwise_plan(problem, self.card)

    def compile_later(self, problem: Problem, route: Any, threads: int) -> None:
        if self.card is not cards.INTERPRETER:
            _plans().compile_later(problem, route, self.card, threads)

    def multiply_into(self, out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, add: bool) -> None:
        # Once cuBLAS may sum in fp16, ATen refuses it an fp32 result.
        sums_in_fp16 = a.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
        if out.dtype == a.dtype or not a.is_cuda or sums_in_fp16:
            super().multiply_into(out, a, b, add)
        elif add:
            torch.addmm(out, a, b, out.dtype, out=out)
        else:
            torch.mm(a, b, out.dtype, out=out)

    def why_slower(self, bound: Bound, size: Size, ahead: bool) -> str | None:
        return choice.why_slower(bound, size, self.card, ahead)


def _plans() -> Any:
    from fusepass.triton_kernels.common import plans  # imports Triton

    return plans


def find(device: torch.device) -> Triton | None:
    card = cards.card_of(device)
    return Triton(card) if card else None
