"""Quantised models, as torchao makes them and as people write them."""

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.export import Dim

import fusepass
from fusepass.epilogue.text import EpilogueError, parse
from fusepass.testing import Recorder, assert_node_counts, verify
from tests.helpers import ALWAYS, FUSED, ROUTES, check, epilogues, export, randn, reasons
from tests.triton_kernels.test_int8 import integers


def quantised(x):
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-6) / 127
    return (x / scale).round().clamp(-127, 127).to(torch.int8), scale


def dynamic(x, w, w_scale):
    a, scale = quantised(x)
    return torch._int_mm(a, w.t()) * scale * w_scale


def per_channel(x, w, scale):
    return F.linear(x, w.to(x.dtype)) * scale


def in_groups(x, w, scale, zero):
    return F.linear(x, ((w.view(len(w), -1, 8).to(x.dtype) - zero) * scale).view(w.shape))


def labels(model, *args):
    return [row["fused"] for row in fusepass.explain(export(model, *args))]


def scales(*shape):
    return torch.rand(shape) / 100


@pytest.mark.parametrize("route", ROUTES)
def test_int8_by_int8_with_its_scales(route):
    def layer(a, w, scale, w_scale, bias):
        return F.gelu(torch._int_mm(a, w.t()).float() * scale * w_scale + bias)

    args = integers(20, 32), integers(24, 32), scales(20, 1), scales(24), *randn(24)
    check(route, layer, args, {FUSED: 1, "aten._int_mm": 0})
    assert labels(layer, *args) == ["matmul+int8+mul+bias+gelu"]


@pytest.mark.parametrize("route", ROUTES)
def test_int8_weights_forward_and_backward(route):
    x, w = *randn((5, 32)), integers(24, 32)
    counts = {FUSED: 1, "aten.mm": 0}
    check(route, per_channel, (x, w, scales(24)), counts, counts)
    check(route, in_groups, (x, w, scales(24, 4, 1), integers(24, 4, 1)), counts, counts)
    assert labels(in_groups, x, w, scales(24, 4, 1), integers(24, 4, 1)) == ["matmul+int8_weights"]


def test_scales_that_are_trained_get_their_gradients():
    args = *randn((5, 32)), integers(24, 32), scales(24, 4, 1).requires_grad_(), integers(24, 4, 1)
    check("export", in_groups, args, {FUSED: 1})


def test_layers_that_each_quantise_one_input_share_a_gate():
    def gated(x, gate, up, scale):
        return F.silu(dynamic(x, gate, scale)) * dynamic(x, up, scale)

    args = *randn((20, 32), grad=False), integers(24, 32), integers(24, 32), scales(24)
    check("export", gated, args, {"fusepass.gated_epilogue": 1, "aten.round": 1})


def test_both_products_of_a_gate_may_have_one_weight():
    def gated(x, w, scale):
        floats = w * scale
        return F.silu(F.linear(x, floats)) * F.linear(x, floats)

    check("export", gated, (*randn((5, 32)), integers(24, 32), scales(24, 1)), {"fusepass.gated_epilogue": 1})


def test_unfusing_gives_the_same_integer_product_back():
    args = *randn((20, 32), grad=False), integers(24, 32), scales(24)
    restored = fusepass.unfuse(fusepass.fuse(export(dynamic, *args)))
    assert_node_counts(restored, {FUSED: 0, "aten._int_mm": 1})
    assert torch.equal(restored.module()(*args), dynamic(*args))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda a, w: (torch._int_mm(a, w) + 3).float().relu(), "works on the int32 sums"),
        (lambda a, w: (y := torch._int_mm(a, w), y.float().relu()), "int32 sums are also used"),
        (lambda a, w: a.float() @ (w.float() / 3), "must be `(w - zero) * scale`"),
        (lambda a, w: a.int() @ w.int(), "int8 through torch._int_mm"),
        (lambda a, w: a.float() @ w.view(torch.float8_e4m3fn).float(), "not fp8 or packed 4-bit"),
        (lambda a, w: a.float() @ (w.view(torch.uint8) >> 4).float(), "not fp8 or packed 4-bit"),
    ],
)
def test_what_is_left_alone_says_why(function, reason):
    (found,) = reasons(function, integers(20, 32), integers(32, 24))
    assert reason in found


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("v4; int8; store acc", "need format v5"),
        ("v5; s0: weight_scale; store acc", "one weight_scale"),
        ("v5; int8_weights; s0: weight_zero; store acc", "one weight_scale"),
        ("v5; int8; rowsum acc", "no row reduction"),
        ("v5; int8; quantise a; store acc", "only in a compiled graph"),
        ("v5; no_autocast; int8; p0 = exp(a); store acc", "a prologue has no exp"),
        ("v5; no_autocast; int8; quantise a, a; store acc", "from a_min and a_max alone"),
    ],
)
def test_bad_text(text, message):
    with pytest.raises(EpilogueError, match=message):
        parse(text)


def test_tensors_that_do_not_fit():
    op, x, w = torch.ops.fusepass.gemm_epilogue, torch.randn(4, 32), integers(32, 8)
    with pytest.raises(EpilogueError, match="multiplies int8 by one int8 matrix"):
        op(x, w, [], "v5; int8; store acc")
    with pytest.raises(EpilogueError, match=r"must have the shape \[4, 8\]"):
        op(x, w, [scales(2, 8)], "v5; int8_weights 8 1; s0: weight_scale; store acc")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(64, 96), nn.Linear(64, 96), nn.Linear(96, 64)

    def forward(self, x):
        return self.down(F.relu(self.gate(x)) * self.up(x))


def by_torchao(form):
    ao = pytest.importorskip("torchao.quantization")
    dynamic, weights = ao.Int8DynamicActivationInt8WeightConfig, ao.Int8WeightOnlyConfig
    config = {
        "symmetric": dynamic(set_inductor_config=False),
        "asymmetric": dynamic(act_mapping_type=ao.MappingType.ASYMMETRIC, set_inductor_config=False),
        "channels": weights(set_inductor_config=False),
        "groups": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC),
    }[form]
    model = Block().requires_grad_(False)
    ao.quantize_(model, config)
    return model


@pytest.mark.parametrize("form", ["symmetric", "asymmetric", "channels", "groups"])
def test_torchao_models_run_as_one_call_with_nothing_written_between(form, in_cpp):
    model, x = by_torchao(form), torch.randn(2, 20, 64)
    x[0, 0], x[0, 1, 0] = 0, 1000
    result, (code,) = run_and_get_code(torch.compile(model, backend="fusepass", options=dict(ALWAYS)), x)
    torch.testing.assert_close(result, model(x), atol=1e-5, rtol=1e-4)
    assert [row["linked"] for row in fusepass.backend_report()] == ["chained"] * 3
    assert "_int_mm(" not in code and "mm(" not in code.partition("def call")[2]
    assert ("cpp_fused" in code) == (form == "asymmetric")  # which sums its weights at each call
    fused = fusepass.fuse(export(model, x))
    assert_node_counts(fused, {"fusepass.gated_epilogue": 1, FUSED: 1, "torchao.dequantize_affine": 0})
    torch.testing.assert_close(fused.module()(x), model(x), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("route", ["compile", "export"])
def test_weights_that_are_loaded_before_the_backward_do_not_reach_it(route, in_cpp):
    model, (x,) = by_torchao("groups"), randn((20, 64))
    (expected,) = torch.autograd.grad(model(x).sum(), x)
    if route == "compile":
        loss = torch.compile(model, backend=Recorder())(x).sum()
    else:
        loss = fusepass.fuse(export(model, x)).module()(x).sum()
    model.load_state_dict(by_torchao("groups").state_dict())
    torch.testing.assert_close(*torch.autograd.grad(loss, x), expected, atol=1e-5, rtol=1e-4)


def test_verify_takes_activations_that_torchao_rounds_and_widens_again(in_cpp):
    ao, model = pytest.importorskip("torchao.quantization"), nn.Sequential(nn.Linear(64, 32), nn.GELU())
    ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig())
    assert_node_counts(verify(model, (torch.randn(20, 64),)).forward, {"matmul+int8_weights+bias+gelu": 1})


def test_scales_are_rounded_in_the_kernel(in_cpp):
    def layer(x, w, scale):
        return per_channel(x, w, scale.to(x.dtype).flatten())

    args = torch.eye(32, dtype=torch.bfloat16), integers(24, 32), scales(24, 1)
    result, (code,) = run_and_get_code(torch.compile(layer, backend="fusepass"), *args)
    assert torch.equal(result, layer(*args)) and "cpp_fused" not in code


def test_torchao_models_also_fuse_where_a_bias_wants_its_gradient(in_cpp):
    model, x, recorder = nn.Sequential(by_torchao("symmetric").up, nn.GELU()), torch.randn(20, 64), Recorder()
    bias = model[0].bias.requires_grad_()
    (grad,) = torch.autograd.grad(torch.compile(model, backend=recorder)(x).sum(), bias)
    torch.testing.assert_close(grad, *torch.autograd.grad(model(x).sum(), bias), atol=1e-5, rtol=1e-5)
    assert_node_counts(recorder.forward[0], {"aten._int_mm": 0})


def test_a_package_quantises_any_number_of_rows(in_cpp, tmp_path):
    model = by_torchao("symmetric")
    program = export(model, torch.randn(20, 64), dynamic_shapes=[{0: Dim.DYNAMIC}])
    served = torch._inductor.aoti_load_package(fusepass.package(program, tmp_path / "model.pt2"))
    assert all("int8" in row["fused"] for row in fusepass.backend_report())
    for x in torch.randn(2, 64), torch.randn(300, 64):
        assert torch.equal(served(x), model(x))


@pytest.mark.parametrize("form", ["channels", "groups"])
def test_lora_on_int8_weights_saves_and_writes_no_floats_of_them(form, in_cpp):
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = by_torchao(form)

        def forward(self, x):
            return self.block(x)

    config = peft.LoraConfig(r=4, target_modules=["gate", "up", "down"], init_lora_weights=False)
    model, (x,) = peft.inject_adapter_in_model(config, Adapted()), randn((20, 64))
    recorder, wanted = Recorder(), [x, *(p for p in model.parameters() if p.requires_grad)]
    grads = torch.autograd.grad(torch.compile(model, backend=recorder)(x).square().sum(), wanted)
    torch.testing.assert_close(
        grads, torch.autograd.grad(model(x).square().sum(), wanted), atol=1e-5, rtol=1e-4
    )
    for graph, count in (recorder.forward[0], 2), (recorder.backward[0], 3):
        assert sum("int8_weights" in text for text in epilogues(graph)) == count
        values = [node.meta.get("val") for node in graph.graph.nodes]
        assert {x.dtype for x in values if torch.is_tensor(x) and x.numel() == 64 * 96} == {torch.int8}
