"""The testing tools must fail when they should, and say why."""

import dataclasses
import json

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fusepass
from fusepass.epilogue import primitives
from fusepass.epilogue.kinds import SideKind
from fusepass.epilogue.text import to_text
from fusepass.testing import Recorder, assert_node_counts, count_nodes, verify
from tests.helpers import FUSED, export, mlp, randn

aten = torch.ops.aten


@pytest.fixture(scope="module")
def fused():
    return fusepass.fuse(export(mlp(torch.nn.GELU("tanh")), torch.randn(4, 16)))


def corrupt(monkeypatch, change):
    """Makes the pass write `change(text)` in place of each epilogue."""
    monkeypatch.setattr(
        "fusepass.patterns.region.replacement.to_text", lambda epilogue: change(to_text(epilogue))
    )


def test_counts_by_name_op_overload_and_label(fused):
    counts = count_nodes(fused)
    assert counts["aten.linear"] == counts[aten.linear] == counts[aten.linear.default] == 1
    assert counts[FUSED] == counts[torch.ops.fusepass.gemm_epilogue] == counts[f"{FUSED}.default"] == 1
    assert counts["matmul+bias+gelu_tanh"] == counts["matmul+bias+gelu"] == 1
    assert counts["aten.gelu"] == counts["gelu"] == counts["matmul+bias+relu"] == counts[f"{FUSED}.two"] == 0
    assert json.loads(json.dumps(counts))["aten.linear"] == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("aten.geluu", "no op 'aten.geluu'"),
        ("aten.gelu.defualt", "has the overloads default"),
        ("fusepass.gemm_epilog", "did you mean 'gemm_epilogue'"),
        ("matmul+bias+gelo", "did you mean 'gelu'"),
        ("gelu_gard", "did you mean 'gelu_grad'"),
        ("addmm", "did you mean 'aten.addmm'"),
    ],
)
def test_a_misspelt_name_is_an_error(fused, name, message):
    with pytest.raises(ValueError, match=message):
        assert_node_counts(fused, {name: 0})
    with pytest.raises(ValueError, match=message):
        count_nodes(fused)[name]


def test_a_failure_shows_what_was_found_and_why(fused):
    with pytest.raises(AssertionError) as failure:
        assert_node_counts(fused, {FUSED: 2, "gelu": 0})
    assert failure.match(r"fusepass.gemm_epilogue +2 +1 +<-")
    assert failure.match(r"'aten.linear': 1")
    assert failure.match("not fused: no activation or arithmetic follows")


def test_counting_a_recorder_that_never_ran_is_an_error():
    with pytest.raises(ValueError, match="no graph to count"):
        assert_node_counts(Recorder().backward, {"gelu_grad": 0})


@pytest.mark.parametrize("tolerance", [{}, {"atol": 1e-4, "rtol": 1e-3}], ids=["rule", "atol and rtol"])
def test_verify_rejects_a_wrong_activation(tolerance, monkeypatch):
    corrupt(monkeypatch, lambda text: text.replace("gelu(", "relu("))
    with pytest.raises(AssertionError, match=r"(?s)results differ: output.*unfused error"):
        verify(mlp(), (torch.randn(4, 16),), **tolerance)


def test_verify_tells_the_two_gelus_apart(monkeypatch):
    corrupt(monkeypatch, lambda text: text.replace("gelu(", "gelu_tanh("))
    with pytest.raises(AssertionError, match="too far from float64"):
        verify(export(mlp(), 3 * torch.randn(4, 16)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_verify_rejects_a_zeroed_gradient_however_small(dtype, monkeypatch):
    monkeypatch.setattr(SideKind, "gradient", lambda kind, grad, shape: torch.zeros_like(grad).reshape(shape))
    args = randn((64, 16), (16, 16), (16,), dtype=dtype)
    with pytest.raises(AssertionError, match=r"differ: grad of args\[2\]\n"):
        verify(export(lambda *args: F.gelu(F.linear(*args)).mean() / 100, *args), backward=True)


def test_verify_rejects_a_relu_that_opens_in_the_wrong_place(in_aten, monkeypatch):
    wrong = dataclasses.replace(primitives.PRIMITIVES["relu"], aten=lambda x: x * (x > 0.01))
    monkeypatch.setitem(primitives.PRIMITIVES, "relu", wrong)
    with pytest.raises(AssertionError, match=r"grad of 0.weight"):
        verify(mlp(torch.nn.ReLU()), (torch.randn(256, 16),), backward=True)


@pytest.mark.parametrize("exported", [False, True])
def test_verify_accepts_a_mask_that_flips_within_rounding(exported):
    def model(x, w, b):
        return torch.relu(x @ w + b)

    # Eager rounds 257 to 256 before the bias, so its gate is shut; the fused one is open, as in float64.
    args = [
        torch.tensor(x).bfloat16().requires_grad_() for x in ([[256.0, 1]] * 2, [[1.0, 1]] * 2, [-256.0] * 2)
    ]
    result = verify(export(model, *args) if exported else model, args, backward=True)
    assert_node_counts(result.forward, {FUSED: 1})
    assert result.errors[1]["max_difference"] > 0.5
    assert result.errors[1]["unfused_error"] < 0.01


def test_verify_allows_the_fast_gelu_its_documented_error(device):
    x, w = -4 - torch.rand(64, 1, device=device).half(), torch.ones(1, 1, device=device).half()
    result = verify(lambda x, w: F.gelu(x @ w), (x, w))
    assert_node_counts(result.forward, {FUSED: 1})
    assert result.errors[0]["max_difference"] <= 3e-5


def test_verify_repeats_dropout_and_leaves_the_model_as_it_was(device):
    model = torch.nn.Sequential(mlp(), torch.nn.BatchNorm1d(16), torch.nn.Dropout(), mlp()).to(device)
    x = torch.randn(8, 16, device=device)
    before, state = {name: x.clone() for name, x in model.state_dict().items()}, torch.get_rng_state()
    result = verify(model, (x,), backward=True)
    assert result.errors[0]["unfused_error"] < 1e-5
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_verify_checks_tensors_that_a_function_closes_over():
    (w,) = randn((8, 8))
    result = verify(lambda x: {"y": torch.relu(x @ w)}, (torch.randn(4, 8),), backward=True)
    assert [row["tensor"] for row in result.errors] == ["output['y']", "grad of captured tensor 0"]


def test_tools_keep_fusing_past_dynamos_recompile_limit():
    for rows in range(2, 4 + torch._dynamo.config.recompile_limit):
        assert (
            fusepass.explain(lambda x: torch.relu(x @ x.T), torch.randn(rows, 4))[0]["fused"] == "matmul+relu"
        )


@dataclasses.dataclass
class Box:
    value: torch.Tensor


class Stateful(torch.nn.Module):
    """Puts its MLP's result in one place only."""

    def __init__(self, place):
        super().__init__()
        self.mlp, self.place, self.calls = mlp(), place, 0
        self.register_buffer("total", torch.zeros(4, 16))
        self.register_buffer("expanded", torch.ones(1).expand(4, 16))

    def forward(self, x, box):
        h = self.mlp(x).detach()
        self.calls += 1
        if self.place == "rebound buffer":
            self.total = self.total + h
        elif self.place == "input":
            x.copy_(h)
        elif self.place == "attribute of an input":
            box.value = box.value + h
        return self.expanded * 2, Box(
            torch.normal(h, 1.0)
        ) if self.place == "random output in a dataclass" else None


@pytest.mark.parametrize(
    "place", ["rebound buffer", "input", "attribute of an input", "random output in a dataclass"]
)
def test_verify_finds_a_wrong_value_wherever_it_goes_and_leaves_no_mark(place, monkeypatch):
    model, args = Stateful(place), (torch.ones(4, 16), Box(torch.zeros(4, 16)))
    assert max(row["unfused_error"] for row in verify(model, args).errors) < 1e-6
    fusepass.explain(model, *args)
    corrupt(monkeypatch, lambda text: text.replace("gelu(", "relu("))
    with pytest.raises(AssertionError, match="too far from float64"):
        verify(model, args)
    assert model.calls == 0
    torch.testing.assert_close([model.total, args[0] - 1, args[1].value], [torch.zeros(4, 16)] * 3)


def test_verify_refuses_a_model_that_it_cannot_repeat():
    generator, layers = torch.Generator().manual_seed(0), mlp()
    with pytest.raises(RuntimeError, match="two unfused runs differ"):
        verify(lambda x: layers(x) + torch.randn(4, 16, generator=generator), (torch.ones(4, 16),))


def test_verify_refuses_when_nothing_was_compiled():
    with torch.compiler.set_stance("force_eager"), pytest.raises(RuntimeError, match="nothing to verify"):
        verify(mlp(), (torch.ones(4, 16),))


def test_verify_with_dropout_in_a_checkpoint_and_an_input_that_is_overwritten():
    layers = torch.nn.Sequential(mlp(), torch.nn.Dropout(), mlp())
    x = torch.randn(4, 16, requires_grad=True) * 2
    result = verify(lambda x: checkpoint(layers, x.relu_(), use_reentrant=False), (x,), backward=True)
    assert_node_counts(result.forward, {"matmul+bias+gelu": 2})
    assert max(row["unfused_error"] for row in result.errors) < 1e-5


def test_verify_rejects_a_gradient_that_is_always_a_little_off(monkeypatch):
    reduce = SideKind.gradient
    monkeypatch.setattr(SideKind, "gradient", lambda *args: reduce(*args) * 1.004)
    args = randn((16, 16), (16, 16), (16,), dtype=torch.float16)
    with pytest.raises(AssertionError, match=r"differ: grad of args\[2\]\n") as failure:
        verify(export(lambda *args: F.gelu(F.linear(*args)), *args), backward=True)
    row = failure.value.result.errors[-1]
    assert row["allowed"] < row["fused_error"] < 5 * row["allowed"]
