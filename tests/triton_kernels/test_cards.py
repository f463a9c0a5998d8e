"""Every card's kernels, compiled here: they use its matrix instructions, and fit in its shared memory."""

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
from tests.triton_kernels import stub_card
from tests.triton_kernels.cases import BF16, CARDS, F16, F32, H100, MI250, MI300, MI350, sketch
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


def assembly(card, launches):
    """For a card that is not NVIDIA's, inline PTX only prints an error, so this looks for it too."""
    kernels = [launcher.compiled(launch) for launch in launches]
    assert max(kernel.metadata.shared for kernel in kernels) <= card.shared_bytes
    if card.vendor == "nvidia":
        assert all((kernel.metadata.tmem_size or 0) <= 512 for kernel in kernels)  # Blackwell's tensor memory
        return "".join(kernel.asm["ptx"] for kernel in kernels)
    assert not any("inline_asm" in kernel.asm["ttir"] for kernel in kernels)
    assert all(kernel.asm["hsaco"].startswith(b"\x7fELF") for kernel in kernels)
    return "".join(kernel.asm["amdgcn"] for kernel in kernels)


def product(card, route, problem):
    with stub_card.pretending(card=card):
        return assembly(
            card,
            [
                plans.fitted(problem, route, card).launch(problem, card),
                *results_of(problem, route.piece)[1],
            ],
        )


def assert_uses_matrix_cores(card, route, problem, offline):
    # Hopper's and Blackwell's own instructions take 64 rows or more.
    arch = "sm_80" if card.vendor == "nvidia" and route.tile.rows < 64 else card.arch
    code = offline(product, card, route, problem)
    assert re.search(INSTRUCTIONS[arch].format(*TYPES[problem.bound.dtype]), code), route
    assert "xf32" not in code  # AMD's TF32


each_card = pytest.mark.parametrize("card", CARDS, ids=lambda card: card.arch)


@each_card
def test_a_small_batch_through_a_llama_mlp(card, offline):
    problem = sketch("gated", BF16, 64, 14336, 4096)
    assert_uses_matrix_cores(card, choice.prior(problem, card).routes[0], problem, offline)


@pytest.mark.slow
@each_card
@pytest.mark.parametrize(("name", "dtype"), [("gated+slopes", BF16), ("gelu", F32)], ids=str)
def test_every_tile(name, dtype, card, offline):
    problem = sketch(name, dtype, *SIZE)
    for route in catalog.routes(problem, card):
        assert_uses_matrix_cores(card, route, problem, offline)


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("card", [MI250, MI300], ids=lambda card: card.arch)
def test_amd_multiplies_whole_fp32_values(card, tf32, offline):
    problem = dataclasses.replace(sketch("no sides", F32, *SIZE), tf32=tf32)
    assert_uses_matrix_cores(card, catalog.routes(problem, card)[-1], problem, offline)


def test_an_mi200_has_no_kernel_for_fp16():
    problem = sketch("gelu", F16, *SIZE)
    assert not catalog.routes(problem, MI250) and catalog.routes(problem, MI300)


def pointwise_kernel(card, problem):
    with stub_card.pretending(card=card):
        return assembly(card, [pointwise.launch(problem, card)[0]])


@pytest.mark.parametrize("stored", [BF16, F32], ids=["fast", "exact"])
def test_every_step_compiles_for_amd(stored, offline):
    problem = sketch("gelu", BF16, *SIZE)
    changes = {"operands": problem.operands[:1], "sides": (Matrix.dense(BF16, 1, 1),)}
    problem = dataclasses.replace(problem, bound=every_step(BF16, stored), **changes)
    code = offline(pointwise_kernel, MI300, problem)
    assert "v_exp_f32" in code and "v_rcp_f32" in code


@pytest.mark.parametrize(
    "card",
    [MI300, *(pytest.param(each, marks=pytest.mark.slow) for each in (MI250, MI350))],
    ids=lambda card: card.arch,
)
def test_a_loss_compiles_for_amd(card, offline):
    problem = sketch_of_head("smoothed", BF16, 64, 50_257, 768)
    assert_uses_matrix_cores(card, choice.prior(problem, card).routes[0], problem, offline)


NEW_KERNEL = """
from fusepass.triton_kernels.common import portable
KERNEL = portable.KERNEL._replace(name="new", tiles=lambda problem, card: [portable.TILES[0]])
"""


def test_a_new_kernel_is_one_file(tmp_path, monkeypatch):
    (tmp_path / "vendor").mkdir()
    (tmp_path / "vendor" / "new.py").write_text(NEW_KERNEL)
    package = sys.modules[catalog.__package__]
    monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
    card = H100._replace(vendor="vendor")
    with mock.patch.dict(sys.modules):
        plausible, _ = choice.prior(sketch("gelu", BF16, *SIZE), card)
    assert list(map(str, plausible)) == ["new 128x256x64, 3 stages"]
