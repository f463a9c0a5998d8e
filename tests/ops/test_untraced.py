"""Dynamo compiles every Python frame that starts under it, and an op's kernel must not be one of them."""

import warnings

import pytest
import torch
from torch._dynamo import compiled_autograd

import fusepass
from fusepass.ops.loss.forward_gradients import LOSS
from tests.helpers import export, mlp, randn

GEMM = torch.ops.fusepass.gemm_epilogue
ROW_SUMS = "v2; t0 = tanh(acc); rowsum t0"
CALLS = {
    "product": lambda a, b: GEMM(a, b, [], "v1; t0 = gelu(acc); store t0"),
    "repeated": lambda a, b: GEMM(a, b, [], ROW_SUMS),
    "ahead": lambda a, b: LOSS(a, b, [], [a.new_ones(len(a), 1)], a.new_ones(len(a), 1).bool(), ROW_SUMS)[-1],
}


@pytest.fixture
def traced_files(monkeypatch):
    """The files of the frames that Dynamo starts to trace."""
    files, compile_frame = set(), torch._dynamo.convert_frame._compile

    def noting(code, *args, **kwargs):
        files.add(code.co_filename)
        return compile_frame(code, *args, **kwargs)

    monkeypatch.setattr(torch._dynamo.convert_frame, "_compile", noting)
    return files


@pytest.mark.parametrize(
    "mode", [torch.enable_grad, torch.inference_mode, torch.autocast], ids=lambda x: x.__name__
)
@pytest.mark.parametrize("name", CALLS)
def test_an_op_that_skipped_code_calls_is_not_traced(name, mode, device, traced_files):
    a, b = randn((4, 8), (8, 8), device=device)
    skipped = torch.compiler.disable(CALLS[name], recursive=False)
    with mode(device) if mode is torch.autocast else mode():
        found = torch.compile(lambda a, b: skipped(a, b) + 1, backend="eager")(a, b)
        torch.testing.assert_close(found, CALLS[name](a, b) + 1)
    assert traced_files == {__file__}


def test_compiled_autograd_runs_the_backward_as_it_is(device, traced_files):
    model, x = mlp(device=device), torch.randn(8, 16, device=device, requires_grad=True)
    loss = fusepass.fuse(export(model, x)).module()(x).sum()
    with (
        warnings.catch_warnings(record=True) as warned,
        compiled_autograd._enable(torch.compile(backend="eager")),
    ):
        warnings.simplefilter("always")
        loss.backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(model(x).sum(), x)[0])
    assert [file for file in traced_files if file.startswith(fusepass.__path__[0])] == []
    assert [str(each.message) for each in warned if "Dynamo" in str(each.message)] == []
