"""`torch.compile(backend="fusepass")`, through Inductor's code generation."""

import io
import logging

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.custom_graph_pass import CustomGraphPass

import fusepass
from fusepass.testing import Recorder
from tests.helpers import ALWAYS, epilogues, mlp, ops_run, randn


def labels():
    return [row["fused"] for row in fusepass.backend_report() if row["fused"]]


def step(run, model, x):
    out = run(x)
    return out, torch.autograd.grad(out, list(model.parameters()), torch.ones_like(out))


def test_inference_runs_the_fused_kernel(device):
    model, x = mlp(device=device), torch.randn(2, 4, 16, device=device)
    compiled = torch.compile(model, backend="fusepass", options=ALWAYS)
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), model(x))
        with ops_run() as names:
            compiled(x)
    assert names.count("aten::addmm") == 1 and labels() == ["matmul+bias+gelu"]


@pytest.mark.parametrize("act", [torch.nn.GELU, torch.nn.ReLU])
def test_training_with_dynamic_shapes_compiles_once(act, device):
    model = mlp(act(), device=device)
    compiled = torch.compile(model, backend="fusepass", options=ALWAYS, dynamic=True)
    for shape in [(2, 5, 16), (3, 7, 16)]:
        x = torch.randn(shape, device=device)
        torch.testing.assert_close(step(compiled, model, x), step(model, model, x))
    name = act.__name__.lower()
    assert labels() == [f"matmul+bias+{name}", f"matmul+{name}_grad+bias_grad"]
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def test_a_cpu_without_kernels_is_left_to_inductor_with_the_reason(in_aten):
    model, x = mlp(), torch.randn(4, 16)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(model, backend="fusepass")(x), model(x))
    assert labels() == []
    assert "no kernels for this CPU" in fusepass.backend_report()[0]["reason"]


def test_the_interpreter_is_part_of_the_cache_key(monkeypatch):
    keys = set()
    for setting in "01":
        monkeypatch.setenv("TRITON_INTERPRET", setting)
        keys.add(fusepass.inductor_pass().uuid())
    assert len(keys - {None}) == 2


def test_the_users_own_pass_runs_first(device):
    class Spy(CustomGraphPass):
        seen = ()

        def __call__(self, graph):
            Spy.seen += ([str(node.target) for node in graph.nodes],)

        def uuid(self):
            return None

    model, x = mlp(device=device), torch.randn(4, 16, device=device)
    compiled = torch.compile(model, backend="fusepass", options=ALWAYS | {"post_grad_custom_pre_pass": Spy()})
    torch.testing.assert_close(step(compiled, model, x), step(model, model, x))
    assert len(Spy.seen) == 2
    assert not any("fusepass" in target for graph in Spy.seen for target in graph)
    assert labels() == ["matmul+bias+gelu", "matmul+gelu_grad+bias_grad"]


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune-no-cudagraphs"])
def test_modes_reach_inductor(mode, monkeypatch):
    seen = {}
    monkeypatch.setattr(
        "fusepass._compat._inductor.compile_fx",
        lambda gm, _, config_patches: seen.update(config_patches) or gm,
    )
    torch.compile(mlp(), backend="fusepass", mode=mode)(torch.randn(4, 16))
    assert seen.items() >= torch._inductor.list_mode_options(mode).items()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fusepass.allways": True}, "unknown option 'fusepass.allways'"),
        ({"fusepass.always": "yes"}, "True or False"),
        ({"fusepass.patterns": ["gelu"]}, "'gelu' is not a pattern"),
        ({"max_autotuning": True}, "Unexpected optimization option"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(mlp(), backend="fusepass", options=options)(torch.randn(4, 16))


def test_the_log_shows_each_rewrite_and_refusal_even_after_a_cached_compile(monkeypatch, device):
    model, x, log = mlp(device=device), torch.randn(4, 16, device=device), io.StringIO()
    logger = logging.Logger("fusepass", logging.INFO)
    logger.addHandler(logging.StreamHandler(log))
    with torch.no_grad():
        torch.compile(model, backend="fusepass", options=ALWAYS)(x)
        torch.compiler.reset()
        monkeypatch.setattr("fusepass.frontends.compile.recorded.log", logger)
        monkeypatch.setattr("fusepass.frontends.compile.fusion.log", logger)
        torch.compile(model, backend="fusepass", options=ALWAYS)(x)
    fused, refused = log.getvalue().splitlines()
    assert fused.endswith("matmul+bias+gelu")
    assert "not fused: no activation or arithmetic follows" in refused


def recorded(model, *args):
    recorder = Recorder()
    torch.compile(model, backend=recorder)(*args)
    return recorder.forward[0], recorder.backward[0]


@pytest.mark.parametrize("product", [F.linear, lambda x, w, b: x @ w.T + b], ids=["linear", "matmul"])
def test_forward_stores_the_slope_and_backward_multiplies(product):
    args = randn((2, 3, 8), (16, 8), (16,), (8, 16), dtype=torch.float16)
    forward, backward = recorded(lambda x, w, b, v: F.linear(F.gelu(product(x, w, b)), v), *args)
    assert "gelu_slope" in epilogues(forward)[0]
    assert epilogues(forward)[0].count("store") == 2
    assert "gelu_slope" not in epilogues(backward)[0]
    assert "row" not in epilogues(backward)[0]


def test_relu_saves_no_mask_beside_its_result():
    forward, backward = recorded(mlp(torch.nn.ReLU()), torch.randn(2, 3, 16))
    assert epilogues(forward)[0].count("store") == 1
    assert all(node.meta["val"].dtype != torch.bool for node in backward.graph.find_nodes(op="placeholder"))


@pytest.mark.gpu
def test_reduce_overhead_trains():
    model = mlp(hidden=768, device="cuda", dtype=torch.float16)
    compiled = torch.compile(model, backend="fusepass", mode="reduce-overhead")
    plain = torch.compile(model, backend="fusepass")
    for _ in range(4):
        x = torch.randn(8192, 768, device="cuda", dtype=torch.float16) / 8
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(step(compiled, model, x), step(plain, model, x))
    assert "matmul+bias+gelu" in labels()
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_the_report_gives_the_products_dtype_where_the_epilogue_widens_it(in_aten):
    model, x = torch.nn.Linear(8, 8), torch.randn(4, 8)
    with torch.autocast("cpu", torch.bfloat16):
        torch.compile(lambda x: model(x) + x, backend="fusepass", options=ALWAYS)(x)
    (row,) = fusepass.backend_report()
    assert (row["fused"], row["dtype"]) == ("matmul+bias+residual", "bfloat16")
