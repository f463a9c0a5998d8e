"""The heuristic: which kernels are worth timing for a product, and what runs where timing is not allowed.

Its few numbers come from an H100, so untimed it trusts no other GPU. It never looks at how many values an
epilogue stores: a checkpoint's recompute may store one more than its forward did, and must take the same
algorithm to give the same bits.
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
from fusepass.triton_kernels.common.algos import Algo
from fusepass.triton_kernels.common.gpus import HOPPER, INTERPRETER, Gpu

# Up to this many multiplications and matrices, a product takes about as long as a launch.
TINY, TINY_BATCH = 2**24, 256
# Up to this depth a tile is done so soon that idle processors cost less than a second launch.
SHALLOW = 1024
# Past this depth, the pass over memory that fusing saves is too small a share of the product to measure.
DEEPEST = 8192
# With M, N and K all this large, an H100 times the kernel ahead for a moment, and then runs it 8% behind.
SUSTAINED = 4096
# The share of a GPU's processors that have to be busy for a deep product to keep up with the library's.
BUSY = 0.75
# Tensor cores take this many rows at a time. Shorter tiles are for products with no more than half as many.
FULL_HEIGHT = 64
# A softmax reads a shorter row only once, so knowing its maximum and sum beforehand saves nothing.
LONG_ROW = 2**14
# Up to this depth, repeating a loss's product in the backward costs about what the passes over its logits do.
DEEPEST_REPEATED = 768


class Heuristic(NamedTuple):
    algos: list[Algo]  # those worth timing, the likeliest first
    doubt: str | None = None  # why not to run the first without timing, or why there is none


def heuristic(problem: Problem, gpu: Gpu) -> Heuristic:
    able = catalog.algos(problem, gpu)
    if not able:
        return Heuristic([], f"a kernel on {gpu.name} would lose subnormal float16 values: use bfloat16")
    if gpu is INTERPRETER:  # it pays by the program
        return Heuristic([min(reversed(able), key=lambda algo: algo.tile.count_in(problem))])
    if reason := _why_not_a_softmax(problem):
        return Heuristic([], reason)
    if is_tiny(problem):
        return Heuristic(_as_tall_as(problem, able)[-1:])
    if problem.bound.epilogue.has_ends:
        return _for_groups(problem, able, gpu)
    if problem.bound.epilogue.int8:  # the rules below come from timing floats against cuBLAS
        return Heuristic(
            _plausible(problem, able, gpu), "only timing can tell whether fusing int8 pays on a GPU"
        )
    if reason := _why_hopeless(problem, gpu):
        return Heuristic([], reason)
    if not (fast := [algo for algo in able if _is_aligned(problem, algo.kernel.multiple)]):
        multiple = min(algo.kernel.multiple for algo in able)
        return Heuristic(
            [], f"the kernels are fast only on aligned tensors whose sizes are multiples of {multiple}"
        )
    algos = _plausible(problem, fast, gpu)
    if problem.k > SHALLOW and _waves(problem, algos[0], gpu) < BUSY / 2:
        return Heuristic([], f"at {problem.size} the kernel's tiles leave most of the GPU idle")
    return Heuristic(algos, _doubt(problem, algos[0], gpu))


def fingerprint() -> str:
    """Changes with all else that can change the heuristic: TF32, the interpreter, and users' forms."""
    forms = sorted(f"{form.step.value}={form.step!r}" for form in user_forms.paired())
    return " ".join([f"tf32={settings.allows_tf32()} interpreter={settings.interpreting()}", *forms])


def _for_groups(problem: Problem, able: list[Algo], gpu: Gpu) -> Heuristic:
    """Except in bf16 on its newest GPUs, PyTorch reads the groups' sizes on the host and loops over them."""
    algos = _plausible(problem, able, gpu)
    is_deep = problem.k // problem.batch > algos[0].kernel.deepest
    has_rival = problem.bound.dtype == torch.bfloat16 and is_deep
    return Heuristic(
        algos,
        f"at {problem.size} PyTorch's grouped product may gain more than fusing saves" if has_rival else None,
    )


def _why_not_a_softmax(problem: Problem) -> str | None:
    bound = problem.bound
    if not bound.epilogue.has_softmax:
        return None
    if any(each.itemsize > bound.dtype.itemsize for each in bound.output_dtypes):
        return "a fused fp32 softmax would also write its logits in fp32, where PyTorch writes 16 bits"
    if problem.n < LONG_ROW:
        return f"a softmax over {problem.n} columns reads them only once as it is"
    return None


def is_tiny(problem: Problem) -> bool:
    multiplications = problem.rows * problem.products * problem.n * problem.k
    return multiplications <= TINY and problem.k <= SHALLOW and problem.batch <= TINY_BATCH


def _why_hopeless(problem: Problem, gpu: Gpu) -> str | None:
    if problem.tf32:
        return "TF32 is allowed, and with it PyTorch's product is faster than the fused kernel"
    if problem.bound.dtype.itemsize == 4:  # the gain is the product's own, whatever follows it
        return None
    if calls := library_calls(problem.bound):
        return f"exact {', '.join(calls)} takes longer inside a 16-bit product than after it"
    is_sustained = gpu.arch == HOPPER and min(problem.rows, problem.n, problem.k) >= SUSTAINED
    if problem.k > DEEPEST or (is_sustained and not problem.bound.epilogue.needs_whole_rows):
        return f"at {problem.size} nearly all of the time is the product's, so fusing has little to save"
    return None


def _is_aligned(problem: Problem, multiple: int) -> bool:
    """A loss that writes no tile may have any number of classes."""
    epilogue, operands = problem.bound.epilogue, problem.stored_operands
    sizes = [size for each in operands for size in (each.columns, each.row_stride, each.batch_stride)]
    sizes += [problem.n] * bool(epilogue.has_softmax or epilogue.positions(STORE))
    in_rows = all(each.aligned and each.column_stride == 1 for each in operands)
    return in_rows and all(size % multiple == 0 for size in sizes)


def _as_tall_as(problem: Problem, algos: list[Algo]) -> list[Algo]:
    """Those whose tiles a matrix fills by more than half, or else the shortest."""
    tall = [algo for algo in algos if FULL_HEIGHT <= algo.tile.m < 2 * problem.rows / problem.groups]
    return tall or [min(algos, key=lambda algo: algo.tile.m)]


def _plausible(problem: Problem, algos: list[Algo], gpu: Gpu) -> list[Algo]:
    """The two largest tiles that keep the GPU busy, or nearly."""
    algos = _as_tall_as(problem, algos)
    # A kernel that is written for this GPU beats the portable one at any height that it has.
    best = {algo.tile.m: algo.kernel for algo in reversed(algos)}
    algos = [algo for algo in algos if algo.kernel == best[algo.tile.m]]
    waves = {algo: _waves(problem, algo, gpu) for algo in algos}
    algos = [algo for algo in algos if waves[algo] >= BUSY / 2] or algos[-1:]
    # A tile of a quarter the size loads twice the bytes, which pays only where it evens out a short run.
    algos = [algo for algo in algos if waves[algos[0]] < 2 or waves[algo] < 3 * waves[algos[0]]]
    return sorted(algos, key=lambda algo: waves[algo] < BUSY)[:2]


def _doubt(problem: Problem, algo: Algo, gpu: Gpu) -> str | None:
    if gpu.arch != HOPPER:
        return f"only timing can tell whether fusing pays on {gpu.name}"
    tile, waves, epilogue = algo.tile, _waves(problem, algo, gpu), problem.bound.epilogue
    inside = _used(problem.products * problem.n / tile.n) * _used(problem.k / tile.k)
    if problem.batch > 1 and inside * _used(max(problem.m / tile.m, 1)) < BUSY:
        return f"at {problem.size} much of each tile would lie outside its matrix"
    is_fp32, is_short = problem.bound.dtype == torch.float32, tile.m < FULL_HEIGHT
    if tile.m > FULL_HEIGHT:  # it takes a whole processor, so a short last wave costs a full one
        is_idle = _used(waves) < BUSY
    else:
        is_idle = waves < BUSY and (is_fp32 or problem.k > SHALLOW)
    if is_idle or (is_fp32 and is_short):
        return f"at {problem.size} the kernel's tiles leave much of the GPU idle"
    if is_fp32 or is_short:  # the first gains on the product itself, and the second only waits for the weight
        return None
    # Inductor does a bare residual add in the norm after it, so fusing saves one tile's trip, not two.
    saves_two = epilogue.reduces_rows or epilogue.has_softmax or any(map(activation_of, epilogue.steps))
    if problem.k > algo.kernel.deepest // (1 if saves_two else 2):
        return f"at {problem.size} PyTorch's product gains more than fusing saves after it"
    return None


def _waves(problem: Problem, algo: Algo, gpu: Gpu) -> float:
    return algo.tile.count_in(problem) / gpu.processors


def _used(count: float) -> float:
    """The share of the work that counts, where a last part takes as long as a whole one."""
    return count / math.ceil(count)
