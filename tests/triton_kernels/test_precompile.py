"""The backend compiles a graph's kernels side by side, ahead of their calls. These run on the stub."""

import os
import re
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import triton

from fusepass.benchmark import cases
from fusepass.benchmark.trial import Trial
from fusepass.runtime import launch
from fusepass.runtime.code import Pointer
from fusepass.triton_kernels.common import launcher, portable, rows, sums
from fusepass.triton_kernels.nvidia import hopper
from tests.triton_kernels.cases import F32

TINY = cases.layer("linear", "gelu", "bf16", 16, 384, 1536)


def forget_kernels():
    for kernel in hopper.fusepass_hopper, portable.fusepass_portable, rows.fusepass_rows, sums.fusepass_sums:
        kernel.device_caches.clear()


def compiled_where(work, *args, **kwargs):
    """For each kernel of ours that Triton built or read from its disk cache, whether that was in a pool."""
    seen = []

    def listener(src, **_):
        if re.fullmatch("fusepass_[a-z]+", src.name):  # Inductor numbers those that it launches
            seen.append(threading.current_thread().name.startswith(("fusepass-compile", "ThreadPool")))

    forget_kernels()
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.listener = listener
        work(*args, **kwargs)
    return seen


def first_step(case, dynamic=False, **options):
    torch.compiler.reset()
    launch.forget_plans()
    trial = Trial(case, "cuda")
    for weight in trial.inputs[1:]:  # as parameters are, for a dynamic N or K counts as unaligned
        torch._dynamo.mark_static(weight)
    options = {"compile_threads": 2, "fx_graph_cache": False} | options
    compiled = torch.compile(trial.module, backend="fusepass", dynamic=dynamic, options=options)
    with torch.set_grad_enabled(trial.case.train):
        trial.step(compiled)(trial.inputs)


@pytest.mark.parametrize(
    ("case", "dynamic", "kernels"),
    [
        (cases.GELU_MLP, False, 3),  # forward, backward, and the bias gradient's sum
        (cases.LOSSES[0], False, 2),
        # A dynamic M counts as odd, and the Hopper kernel has another form for sums over whole tiles.
        pytest.param(
            cases.layer("mlp", "gelu", "fp16", 8191, 768, 3072, train=True), True, 3, marks=pytest.mark.slow
        ),
        pytest.param(cases.GATED, False, 2, marks=pytest.mark.slow),
        pytest.param(cases.head("log_softmax", "bf16", 8192, 768, 32_000), False, 2, marks=pytest.mark.slow),
    ],
    ids=lambda each: getattr(each, "name", None),
)
def test_the_kernels_foreseen_are_those_that_run(case, dynamic, kernels, on_stub):
    # A softmax's second step is a small pointwise kernel, which waits for its first call.
    late = [False] * ("softmax" in case.name)
    assert on_stub(compiled_where, first_step, case, dynamic) == [True] * kernels + late


@pytest.mark.parametrize("threads", [0, 1])
def test_inductors_setting_turns_it_off(threads, on_stub):
    assert on_stub(compiled_where, first_step, TINY, compile_threads=threads) == [False]


def without_examples(graph):
    (product,) = graph.find_nodes(op="call_function", target=torch.ops.fusepass.gemm_epilogue.default)
    with graph.inserting_before(product):
        product.update_arg(0, graph.call_function(torch.ops.aten.neg.default, product.args[:1]))


def shape_after_a_users_pass():
    options = {"compile_threads": 2, "post_grad_custom_pre_pass": without_examples}
    x, fused = torch.empty(16, 384, device="cuda"), torch.ops.fusepass.gemm_epilogue
    compiled = torch.compile(
        lambda x: fused(x, x.T, [], "v1; t0 = relu(acc); store t0"), backend="fusepass", options=options
    )
    return compiled(x).shape


def test_a_users_pass_need_not_give_its_nodes_examples(on_stub):
    assert on_stub(shape_after_a_users_pass) == (16, 16)


SUM = sums.launch(Pointer(0, F32), Pointer(1, F32), 64, 64)
BROKEN = SUM._replace(arguments=SUM.arguments | {"BLOCK_N": 3})


def with_a_broken_kernel(folder):
    filters = list(warnings.filters)
    with mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(folder)), ThreadPoolExecutor(2) as pool:
        with triton.AsyncCompileMode(pool):  # the caller's own
            launcher.compile_together([BROKEN, SUM], pool)
        launcher.compiled(SUM)
        with pytest.raises(triton.CompilationError, match="power of 2"):
            launcher.compiled(BROKEN)
    assert warnings.filters == filters


def test_a_kernel_that_fails_loses_no_other_and_raises_at_its_own_turn(offline, tmp_path):
    assert offline(compiled_where, with_a_broken_kernel, tmp_path) == [True]


def with_a_closed_pool():
    """As in a thread that outlives the main one."""
    with ThreadPoolExecutor(1) as pool:
        pass
    launcher.compile_together([SUM], pool)
    launcher.compiled(SUM)


def test_a_call_compiles_what_no_thread_could(offline):
    assert offline(compiled_where, with_a_closed_pool) == [False]
