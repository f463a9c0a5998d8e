"""Heads beyond cross-entropy: whatever makes one number of each row of the logits."""

import pytest
import torch
import torch.nn.functional as F

from fusepass.frontends.compile.heads import choice
from fusepass.runtime.loss import row_chunks
from tests.heads import CLASSES, DIVERGENCES, HEADS, NO_LOSS_LEFT, head_inputs, jensen_shannon, on_logits
from tests.helpers import FUSED, check, epilogues, randn

NOTHING_LEFT = {FUSED: 1, **NO_LOSS_LEFT, "softmax": 0, "aten.argmax": 0}
NO_PRODUCT = {"aten.linear": 0, "aten.addmm": 0, "aten.mm": 0}
WAYS = [
    ("export", torch.float32, "in_aten"),
    ("compile", torch.bfloat16, "in_cpp"),
    pytest.param("export", torch.bfloat16, "device", marks=pytest.mark.slow),
    pytest.param("compile", torch.float32, "device", marks=pytest.mark.slow),
]


def on(target, request):
    found = request.getfixturevalue(target)
    return found if target == "device" else "cpu"


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(choice, "FEWEST_ROWS", 32)
    monkeypatch.setattr(row_chunks, "TILE_ROWS", 16)


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize(("route", "dtype", "target"), WAYS, ids=str)
def test_spelling(route, dtype, target, name, request):
    device = on(target, request)
    function, word, is_sum = HEADS[name]
    result = check(route, on_logits(function), head_inputs(device, dtype, rows=(4, 10)), NOTHING_LEFT)
    ending = f"+{word}+{word}_grad" if is_sum and route == "compile" else f"+{word}"
    assert result.report[0]["fused"].endswith(ending)
    assert "store" not in epilogues(result.forward[0])[0]


def two_heads(device, dtype=torch.float32, trained=False):
    """The teacher is the deeper."""
    x, w, b, _ = head_inputs(device, dtype, rows=(4, 10))
    return x, w, b, *randn((4, 10, 24), (CLASSES, 24), (CLASSES,), device=device, dtype=dtype, grad=trained)


@pytest.mark.parametrize("name", DIVERGENCES)
@pytest.mark.parametrize(("route", "dtype", "target"), WAYS, ids=str)
def test_a_student_and_its_teacher(route, dtype, target, name, request):
    device = on(target, request)

    def model(x, w, b, x2, w2, b2):
        teacher = F.linear(x2, w2 / 4, b2)
        return DIVERGENCES[name](F.linear(x, w, b), teacher)

    check(route, model, two_heads(device, dtype), NOTHING_LEFT | NO_PRODUCT)


@pytest.mark.parametrize("route", ["export", "compile"])
def test_two_heads_that_both_train(route, each_target):
    def model(x, w, b, x2, w2, b2):
        return jensen_shannon(F.linear(x, w, b), F.linear(x2, w2 / 4, b2))

    check(route, model, two_heads(each_target, trained=True), NOTHING_LEFT | NO_PRODUCT)


@pytest.mark.parametrize("route", ["export", "compile"])
@pytest.mark.parametrize("name", ["masked mean", "all four"])
def test_an_fp32_adapter_on_a_frozen_head(name, route, each_target):
    def model(x, w, y, down, up):
        logits = F.linear(x, w)
        logits = (logits + F.linear(F.linear(x.float(), down), up) * 0.1).to(logits.dtype)
        return HEADS[name][0](logits, y)

    x, w, _, y = head_inputs(each_target, torch.bfloat16, rows=(4, 10))
    result = check(
        route, model, (x, w.detach(), y, *randn((4, 16), (CLASSES, 4), device=each_target)), NO_LOSS_LEFT
    )
    (fused,) = (
        row["fused"]
        for row in result.report
        if "cross_entropy" in (row["fused"] or "") and row["graph"] == "forward" and "bf" in row["dtype"]
    )
    assert fused.startswith("matmul+product")
