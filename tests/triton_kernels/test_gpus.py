"""Every GPU's kernels, compiled here: they use its matrix instructions, and fit in its shared memory."""

import dataclasses
import re
import sys
from unittest import mock

import pytest

from fusepass.runtime.problem import Matrix
from fusepass.targets.triton import choice
from fusepass.triton_kernels import catalog
from fusepass.triton_kernels.common import launcher, plans, pointwise
from fusepass.triton_kernels.common.results import results_of
from tests.triton_kernels import stub_gpu
from tests.triton_kernels.cases import BF16, F16, F32, GPUS, H100, MI250, MI300, MI350, sketch
from tests.triton_kernels.test_compiled import SIZE, every_step
from tests.triton_kernels.test_heads import sketch as sketch_of_head

_WARP = r"mma\.sync\.aligned\.m16n8k\d+\.row\.col\.f32\.{0}\.{0}\.f32"
INSTRUCTIONS = {
    "sm_80": _WARP,
    "sm_89": _WARP,
    "sm_90": r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k\d+\.f32\.{0}\.{0}",
    "sm_100": r"tcgen05\.mma\.cta_group::1\.kind::{1}",
    "sm_120": _WARP,
    **dict.fromkeys(["gfx90a", "gfx942", "gfx950"], r"v_mfma_f32_\d+x\d+x\d+_?{2}"),
}
# What the first, the second and the third kind of instruction call each dtype.
TYPES = {F16: ("f16", "f16", "f16"), BF16: ("bf16", "f16", "bf16"), F32: ("tf32", "tf32", "f32")}


def assembly(gpu, launches):
    """For a GPU that is not NVIDIA's, inline PTX only prints an error, so this looks for it too."""
    kernels = [launcher.compiled(launch) for launch in launches]
    assert max(kernel.metadata.shared for kernel in kernels) <= gpu.shared_bytes
    if gpu.vendor == "nvidia":
        assert all((kernel.metadata.tmem_size or 0) <= 512 for kernel in kernels)  # Blackwell's tensor memory
        return "".join(kernel.asm["ptx"] for kernel in kernels)
    assert not any("inline_asm" in kernel.asm["ttir"] for kernel in kernels)
    assert all(kernel.asm["hsaco"].startswith(b"\x7fELF") for kernel in kernels)
    return "".join(kernel.asm["amdgcn"] for kernel in kernels)


def product(gpu, algo, problem):
    with stub_gpu.pretending(gpu=gpu):
        return assembly(
            gpu,
            [
                plans.fitted(problem, algo, gpu).launch(problem, gpu),
                *results_of(problem, algo.subtile)[1],
            ],
        )


def assert_uses_matrix_cores(gpu, algo, problem, offline):
    # Hopper's and Blackwell's own instructions take 64 rows or more.
    arch = "sm_80" if gpu.vendor == "nvidia" and algo.tile.m < 64 else gpu.arch
    code = offline(product, gpu, algo, problem)
    assert re.search(INSTRUCTIONS[arch].format(*TYPES[problem.bound.dtype]), code), algo
    assert "xf32" not in code  # AMD's TF32


each_gpu = pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.arch)


@each_gpu
def test_a_small_batch_through_a_llama_mlp(gpu, offline):
    problem = sketch("gated", BF16, 64, 14336, 4096)
    assert_uses_matrix_cores(gpu, choice.heuristic(problem, gpu).algos[0], problem, offline)


@pytest.mark.slow
@each_gpu
@pytest.mark.parametrize(("name", "dtype"), [("gated+slopes", BF16), ("gelu", F32)], ids=str)
def test_every_tile(name, dtype, gpu, offline):
    problem = sketch(name, dtype, *SIZE)
    for algo in catalog.algos(problem, gpu):
        assert_uses_matrix_cores(gpu, algo, problem, offline)


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("gpu", [MI250, MI300], ids=lambda gpu: gpu.arch)
def test_amd_multiplies_whole_fp32_values(gpu, tf32, offline):
    problem = dataclasses.replace(sketch("no sides", F32, *SIZE), tf32=tf32)
    assert_uses_matrix_cores(gpu, catalog.algos(problem, gpu)[-1], problem, offline)


def test_an_mi200_has_no_kernel_for_fp16():
    problem = sketch("gelu", F16, *SIZE)
    assert not catalog.algos(problem, MI250) and catalog.algos(problem, MI300)


def pointwise_kernel(gpu, problem):
    with stub_gpu.pretending(gpu=gpu):
        return assembly(gpu, [pointwise.launch(problem, gpu)[0]])


@pytest.mark.parametrize("stored", [BF16, F32], ids=["fast", "exact"])
def test_every_step_compiles_for_amd(stored, offline):
    problem = sketch("gelu", BF16, *SIZE)
    changes = {"operands": problem.operands[:1], "sides": (Matrix.dense(BF16, 1, 1),)}
    problem = dataclasses.replace(problem, bound=every_step(BF16, stored), **changes)
    code = offline(pointwise_kernel, MI300, problem)
    assert "v_exp_f32" in code and "v_rcp_f32" in code


@pytest.mark.parametrize(
    "gpu",
    [MI300, *(pytest.param(each, marks=pytest.mark.slow) for each in (MI250, MI350))],
    ids=lambda gpu: gpu.arch,
)
def test_a_loss_compiles_for_amd(gpu, offline):
    problem = sketch_of_head("smoothed", BF16, 64, 50_257, 768)
    assert_uses_matrix_cores(gpu, choice.heuristic(problem, gpu).algos[0], problem, offline)


NEW_KERNEL = """
from fusepass.triton_kernels.common import portable
KERNEL = portable.KERNEL._replace(name="new", tiles=lambda problem, GPU: [portable.TILES[0]])
"""


def test_a_new_kernel_is_one_file(tmp_path, monkeypatch):
    (tmp_path / "vendor").mkdir()
    (tmp_path / "vendor" / "new.py").write_text(NEW_KERNEL)
    package = sys.modules[catalog.__package__]
    monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
    gpu = H100._replace(vendor="vendor")
    with mock.patch.dict(sys.modules):
        plausible, _ = choice.heuristic(sketch("gelu", BF16, *SIZE), gpu)
    assert list(map(str, plausible)) == ["new 128x256x64, 3 stages"]
