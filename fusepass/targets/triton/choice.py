"""The prior: which kernels are worth timing for a product, and what runs where timing is not allowed.

Its few numbers come from prototypes of the kernels on an H100, so untimed it trusts no other card. It never
looks at how many values an epilogue stores: a checkpoint's recompute may store one more than its forward did,
and must take the same route to give the same bits.
"""

import math
from typing import NamedTuple

import torch

from fusepass.epilogue.kinds import STORE
from fusepass.epilogue.primitives import activation_of
from fusepass.runtime import settings
from fusepass.runtime.problem import Problem
from fusepass.triton_kernels import catalog
from fusepass.triton_kernels.codegen import user_forms
from fusepass.triton_kernels.codegen.forms import library_calls
from fusepass.triton_kernels.common.cards import HOPPER, INTERPRETER, Card
from fusepass.triton_kernels.common.routes import Route

# Up to this many multiplications and matrices, a product takes about as long as a launch.
TINY, TINY_BATCH = 2**24, 256
# Up to this depth a tile is done so soon that idle processors cost less than a second launch.
SHALLOW = 1024
# Past this depth, the pass over memory that fusing saves is too small a share of the product to measure.
DEEPEST = 8192
# The share of a card's processors that have to be busy for a deep product to keep up with the library's.
BUSY = 0.75
# Tensor cores take this many rows at a time. Shorter tiles are for products with no more than half as many.
FULL_HEIGHT = 64
# A softmax reads a shorter row only once, so knowing its maximum and sum beforehand saves nothing.
LONG_ROW = 2**14
# Up to this depth, repeating a loss's product in the backward costs about what the passes over its logits do.
DEEPEST_REPEATED = 768


class Prior(NamedTuple):
    routes: list[Route]  # those worth timing, the likeliest first
    doubt: str | None = None  # why not to run the first without timing, or why there is none


def prior(problem: Problem, card: Card) -> Prior:
    able = catalog.routes(problem, card)
    if not able:
        return Prior([], f"a kernel on {card.name} would lose subnormal float16 values: use bfloat16")
    if card is INTERPRETER:  # it pays by the program
        return Prior([min(reversed(able), key=lambda route: route.tile.count_in(problem))])
    if reason := _why_not_a_softmax(problem):
        return Prior([], reason)
    if is_tiny(problem):
        return Prior(_as_tall_as(problem, able)[-1:])
    if problem.bound.epilogue.has_ends:
        return _for_groups(problem, able, card)
    if reason := _why_hopeless(problem):
        return Prior([], reason)
    if not (fast := [route for route in able if _is_aligned(problem, route.kernel.multiple)]):
        multiple = min(route.kernel.multiple for route in able)
        return Prior(
            [], f"the kernels are fast only on aligned tensors whose sizes are multiples of {multiple}"
        )
    routes = _plausible(problem, fast, card)
    if problem.depth > SHALLOW and _waves(problem, routes[0], card) < BUSY / 2:
        return Prior([], f"at {problem.size} the kernel's tiles leave most of the card idle")
    return Prior(routes, _doubt(problem, routes[0], card))


def fingerprint() -> str:
    """Changes with all else that can change the prior: TF32, the interpreter, and users' forms."""
    forms = sorted(f"{form.step.value}={form.step!r}" for form in user_forms.paired())
    return " ".join([f"tf32={settings.allows_tf32()} interpreter={settings.interpreting()}", *forms])


def _for_groups(problem: Problem, able: list[Route], card: Card) -> Prior:
    """Except in bf16 on its newest cards, PyTorch reads the groups' sizes on the host and loops over them."""
    routes = _plausible(problem, able, card)
    is_deep = problem.depth // problem.batch > routes[0].kernel.deepest
    has_rival = problem.bound.dtype == torch.bfloat16 and is_deep
    return Prior(
        routes,
        f"at {problem.size} PyTorch's grouped product may gain more than fusing saves" if has_rival else None,
    )


def _why_not_a_softmax(problem: Problem) -> str | None:
    bound = problem.bound
    if not bound.epilogue.has_softmax:
        return None
    if any(each.itemsize > bound.dtype.itemsize for each in bound.output_dtypes):
        return "a fused fp32 softmax would also write its logits in fp32, where PyTorch writes 16 bits"
    if problem.columns < LONG_ROW:
        return f"a softmax over {problem.columns} columns reads them only once as it is"
    return None


def is_tiny(problem: Problem) -> bool:
    multiplications = problem.rows * problem.products * problem.columns * problem.depth
    return multiplications <= TINY and problem.depth <= SHALLOW and problem.batch <= TINY_BATCH


def _why_hopeless(problem: Problem) -> str | None:
    if problem.tf32:
        return "TF32 is allowed, and with it PyTorch's product is faster than the fused kernel"
    if problem.bound.dtype.itemsize == 4:  # the gain is the product's own, whatever follows it
        return None
    if calls := library_calls(problem.bound):
        return f"exact {', '.join(calls)} takes longer inside a 16-bit product than after it"
    if problem.depth > DEEPEST:
        return f"at {problem.size} nearly all of the time is the product's, so fusing has little to save"
    return None


def _is_aligned(problem: Problem, multiple: int) -> bool:
    """A loss that writes no tile may have any number of classes."""
    epilogue, operands = problem.bound.epilogue, problem.stored_operands
    sizes = [size for each in operands for size in (each.columns, each.row_stride, each.batch_stride)]
    sizes += [problem.columns] * bool(epilogue.has_softmax or epilogue.positions(STORE))
    in_rows = all(each.aligned and each.column_stride == 1 for each in operands)
    return in_rows and all(size % multiple == 0 for size in sizes)


def _as_tall_as(problem: Problem, routes: list[Route]) -> list[Route]:
    """Those whose tiles a matrix fills by more than half, or else the shortest."""
    tall = [route for route in routes if FULL_HEIGHT <= route.tile.rows < 2 * problem.rows / problem.groups]
    return tall or [min(routes, key=lambda route: route.tile.rows)]


def _plausible(problem: Problem, routes: list[Route], card: Card) -> list[Route]:
    """The two largest tiles that keep the card busy, or nearly."""
    routes = _as_tall_as(problem, routes)
    # A kernel that is written for this card beats the portable one at any height that it has.
    best = {route.tile.rows: route.kernel for route in reversed(routes)}
    routes = [route for route in routes if route.kernel == best[route.tile.rows]]
    waves = {route: _waves(problem, route, card) for route in routes}
    routes = [route for route in routes if waves[route] >= BUSY / 2] or routes[-1:]
    # A tile of a quarter the size loads twice the bytes, which pays only where it evens out a short run.
    routes = [route for route in routes if waves[routes[0]] < 2 or waves[route] < 3 * waves[routes[0]]]
    return sorted(routes, key=lambda route: waves[route] < BUSY)[:2]


def _doubt(problem: Problem, route: Route, card: Card) -> str | None:
    if card.arch != HOPPER:
        return f"only timing can tell whether fusing pays on {card.name}"
    tile, waves, epilogue = route.tile, _waves(problem, route, card), problem.bound.epilogue
    inside = _used(problem.products * problem.columns / tile.columns) * _used(problem.depth / tile.depth)
    if problem.batch > 1 and inside * _used(max(problem.height / tile.rows, 1)) < BUSY:
        return f"at {problem.size} much of each tile would lie outside its matrix"
    is_fp32, is_short = problem.bound.dtype == torch.float32, tile.rows < FULL_HEIGHT
    if tile.rows > FULL_HEIGHT:  # it takes a whole processor, so a short last wave costs a full one
        is_idle = _used(waves) < BUSY
    else:
        is_idle = waves < BUSY and (is_fp32 or problem.depth > SHALLOW)
    if is_idle or (is_fp32 and is_short):
        return f"at {problem.size} the kernel's tiles leave much of the card idle"
    if is_fp32 or is_short:  # the first gains on the product itself, and the second only waits for the weight
        return None
    # Inductor does a bare residual add in the norm after it, so fusing saves one tile's trip, not two.
    saves_two = epilogue.reduces_rows or epilogue.has_softmax or any(map(activation_of, epilogue.steps))
    if problem.depth > route.kernel.deepest // (1 if saves_two else 2):
        return f"at {problem.size} PyTorch's product gains more than fusing saves after it"
    return None


def _waves(problem: Problem, route: Route, card: Card) -> float:
    return route.tile.count_in(problem) / card.processors


def _used(count: float) -> float:
    """The share of the work that counts, where a last part takes as long as a whole one."""
    return count / math.ceil(count)
