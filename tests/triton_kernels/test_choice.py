"""The heuristic: which kernels it offers, and why it declines. No test here shows which kernel is fastest."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from fusepass.epilogue.bind import bind_types
from fusepass.epilogue.dtypes import Type
from fusepass.epilogue.text import parse
from fusepass.targets.triton import choice
from fusepass.triton_kernels.common import gpus
from tests.triton_kernels import algos
from tests.triton_kernels.cases import A100, BF16, F16, F32, GPUS, H100, MI250, MI300, sketch

LLAMA_MLP = 8192, 14336, 4096

# A prototype of the kernel was timed on an H100 with this dtype and size.
PROTOTYPE_TIMED = [
    ("gelu", F16, (8192, 3072, 768), [algos.TURNS]),
    ("times slope", F16, (8192, 3072, 768), [algos.TURNS]),
    ("gelu", F16, (8192, 768, 768), [algos.TURNS]),
    ("gelu", F16, (8192, 768, 3072), [algos.TURNS]),
    ("gelu", F16, (512, 3072, 768), [algos.MEDIUM, algos.TURNS]),
    ("gelu", F16, (16, 4096, 4096), [algos.DECODE]),
    ("gelu", F32, (8192, 3072, 768), [algos.LARGE_FP32]),
    ("gelu", F32, (4096, 4096, 4096), [algos.LARGE_FP32]),
]
# Nothing was timed here. These only record how the heuristic carries on from those.
NOT_TIMED = [
    ("gelu", BF16, (8191, 3080, 776), [algos.TURNS]),
    ("masked", BF16, (16384, 4096, 1024), [algos.TURNS]),
    ("gelu", F16, (1, 4096, 4096), [algos.DECODE]),
    ("gelu", F16, (33, 37, 67), [algos.MEDIUM]),
    ("gelu", F32, (512, 3072, 768), [algos.MEDIUM_FP32, algos.LARGE_FP32]),
    ("gated", BF16, (8192, 2816, 1024), [algos.TURNS]),
    ("gated backward", BF16, (8192, 2816, 1024), [algos.TURNS]),
    ("gated", BF16, (1, 14336, 4096), [algos.DECODE]),
    ("groups", BF16, (1024, 3072, 768, (8,)), [algos.TURNS]),
    ("groups", BF16, (1000, 3072, 768, (8,)), [algos.LARGEST, algos.LARGE]),
    ("groups", BF16, (60, 512, 256, (8,)), [algos.MEDIUM]),
]


@pytest.mark.parametrize(("name", "dtype", "size", "plausible"), PROTOTYPE_TIMED + NOT_TIMED, ids=str)
def test_an_h100_fuses_even_without_timing(name, dtype, size, plausible):
    assert choice.heuristic(sketch(name, dtype, *size), H100) == (plausible, None)


@pytest.mark.parametrize(
    ("gpu", "name", "dtype", "size", "why"),
    [
        (H100, "gated", BF16, (2048, 14336, 4096), "gains more"),
        (
            H100,
            "gelu",
            F16,
            (128 * 6, 128 * 23, 768),
            "much of the GPU idle",
        ),  # six tiles into a second wave
        (H100, "gelu", F16, (128, 4096, 4096), "gains more"),
        (H100, "gelu", F32, (16, 4096, 4096), "much of the GPU idle"),
        (H100, "gelu", F16, (1, 16, 16, (65537,)), "outside its matrix"),
        (A100, "gelu", BF16, (8192, 3072, 768), "only timing can tell"),
        (MI300, "gelu", F32, (8192, 3072, 768), "only timing can tell"),
    ],
    ids=str,
)
def test_only_timing_can_make_it_fuse(gpu, name, dtype, size, why):
    plausible, doubt = choice.heuristic(sketch(name, dtype, *size), gpu)
    assert 1 <= len(plausible) <= 2 and why in doubt


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.name)
@pytest.mark.parametrize("name", ["gated", "gated+slopes", "gated backward"])
def test_a_llama_mlp_has_candidates_on_every_gpu(name, gpu):
    plausible = choice.heuristic(sketch(name, BF16, 2048, *LLAMA_MLP[1:]), gpu).algos
    wanted = [algos.TURNS] if gpu is H100 else [algos.LARGEST, algos.LARGE]
    assert [(algo.name, algo.subtile) for algo in plausible] == [(algo.name, algo.subtile) for algo in wanted]


@pytest.mark.parametrize(
    ("gpu", "dtype", "size", "why"),
    [
        (H100, F16, (8192, 4096, 14336), "little to save"),
        (H100, BF16, LLAMA_MLP, "little to save"),
        (H100, F16, (16, 768, 3072), "most of the GPU idle"),
        (H100, F16, (8192, 3071, 768), "multiples of 8"),
        (H100, F32, (8192, 3080, 768), "multiples of 16"),
        (A100, F16, (8192, 3072, 776), "multiples of 16"),
        (MI250, F16, (8, 8, 8), "subnormal"),
    ],
    ids=str,
)
def test_clear_losses_are_not_timed(gpu, dtype, size, why):
    plausible, doubt = choice.heuristic(sketch("gelu", dtype, *size), gpu)
    assert not plausible and why in doubt


def test_tf32_is_left_to_the_library_and_changes_the_fingerprint(matmul_settings):
    before = choice.fingerprint()
    matmul_settings.fp32_precision = "tf32"
    plausible, doubt = choice.heuristic(sketch("gelu", F32, 8192, 3072, 768), H100)
    assert not plausible and "TF32" in doubt
    assert choice.fingerprint() != before


def with_steps(steps, *size):
    bound = bind_types(parse(f"v1; s0: tile; {steps}"), F16, (Type(F16),))
    return dataclasses.replace(sketch("sum only", F16, *size), bound=bound)


def test_exact_erf_stays_out_of_a_16_bit_product():
    plausible, doubt = choice.heuristic(with_steps("t0 = erf(acc); store t0", 8192, 3072, 768), H100)
    assert not plausible and "exact erf" in doubt


def test_a_bare_residual_is_worth_less_than_an_activation():
    bare, activated = (
        choice.heuristic(with_steps(f"t0 = add(acc, s0); {rest}", 8192, 768, 3072), H100).doubt
        for rest in ("store t0", "t1 = gelu(t0); store t1")
    )
    assert "gains more" in bare and activated is None


@pytest.mark.parametrize(
    "change", [{"aligned": False}, {"row_stride": 769}, {"row_stride": 1, "column_stride": 8192}]
)
@pytest.mark.parametrize("rows", [512, 8192])
def test_awkward_operand_is_left_to_the_library(rows, change):
    problem = sketch("gelu", F16, rows, 3072, 768)
    a, b = problem.operands
    plausible, doubt = choice.heuristic(
        dataclasses.replace(problem, operands=(a._replace(**change), b)), H100
    )
    assert not plausible and "aligned" in doubt


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("gpu", [A100, H100, gpus.INTERPRETER], ids=lambda gpu: gpu.name)
def test_heuristic_does_not_depend_on_a_stored_slope(gpu, dtype):
    for rows in 1, 17, 512, 2000, 8192:
        for depth in 64, 768, 4096, 8192:
            plain, with_slope = (
                sketch(name, dtype, rows, 4 * depth, depth) for name in ("gelu", "gelu+slope")
            )
            assert choice.heuristic(plain, gpu) == choice.heuristic(with_slope, gpu)


@pytest.mark.parametrize(
    ("hip", "properties", "found"),
    [
        (None, {"major": 7, "minor": 5}, None),
        (None, {"major": 12, "minor": 0, "shared_memory_per_block_optin": 99}, ("nvidia", "sm_120", 4, 99)),
        ("7.0", {"major": 9, "minor": 0, "gcnArchName": "gfx90a:sramecc+:xnack-"}, ("amd", "gfx90a", 4, 48)),
        ("7.0", {"major": 11, "minor": 0, "gcnArchName": "gfx1100"}, None),
    ],
    ids=str,
)
def test_gpus_are_told_from_their_properties(hip, properties, found, monkeypatch):
    gpu = SimpleNamespace(name="gpu", multi_processor_count=4, shared_memory_per_block=48, **properties)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    assert gpus._gpu.__wrapped__(0) == (found and ("gpu", *found))
