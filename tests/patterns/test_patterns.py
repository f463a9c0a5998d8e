"""What fuses, in which spellings, and what is refused with which reason."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import fusepass
from fusepass.testing import assert_node_counts, count_nodes
from tests.helpers import FUSED, ROUTES, check, epilogues, export, mlp, randn, reasons

each_route = pytest.mark.parametrize("route", ROUTES)
BETA = math.sqrt(2 / math.pi)

PRODUCTS = {
    "linear": (lambda x, w, b: F.linear(x, w, b), [(2, 3, 8), (16, 8), (16,)]),
    "linear of a vector": (lambda x, w, b: F.linear(x, w, b), [(8,), (16, 8), (16,)]),
    "addmm": (lambda x, w, b: torch.addmm(b, x, w, beta=0.5, alpha=2), [(6, 8), (8, 16), (1, 16)]),
    "mm": (lambda x, w, b: b + torch.mm(x, w), [(6, 8), (8, 16), (16,)]),
    "matmul": (lambda x, w, b: x @ w.T + b, [(2, 2, 3, 8), (16, 8), (1, 1, 16)]),
    "broadcast matmul": (lambda x, w, b: x @ w + b, [(2, 3, 8), (1, 8, 16), (16,)]),
    "broadcast bmm": (lambda x, w, b: x.bmm(w.expand(2, 16, 8).mT) + b, [(2, 3, 8), (16, 8), (16,)]),
    "through views": (lambda x, w, b: (x @ w).view(2, 3, 16).add(b).flatten(0, 1), [(6, 8), (8, 16), (16,)]),
}

SPELLINGS = {
    "relu": ("relu", F.relu),
    "relu in place": ("relu", torch.relu_),
    "threshold": ("relu", lambda x: F.threshold(x, 0, 0)),
    "gelu": ("gelu", F.gelu),
    "erf": ("gelu", lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))),
    "erf, reordered": ("gelu", lambda x: 0.5 * ((torch.erf(0.7071067811865476 * x) + 1) * x)),
    "tanh": ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh")),
    "gpt-2": ("gelu_tanh", lambda x: 0.5 * x * (1.0 + torch.tanh(BETA * (x + 0.044715 * torch.pow(x, 3.0))))),
    "factored": (
        "gelu_tanh",
        lambda x: x * 0.5 * (1.0 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x))),
    ),
    "as a sigmoid": ("gelu_tanh", lambda x: torch.sigmoid(2 * BETA * (x + 0.044715 * x**3)) * x),
    "silu": ("silu", F.silu),
    "swish": ("silu", lambda x: torch.sigmoid(x) * x),
    "quick gelu": ("quick_gelu", lambda x: x * torch.sigmoid(1.702 * x)),
    "squared relu": ("squared_relu", lambda x: torch.square(F.relu(x))),
    "leaky relu": ("leaky_relu", lambda x: F.leaky_relu(x, 0.2)),
    "sigmoid": ("sigmoid", torch.sigmoid),
    "plain tanh": ("tanh", torch.tanh),
    "hardswish": ("hardswish", F.hardswish),
    "mish": ("mish", F.mish),
}


@each_route
@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name, route, device):
    product, shapes = PRODUCTS[name]
    result = check(
        route, lambda *args: F.gelu(product(*args)), randn(*shapes, device=device), {FUSED: 1, "gelu": 0}
    )
    assert result.report[0]["fused"].endswith("bias+gelu")


@pytest.mark.parametrize(("route", "dtype"), [("export", torch.float32), ("compile", torch.float16)], ids=str)
@pytest.mark.parametrize("name", SPELLINGS)
def test_activations_and_their_gradients(name, route, dtype, device):
    label, act = SPELLINGS[name]
    args = randn((2, 5, 8), (16, 8), (16,), (8, 16), device=device, dtype=dtype)
    check(
        route,
        lambda x, w, b, v: F.linear(act(F.linear(x, w, b)), v),
        args,
        {f"matmul+bias+{label}": 1, label: 0},
        {f"matmul+{label}_grad+bias_grad": 1, f"{label}_grad": 0},
    )


@pytest.mark.parametrize("name", SPELLINGS)
def test_unfused_activations_are_counted_in_any_spelling(name):
    label, act = SPELLINGS[name]
    program = export(lambda x: act(x + 1), torch.randn(4, 4))
    assert count_nodes(program)[label] == count_nodes(program.run_decompositions())[label] == 1


@each_route
def test_residual_joins_the_product_that_has_the_activation(route, device):
    args = randn((6, 8), (8, 8), (8, 8), device=device)
    check(route, lambda x, v, w: x @ v + torch.relu(x @ w), args, {FUSED: 1, "matmul+relu+residual": 1})


@each_route
def test_each_kind_of_side_input(route, device):
    def model(x, w, row, column, tile, scalar, mask):
        return torch.where(mask, (x @ w + row) * column, 0.5) / scalar - tile

    args = randn((2, 3, 8), (8, 4), (4,), (2, 3, 1), (2, 3, 4), (), device=device)
    result = check(route, model, (*args, torch.rand(2, 3, 4, device=device) < 0.5), {FUSED: 1})
    assert all(kind in epilogues(result.forward[0])[0] for kind in ("row", "column", "tile", "scalar"))


@pytest.mark.parametrize("route", ["export", "compile"])
def test_an_activation_is_kept_but_a_norm_is_not_entered(route, device):
    def model(x, w):
        h = F.gelu(x @ w) + x
        return (h - h.mean(-1, keepdim=True)) * 2

    args = randn((6, 8), (8, 8), device=device, dtype=torch.float16)
    result = check(route, model, args, {"matmul+gelu": 1})
    vals = next(node for node in result.forward[0].graph.nodes if "gemm" in str(node.target)).meta["val"]
    assert {val.dtype for val in (vals if isinstance(vals, tuple) else [vals])} == {torch.float16}


def test_residual_stream_is_read_once_per_product():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True, norm_first=True)
    model = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    recorder = fusepass.testing.Recorder()
    torch.compile(model, backend=recorder)(torch.randn(2, 4, 16))
    assert_node_counts(recorder, {"matmul+bias+gelu": 4, "matmul+gelu_grad+bias_grad": 4, "gelu": 0})
    assert (
        max(text.count("tile") for graph in recorder.forward + recorder.backward for text in epilogues(graph))
        <= 2
    )


def test_a_long_chain_fuses_as_far_as_an_epilogue_goes(device):
    def model(x, w):
        h = torch.relu(x @ w)
        for _ in range(100):
            h = h * 1.01
        return h

    result = check("export", model, randn((4, 8), (8, 8), device=device), {"matmul+relu": 1})
    assert count_nodes(result.forward)["aten.mul"] == 100


REFUSALS = {
    "only a bias": (lambda x, w, b: x @ w + b, "only a bias and casts follow it"),
    "only a cast": (lambda x, w, b: (x @ w).half(), "no activation or arithmetic follows"),
    "nothing": (
        lambda x, w, b: (x @ w).cumsum(0),
        "no activation or arithmetic follows; it goes to aten.cumsum",
    ),
    "returned": (lambda x, w, b: x @ w, "it goes to the graph's output"),
    "norm": (
        lambda x, w, b: F.layer_norm(x @ w + x, (8,)),
        "the arithmetic after it goes to aten.layer_norm",
    ),
    "transposed": (lambda x, w, b: (x @ w).mT.relu(), "aten.mT rearranges the result"),
    "detached": (lambda x, w, b: (x @ w).detach().relu(), "aten.detach detaches the result"),
    "vector": (lambda x, w, b: (x @ b).relu(), "a product with a vector"),
    "own maximum": (
        lambda x, w, b: (h := x @ w) - h.amax(),
        "aten.sub reads a tensor that is itself computed from the product",
    ),
    "part of the rows": (
        lambda x, w, b: (x @ w + x[0]).relu(),
        "repeats a [3, 8] tensor along only some dimensions of [2, 3, 8]",
    ),
    "grows": (lambda x, w, b: (x[0] @ w + x).relu(), "aten.add broadcasts the product to a larger shape"),
    "integer side": (lambda x, w, b: (x @ w * b.long()).relu(), "aten.mul reads a tensor that is int64"),
    "float64": (lambda x, w, b: (x.double() @ w.double()).relu(), "the left operand is float64"),
    "no such step": (lambda x, w, b: torch.lgamma(x @ w), "fused kernels cannot compute aten.lgamma"),
    "no such step, after a sum": (
        lambda x, w, b: torch.atan2(h := x @ w * 2, h.sum()),
        "goes to aten.atan2, aten.sum",
    ),
    "alpha 0": (lambda x, w, b: torch.addmm(b, x[0], w, alpha=0).relu(), "alpha is 0"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_refusals(name):
    model, reason = REFUSALS[name]
    args = randn((2, 3, 8), (8, 8), (8,))
    (found,) = reasons(model, *args)
    assert reason in found
    program = export(model, *args)
    assert fusepass.fuse(program).graph_module.code == program.graph_module.code


@pytest.mark.parametrize(
    ("model", "shapes"),
    [
        (lambda x, w, y: (x @ w + y.expand(2, 3, 8)).relu(), [(2, 3, 8), (8, 8), (3, 8)]),
        (lambda x, w: (x.expand(2, 3, 5, 8) @ w.expand(2, 3, 8, 4)).relu(), [(2, 1, 5, 8), (3, 8, 4)]),
        (lambda x, w, b: (x @ w * b.long().float()).relu(), [(3, 8), (8, 8), (8,)]),
        (lambda x, w: (x @ w).relu().mT, [(3, 8), (8, 8)]),
    ],
)
def test_the_advice_of_a_refusal_works(model, shapes):
    assert reasons(model, *randn(*shapes)) == [None]


@pytest.mark.parametrize(
    ("names", "reason"),
    [
        ([], "none of the patterns that you passed applies to it; add fusepass.DEFAULT_PATTERNS"),
        (["relu", "arithmetic"], "gelu is not among the patterns that you passed; add it"),
        (["relu"], "gelu is not among the patterns that you passed; add it"),
        (["gelu"], None),
    ],
)
def test_pattern_sets(names, reason):
    patterns = [pattern for pattern in fusepass.DEFAULT_PATTERNS if pattern.name in names]
    program = export(mlp(), torch.randn(4, 16))
    assert fusepass.explain(program, patterns=patterns)[0]["reason"] == reason
    assert count_nodes(fusepass.fuse(program, patterns=patterns))[FUSED] == (reason is None)


def test_dropout_layer_scale_and_residual_join_under_inductor():
    def model(x, w, scale):
        return x + scale * F.dropout(F.gelu(x @ w), 0.1)

    args = randn((6, 8), (8, 8), (8,), grad=False)
    assert fusepass.explain(model, *args)[0]["fused"] == "matmul+gelu+dropout+mul+residual"
    # As exported, dropout is one kernel that draws and multiplies. Splitting it would save no trip.
    assert fusepass.explain(export(model, *args))[0]["fused"] == "matmul+gelu"


def test_the_dropout_mask_joins_the_backward(device):
    def model(x, w, v):
        return F.dropout(F.gelu(x @ w), 0.1) @ v

    args = randn((6, 8), (8, 8), (8, 8), device=device)
    check("compile", model, args, {"matmul+gelu": 1}, {"matmul+mul+gelu_grad": 1, "aten.mul": 0})


def test_a_handwritten_gelu_whose_power_runs_in_fp32(device):
    """As under CUDA autocast: the result is fp32 until the next product casts it."""

    def model(x, w, b, v):
        h = F.linear(x, w, b)
        y = 0.5 * h * (1.0 + torch.tanh(BETA * (h + 0.044715 * torch.pow(h.float(), 3.0))))
        return F.linear(y.bfloat16(), v)

    args = randn((2, 5, 8), (16, 8), (16,), (8, 16), device=device, dtype=torch.bfloat16)
    result = check(
        "compile", model, args, {"matmul+bias+gelu_tanh": 1}, {"matmul+gelu_tanh_grad+bias_grad": 1}
    )
    assert all(
        node.meta["val"].dtype == torch.bfloat16
        for node in result.backward[0].graph.find_nodes(op="placeholder")
    )


def test_a_program_fused_without_autocast_gets_its_dtypes():
    """CUDA's gives exp in fp32, where fp16 would overflow from 11 on."""
    names = "exp", "expm1", "log", "log1p", "square", "reciprocal", "rsqrt", "sqrt", "exp_"
    functions = [getattr(torch, name) for name in names] + [F.softplus, F.elu, F.gelu, SPELLINGS["gpt-2"][1]]
    functions += [lambda h: h**2 + 1, lambda h: h * h, lambda h: h.relu().square(), lambda h: h.exp().half()]

    def model(x, w):
        summed = F.gelu(x @ w)
        return [summed, summed.sum(0), *(function(x @ w) for function in functions)]

    fused = fusepass.fuse(make_fx(model, pre_dispatch=True)(*randn((4, 8), (8, 8), grad=False)))
    assert_node_counts(fused, {FUSED: 1 + len(functions), "aten.sum": 0})
    torch.set_autocast_enabled("cuda", True)
    try:
        with torch._subclasses.FakeTensorMode():
            args = torch.empty(4, 8, device="cuda"), torch.empty(8, 8, device="cuda")
            got, expected = ([y.dtype for y in run(*args)] for run in (fused, model))
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert got == expected and set(got) == {torch.float16, torch.float32}


def test_cuda_autocast_on_fake_tensors():
    def model(x, w, b, v):
        return F.linear(SPELLINGS["gpt-2"][1](F.linear(x, w, b)), v)

    torch.set_autocast_enabled("cuda", True)  # torch.autocast would turn itself off without a GPU
    try:
        with torch._subclasses.FakeTensorMode():
            args = [torch.empty(shape, device="cuda") for shape in [(10, 8), (16, 8), (16,), (8, 16)]]
            fused = fusepass.fuse(make_fx(model)(*args))
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert_node_counts(fused, {"matmul+bias+gelu_tanh": 1, "gelu": 0})
    assert (
        next(node for node in fused.graph.nodes if "gemm" in str(node.target)).meta["val"].dtype
        == torch.float16
    )


def test_a_slope_that_the_partitioner_moved_forward_is_recognised(device):
    args = randn((6, 8), (8, 8), (8, 8), (8, 8), device=device)
    check(
        "compile",
        lambda x, w, v, u: F.gelu(x @ w + x @ v) @ u,
        args,
        {"matmul+product+gelu": 1},
        {"gelu_grad": 0},
    )
