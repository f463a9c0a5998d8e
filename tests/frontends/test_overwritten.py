"""A tensor is overwritten before the backward. The outcome is eager's gradient or eager's error."""

import pytest
import torch
import torch.nn.functional as F

import fusepass
from fusepass.testing import Recorder, assert_node_counts
from tests.helpers import ALWAYS, FUSED, export, randn

pytestmark = pytest.mark.usefixtures("in_cpp")


def distilled(x, w, x_teacher, teacher):
    return -(F.linear(x_teacher, teacher).softmax(-1) * F.linear(x, w).log_softmax(-1)).sum(-1)


def offset(x, w, offsets):
    return (F.linear(x, w) + offsets).logsumexp(-1).square()


def soft_targets(x, w, targets):
    return (targets * F.linear(x, w).log_softmax(-1)).sum(-1).square()


def mlp(x, w, b):
    return F.gelu(F.linear(x, w, b)) @ w


X, W, TILE = (2, 6, 8), (20, 8), (2, 6, 20)
# The function, its inputs' shapes, and how many of those are trained.
MODELS = {
    "a teacher": (distilled, [X, W, X, W], 2),
    "an offset for each logit": (offset, [X, W, TILE], 2),
    "soft targets": (soft_targets, [X, W, TILE], 2),
    "frozen features": (lambda w, x: F.linear(x, w).logsumexp(-1).square(), [W, X], 1),
    "an MLP": (mlp, [X, W, W[:1]], 3),
    "a result that is saved": (lambda x, w: F.linear(x, w).tanh(), [X, W], 2),
    "a joined result": (lambda x, w: (lambda h: torch.cat([h, h.relu()], -1))(F.linear(x, w)), [X, W], 2),
    "rows that do not flatten": (lambda x, w: F.gelu(F.linear(x.transpose(0, 1), w)), [X, W], 2),
}


def outcome(model, args, trained, victim):
    """The gradients, or None for autograd's error. The victim after the inputs is the result."""
    args = [x.clone().requires_grad_(at < trained) for at, x in enumerate(args)]
    y = model(*args)
    total = y.sum()
    if victim is not None:
        [*args, y][victim].detach().mul_(-2)
    try:
        return torch.autograd.grad(total, args[:trained])
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        return None


@pytest.mark.parametrize("route", ["exported", "backend", "dynamic"])
@pytest.mark.parametrize("name", MODELS)
def test_each_tensor_in_turn(name, route):
    (function, shapes, trained), options = MODELS[name], {"backend": "fusepass", "options": ALWAYS}
    args = randn(*shapes, grad=False)
    if route == "exported":
        model = fusepass.fuse(export(function, *args)).module()
    else:
        model = torch.compile(function, dynamic=route == "dynamic", **options)
    for victim in range(len(args) + 1):
        got, eager = (outcome(each, args, trained, victim) for each in (model, function))
        if victim == len(args) and got is not None:  # a copy of the result may have been saved
            eager = outcome(function, args, trained, None)
        torch.testing.assert_close(got, eager, atol=1e-3, rtol=1e-4, msg=lambda text: f"{victim}: {text}")  # noqa: B023
    assert (fusepass.explain(model) if route == "exported" else fusepass.backend_report())[0]["fused"]


def test_only_what_the_caller_can_reach_is_copied():
    def model(x, w, teacher):
        return distilled(x, w, x.detach().sin(), teacher)

    recorder = Recorder()
    torch.compile(model, backend=recorder)(*randn(X, W), *randn(W, grad=False))
    copies = recorder.forward[0].graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default)
    assert [shape for node in copies if len(shape := node.meta["val"].shape) > 1 and 8 in shape] == [W[::-1]]
    assert_node_counts(recorder, {FUSED: 1, "fusepass.snapshot": 0})


def test_an_inference_tensor_may_be_an_offset():
    with torch.inference_mode():
        offsets = torch.randn(TILE)
    args = randn(X, W)
    models = torch.compile(offset, backend=Recorder()), offset
    torch.testing.assert_close(*(torch.autograd.grad(each(*args, offsets).sum(), args) for each in models))
