"""Checking and timing on a GPU's code paths. The stub's kernels compute nothing, and take no time."""

import contextlib
import dataclasses
import os
import warnings
from unittest import mock

import pytest
import torch

from fusepass._compat import _inductor
from fusepass.benchmark import heads
from fusepass.runtime import launch, memory, timing
from fusepass.runtime.dispatch.decisions import decide
from fusepass.runtime.verdicts import fallback, store
from fusepass.triton_kernels.common import gpus, launcher
from tests import product_forms
from tests.triton_kernels import algos
from tests.triton_kernels.cases import BF16, arguments, sketch, unfilled
from tests.triton_kernels.conftest import on_stub  # noqa: F401

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def switched(folder, **variables):
    with (
        mock.patch.dict(os.environ, {f"FUSEPASS_{name}": value for name, value in variables.items()}),
        mock.patch.object(store, "folder", lambda: folder),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        launch.forget_plans()
        yield caught
    launch.forget_plans()


def on_gpu(*args):
    return dataclasses.replace(sketch(*args), device=torch.device("cuda", 0))


def captured_without_a_check(folder):
    call = arguments("no sides", BF16, 16, 32, 32, "cuda", unfilled)
    call[0] @ call[1]  # cuBLAS cannot make its handles during capture
    capture = torch.cuda.graph(torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream())
    with switched(folder, SELF_CHECK="1", STRICT="0") as caught, capture:
        (y,) = launch.gemm(*call)
    return tuple(y.shape), [str(each.message) for each in caught if "fusepass" in str(each.message)]


def test_capture_never_waits_for_a_check(on_stub, tmp_path):  # noqa: F811
    shape, messages = on_stub(captured_without_a_check, tmp_path)
    assert shape == (16, 32) and messages and all("during CUDA graph capture" in each for each in messages)
    assert not list(tmp_path.glob("checks/*"))


def timed_against_inductor(folder):
    real, raced = timing.one_round, []

    def one_round(calls, device):
        if list(calls) not in raced:
            raced.append(list(calls))
            real(calls, device)
        return {name: 2e-3 if name == "Inductor" else 1e-3 for name in calls}

    with (
        switched(folder, TIMING="1"),
        mock.patch.object(timing, "one_round", one_round),
        mock.patch.object(_inductor, "compiled", wraps=_inductor.compiled) as compiled,
    ):
        decision = decide(on_gpu("gelu", BF16, 16, 4096, 4096), against_inductor=True)
    return str(decision.algo), decision.choice.rival, compiled.call_count


def test_a_gpu_races_its_kernel_against_inductors_own_code(on_stub, tmp_path):  # noqa: F811
    assert on_stub(timed_against_inductor, tmp_path) == (str(algos.DECODE), "Inductor", 1)


def binaries(name, size, algo):
    problem, gpu = on_gpu(name, BF16, *size), gpus.gpu_of(torch.device("cuda", 0))
    algo = getattr(algos, algo)
    return {launcher.compiled(algo.launch(x, gpu)).hash for x in (problem, fallback.sample_of(problem, algo))}


@pytest.mark.parametrize(
    ("name", "size", "algo"),
    [
        ("times slope", (8192, 3072, 768), "TURNS"),
        ("gelu", (1000, 50_257, 776), "MEDIUM"),
        ("groups", (128, 640, 64, (6,)), "MEDIUM"),
    ],
)
def test_the_binary_that_is_checked_is_the_one_that_runs(name, size, algo, on_stub):  # noqa: F811
    assert len(on_stub(binaries, name, size, algo)) == 1


def free_under_a_pluggable_allocator():
    with (
        mock.patch.object(torch.cuda, "get_allocator_backend", lambda: "pluggable"),
        mock.patch.object(torch.cuda, "memory_reserved", side_effect=RuntimeError("no getDeviceStats")),
    ):
        return memory.free_bytes(torch.device("cuda", 0)) == torch.cuda.mem_get_info(0)[0]


def test_a_pluggable_allocator_is_not_asked_what_it_holds(on_stub):  # noqa: F811
    assert on_stub(free_under_a_pluggable_allocator)


def captured_experts(name, dtype):
    form = product_forms.by_depth if name == "by depth" else product_forms.grouped
    (a, b, sides, text), _ = form(dtype, 64, 32, 48, [8, 16, 48])
    a, b = (x[0].cuda().expand_as(x) if x.stride(0) == 0 else x.cuda() for x in (a, b))
    call = a, b, [x.cuda() for x in sides], text
    with mock.patch.dict(os.environ, FUSEPASS_DISABLE="portable"):
        launch.forget_plans()
        torch.ones(8, 8, device="cuda") @ torch.ones(8, 8, device="cuda")  # cuBLAS makes its handles
        launch.gemm(*call)
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
            (y,) = launch.gemm(*call)
    launch.forget_plans()
    return tuple(y.shape)


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize(("name", "shape"), [("by rows", (64, 32)), ("by depth", (3, 64, 32))])
def test_experts_on_pytorchs_product_can_be_captured(name, shape, dtype, on_stub):  # noqa: F811
    assert on_stub(captured_experts, name, dtype) == shape


def timed_while_running(folder, name):
    torch.compiler.reset()
    with torch.device("cuda"):
        head = heads.Head(name, 4000, 768, 32_001).to(BF16)
        x = torch.empty(4000, 768, dtype=BF16, requires_grad=True)
    y, timed = torch.empty(4000, device="cuda", dtype=torch.int64), []

    def one_round(calls, device):
        timed.append(torch._guards.TracingContext.try_get() is None)
        return dict.fromkeys(calls, 1e-3)

    step = torch.compile(head, backend="fusepass", options={"fusepass.prefer": "memory"})
    with switched(folder, TIMING="1"), mock.patch.object(timing, "one_round", one_round):
        loss = step(x, y)
        (loss[0] if isinstance(loss, tuple) else loss).backward()
    return set(timed)


@pytest.mark.parametrize("name", ["loss", "entropy", "policy", "kl", "jensen_shannon"])
def test_a_head_is_timed_when_it_is_compiled_and_never_when_it_runs(name, on_stub, tmp_path):  # noqa: F811
    assert on_stub(timed_while_running, tmp_path, name) == {False}
