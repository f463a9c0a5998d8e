"""The backend compiles kernels in other threads while Inductor works. These run on the stub card."""

import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from bench import cases
from bench.trial import Trial
from fusepass.runtime import launch
from fusepass.triton_kernels.common import launcher, portable, rows, sums
from fusepass.triton_kernels.nvidia import hopper

TINY = "linear-gelu-bf16-16x384x1536"


def first_step(name, dynamic=False, **options):
    """With no kernel in memory and no cached graph."""
    torch.compiler.reset()
    launch.forget_plans()
    for kernel in hopper.fusepass_hopper, portable.fusepass_portable, rows.fusepass_rows, sums.fusepass_sums:
        kernel.device_caches.clear()
    trial = Trial(cases.CASES[name], "cuda")
    options = {"compile_threads": 2, "fx_graph_cache": False} | options
    compiled = torch.compile(trial.module, backend="fusepass", dynamic=dynamic, options=options)
    with torch.set_grad_enabled(trial.case.train):
        trial.step(compiled)(trial.inputs)


def started_and_unused(name, **settings):
    with (
        mock.patch.object(launcher, "_pool") as pool,
        mock.patch.object(launcher, "_read_source", return_value=True),  # as if the disk cache were empty
        mock.patch.dict(launcher._started, clear=True),
    ):
        pool().submit.side_effect = lambda build: Future()  # never starts, so a call has to take it over
        first_step(name, **settings)
        return pool().submit.call_count, len(launcher._started)


@pytest.mark.parametrize(
    ("name", "dynamic", "kernels"),
    [
        (cases.GELU_MLP.name, False, 3),  # forward, backward, and the bias gradient's sum
        (cases.GELU_MLP.name, True, 3),
        (cases.GATED.name, False, 2),
        (cases.LOSSES[0].name, False, 2),
        ("head-log_softmax-bf16-8192x768x32000", False, 2),
        (cases.GATED_LARGE.name, False, 0),  # left to Inductor
    ],
)
def test_the_kernels_foreseen_are_those_that_run(name, dynamic, kernels, on_stub):
    assert on_stub(started_and_unused, name, dynamic=dynamic) == (kernels, 0)


@pytest.mark.parametrize(
    "setting", [{"compile_threads": 1}, {"compile_threads": 0}, {"worker_start_method": "fork"}], ids=str
)
def test_inductors_settings_turn_it_off(setting, on_stub):
    assert on_stub(started_and_unused, TINY, **setting) == (0, 0)


def started_at_exit():
    with mock.patch.object(threading, "_SHUTTING_DOWN", True):
        return started_and_unused(TINY)


def test_a_thread_that_outlives_the_main_one_compiles_for_itself(on_stub):
    assert on_stub(started_at_exit) == (0, 0)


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


def compiles(folder, fails):
    """For each time that Triton finished our kernel: whether in the pool, and whether from the disk cache."""
    from triton import knobs

    seen = []

    def listener(src, cache_hit, **_):
        if src.name == "fusepass_portable":
            seen.append((threading.current_thread().name.startswith("fusepass"), cache_hit))

    failed = Future()
    failed.set_exception(OSError("the cache's folder was removed"))
    pool = mock.Mock(**{"submit.return_value": failed}) if fails else ThreadPoolExecutor(2, "fusepass")
    with (
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(folder)),
        mock.patch.object(launcher, "_pool", return_value=pool),
        mock.patch.dict(launcher._started, clear=True),
        knobs.compilation.scope(),
    ):
        knobs.compilation.listener = listener
        first_step(TINY)
    return seen


def test_a_call_waits_for_the_thread_and_compiles_nothing_itself(on_stub, tmp_path):
    assert on_stub(compiles, tmp_path, False) == [(True, False), (False, True)]


def test_a_kernel_in_the_disk_cache_takes_no_thread(on_stub, tmp_path):
    on_stub(compiles, tmp_path, False)
    assert set(on_stub(compiles, tmp_path, False)) == {(False, True)}


def threads_that_parse(folder):
    from triton.runtime.jit import JITCallable

    threads, parse = set(), JITCallable.parse

    def noting(function):
        threads.add(threading.current_thread().name)
        return parse(function)

    with mock.patch.object(JITCallable, "parse", noting):
        return compiles(folder, False)[0], threads


def test_source_is_read_only_in_the_callers_thread(on_stub, tmp_path):
    assert on_stub(threads_that_parse, tmp_path) == ((True, False), {"MainThread"})


def binaries(folder, threads):
    with (
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(folder)),
        mock.patch.dict(launcher._started, clear=True),
    ):
        first_step("linear-gelu-fp16-8192x768x3072", compile_threads=threads)
    return [path.read_bytes() for path in folder.glob("*/fusepass_hopper.cubin")]


def test_a_thread_gives_the_same_binary(on_stub, tmp_path):
    alone, threaded = (on_stub(binaries, tmp_path / str(threads), threads) for threads in (1, 2))
    assert len(alone) == 1
    assert alone == threaded


def test_a_call_compiles_what_the_thread_could_not(on_stub, tmp_path):
    assert on_stub(compiles, tmp_path, True) == [(False, False)]
