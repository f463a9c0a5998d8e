"""Whole training steps as CUDA graphs, from a cold cache, on the stub. Its kernels compute nothing, so
these check what is launched; test_gpu.py checks the numbers."""

from functools import partial
from unittest import mock

import pytest
import torch

import fusepass
from bench import cuda
from bench.measure import launches
from fusepass.benchmark import cases
from fusepass.benchmark.contenders import fused_program
from fusepass.benchmark.trial import Trial
from fusepass.runtime import launch, plans
from fusepass.runtime.loss import row_chunks

# The Hopper kernel, a gated one, the cuBLAS algorithm, and a loss that takes its gradients in the forward.
STEPS = [cases.GELU_MLP, cases.GATED, cases.GATED_LARGE, cases.TRAINED_LOSSES[0]]


def replayed_by_inductor(case):
    torch.compiler.reset()
    launch.forget_plans()
    trial = Trial(case, "cuda")
    step = trial.step(torch.compile(trial.module, backend="fusepass", mode="reduce-overhead"))
    for _ in range(3):  # to compile, to record, and to replay
        step(trial.inputs)
    with mock.patch.object(plans, "planned", side_effect=AssertionError("a fused op ran outside the graph")):
        step(trial.inputs)
    fused = sum(row["fused"] is not None for row in fusepass.backend_report())
    return fused, torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize(
    ("case", "fused"), [(cases.GELU_MLP, 2), (cases.TRAINED_LOSSES[0], 1)], ids=["mlp", "loss"]
)
def test_reduce_overhead_replays_every_fused_op(case, fused, on_stub):
    assert on_stub(replayed_by_inductor, case) == (fused, 0)


def growth_with_offloading():
    """The bytes that four more steps add, once a model's graphs have had six to settle."""
    torch.compiler.reset()
    blocks = [layer for _ in range(4) for layer in (torch.nn.Linear(1024, 1024), torch.nn.GELU())]
    model = torch.nn.Sequential(*blocks[:-1]).to("cuda", torch.float16)
    compiled, held = torch.compile(model, backend="fusepass", mode="reduce-overhead"), []
    for _ in range(10):
        torch.compiler.cudagraph_mark_step_begin()
        model.zero_grad()
        with torch.autograd.graph.save_on_cpu():
            y = compiled(torch.empty(2048, 1024, device="cuda", dtype=torch.float16, requires_grad=True))
        y.backward(torch.empty_like(y))
        del y
        held.append(torch.cuda.memory_allocated())
    return sum(row["fused"] is not None for row in fusepass.backend_report()), held[-1] - held[5]


def test_reduce_overhead_does_not_leak_offloaded_tiles(on_stub):
    assert on_stub(growth_with_offloading) == (6, 0)


def launched_cold_and_warm(case):
    launch.forget_plans()
    trial = Trial(case, "cuda")
    trial.step(trial.module)(trial.inputs)  # cuBLAS cannot make its handles during capture
    step = trial.step(fused_program(trial.module, trial.inputs).module())
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
        cold = launches(lambda: step(trial.inputs))
    return cold, launches(lambda: step(trial.inputs)), len(plans._plans)


@pytest.mark.parametrize("case", STEPS, ids=lambda case: case.name)
def test_a_first_step_can_be_captured_and_launches_what_later_ones_do(case, on_stub):
    cold, warm, kept = on_stub(launched_cold_and_warm, case)
    assert cold == warm >= kept >= 2


def taken_by_a_loss(measure, hidden, classes):
    torch.compiler.reset()
    trial = Trial(cases.head("loss", "bf16", 8192, hidden, classes, train=True), "cuda")
    step = partial(trial.step(torch.compile(trial.module, backend="fusepass", dynamic=False)), trial.inputs)
    step()
    return measure(step)


def test_an_odd_number_of_classes_costs_each_chunk_a_few_launches(on_stub):
    odd, aligned = (on_stub(taken_by_a_loss, launches, 768, classes) for classes in (50_257, 50_304))
    assert aligned < odd <= aligned + 12 * row_chunks.ROW_PARTS


def test_an_odd_number_of_classes_costs_a_deep_product_only_its_inputs_gradient_in_fp32(on_stub):
    odd, aligned = (on_stub(taken_by_a_loss, cuda.peak_bytes, 4096, classes) for classes in (32_001, 32_064))
    assert odd <= aligned + 2 * 8192 * 4096  # the last columns are a second term of that sum


def error_of_a_wait_during_capture(stream):
    x = torch.ones(1, device="cuda")
    wait = x.item if stream == "captured" else torch.cuda.Stream().synchronize
    # Caught inside the capture, so that a capture that cannot begin does not pass for a refusal.
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError) as raised:
        wait()
    return str(raised.value)


@pytest.mark.parametrize("stream", ["captured", "other"])
def test_the_stub_refuses_a_wait_during_capture(stream, on_stub):
    assert "not permitted when stream is capturing" in on_stub(error_of_a_wait_during_capture, stream)
