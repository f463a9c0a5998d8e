"""Cards and Triton's interpreter. Triton itself is imported only when a kernel is needed."""

from collections.abc import Sequence
from typing import Any

import torch

from fusepass.epilogue.bind import Bound
from fusepass.runtime import settings
from fusepass.runtime.problem import Matrix, Plan, Problem, Size
from fusepass.runtime.target import Route, Target
from fusepass.targets.triton import choice, tuned
from fusepass.triton_kernels import catalog
from fusepass.triton_kernels.common import cards, routes


class Triton(Target):
    def __init__(self, card: cards.Card) -> None:
        self.card, interprets = card, card is cards.INTERPRETER
        self.kind = "interpreter" if interprets else "gpu"
        self.name = f"{'in' if interprets else 'on'} {card.name}"
        self.deepest_repeated = None if interprets else choice.DEEPEST_REPEATED

    def route(self, problem: Problem) -> Route:
        if stored := tuned.route(problem, self.card):
            return stored
        plausible, doubt = choice.prior(problem, self.card)
        return routes.LIBRARY if doubt else plausible[0]

    def route_for_chunk(self, problem: Problem, route: Any) -> Route:
        # TMA cannot serve the last few of an odd number of columns.
        able = catalog.routes(problem, self.card)
        return route if route in able else next(each for each in able if each.tile.rows <= choice.FULL_HEIGHT)

    def product_plan(self, problem: Problem, route: Any) -> Plan:
        return _plans().product_plan(problem, route, self.card)

    def pointwise_plan(self, problem: Problem) -> Plan:
        return _plans().pointwise_plan(problem, self.card)

    def compile_together(self, jobs: Sequence[tuple[Problem, Any]], threads: int) -> None:
        if self.card is not cards.INTERPRETER:
            _plans().compile_together(jobs, self.card, threads)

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
        if self.card is cards.INTERPRETER:
            return None
        if torch.float64 in (bound.dtype, *bound.side_dtypes):
            return "the kernels do not compute in float64"
        if size.is_empty:
            return "the product is empty"
        is_head = bound.epilogue.reduces_rows or bound.epilogue.has_softmax
        if is_head and size.rows * size.columns < choice.FEW_LOGITS:
            return f"at {size} the logits stay in the cache, so fusing the head would only add launches"
        if ahead:  # even through the library it does no more than unfused code, and it never holds the logits
            return None
        problem = _dense(bound, size)
        if stored := tuned.route(problem, self.card):
            return f"tuning on {self.card.name} found cuBLAS faster here" if stored.is_library else None
        return choice.prior(problem, self.card).doubt


def _dense(bound: Bound, size: Size) -> Problem:
    def batched(rows: int, columns: int) -> Matrix:
        matrix = Matrix.dense(bound.dtype, rows, columns)
        return matrix._replace(batch=size.batch, batch_stride=rows * columns * (size.batch > 1))

    weight = (
        batched(size.columns, size.depth).transposed if size.k_major else batched(size.depth, size.columns)
    )
    operands = batched(size.rows // size.batch, size.depth), *[weight] * (1 + bound.epilogue.is_gated)
    tf32 = bound.dtype == torch.float32 and settings.allows_tf32()
    return Problem(bound, torch.device("cuda"), (size.rows, size.columns), operands, (), tf32=tf32)


def fingerprint() -> str:
    return f"{tuned.digest()} {choice.fingerprint()}"


def _plans() -> Any:
    from fusepass.triton_kernels.common import plans  # imports Triton

    return plans


def find(device: torch.device) -> Triton | None:
    card = cards.card_of(device)
    return Triton(card) if card else None
