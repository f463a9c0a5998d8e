"""Which products the backend runs as one call."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import fusepass
from fusepass.targets import cpu
from tests.triton_kernels.cases import grid

pytestmark = pytest.mark.usefixtures("in_cpp")

TWO, THREE, CHAINED = "with 1 more on the same rows", "with 2 more on the same rows", "chained"


def inner_is_returned(x, a, b, c):
    inner = (x @ a).relu()
    return inner @ b, inner


def inner_is_a_residual(x, a, b, c):
    inner = (x @ a).relu()
    return (inner @ b + inner).relu()


def overwritten_between(x, a, b, c):
    x = x + 1
    first = x @ a
    x[0] = 0
    return first, x @ b


# Each form's function, how many calls it makes, and what its report says.
FORMS = {
    "q, k and v": (lambda x, a, b, c: (x @ a, F.linear(x, b[:5], c[0, :5]), (x @ c).relu()), 1, [THREE] * 3),
    "mlp": (lambda x, a, b, c: F.linear((x @ a).relu(), b, c[0]), 1, [CHAINED] * 2),
    "gated mlp": (lambda x, a, b, c: ((x @ a).relu() * (x @ b)) @ c, 1, [CHAINED] * 3),
    "three layers": (lambda x, a, b, c: ((x @ a).relu() @ b).relu() @ c, 2, [CHAINED, CHAINED, None]),
    "inner is returned": (inner_is_returned, 2, [None] * 2),
    "inner is a residual": (inner_is_a_residual, 2, [None] * 2),
    "inner is regrouped": (lambda x, a, b, c: (x @ a).relu().view(-1, 8) @ b[:8], 2, [None] * 2),
    "a weight needs a sibling": (lambda x, a, b, c: x @ (x @ a).amax((0, 1)).diag(), 2, [None] * 2),
    "overwritten between": (overwritten_between, 2, [None] * 2),
}


def inputs(rows):
    x = grid((3, rows, 16), torch.float32, 2, 0.25)
    torch._dynamo.mark_dynamic(x, 1)
    return x, *(grid((16, 16), torch.float32, 2, 0.25) for _ in range(3))


def calls_in(function, tensors):
    compiled = torch.compile(function, backend="fusepass", options={"fx_graph_cache": False})
    found, (code,) = run_and_get_code(compiled, *tensors)
    torch.testing.assert_close(found, function(*tensors), rtol=0, atol=0)
    return compiled, len(re.findall(r"^ +fusepass_kernel_\d+\(", code, re.M))


@pytest.mark.parametrize("form", FORMS)
def test_calls_and_report(form):
    function, calls, linked = FORMS[form]
    compiled, count = calls_in(function, inputs(2))
    assert count == calls and [row["linked"] for row in fusepass.backend_report()] == linked
    tensors = inputs(2000)
    torch.testing.assert_close(compiled(*tensors), function(*tensors), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "form"), [("siblings", "q, k and v"), ("chain", "mlp")])
def test_products_run_apart_if_that_is_turned_off(name, form, monkeypatch):
    monkeypatch.setenv("FUSEPASS_DISABLE", name)
    assert calls_in(FORMS[form][0], inputs(20))[1] == len(FORMS[form][2])
    assert not any(row["linked"] for row in fusepass.backend_report())


def test_products_run_apart_if_they_are_wrong_together(monkeypatch, tmp_path):
    real = cpu.Cpu.linked
    monkeypatch.delenv("FUSEPASS_STRICT")
    monkeypatch.setattr("fusepass.runtime.verdicts.store.folder", lambda: tmp_path)
    monkeypatch.setattr(cpu.Cpu, "linked", lambda self, problems, *rest: real(self, problems[:2], *rest))
    with pytest.warns(UserWarning, match="'siblings' failed: it did not pass its self-check"):
        assert calls_in(FORMS["q, k and v"][0], inputs(20))[1] == 3
