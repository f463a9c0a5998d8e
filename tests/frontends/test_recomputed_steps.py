"""Steps that the backward computes again, and then holds against a maximum that the forward saved."""

import pytest
import torch
import torch.nn.functional as F

import fusepass
from fusepass.testing import Recorder, assert_node_counts, verify

NO_HEADS = [each for each in fusepass.DEFAULT_PATTERNS if each.name not in ("cross_entropy", "softmax")]


def soft_capped(x, w, labels):
    return F.cross_entropy((30 * torch.tanh(F.linear(x, w) / 30)).float(), labels)


def confident(dtype):
    """Most rows are right, with a probability near 1."""
    w, labels = torch.randn(300, 32), torch.randint(300, (64,))
    x = 0.6 * w[labels] + 0.1 * torch.randn(64, 32)
    return x.to(dtype).requires_grad_(), w.to(dtype).requires_grad_(), labels


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_steps_that_the_backward_repeats_stay_out_of_the_kernel(dtype, in_cpp):
    result = verify(soft_capped, confident(dtype), backward=True, patterns=NO_HEADS)
    assert_node_counts(result.forward, {"fusepass.gemm_epilogue": 0})
    assert "computes these steps again" in result.report[0]["reason"]


def test_in_fp32_they_fuse(in_cpp):
    recorder = Recorder(NO_HEADS)
    torch.compile(soft_capped, backend=recorder)(*confident(torch.float32))
    assert_node_counts(recorder.forward, {"fusepass.gemm_epilogue": 1, "tanh": 0})


def pooled(extreme):
    return lambda x, w: extreme(F.gelu(F.linear(x, w)) * 1.1)


def scattered(h):
    index = (torch.arange(len(h)) % 5)[:, None].expand_as(h)
    return torch.zeros_like(h[:5]).scatter_reduce(0, index, h, "amax", include_self=False)


def indexed(h):
    return torch.zeros_like(h[:5]).index_reduce(0, torch.arange(len(h)) % 5, h, "amin", include_self=False)


@pytest.mark.parametrize(
    "extreme",
    [lambda h: h.amax(0), lambda h: h.norm(torch.inf, dim=0), torch.median, scattered, indexed],
    ids=["amax", "norm", "median", "scatter_reduce", "index_reduce"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_gradient_of_an_extreme_finds_its_place(dtype, extreme, in_cpp):
    (x, w, _), function = confident(dtype), pooled(extreme)
    models = torch.compile(function, backend=Recorder()), function
    torch.testing.assert_close(*(torch.autograd.grad(each(x, w).sum(), w) for each in models))


def test_a_logsumexp_counts_though_the_backward_does_not_repeat_its_cast(in_cpp):
    def model(x, w):
        return (F.relu(F.linear(x, w)).square() * 3).logsumexp(0)

    result = verify(model, confident(torch.float16)[:2], backward=True)
    assert_node_counts(result.forward, {"fusepass.gemm_epilogue": 0})


@pytest.mark.parametrize("extreme", [lambda h: h.amax(0), scattered], ids=["amax", "scatter_reduce"])
def test_the_pass_alone_keeps_them_out_too(extreme, in_cpp):
    (x, w, _), function = confident(torch.float32), pooled(extreme)
    options = {"post_grad_custom_pre_pass": fusepass.inductor_pass(always=True)}
    models = torch.compile(function, options=options), function
    found, wanted = (torch.autograd.grad(each(x, w).sum(), w) for each in models)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    assert any("computes these steps again" in (row["reason"] or "") for row in fusepass.backend_report())
