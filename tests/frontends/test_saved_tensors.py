"""A compiled backward leaves intact each saved tensor that something may read again."""

import pytest
import torch

import fusepass
from fusepass.testing import Recorder
from tests.helpers import ALWAYS, mlp, randn


def gradients(function, args):
    return torch.autograd.grad(function(*args).sin().sum(), args)


def fused_rows():
    return [row["fused"] for row in fusepass.backend_report() if row["fused"]]


def test_a_saved_slope_is_not_written_over(device):
    """No count of references shows a reader on another stream, or in another process."""
    model, (x,), held = mlp(device=device), randn((13, 16), device=device), []

    def hold(saved):
        held.append((saved.detach(), saved.clone()))
        return saved

    compiled = torch.compile(model, backend="fusepass", options=ALWAYS | {"inplace_buffers": False})
    with torch.autograd.graph.saved_tensors_hooks(hold, lambda saved: saved):
        y = compiled(x)
    y.backward(torch.ones_like(y))
    assert fused_rows() == ["matmul+bias+gelu", "matmul+gelu_grad+bias_grad"]
    assert held and all(torch.equal(now, before) for now, before in held)


def test_a_retained_graph_keeps_its_saved_tensors(device):
    # Torch refuses retain_graph if its cache has this graph from a step without it, so the size is its own.
    model, args = mlp(device=device), randn((11, 16), device=device)
    loss = torch.compile(model, backend="fusepass", options=ALWAYS)(*args).sin().sum()
    found = [torch.autograd.grad(loss, args, retain_graph=True) for _ in range(2)]
    assert len(fused_rows()) == 2
    torch.testing.assert_close(found, [gradients(model, args)] * 2)


@pytest.mark.parametrize(
    "region",
    [lambda t, u, v: (t * u) @ v, lambda t, u, v: (torch.sin(u) @ v) * t],
    ids=["by a fused op", "by Inductor"],
)
def test_a_nested_backward_keeps_its_inputs(region, device):
    """Plain Inductor gives wrong gradients for both."""
    nested = torch.compiler.nested_compile_region(region)

    def function(x, w, v):
        t, u = torch.tanh(x @ w), torch.tanh(x @ v)
        return nested(t, u, v) * nested(u, t, v)

    args = randn((16, 16), (16, 16), (16, 16), device=device)
    found = gradients(torch.compile(function, backend="fusepass", options=ALWAYS), args)
    assert fused_rows()
    torch.testing.assert_close(found, gradients(function, args), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "read", [lambda x: x, lambda x: x.view(1, 50), lambda x: x.expand(2, 50).unbind()[1]]
)
@pytest.mark.parametrize("route", ["recorder", "backend", "backend after a user's pass"])
def test_the_backward_does_not_recompute_from_an_input_that_the_forward_overwrote(read, route, in_aten):
    def step(a, w, x):
        h = a @ w + read(x)
        x.add_(1)
        return torch.nn.functional.mish(-h)

    def gradients(function):
        torch.manual_seed(0)
        a, w, x = (
            torch.randn(60, 8, requires_grad=True),
            torch.randn(8, 50, requires_grad=True),
            torch.randn(50),
        )
        return *torch.autograd.grad(function(a, w, x).mean(), (a, w)), x

    options = {"post_grad_custom_pre_pass": lambda graph: None} if "pass" in route else None
    backend = Recorder(patterns=[]) if route == "recorder" else "fusepass"
    torch.testing.assert_close(
        gradients(torch.compile(step, backend=backend, options=options)), gradients(step)
    )
