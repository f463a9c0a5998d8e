"""The self-check of every kernel and tile, on ragged and large shapes, and repeated to expose races."""

import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fusepass.cli.check.parts import Case, Part, Row
from fusepass.epilogue.bind import bind
from fusepass.epilogue.dtypes import dtype_name
from fusepass.epilogue.kinds import GATHER, INDICES, LABELS, OF_WEIGHTS, ROW_ENDS, WEIGHT_ZERO, SideKind
from fusepass.epilogue.text import parse
from fusepass.runtime.problem import Matrix, Problem, Size, describe
from fusepass.runtime.target import Algo, Target, target_of
from fusepass.runtime.verdicts import fallback, samples, self_check


class Work(NamedTuple):
    name: str
    steps: str
    half: torch.dtype  # its dtype in 16 bits
    k_major: bool = True


# Between them they take each way in which a kernel reads and writes.
WORKS = [
    Work("gated", "t0 = silu(acc); t1 = mul(t0, acc2); store t1", torch.bfloat16),
    Work(
        "forward",
        "s0: row; t0 = bias(acc, s0); t1 = gelu(t0); t2 = gelu_slope(t0); store t1; store t2",
        torch.float16,
    ),
    Work("backward", "s0: tile; t0 = gelu_grad(acc, s0); store t0; colsum t0", torch.bfloat16, k_major=False),
    Work("loss", "s0: labels; t0 = where(s0, acc, 0); rowmax acc; rowsumexp acc; rowsum t0", torch.float16),
    Work("adapter", "s0: left; s1: right; t0 = add(acc, s0); t1 = relu(t0); store t1", torch.bfloat16),
    Work("experts", "s0: gather; s1: row_ends; t0 = silu(acc); store t0", torch.float16),
]
_QUANTISE = "p0 = sub(a_max, a_min); p1 = div(p0, 127.0); p2 = div(a, p1); p3 = round(p2); quantise p3, p1"
# These have tiles of their own, and so take their own turns.
INT8_WORKS = [
    Work("int8", "int8; s0: row; t0 = mul(acc, s0); t1 = mul(t0, acc2); store t1", torch.bfloat16),
    Work("quantising", f"no_autocast; int8; {_QUANTISE}; t0 = mul(acc, q0); store t0", torch.bfloat16),
    Work("widening", "int8_weights 8 1; s0: weight_scale; s1: weight_zero; store acc", torch.bfloat16),
    Work("unscaled", "int8_weights; s0: row; t0 = mul(acc, s0); store t0", torch.float16, k_major=False),
]
_RANK = _EXPERTS = 8


class Sizes(NamedTuple):
    ragged: Size  # every tile is cut short, but rows of 16 bits stay aligned, as TMA needs
    large: Size
    repeats: int


SIZES = {
    "gpu": Sizes(Size(333, 520, 200), Size(4099, 3072, 768), 50),
    "cpu": Sizes(Size(333, 520, 200), Size(1030, 1040, 784), 10),
    "interpreter": Sizes(Size(18, 24, 40), Size(66, 80, 80), 1),
}


def parts(target: Target, device: torch.device) -> list[Part]:
    """One for each kernel that is not turned off."""
    if not target.has_kernels:
        return []
    sizes, jobs = SIZES[target.kind], dict[str, list[tuple[Problem, Algo | None, str]]]()
    for problem, algo, work in sorted(_jobs(sizes, device), key=lambda job: fallback.name_of(job[1])):
        if target.runs(problem):
            jobs.setdefault(_kernel_of(algo), []).append((problem, algo, work))
    return [
        Part(
            f"the {kernel} kernel",
            [
                Case(fallback.name_of(algo), name, functools.partial(check, problem, algo, sizes.repeats))
                for problem, algo, name in own
            ],
            functools.partial(_compile, [(problem, algo) for problem, algo, _ in own if algo is not None]),
        )
        for kernel, own in jobs.items()
    ]


def _jobs(sizes: Sizes, device: torch.device) -> Iterator[tuple[Problem, Algo | None, str]]:
    """A tile takes seconds to compile for each epilogue, so the tiles take the epilogues in turn."""
    rows, columns, depth = sizes.ragged[:3]
    for is_half in True, False:
        ragged = sizes.ragged if is_half else Size(rows - 3, columns - 3, depth - 3)
        # The row count is not compiled in, so a few rows of the ragged shape cost nothing.
        for shift, size in (0, ragged), (0, ragged._replace(rows=3)), (1, sizes.large):
            for turn, work in (*enumerate(WORKS, shift), *enumerate(INT8_WORKS, shift)):
                problem = _problem(work, work.half if is_half else torch.float32, size, device)
                name = f"{work.name} {dtype_name(problem.bound.dtype)} {size}"
                yield from ((problem, algo, name) for algo in _in_turn(problem, turn))
                if work in WORKS and problem.bound.epilogue.is_plain and not fallback.is_off(None):
                    products = (Matrix.dense(problem.bound.dtype, size.rows, size.n),) * problem.products
                    yield dataclasses.replace(problem, operands=products, is_pointwise=True), None, name


def _in_turn(problem: Problem, turn: int) -> Iterator[Algo]:
    """Of each kernel, the tiles whose turn it is. All have had one after as many turns as there are works."""
    algos = sorted((each for each in fallback.kernels_for(problem) if len(each.parts) == 1), key=str)
    turns = len(INT8_WORKS if problem.bound.epilogue.int8 else WORKS)
    for kernel in dict.fromkeys(map(_kernel_of, algos)):
        tiles = [algo for algo in algos if _kernel_of(algo) == kernel]
        yield from tiles[turn % min(len(tiles), turns) :: turns]


def _kernel_of(algo: Algo | None) -> str:
    return fallback.name_of(algo).split()[0]


def _problem(work: Work, dtype: torch.dtype, size: Size, device: torch.device) -> Problem:
    epilogue, empty = parse(f"v5; {work.steps}"), functools.partial(torch.empty, dtype=dtype, device="meta")

    def side(kind: SideKind) -> torch.Tensor:
        if kind in INDICES:
            return (
                empty(size.rows, dtype=torch.int64) if kind is GATHER else empty(_EXPERTS, dtype=torch.int32)
            )
        if epilogue.int8 and kind in OF_WEIGHTS:
            own = torch.int8 if kind is WEIGHT_ZERO else dtype
            return empty(epilogue.int8.scale_shape(size.k, size.n), dtype=own)
        return empty(kind.shape(size.rows, size.n, _RANK), dtype=torch.int64 if kind is LABELS else dtype)

    a, sides = empty(size.rows, size.k), list(map(side, epilogue.sides))
    groups = [_EXPERTS] * (ROW_ENDS in epilogue.sides)
    b = empty(*groups, size.n, size.k).mT if work.k_major else empty(size.k, size.n)
    a = a.to(torch.int8) if epilogue.is_integer and not epilogue.prologue else a
    b = b.to(torch.int8) if epilogue.int8 else b
    c = [b] * epilogue.is_gated
    return dataclasses.replace(describe(bind(epilogue, a, b, sides, *c), (a, b, *c), sides), device=device)


def _compile(jobs: list[tuple[Problem, Algo]]) -> None:
    if jobs:
        target_of(jobs[0][0]).compile_together(jobs, os.cpu_count() or 1)


def check(problem: Problem, algo: Algo | None, repeats: int) -> Row:
    return {"problem": self_check.fault(problem, algo) or _why_unsteady(problem, algo, repeats)}


def _why_unsteady(problem: Problem, algo: Algo | None, repeats: int) -> str | None:
    """The kernels are deterministic, so a race shows as other bits, however small its effect."""
    target, inputs = target_of(problem), samples.inputs(problem)
    plan = target.pointwise_plan(problem) if algo is None else target.product_plan(problem, algo)
    first = plan(*inputs)
    differing = sum(not all(map(torch.equal, plan(*inputs), first)) for _ in range(repeats))
    return f"{differing} of {repeats} repeats gave other results than the first run" if differing else None
