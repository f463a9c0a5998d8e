"""PyTorch's own samples through the pass, and its own checks of a custom op."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import fusepass
from fusepass.ops.gemm import MANY, OVERLOADS
from fusepass.testing import count_nodes
from tests.helpers import FUSED, randn

PRODUCTS = ["addmm", "mm", "matmul", "bmm", "baddbmm", "nn.functional.linear"]
ACTIVATIONS = [
    *(f"nn.functional.{name}" for name in ("relu", "gelu", "silu", "leaky_relu", "hardswish", "mish")),
    *(
        f"nn.functional.{name}"
        for name in ("hardtanh", "relu6", "hardsigmoid", "elu", "softplus", "threshold")
    ),
    *("sigmoid", "tanh"),
]


@functools.cache
def samples(name, device):
    from torch.testing._internal.common_methods_invocations import op_db

    infos = [info for info in op_db if info.name == name]
    found = [(info.op, each) for info in infos for each in info.sample_inputs(device, torch.float32, True)]
    assert any(sample.input.numel() for _, sample in found), f"PyTorch has no sample with values for {name}"
    return found


def agrees_and_fuses(function, tensors):
    fused = fusepass.fuse(make_fx(function, pre_dispatch=True)(*tensors))
    results = []
    for run in (fused, function):
        out = run(*tensors)
        upstream = torch.linspace(-1, 2, out.numel()).view(out.shape).to(out)
        results.append((out, torch.autograd.grad(out, tensors, upstream, materialize_grads=True)))
    # The samples reach 9 in size, so a sum of their products carries rounding errors of about 1e-4.
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-4)
    assert all(row["fused"] or row["reason"] for row in fusepass.explain(fused))
    return count_nodes(fused)[FUSED]


@pytest.mark.parametrize("name", PRODUCTS)
def test_product_samples(name, device):
    fused = []  # for each sample in which there is something to multiply
    for op, sample in samples(name, device):
        tensors = [x.detach().requires_grad_() for x in (sample.input, *sample.args) if torch.is_tensor(x)]
        count = agrees_and_fuses(lambda *xs, op=op, kw=sample.kwargs: F.gelu(op(*xs, **kw) / 50), tensors)
        fused += [count] * all(x.numel() for x in tensors)
    assert sum(fused) > len(fused) // 3


def test_an_op_without_samples_fails(device):
    with pytest.raises(AssertionError, match="no sample"):
        samples("renamed", device)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_samples(name, device):
    for op, sample in samples(name, device):
        x = sample.input.detach().reshape(-1, 1).requires_grad_()
        w = torch.ones(1, 2, device=device, requires_grad=True)
        args, kwargs = sample.args, sample.kwargs
        assert agrees_and_fuses(lambda *xs, op=op, a=args, k=kwargs: op(torch.mm(*xs), *a, **k), [x, w]) == 1


@pytest.mark.parametrize("op", [op for op in OVERLOADS if op is not MANY], ids=str)
def test_opcheck(op, device):
    a, b, c, *sides = randn((2, 3, 8), (8, 4), (8, 4), (4,), (2, 3, 4), device=device)
    weights, factor = ([b, c], "acc2") if "gated" in str(op) else ([b], "s1")
    steps = "v1; s0: row; s1: tile; t0 = bias(acc, s0); t1 = gelu(t0); "
    steps += f"t2 = mul(t1, {factor}); t3 = gelu_slope(t0)"
    outputs = ["store t2", "colsum t2", "store t1", "store t3", f"store {factor}", "colsum t0"][
        : OVERLOADS[op]
    ]
    results = torch.library.opcheck(op, (a, *weights, sides, "; ".join([steps, *outputs])))
    assert set(results.values()) == {"SUCCESS"}
