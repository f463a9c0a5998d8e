"""Picks a route from shape, dtype and card: a stored tuning if there is one, else a small rule.

The thresholds come from prototypes of these kernels, measured on an H100. Gated and batched products
and classifier heads have no measurements of their own, and count as the plain product with the same tiles.

Nothing here looks at how many values an epilogue stores: a checkpoint's recompute may store one more than
its forward did, and must still take the same route to give the same bits.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from fusepass.epilogue.bind import Bound
from fusepass.epilogue.kinds import COLSUM, STORE, TILE
from fusepass.epilogue.primitives import activation_of
from fusepass.epilogue.program import Epilogue
from fusepass.runtime import settings
from fusepass.runtime.problem import Problem, Size
from fusepass.targets.triton import tuned
from fusepass.triton_kernels.codegen import user_forms
from fusepass.triton_kernels.codegen.forms import library_calls
from fusepass.triton_kernels.common import routes
from fusepass.triton_kernels.common.cards import HOPPER, INTERPRETER, Card
from fusepass.triton_kernels.common.routes import Route

# Up to this many multiplications a product takes about as long as a launch, so one launch beats two.
TINY = 2**24
# Every matrix of a batch takes at least a program, so a tiny batch has no more than a card runs at once.
TINY_BATCH = 256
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
# The pass over memory that fusing saves takes as long as this much more depth.
SAVED_DEPTH, SAVED_DEPTH_WITH_SUM = 530, 780
# A softmax reads a shorter row only once, so knowing its maximum and sum beforehand saves nothing.
LONG_ROW = 2**14
# Fewer logits stay in L2, and are not worth the launches that finish a head.
FEW_LOGITS = 2**24
# Up to this depth, repeating a loss's product in the backward costs about what the passes over its logits do.
DEEPEST_REPEATED = 768


class Case(NamedTuple):
    """All that a choice depends on, apart from the card and the operands' layout."""

    dtype: torch.dtype
    tf32: bool
    rows: int  # of one matrix of the batch
    columns: int
    depth: int
    reads_tile: bool  # as every backward epilogue does
    library_calls: tuple[str, ...]
    products: int
    batch: int
    saved_depth: int
    # "softmax", "fp32 softmax" of a 16-bit product, "loss" if it writes no tile, "loss and logits",
    # "kept loss" for a chunk of one that takes its gradients ahead, or ""
    head: str

    @staticmethod
    def of(bound: Bound, rows: int, columns: int, depth: int, tf32: bool, batch: int) -> Case:
        reads_tile, products = TILE in bound.epilogue.sides, 2 if bound.epilogue.is_gated else 1
        calls = library_calls(bound)
        sizes = rows // batch, columns, depth
        widens = any(each.itemsize > bound.dtype.itemsize for each in bound.output_dtypes)
        head = "fp32 softmax" if bound.epilogue.has_softmax and widens else _head(bound.epilogue)
        savings = _saved_depth(bound.epilogue), head
        return Case(bound.dtype, tf32, *sizes, reads_tile, calls, products, batch, *savings)

    @property
    def key(self) -> str:
        """Names the cases that share a stored tuning: rows and batches go by the next power of two."""
        words = ["tf32" if self.tf32 else str(self.dtype).removeprefix("torch.")]
        words += [f"M<={_power_of_two(self.rows)}", f"N={self.columns}", f"K={self.depth}"]
        words += [f"batch<={_power_of_two(self.batch)}"] * (self.batch > 1) + ["gated"] * (self.products == 2)
        words += ["tile"] * self.reads_tile + ["library"] * bool(self.library_calls)
        words += [self.head] * bool(self.head)
        return " ".join(words)

    @property
    def tiny(self) -> bool:
        multiplications = self.batch * self.rows * self.products * self.columns * self.depth
        return multiplications <= TINY and self.depth <= SHALLOW and self.batch <= TINY_BATCH

    def waves(self, route: Route, card: Card) -> float:
        return self.batch * route.tiles_in(self.rows, self.products * self.columns) / card.processors

    def fills(self, route: Route) -> float:
        """The share of the tiles' work that is inside a matrix. Rows are free in the shortest tile."""
        rows = max(self.rows, routes.DECODE.rows) / route.rows
        sizes = rows, self.products * self.columns / route.columns, self.depth / route.depth
        return math.prod(map(_busy_share, sizes))


def _head(epilogue: Epilogue) -> str:
    if epilogue.reduces_rows:
        return "loss and logits" if any(output.kind is STORE for output in epilogue.outputs) else "loss"
    return "softmax" if epilogue.has_softmax else ""


def _saved_depth(epilogue: Epilogue) -> int:
    if _head(epilogue) == "loss":
        return 2 * SAVED_DEPTH  # the other route writes and reads its chunks in fp32
    if epilogue.is_gated:
        return SAVED_DEPTH * 3 // 4  # after two products that pass moves three tiles, not four
    if any(output.kind is COLSUM for output in epilogue.outputs):
        return SAVED_DEPTH_WITH_SUM
    # Inductor does a bare residual add in the norm after it, so fusing saves one tile's trip, not two.
    return SAVED_DEPTH if any(map(activation_of, epilogue.steps)) else SAVED_DEPTH // 2


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def case_of(problem: Problem) -> Case:
    case = Case.of(problem.bound, problem.rows, problem.columns, problem.depth, problem.tf32, problem.batch)
    return case._replace(head="kept loss") if problem.kept else case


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


def why_slower(bound: Bound, size: Size, card: Card, ahead: bool = False) -> str | None:
    """Why the fused kernel would not beat cuBLAS and a pointwise kernel, or None if it should."""
    rows, columns, depth, batch, _ = size
    if card is INTERPRETER:
        return None
    if torch.float64 in (bound.dtype, *bound.side_dtypes):
        return "the kernels do not compute in float64"
    if size.is_empty:
        return "the product is empty"
    case = Case.of(
        bound, rows, columns, depth, bound.dtype == torch.float32 and settings.allows_tf32(), batch
    )
    if case.head and rows * columns < FEW_LOGITS:
        return f"at {_size(case)} the logits stay in the cache, so fusing the head would only add launches"
    if ahead:  # even through cuBLAS it does no more than unfused code, and it never holds the logits
        return None
    if stored := tuned.load(card).get(case.key):
        return f"tuning on {card.name} found cuBLAS faster at this shape" if stored == routes.CUBLAS else None
    chosen = _rule(case, card)
    return chosen if isinstance(chosen, str) else None


def fingerprint() -> str:
    """Changes with all else that can change `why_slower`: tunings, TF32, the interpreter, users' forms."""
    forms = sorted(f"{form.step.value}={form.step!r}" for form in user_forms.paired())
    return " ".join(
        [tuned.digest(), f"tf32={settings.allows_tf32()} interpreter={settings.interpreting()}", *forms]
    )


def _rule(case: Case, card: Card) -> Route | str:
    """The route, or the reason for leaving the product to cuBLAS."""
    fp32 = case.dtype == torch.float32
    if case.head == "fp32 softmax":
        return "a fused fp32 softmax would also write its logits in fp32, where cuBLAS writes 16 bits"
    if case.head == "softmax" and case.columns < LONG_ROW:
        return f"a softmax over {case.columns} columns reads them only once as it is"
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
    if case.batch > 1 and case.fills(chosen) < BUSY:
        return f"at {_size(case)} much of each tile of the fused kernel would lie outside its matrix"
    multiple = 16 if chosen.kernel == "portable" else 8
    # A loss writes no tile, so any number of classes will do.
    if (case.columns % multiple and case.head != "loss") or case.depth % multiple:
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
    if case.batch > 1 and (case.rows % routes.TURNS.rows or case.depth % routes.TURNS.depth):
        return f"a large batch is fast only where M is a multiple of 128 and K of 64, not at {_size(case)}"
    if SLOWDOWN * case.depth / _busy_share(waves) <= case.depth + case.saved_depth and case.depth <= DEEPEST:
        return routes.SHORT_TURNS if case.reads_tile and waves >= MANY_WAVES else routes.TURNS
    # The wide kernel wins by only a few percent, which a short last wave would lose again.
    even = _busy_share(case.waves(routes.WIDE, card)) >= 0.96
    plain = case.products == case.batch == 1 and not case.reads_tile
    if plain and waves >= MANY_WAVES and case.depth <= DEEPEST and even:
        return routes.WIDE
    return f"at {_size(case)} cuBLAS gains more on the product than fusing saves after it"


def _busy_share(waves: float) -> float:
    """A last wave of tiles takes as long as a full one."""
    return waves / math.ceil(waves)


def _too_few_tiles(case: Case) -> str:
    return f"at {_size(case)} the fused kernel's tiles leave much of the card idle, and cuBLAS's do not"


def _size(case: Case) -> Size:
    return Size(case.batch * case.rows, case.columns, case.depth, case.batch)
