"""Compiles the kernels for GPUs that need not be here, and reads the result."""

import dataclasses
import re
import subprocess
import tempfile
from typing import NamedTuple

import pytest
import torch
import triton

from fusepass.epilogue.bind import bind_types
from fusepass.epilogue.dtypes import Type
from fusepass.epilogue.expr import ACC, call, side
from fusepass.epilogue.kinds import SCALAR, STORE
from fusepass.epilogue.primitives import CAST_TO, LOGIC, PRIMITIVES
from fusepass.epilogue.program import Epilogue, Output
from fusepass.epilogue.text import parse
from fusepass.runtime.code import Pointer
from fusepass.runtime.problem import Matrix
from fusepass.triton_kernels.common import launcher, plans, pointwise, sums
from tests.triton_kernels import algos, shared_memory, stub_gpu
from tests.triton_kernels.cases import A100, B200, BF16, CASES, F16, F32, H100, RTX4090, sketch, slow_but

SIZE = 8192, 3072, 768


class Compiled(NamedTuple):
    ptx: str
    shared_bytes: int
    registers: int
    spilled_bytes: int
    stages: int


def summary(launch):
    kernel = launcher.compiled(launch)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    assert (kernel.metadata.tmem_size or 0) <= 512  # the columns of Blackwell's tensor memory
    assert not shared_memory.overlaps(kernel)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    stages = launch.arguments.get("STAGES") or launch.options.get("num_stages")
    return Compiled(kernel.asm["ptx"], kernel.metadata.shared, registers, stack, stages)


def compile_product(gpu, algo, problem):
    with stub_gpu.pretending(gpu=gpu):
        return summary(plans.fitted(problem, algo, gpu).launch(problem, gpu))


def compile_pointwise(gpu, problem):
    with stub_gpu.pretending(gpu=gpu):
        partials, total = Pointer(0, F32), Pointer(1, problem.bound.dtype)
        return summary(pointwise.launch(problem, gpu)[0]), summary(sums.launch(partials, total, 64, SIZE[1]))


EVENTS = {
    "|": r"\bbar(?:rier)?\.sync",
    "w": r"cp\.async\.bulk\.wait_group",
    "s": r"stmatrix|st\.shared",
    "f": r"fence\.proxy\.async",
    "S": r"cp\.async\.bulk\.tensor\.2d\.global",
    "L": r"cp\.async\.bulk\.tensor\.2d\.shared",
    "m": r"wgmma\.wait_group",
    "a": r"mbarrier\.arrive\.shared",
}


def events(ptx):
    pattern = "|".join(f"({each})" for each in EVENTS.values())
    return "".join(list(EVENTS)[found.lastindex - 1] for found in re.finditer(pattern, ptx))


# Bytes for each thread: the most that any supported Triton spills today. No other epilogue may spill.
SPILLS = {
    "gelu+slope": 80,
    "residual+slope": 176,
    "fp32 residual": 64,
    "gated backward": 8,
    "two results": 8,
    "everything": 384,
}


@pytest.mark.parametrize("name", slow_but(["gelu", "gelu+slope", "times slope", "gated"], CASES))
def test_hopper_kernel(name, offline):
    dtype, size = (F16, SIZE) if name in ("gelu", "gelu+slope", "times slope") else (BF16, (8200, 3072, 776))
    problem = sketch(name, dtype, *size)
    kernel = offline(compile_product, H100, algos.TURNS, problem)
    assert kernel.shared_bytes <= H100.shared_bytes
    assert kernel.stages == (4 if name in ("residual+slope", "dropout", "two results", "everything") else 5)
    # With any other count, setmaxnreg would wait for ever for registers that no warp gives up.
    assert kernel.registers == 168
    assert kernel.spilled_bytes <= SPILLS.get(name, 0)
    assert kernel.ptx.count("wgmma.mma_async") == 16  # two workers, 64 x 128 x 16 at a time

    # One thread waits, copies or arrives for its whole warp group, so a barrier has to stand between.
    order = events(kernel.ptx)
    assert "m|a" in order
    assert not re.search(r"w[^|]*[sL]|m[^|]*a|s[^|]*S|s[^f]*S|f[^|]*S", order)


@pytest.mark.slow
def test_hopper_kernel_with_four_stages_and_64_bit_offsets(offline):
    kernel = offline(
        compile_product, H100, algos.SHORT_TURNS, sketch("two tiles", F16, 2**19 + 1, 4096, 1024)
    )
    assert (kernel.stages, kernel.registers) == (4, 168)
    assert kernel.shared_bytes <= H100.shared_bytes


PORTABLE = [
    (algos.DECODE, "gelu", F16),
    (algos.MEDIUM, "times slope", BF16),
    (algos.LARGE, "relu+mask", F16),
    (algos.DECODE_FP32, "gated", F32),
    (algos.MEDIUM_FP32, "times slope", F32),
    (algos.LARGE_FP32, "no sides", F32),
]


@pytest.mark.parametrize("gpu", slow_but([A100], [A100, H100, B200]), ids=lambda gpu: gpu.name)
@pytest.mark.parametrize(("algo", "name", "dtype"), slow_but([*PORTABLE[:2], PORTABLE[4]], PORTABLE), ids=str)
def test_portable_kernel_loads_16_bytes_at_a_time_ahead_of_use(algo, name, dtype, gpu, offline):
    kernel = offline(compile_product, gpu, algo, sketch(name, dtype, *SIZE))
    assert kernel.shared_bytes <= gpu.shared_bytes
    assert kernel.stages > 1
    assert set(re.findall(r"cp\.async\.c[ag]\.shared\.global .*?, (0x\w+)", kernel.ptx)) == {"0x10"}
    assert ("tf32" in kernel.ptx) == (dtype == F32)


def test_pipeline_is_cut_down_to_the_shared_memory_that_there_is(offline):
    gpu = RTX4090._replace(shared_bytes=40_000)
    kernel = offline(compile_product, gpu, algos.MEDIUM, sketch("no sides", BF16, *SIZE))
    assert kernel.shared_bytes <= gpu.shared_bytes and kernel.stages == 3


@pytest.mark.parametrize("size", [(1, 1, 1), (33, 37, 67), (2**31, 16, 80)], ids=str)
def test_portable_kernel_at_awkward_sizes(size, offline):
    kernel = offline(compile_product, H100, algos.DECODE, sketch("everything", BF16, *size))
    assert kernel.shared_bytes <= H100.shared_bytes


def test_one_tf32_product_where_the_user_allows_it(offline):
    problem = sketch("no sides", F32, *SIZE)
    three, one = (
        offline(compile_product, H100, algos.MEDIUM_FP32, dataclasses.replace(problem, tf32=allowed)).ptx
        for allowed in (False, True)
    )
    assert three.count("wgmma.mma_async") == 3 * one.count("wgmma.mma_async") > 0
    assert "cvt.rna.tf32" in one


def compile_dropout(gpu):
    problem, text = sketch("no sides", BF16, *SIZE), "v1; no_autocast; s0: seed; t0 = mul(acc, s0); store t0"
    bound = bind_types(parse(text), BF16, (Type(torch.int64),))
    problem = dataclasses.replace(problem, bound=bound, sides=(Matrix.dense(torch.int64, 1, 1),))
    return compile_product(gpu, algos.MEDIUM, problem)


def test_portable_kernel_draws_a_dropouts_mask(offline):
    assert "mul.hi.u32" in offline(compile_dropout, A100).ptx  # a round of Philox


def every_step(dtype, stored):
    """An epilogue that takes each basic step on a tile and on a scalar, with numbers that have no literal."""
    value = call("gelu", ACC + call("gelu", side(0)) + call("gelu", 0.5))
    basic = {op: primitive for op, primitive in PRIMITIVES.items() if primitive.formula is None}
    for op, primitive in basic.items():
        for x in (value, side(0)):
            tests = [call("gt", x, 0), call("lt", side(0), torch.inf)]
            args = tests if op in LOGIC else [tests[0], -0.0, 1e-40] if op == "where" else [x, 3.0]
            value = call(op, *args[: primitive.arity]) * ACC + value
    value = call(CAST_TO[stored], value / ACC)  # a division by a number may become a multiplication
    return bind_types(Epilogue((SCALAR,), (Output(STORE, value),)), dtype, (Type(dtype),))


def compile_every_step(algo, stored):
    problem = sketch("gelu", BF16, *SIZE)
    problem = dataclasses.replace(problem, bound=every_step(BF16, stored), sides=(Matrix.dense(BF16, 1, 1),))
    return compile_product(H100, algo, problem)


@pytest.mark.parametrize("stored", [BF16, F32], ids=["fast", "exact"])
@pytest.mark.parametrize("algo", slow_but([algos.SMALL_TURNS], [algos.DECODE, algos.SMALL_TURNS]), ids=str)
def test_every_step_compiles_in_triton_and_gluon(algo, stored, offline):
    ptx = offline(compile_every_step, algo, stored).ptx
    assert ("div.rn.f32" in ptx, "div.full.f32" in ptx) == (stored == F32, stored == BF16)
    assert "max.NaN.f32" in ptx and "min.NaN.f32" in ptx
    assert not re.search(r"(cvt\S*\.f64\.f32|selp\.f64)", ptx)  # no number has dragged a value into fp64


@pytest.mark.parametrize("gpu", [A100, H100, B200], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize("name", ["gelu+slope", "times slope"])
def test_pointwise_kernel_moves_16_bytes_at_a_time(name, gpu, offline):
    problem = sketch(name, BF16, 8192, 3072, 3072)
    kernel, finish = offline(
        compile_pointwise, gpu, dataclasses.replace(problem, operands=problem.operands[:1])
    )
    assert "ld.global.v4.b32" in kernel.ptx and "st.global.v4.b32" in kernel.ptx
    assert kernel.spilled_bytes == finish.spilled_bytes == 0
    assert max(kernel.shared_bytes, finish.shared_bytes) <= 48 * 1024
    assert "atom" not in kernel.ptx + finish.ptx
