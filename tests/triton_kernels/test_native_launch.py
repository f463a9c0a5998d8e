"""Inductor itself launches the portable kernel. The stub computes nothing, so these count launches, and
tests/frontends/test_native_calls.py checks the numbers."""

import os
import re
import zipfile
from functools import partial
from unittest import mock

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import fusepass
from bench.measure import launches
from fusepass.runtime import launch
from tests.helpers import ALWAYS, export, ops_run

LAYERS = 2
without_hopper = mock.patch.dict(os.environ, FUSEPASS_DISABLE="hopper")


def fresh_model():
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    launch.forget_plans()
    layers = [each for _ in range(LAYERS) for each in (torch.nn.Linear(256, 256), torch.nn.GELU())]
    return torch.nn.Sequential(*layers).to("cuda", torch.float16).requires_grad_(False)


def batch(rows):
    return torch.empty(rows, 256, device="cuda", dtype=torch.float16)


def warm_call(model, x):
    """How many launches reach the driver, and which ops of ours run."""
    with ops_run() as names:
        count = launches(partial(model, x))
    return count, [name for name in names if name.startswith("fusepass::")]


@without_hopper
def under_a_wrapper(options):
    compiled = torch.compile(fresh_model(), backend="fusepass", options=ALWAYS | options, dynamic=True)
    (code,) = run_and_get_code(compiled, batch(2048))[1]
    calls = [warm_call(compiled, batch(rows)) for rows in (2, 2048, 4099)]
    kernels = set(re.findall(r"def (\w+)_\d+\(", code))
    return kernels, calls, torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"cpp_wrapper": True}, marks=pytest.mark.slow)], ids=str
)
def test_each_layer_is_one_launch_with_no_op_of_ours(options, on_stub):
    assert on_stub(under_a_wrapper, options) == ({"fusepass_portable"}, [(LAYERS, [])] * 3, 1)


@without_hopper
def in_a_cuda_graph():
    options = ALWAYS | {"triton.cudagraphs": True}
    compiled, x = torch.compile(fresh_model(), backend="fusepass", options=options), batch(2048)
    torch._dynamo.mark_static_address(x)  # a replay then copies no input
    with torch.no_grad():
        (code,) = run_and_get_code(compiled, x)[1]
        compiled(x)  # records the graph
        replay = warm_call(compiled, x)
    kernels = re.findall(r"(\w+)_\d+\.run\(", code)
    return kernels, replay, torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_a_cuda_graph_replays_all_layers_in_one_launch(on_stub):
    assert on_stub(in_a_cuda_graph) == (["fusepass_portable"] * LAYERS, (1, []), 0)


def in_a_package(path):
    """The Hopper kernel is left on, and would serve this product outside a package."""
    program = export(fresh_model(), batch(2048), dynamic_shapes=({0: torch.export.Dim("rows")},))
    served = torch._inductor.aoti_load_package(fusepass.package(program, path, inductor_configs=ALWAYS))
    served(batch(2048))
    return [warm_call(served, batch(rows)) for rows in (1, 4099)]


@pytest.mark.slow
def test_a_package_holds_the_cubin_and_launches_it(on_stub, tmp_path):
    assert on_stub(in_a_package, tmp_path / "model.pt2") == [(LAYERS, [])] * 2
    with zipfile.ZipFile(tmp_path / "model.pt2") as archive:
        cubins = [archive.read(name) for name in archive.namelist() if name.endswith(".cubin")]
    assert cubins and all(b"fusepass_portable" in cubin for cubin in cubins)


def training_a_head_in_segments():
    def loss(x, w):
        logits = (x @ w.t()).reshape(3072, 512)
        return torch.cat([each.logsumexp(-1) for each in logits.split(1024)]).sum()

    torch.compiler.reset()
    known = len(fusepass.backend_report())
    x, w = batch(3072).view(1024, 3, 256), batch(512).bfloat16().requires_grad_()
    torch.compile(loss, backend="fusepass", options=ALWAYS, dynamic=True)(x.bfloat16(), w).backward()
    return tuple(w.grad.shape), fusepass.backend_report()[known]["fused"]


def test_a_head_with_dynamic_sizes_is_differentiated_in_the_compiling_thread(on_stub):
    assert on_stub(training_a_head_in_segments) == ((512, 256), "matmul+logsumexp+logsumexp_grad")
