"""Gated MLPs, with two weights or one packed weight."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import fusepass
from fusepass import tuner
from fusepass.testing import Recorder, assert_node_counts, count_nodes, verify
from fusepass.triton_kernels.codegen.forms import library_calls
from tests.helpers import ALWAYS, FUSED, ROUTES, check, epilogues, export, randn

GATED = "fusepass.gated_epilogue"
ACTS = {"silu": F.silu, "gelu": F.gelu, "relu": F.relu}
NO_COPY = {"aten.cat": 0, "aten.clone": 0}


class Gated(torch.nn.Module):
    def __init__(self, act=F.silu, bias=False):
        super().__init__()
        self.gate, self.up = torch.nn.Linear(16, 24, bias), torch.nn.Linear(16, 24, bias)
        self.down, self.act = torch.nn.Linear(24, 16, bias), act

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class Packed(torch.nn.Module):
    def __init__(self, split, bias=False):
        super().__init__()
        self.both, self.down, self.split = torch.nn.Linear(16, 48, bias), torch.nn.Linear(24, 16, bias), split

    def forward(self, x):
        gate, up = self.split(self.both(x))
        return self.down(up * F.silu(gate))


SPLITS = {
    "chunk": lambda h: h.chunk(2, dim=-1),
    "split": lambda h: h.split(24, -1),
    "gate on the right": lambda h: h.chunk(2, -1)[::-1],
}


def sample(device, dtype=torch.float32):
    return randn((2, 5, 16), device=device, dtype=dtype)


@pytest.mark.parametrize(
    ("route", "act", "bias", "dtype"),
    [
        *((route, "silu", False, torch.float32) for route in ROUTES),
        *((route, act, True, torch.bfloat16) for route in ("export", "compile") for act in ACTS),
    ],
    ids=str,
)
def test_two_weights(route, act, bias, dtype, device):
    model = Gated(ACTS[act], bias).to(device, dtype)
    label = f"matmul{'+bias' * bias}+{act}+gate"
    forward = {GATED: 1, label: 1, FUSED: 0, act: 0, "aten.mul": 0} | NO_COPY
    backward = {f"matmul+mul+{act}_grad{'+bias_grad' * bias}": 1, f"{act}_grad": 0, "aten.mul": 0}
    result = check(route, model, sample(device, dtype), forward, backward)
    assert [row["fused"] for row in result.report[:3]] == [label, label, None]
    if route == "compile":
        assert epilogues(result.backward[0])[0].count("store") == 2


@pytest.mark.parametrize(
    ("route", "split", "bias"),
    [
        *((route, "chunk", True) for route in ROUTES),
        *((route, split, False) for route in ("export", "compile") for split in SPLITS),
    ],
)
def test_one_packed_weight(route, split, bias, device):
    model = Packed(SPLITS[split], bias).to(device, torch.float16)
    forward = {GATED: 1, f"matmul{'+bias' * bias}+silu+gate": 1, "silu": 0} | NO_COPY
    check(route, model, sample(device, torch.float16), forward, {FUSED: 1, "silu_grad": 0} | NO_COPY)


@pytest.mark.parametrize("route", ["export", "compile"])
def test_a_packed_weight_sliced_after_a_separate_bias(route, device):
    def model(x, w, b):
        h = x @ w + b
        return F.gelu(h[..., :8]) * h[..., 8:]

    check(route, model, randn((2, 3, 4), (4, 16), (16,), device=device), {GATED: 1, "gelu": 0})


def test_the_kernel_reads_the_weights_where_they_lie():
    model, seen = Packed(SPLITS["chunk"]), []

    class Spy(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "gated" in str(func):
                seen.extend(weight.untyped_storage().data_ptr() for weight in args[1:3])
            return func(*args, **(kwargs or {}))

    (x,) = sample("cpu")
    fused = fusepass.fuse(export(model, x)).module()
    with Spy(), torch.no_grad():
        fused(x)
    assert seen == [model.both.weight.data_ptr()] * 2


@pytest.mark.parametrize(
    "model", [Gated(bias=True), Packed(SPLITS["chunk"], True)], ids=["two weights", "packed"]
)
def test_autocast_dynamic_shapes_and_unfuse(model, device):
    model, (x,) = model.to(device), sample(device)
    with torch.autocast(device, torch.bfloat16):
        assert_node_counts(verify(model, (x,), backward=True).forward, {GATED: 1})
    program = export(model, x, dynamic_shapes=({0: Dim("batch"), 1: Dim("sequence")},)).run_decompositions()
    fused, other = fusepass.fuse(program), torch.randn(3, 7, 16, device=device)
    plain = fusepass.unfuse(fused)
    assert (count_nodes(fused)[GATED], count_nodes(plain)[GATED]) == (1, 0)
    for each in (fused, plain):
        torch.testing.assert_close(each.module()(other), model(other))


def test_through_inductor(device):
    model, (x,) = torch.nn.Sequential(Gated(), Packed(SPLITS["chunk"], True)).to(device), sample(device)
    compiled = torch.compile(model, backend="fusepass", options=ALWAYS)
    found, expected = (
        torch.autograd.grad(run(x).square().sum(), [x, *model.parameters()]) for run in (compiled, model)
    )
    torch.testing.assert_close(found, expected)
    assert sum("+gate" in (row["fused"] or "") for row in fusepass.backend_report()) == 3


@pytest.mark.parametrize("model", [Gated(), Packed(SPLITS["chunk"])], ids=["two weights", "packed"])
def test_training_saves_no_more_than_unfused(model):
    saved = []
    for recorder in (Recorder(), Recorder(patterns=[])):
        torch.compile(model, backend=recorder)(*sample("cpu"))
        saved.append(
            sum(node.meta["val"].numel() for node in recorder.backward[0].graph.find_nodes(op="placeholder"))
        )
    assert saved[0] <= saved[1]


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    ("act", "stored"),
    [
        *((act, torch.bfloat16) for act in (F.silu, F.gelu, F.mish, F.relu)),
        # These jump, so their backward has to see the very numbers that the forward did.
        *((act, torch.float32) for act in (F.hardswish, F.leaky_relu)),
    ],
)
def test_an_exported_module_saves_two_tiles_and_stays_on_the_fused_kernel(act, stored, bias, device):
    model, args = Gated(act, bias).to(device, torch.bfloat16), sample(device, torch.bfloat16)
    with tuner.recording() as calls:
        fusepass.fuse(export(model, *args)).module()(*args)
    bound = calls[0].bound
    assert bound.output_dtypes == (torch.bfloat16, stored, stored)
    assert library_calls(bound) == ()
    check("export", model, args, {GATED: 1})


def test_different_inputs_are_not_one_gated_node(device):
    args = randn((4, 8), (4, 8), (8, 8), (8, 8), device=device)
    check("export", lambda x, y, w, v: F.silu(x @ w) * (y @ v), args, {GATED: 0, "matmul+silu+mul": 1})


def test_an_input_that_changes_between_the_products(device):
    def model(x, w, v):
        x = x.clone()
        up = x @ v
        x.mul_(2)
        return F.silu(x @ w) * up

    check("export", model, randn((4, 8), (8, 8), (8, 8), device=device, grad=False), {GATED: 0, FUSED: 1})


def test_a_product_that_is_also_read_elsewhere_is_stored(device):
    def model(x, w, v):
        up = x @ v
        return up.softmax(-1), F.silu(x @ w) * up

    check("export", model, randn((4, 8), (8, 8), (8, 8), device=device), {GATED: 1, "aten.matmul": 0})


@pytest.mark.parametrize("route", ["export", "decomposed", "compile"])
def test_interleaved_columns(route, each_target):
    model = Packed(lambda h: (h[..., ::2], h[..., 1::2]), bias=True).to(each_target)
    result = check(route, model, sample(each_target), {"matmul+bias+silu+gate": 1}, {"silu_grad": 0})
    if route == "compile":
        assert_node_counts(result.backward, {"aten.slice_scatter": 0})
        assert all("interleaved" in epilogues(graph)[0] for graph in result.forward + result.backward)


@pytest.mark.parametrize("route", ROUTES)
def test_glu(route, device):
    model = torch.nn.Sequential(torch.nn.Linear(16, 48), torch.nn.GLU(), torch.nn.Linear(24, 16)).to(device)
    check(route, model, sample(device), {"matmul+bias+sigmoid+gate": 1, "aten.glu": 0}, {"aten.cat": 0})


def test_halves_that_lie_in_two_ways_are_not_mixed_up(in_cpp):
    def function(x, w):
        h = x @ w
        return F.silu(h[..., :8]) * h[..., 8:] + h[..., 1::2]

    check("export", function, randn((5, 4), (4, 16)), {GATED: 1})
