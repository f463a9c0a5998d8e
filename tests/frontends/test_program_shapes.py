"""Programs of every shape: containers, keywords, nesting, graph breaks and regions."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import fusepass
from fusepass.testing import Recorder, assert_node_counts, verify
from tests.helpers import ALWAYS, FUSED, check, export, mlp, randn

each_route = pytest.mark.parametrize("route", ["export", "decomposed", "compile"])


@dataclasses.dataclass
class Pair:
    left: torch.Tensor
    right: torch.Tensor


torch.export.register_dataclass(Pair, serialized_type_name="tests.Pair")


class Nested(torch.nn.Module):
    def forward(self, input, *, extra, scale=1):
        h = F.gelu(input["pair"].left @ input["pair"].right + extra[0][0]) * scale
        return {"pair": Pair(h, h.sum(0)), "more": [h, None, 3]}


@pytest.mark.parametrize("exported", [False, True])
def test_containers_and_keywords(exported, device):
    x, w, b = randn((4, 8), (8, 8), (8,), device=device)
    args, kwargs = ({"pair": Pair(x, w)},), {"extra": [[b]], "scale": 2}
    result = verify(
        torch.export.export(Nested(), args, kwargs) if exported else Nested(), args, kwargs, backward=True
    )
    assert_node_counts(result.forward, {"matmul+bias+gelu+mul+bias_grad": 1})
    assert len(result.errors) == 6


def test_an_argument_named_like_a_builtin_keeps_its_name():
    model, x = mlp(), torch.randn(4, 16)
    fused = fusepass.fuse(torch.export.export(model, (), {"input": x}))
    assert_node_counts(fused, {FUSED: 1})
    torch.testing.assert_close(fused.module()(input=x), model(x))


@pytest.mark.parametrize("ours", ["inside", "outside"])
def test_one_compiled_function_calls_another(ours, device):
    model, x = mlp(device=device), torch.randn(4, 16, device=device)
    backends = [{"backend": "fusepass", "options": ALWAYS}, {"backend": "eager"}]
    inner_backend, outer_backend = backends if ours == "inside" else reversed(backends)
    inner = torch.compile(model, **inner_backend)
    outer = torch.compile(lambda x: inner(x + 1) * 2, **outer_backend)
    with torch.no_grad():
        torch.testing.assert_close(outer(x), model(x + 1) * 2)
    # Dynamo inlines the inner function, so the outer backend compiles both.
    assert any(row["fused"] for row in fusepass.backend_report()) == (ours == "outside")


def test_graph_breaks(device):
    def model(x, w):
        h = F.gelu(x @ w)
        torch._dynamo.graph_break()
        return torch.relu(h @ w)

    result = check("compile", model, randn((4, 8), (8, 8), device=device), {FUSED: 2})
    assert len(result.forward) == len(result.backward) == 2


@each_route
def test_a_function_with_no_inputs(route, device):
    def model():
        x = torch.arange(-32.0, 32, device=device).view(8, 8).sin()
        return F.gelu(x @ x)

    check(route, model, (), {"matmul+gelu": 1})


@each_route
@pytest.mark.parametrize("sign", [1, -1])
def test_products_inside_cond(sign, route, device):
    def model(x, w, flag):
        return torch.cond(flag > 0, lambda x, w: F.gelu(x @ w), lambda x, w: torch.relu(x @ w), (x, w))

    args = (*randn((4, 8), (8, 8), device=device), torch.tensor(sign, device=device))
    result = check(route, model, args, {"matmul+gelu": 1, "matmul+relu": 1})
    assert len({row["graph"] for row in result.report if row["fused"] and "forward" in row["graph"]}) == 2


@each_route
def test_products_inside_autocast_and_no_grad(route, device):
    def model(x, w, b):
        with torch.no_grad():
            teacher = torch.relu(x @ w)
        with torch.autocast(device, torch.bfloat16):
            student = F.gelu(F.linear(F.gelu(F.linear(x, w, b)), w, b))
        return teacher, student

    check(route, model, randn((4, 8), (8, 8), (8,), device=device), {"matmul+relu": 1, "matmul+bias+gelu": 2})


def test_unfuse_inside_an_autocast_region():
    def model(x, w, b):
        with torch.autocast("cpu", torch.bfloat16):
            return F.gelu(F.linear(F.gelu(F.linear(x, w, b)), w, b))

    args = randn((4, 8), (8, 8), (8,))
    plain = fusepass.unfuse(fusepass.fuse(export(model, *args)))
    assert_node_counts(plain, {FUSED: 0, "aten.gelu": 2})
    assert torch.equal(plain.module()(*args), model(*args))


def test_a_changed_static_size_recompiles_or_is_refused(device):
    model, recorder = mlp(device=device), Recorder()
    compiled = torch.compile(model, backend=recorder, dynamic=False)
    for rows in (4, 6):
        x = torch.randn(rows, 16, device=device)
        torch.testing.assert_close(compiled(x), model(x))
    assert_node_counts(recorder.forward, {FUSED: 2})
    with pytest.raises((AssertionError, RuntimeError), match=r"size|shape"):
        fusepass.fuse(export(model, x)).module()(x[:4])


@each_route
def test_dropouts_keep_their_order_and_masks(route, device):
    def model(x, w):
        p = x @ w
        first = F.dropout(p)
        return first, torch.relu(p + F.dropout(x)), F.dropout(F.gelu(x @ w.T))

    check(route, model, randn((8, 8), (8, 8), device=device), {"gelu": 0})
