"""LoRA adapters, as PEFT runs them, and other sums of products."""

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.utils.flop_counter import FlopCounterMode

import fusepass
from fusepass.testing import Recorder, assert_node_counts, count_nodes, verify
from tests.helpers import ALWAYS, FUSED, ROUTES, check, epilogues, export, randn

GATED = "fusepass.gated_epilogue"


class Swiglu(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (
            nn.Linear(16, 40, False),
            nn.Linear(16, 40, False),
            nn.Linear(40, 16, False),
        )

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 80), nn.Linear(40, 16)

    def forward(self, x):
        gate, up = self.up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(16, 32), nn.Linear(16, 8), nn.Linear(16, 8)

    def forward(self, x):
        return self.q(x).cumsum(-1), self.k(x).cumsum(-1), self.v(x).cumsum(-1)


def adapted(model, dtype=torch.float32, names=("default",), **options):
    """PEFT keeps its adapters in fp32, whatever the base's dtype."""
    layers = [name for name, each in model.named_modules() if isinstance(each, nn.Linear)]
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=layers, init_lora_weights=False, **options)
    model = peft.get_peft_model(model.to(dtype), config, names[0])
    for name in names[1:]:
        model.add_adapter(name, config)
    model.base_model.set_adapter(list(names))
    return model.base_model.model


def sample(device="cpu", dtype=torch.float32):
    return randn((2, 7, 16), device=device, dtype=dtype)


def by_hand(x, w, b, down, up):
    return F.gelu(x @ down @ up * 2 + F.linear(x, w, b))


SHAPES = (2, 7, 16), (24, 16), (24,), (16, 4), (4, 24)


@pytest.mark.parametrize("route", ROUTES)
def test_an_adapter_joins_its_layer_and_activation(route, each_target):
    result = check(
        route, by_hand, randn(*SHAPES, device=each_target), {"matmul+bias+product+gelu": 1, "gelu": 0}
    )
    assert [bool(row["fused"]) for row in result.report if row["graph"] == "forward"] == [False, True, True]


@pytest.mark.parametrize("route", ["export", "compile"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_gated_mlp_with_adapters_is_one_node(route, dtype, in_cpp):
    counts = {"matmul+product+silu+gate": 1, "matmul+product": 1, "silu": 0}
    result = check(route, adapted(Swiglu(), dtype), sample(dtype=dtype), counts, {"silu_grad": 0})
    if route == "compile":  # the gradients of the three inputs and their three adapters, in two nodes
        assert [text.count("left") for text in epilogues(result.backward[0]) if "left" in text] == [1, 3]


VARIANTS = {
    "dropout": {"lora_dropout": 0.25},
    "two adapters": {"names": ("one", "two")},
    "rsLoRA": {"use_rslora": True},
    "DoRA": {"use_dora": True},
}


@pytest.mark.parametrize("route", ["export", "compile"])
@pytest.mark.parametrize("name", VARIANTS)
def test_pefts_variants(name, route, in_cpp):
    result = check(route, adapted(Swiglu(), **VARIANTS[name]), sample(), {GATED: 1, "silu": 0})
    gated = next(text for text in epilogues(result.forward[0]) if "acc2" in text)
    # Under a compiler, DoRA's backward keeps the adapters' results.
    assert gated.count("left") == {"two adapters": 4, "DoRA": 2 * (route == "export")}.get(name, 2)


@pytest.mark.parametrize("route", ["export", "compile"])
def test_a_packed_weight_with_an_adapter(route, in_cpp):
    check(route, adapted(Packed()), sample(), {"matmul+bias+product+silu+gate": 1})


def test_the_gradients_of_q_k_and_v_are_summed_in_one_node(each_target):
    result = verify(adapted(Attention()).to(each_target), sample(each_target), backward=True)
    assert_node_counts(result.forward, {"matmul+bias+product": 3})
    assert [text.count("left") for text in epilogues(result.backward[0]) if "left" in text] == [5]


def test_a_frozen_weight_gets_no_gradient_work(in_cpp):
    model, (x,) = adapted(Swiglu()), sample()
    flops = []
    for module in model, fusepass.fuse(export(model, x)).module():
        with FlopCounterMode(display=False) as counter:
            module(x).sum().backward()
        flops.append(counter.get_total_flops())
    assert flops[0] == flops[1]


def test_an_exported_gated_node_saves_two_sums_and_not_four_products(in_cpp):
    model, (x,) = adapted(Swiglu()), sample()
    fused, saved = fusepass.fuse(export(model, x)).module(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        fused(x)
    assert len({each.data_ptr() for each in saved if each.numel() == 14 * 40}) == 3  # and the result


@pytest.mark.parametrize("act", [F.relu, F.gelu], ids=["relu", "gelu"])
def test_second_derivatives(act, in_cpp):
    def function(x, w, b, down, up):
        return act(F.linear(x, w, b) + (x @ down) @ up)

    def penalised(module):
        (grad,) = torch.autograd.grad(module(*args).square().sum(), args[0], create_graph=True)
        return torch.autograd.grad(grad.square().sum(), args)

    args = [x.double().detach().requires_grad_() for x in randn(*SHAPES)]
    fused = fusepass.fuse(export(function, *(x.float() for x in args)))
    assert_node_counts(fused, {FUSED: 1})
    torch.testing.assert_close(penalised(fused.module()), penalised(function))


def test_dynamic_sizes_and_unfuse(in_cpp):
    model, (x,) = adapted(Swiglu()), sample()
    fused = fusepass.fuse(export(model, x, dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)))
    assert_node_counts(fused, {GATED: 1, FUSED: 1})
    plain, other = fusepass.unfuse(fused), torch.randn(3, 50, 16)
    assert_node_counts(plain, {GATED: 0, FUSED: 0})
    torch.testing.assert_close(plain.module()(other), model(other))


def test_autocast_casts_the_adapter_too(in_cpp):
    args = randn(*SHAPES)
    program = export(by_hand, *args)
    with torch.autocast("cpu", torch.bfloat16):
        assert [node["label"] for node in verify(program, backward=True).nodes] == [
            "matmul+bias+product+gelu"
        ]


def test_through_the_backend_with_dynamic_sizes(in_cpp):
    model = adapted(Swiglu())
    compiled = torch.compile(model, backend="fusepass", options=ALWAYS, dynamic=True)
    for rows in 5, 70:
        x = torch.randn(3, rows, 16, requires_grad=True)
        trained = [x, *(each for each in model.parameters() if each.requires_grad)]
        found, wanted = (torch.autograd.grad(each(x).square().sum(), trained) for each in (compiled, model))
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    assert "matmul+product+silu+gate" in [row["fused"] for row in fusepass.backend_report()]


def test_the_adapters_scale_writes_no_tensor_of_its_own_in_the_backward(in_cpp):
    result = verify(adapted(Swiglu()), sample(), backward=True)
    (text,) = (text for text in epilogues(result.backward[0]) if "silu" in text)
    assert text.count("store") == 2


def test_a_product_that_something_else_reads_is_not_computed_twice():
    def function(x, w, b, down, up):
        extra = (x @ down) @ up
        return F.gelu(F.linear(x, w, b) + extra), extra.cumsum(-1)

    assert_node_counts(fusepass.fuse(export(function, *randn(*SHAPES))), {"matmul+residual+gelu": 1})


def test_sums_can_be_left_out_by_name():
    recorder = Recorder([each for each in fusepass.DEFAULT_PATTERNS if each.name != "sums"])
    torch.compile(by_hand, backend=recorder)(*randn(*SHAPES))
    assert not [label for label in count_nodes(recorder) if "product" in label]


def test_a_training_step_reports_the_adapters_own_product():
    recorder = Recorder()
    torch.compile(adapted(Swiglu()), backend=recorder)(*sample())
    rows = {row["module"]: row for row in recorder.report if row["graph"] == "forward"}
    assert len(rows) == 9
    assert rows["up.lora_B.default"]["fused"] == "matmul+product+silu+gate"
    assert rows["up.lora_B.default"]["shapes"] == [[14, 4], [4, 40]]


def test_a_declined_sum_gives_its_reason_to_both_products(in_cpp):
    args = randn((4096, 64), (64, 6), (64, 16), (16, 6))
    base, _, adapter = fusepass.explain(export(lambda x, w, a, b: (x @ w + x @ a @ b).t(), *args))
    assert "too narrow" in base["why_not_taken"] == adapter["why_not_taken"]


def matrices():
    return randn((7, 16), (16, 24), (16, 4), (4, 24))


def test_an_unfused_program_takes_inputs_with_other_strides():
    args = randn(*SHAPES)
    plain = fusepass.unfuse(fusepass.fuse(export(by_hand, *args))).module()
    args = torch.randn(7, 2, 16).transpose(0, 1), *args[1:]
    torch.testing.assert_close(plain(*args), by_hand(*args))
