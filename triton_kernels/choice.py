"""Picks a route from shape, dtype and card: a stored tuning if there is one, else a small rule.

The thresholds come from prototypes of these kernels, measured on an H100. Nothing here looks at how many
values an epilogue stores: a checkpoint's recompute may store one more than its forward did, and must still
take the same route to give the same bits.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from fusepass.epilogue.bind import Bound
from fusepass.triton_kernels import _torch, cards, routes, tuned
from fusepass.triton_kernels.cards import HOPPER, INTERPRETER, Card
from fusepass.triton_kernels.forms import library_calls
from fusepass.triton_kernels.problem import Problem
from fusepass.triton_kernels.routes import Route

# Up to this many multiplications a product takes about as long as a launch, so one launch beats two.
TINY = 2**24
# Up to this depth a tile is done so soon that idle processors cost less than a second launch.
SHALLOW = 1024
# The deepest product measured, and the deepest at which the pointer kernel never lost by more than noise.
DEEPEST, DEEPEST_PORTABLE = 4096, 768
# The share of a card's processors that have to be busy for a deep product to keep up with cuBLAS.
BUSY = 0.75
# From this many tiles for each processor the card runs at its power limit, and other tiles win.
MANY_WAVES = 24
# The Hopper kernel's time for a product, over cuBLAS's.
SLOWDOWN = 1.13
# The pass over memory that fusing saves takes as long as this much more depth, going forward and backward.
SAVED_DEPTH, SAVED_DEPTH_BACKWARD = 530, 780


class Case(NamedTuple):
    """All that a choice depends on, apart from the card and the operands' layout."""

    dtype: torch.dtype
    tf32: bool
    rows: int
    columns: int
    depth: int
    reads_tile: bool  # as every backward epilogue does
    library_calls: tuple[str, ...]

    @staticmethod
    def of(bound: Bound, rows: int, columns: int, depth: int, tf32: bool) -> Case:
        reads_tile = "tile" in bound.epilogue.sides
        return Case(bound.dtype, tf32, rows, columns, depth, reads_tile, library_calls(bound))

    @property
    def key(self) -> str:
        """Names the cases that share a stored tuning: row counts go by the next power of two."""
        words = ["tf32" if self.tf32 else str(self.dtype).removeprefix("torch.")]
        words += [f"M<={1 << (self.rows - 1).bit_length()}", f"N={self.columns}", f"K={self.depth}"]
        words += ["tile"] * self.reads_tile + ["library"] * bool(self.library_calls)
        return " ".join(words)

    @property
    def tiny(self) -> bool:
        return self.rows * self.columns * self.depth <= TINY and self.depth <= SHALLOW

    def waves(self, route: Route, card: Card) -> float:
        return route.tiles(self.rows, self.columns) / card.processors


def case_of(problem: Problem) -> Case:
    return Case.of(problem.bound, problem.rows, problem.columns, problem.depth, problem.tf32)


def route(problem: Problem, card: Card) -> Route:
    case, able = case_of(problem), routes.candidates(problem, card)
    if card is INTERPRETER:
        return routes.LARGE if min(case.rows, case.columns) > 64 else routes.MEDIUM
    if (stored := tuned.load(card).get(case.key)) in able:
        return stored
    chosen = _rule(case, card)
    if isinstance(chosen, str) or chosen not in able:
        return routes.CUBLAS
    vectorises = all(matrix.vectorises for matrix in problem.stored_operands)
    return chosen if chosen.kernel != "portable" or vectorises or case.tiny else routes.CUBLAS


def why_slower(
    bound: Bound, rows: int, columns: int, depth: int, device: torch.device, batch: int = 1
) -> str | None:
    """Why the fused kernel would not beat cuBLAS and a pointwise kernel, or None if it should."""
    card = cards.card_of(device)
    if card is INTERPRETER:
        return None
    if card is None:
        return (
            f"the kernels need an NVIDIA card of sm_80 or later, or TRITON_INTERPRET=1; this is on {device}"
        )
    if torch.float64 in (bound.dtype, *bound.side_dtypes):
        return "the kernels do not compute in float64"
    if 0 in (rows, columns, depth):
        return "the product is empty"
    case = Case.of(bound, rows, columns, depth, bound.dtype == torch.float32 and _torch.allows_tf32())
    if stored := tuned.load(card).get(case.key):
        return f"tuning on {card.name} found cuBLAS faster at this shape" if stored == routes.CUBLAS else None
    chosen = _rule(case, card)
    return chosen if isinstance(chosen, str) else None


def fingerprint() -> str:
    """Changes when a stored tuning or the TF32 setting does, since either can change `why_slower`."""
    return f"{tuned.digest()} tf32={_torch.allows_tf32()}"


def _rule(case: Case, card: Card) -> Route | str:
    """The route, or the reason for leaving the product to cuBLAS."""
    fp32 = case.dtype == torch.float32
    if case.tiny and case.rows <= routes.DECODE.rows:
        return routes.DECODE_FP32 if fp32 else routes.DECODE
    if case.tiny:
        return routes.MEDIUM_FP32 if fp32 else routes.MEDIUM
    if case.tf32:
        return "TF32 is allowed, and with it cuBLAS is faster than the fused kernel"
    if case.library_calls and not fp32:
        return f"exact {', '.join(case.library_calls)} takes longer inside a 16-bit product than after it"
    rule = _unmeasured_rule if card.capability != HOPPER else _fp32_rule if fp32 else _hopper_rule
    chosen = rule(case, card)
    if isinstance(chosen, str):
        return chosen
    multiple = 16 if chosen.kernel == "portable" else 8
    if case.columns % multiple or case.depth % multiple:
        return (
            f"the fused kernel is fast only where N and K are multiples of {multiple}, not at {_size(case)}"
        )
    return chosen


def _unmeasured_rule(case: Case, card: Card) -> Route | str:
    # fp32 gains only where TF32 is fast, and after Hopper pointer loads cannot feed the tensor cores.
    if case.dtype == torch.float32 or case.depth > DEEPEST_PORTABLE or card.capability > HOPPER:
        return f"there are no measurements of such a product on {card.name}; fusepass.tune takes them"
    if case.rows <= routes.DECODE.rows:
        return routes.DECODE
    return routes.LARGE if case.waves(routes.LARGE, card) > 2 else routes.MEDIUM


def _fp32_rule(case: Case, card: Card) -> Route | str:
    if case.rows < routes.MEDIUM_FP32.rows or case.waves(routes.MEDIUM_FP32, card) < BUSY:
        return _too_few_tiles(case)
    # Small tiles take 1.2 times as long, so they win where large ones leave more than that idle.
    large = (
        case.rows >= routes.LARGE_FP32.rows and 1.2 * _busy_share(case.waves(routes.LARGE_FP32, card)) >= 1
    )
    return routes.LARGE_FP32 if large else routes.MEDIUM_FP32


def _hopper_rule(case: Case, card: Card) -> Route | str:
    if case.rows <= routes.DECODE.rows:
        busy = case.waves(routes.DECODE, card) >= BUSY and case.depth <= DEEPEST
        return routes.DECODE if busy or case.depth <= SHALLOW else _too_few_tiles(case)
    waves = case.waves(routes.TURNS, card)
    if waves < BUSY or case.rows < routes.TURNS.rows:
        return routes.MEDIUM if case.depth <= SHALLOW and waves < BUSY else _too_few_tiles(case)
    saved = SAVED_DEPTH_BACKWARD if case.reads_tile else SAVED_DEPTH
    if SLOWDOWN * case.depth / _busy_share(waves) <= case.depth + saved and case.depth <= DEEPEST:
        return routes.SHORT_TURNS if case.reads_tile and waves >= MANY_WAVES else routes.TURNS
    # The wide kernel wins by only a few percent, which a short last wave would lose again.
    even = _busy_share(case.waves(routes.WIDE, card)) >= 0.96
    if not case.reads_tile and waves >= MANY_WAVES and case.depth <= DEEPEST and even:
        return routes.WIDE
    return f"at {_size(case)} cuBLAS gains more on the product than fusing saves after it"


def _busy_share(waves: float) -> float:
    """A last wave of tiles takes as long as a full one."""
    return waves / math.ceil(waves)


def _too_few_tiles(case: Case) -> str:
    return f"at {_size(case)} the fused kernel's tiles leave much of the card idle, and cuBLAS's do not"


def _size(case: Case) -> str:
    return f"M={case.rows}, N={case.columns}, K={case.depth}"
