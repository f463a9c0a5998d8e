"""Second derivatives, batched gradients and counted operations, through a fused exported module."""

import functools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad, grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusepass
from fusepass.ops.gemm import run_fused
from fusepass.ops.loss.forward_gradients import WITH_GRADS
from fusepass.testing import assert_node_counts
from tests.heads import LOSSES, head_inputs
from tests.helpers import FUSED, epilogues, export, randn
from tests.triton_kernels.test_heads import TEXTS

X, W, B, Y = (2, 3, 4), (5, 4), (5,), (2, 3, 5)


def halves(x, w):
    gate, up = F.linear(x, w).chunk(2, -1)
    return F.silu(gate) * up


def with_returned_product(x, w, v):
    up = F.linear(x, v)
    return F.hardswish(F.linear(x, w)) * (up + 1) + up.sin()


def many_slopes(x, w, b, scale):
    y = F.linear(x, w, b)
    return F.gelu(y * scale).tanh() * torch.where(y > 0, y, scale)


LAYERS = {
    "gelu": (lambda x, w, b: F.gelu(F.linear(x, w, b)), [X, W, B]),
    "relu": (lambda x, w, b: F.linear(x, w, b).relu(), [X, W, B]),
    "residual": (lambda x, w, b, r: F.silu(F.linear(x, w, b)) + r, [X, W, B, Y]),
    "scaled": (lambda x, w, s, t: (F.linear(x, w) * s).tanh() * t, [X, W, (2, 3, 1), Y]),
    "many slopes": (many_slopes, [X, W, B, B]),
    "tied": (lambda x: F.gelu(x @ x + x), [(4, 4)]),
    "batched": (lambda x, w, b: F.gelu(torch.baddbmm(b, x, w)), [X, (2, 4, 5), (2, 1, 5)]),
    "gated": (lambda x, w, v: F.silu(F.linear(x, w)) * F.linear(x, v), [X, W, W]),
    "halves": (halves, [X, (6, 4)]),
    "returned product": (with_returned_product, [X, W, W]),
    "softmax": (lambda x, w, b: F.linear(x, w, b).tanh().softmax(-1), [X, W, B]),
}
HEADS = {name: LOSSES[name] for name in ("shifted logits", "soft-capped", "with z-loss", "smoothed by hand")}
each_model = pytest.mark.parametrize("name", [*LAYERS, *HEADS])


@functools.cache
def fused_case(name, device):
    """The fused module, the model, and its arguments."""
    torch.manual_seed(0)
    model = HEADS.get(name) or LAYERS[name][0]
    args = head_inputs(device) if name in HEADS else randn(*LAYERS[name][1], device=device)
    fused = fusepass.fuse(export(model, *args)).module()
    assert len(epilogues(fused)) == 1
    return fused, model, args


def leaves_of(args):
    return [x for x in args if x.requires_grad]


def penalised(run, args):
    """The first derivatives, and those of a penalty on them."""
    first = grad(run(*args).square().sum(), leaves_of(args), create_graph=True)
    return first, grad(sum(each.square().sum() for each in first), leaves_of(args))


def assert_near(got, wanted):
    for ours, eagers in zip(*map(torch.utils._pytree.tree_leaves, (got, wanted)), strict=True):
        assert_close(ours, eagers, rtol=1e-5, atol=1e-5 * float(eagers.detach().abs().max()))


@each_model
def test_gradient_penalty(name, device):
    fused, model, args = fused_case(name, device)
    assert_near(penalised(fused, args), penalised(model, args))
    for trained in leaves_of(args)[0], leaves_of(args)[-1]:
        frozen = [x if x is trained else x.detach() for x in args]
        assert_near(penalised(fused, frozen), penalised(model, frozen))


@pytest.mark.parametrize("name", ["gelu", "soft-capped"])
def test_third_derivative_under_a_checkpoint(name, device):
    fused, model, args = fused_case(name, device)
    found = []
    for y in checkpoint(fused, *args, use_reentrant=False), model(*args):
        for _ in range(3):
            (y,) = grad(y.square().sum(), args[0], create_graph=True)
        found.append(y)
    assert_near(*found)


@pytest.mark.parametrize(
    "act", [F.gelu, F.silu, F.mish, F.hardswish, F.leaky_relu, F.softplus, torch.sigmoid]
)
def test_curvature_on_kinks_where_the_slope_is_zero_and_far_out(act, device):
    def model(x, w):
        return act(x @ w)

    x = torch.tensor([[-200, -3, -1.5, 0, 1, 3, 80]], device=device).T.requires_grad_()
    args = x, torch.ones(1, 1, device=device, requires_grad=True)
    fused = fusepass.fuse(export(model, *args)).module()
    assert_node_counts(fused, {FUSED: 1})
    slopes = (grad(run(*args).sum(), x, create_graph=True)[0] for run in (fused, model))
    assert_close(*(grad(slope.sum(), args, materialize_grads=True) for slope in slopes))


def test_a_differentiable_backward_takes_the_forwards_masks(device):
    x, w = randn((64, 32), (32, 8), device=device)
    offset = -(x.double() @ w.double()).float().detach()  # so rounding alone decides each mask
    (y,) = run_fused((x, w), [offset], "v1; s0: tile; t0 = add(acc, s0); t1 = leaky_relu(t0, 0.5); store t1")
    assert_close(grad(y.sum(), x, create_graph=True)[0], torch.where(y > 0, 1, 0.5) @ w.T)


def test_what_only_a_second_derivative_reads_may_be_overwritten_and_is_freed(device, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # its frames hold tensors until they are collected
    fused, model, (x, *rest) = fused_case("residual", device)
    w, b, residual = (each.detach().clone() for each in rest)
    hidden, wanted = x * 1, grad(model(x, w, b, residual).sum(), x)
    loss = fused(hidden, w, b, residual).sum()
    memory = [weakref.ref(each.untyped_storage()) for each in (hidden, residual)]
    hidden.zero_()
    del hidden, residual
    assert memory[1]() is None
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        grad(loss, x, create_graph=True)
    assert_close(grad(loss, x), wanted)
    assert memory[0]() is None


def by_vmap(y, leaves, upstream):
    return torch.func.vmap(lambda each: grad(y, leaves, each, retain_graph=True))(upstream)


def by_flag(y, leaves, upstream):
    return grad(y, leaves, upstream, retain_graph=True, is_grads_batched=True)


def by_tangent(y, leaves, upstream):
    with forward_ad.dual_level():
        found = grad(y, leaves, forward_ad.make_dual(*upstream.clone()), retain_graph=True)
        return [forward_ad.unpack_dual(each).tangent for each in found]


@each_model
def test_batched_gradients(name, device):
    fused, model, args = fused_case(name, device)
    y, wanted = fused(*args), model(*args)
    upstream = torch.randn(2, *y.shape, device=device)
    each = [grad(wanted, leaves_of(args), one, retain_graph=True) for one in upstream]
    for batched in by_vmap, by_flag:
        assert_near(batched(y, leaves_of(args), upstream), [*map(torch.stack, zip(*each, strict=True))])
    assert_near(by_tangent(y, leaves_of(args), upstream), each[1])


@pytest.mark.parametrize("name", ["gelu", "gated", "smoothed by hand"])
def test_vectorised_jacobian_and_hessian(name, device):
    fused, model, (x, *rest) = fused_case(name, device)
    for derivative, finish in (("jacobian", torch.sin), ("hessian", torch.sum)):
        take = functools.partial(getattr(torch.autograd.functional, derivative), inputs=x, vectorize=True)
        assert_near(*(take(lambda x, run=run, end=finish: end(run(x, *rest))) for run in (fused, model)))


@pytest.mark.parametrize("create_graph", [False, True])
def test_the_halves_of_a_gated_gradient_cancel_before_rounding(create_graph, device):
    x = torch.zeros(1, 1, device=device, dtype=torch.bfloat16, requires_grad=True)
    w = x.new_tensor([[256, 1]])
    (y,) = run_fused((x, w, x.new_tensor([[256, 0]])), [], "v1; t0 = sub(acc, acc2); store t0")
    assert grad(y.sum(), x, create_graph=create_graph)[0] == 1


def flops(run, *args):
    with FlopCounterMode(display=False) as counter:
        run(*args)
    return counter.get_total_flops()


@each_model
def test_flops(name, device):
    fused, model, args = fused_case(name, device)
    assert flops(fused, *args) == flops(model, *args) > 0
    ours, eagers = (flops(grad, run(*args).sum(), leaves_of(args)) for run in (fused, model))
    assert ours == eagers + flops(model, *args) * (name in HEADS)  # a loss repeats its product


def test_flops_of_gradients_taken_ahead(device):
    x, w, b, y = (each.detach() for each in head_inputs(device))
    args = x, w.T, [b, y.view(-1, 1)], [None, *torch.randn(2, y.numel(), 1, device=device)]
    assert flops(WITH_GRADS, *args, [False, True, True, False], TEXTS["loss"]) == 2 * flops(F.linear, x, w)
