"""Row reductions and softmax in C++."""

import math

import pytest
import torch

from fusepass.cpu_kernels import choice
from fusepass.epilogue.bind import bind
from fusepass.epilogue.evaluate import evaluate_product
from fusepass.epilogue.text import parse
from fusepass.runtime import launch
from fusepass.runtime.plans import plan_for
from tests.triton_kernels.cases import BF16, F32, problem_of
from tests.triton_kernels.test_heads import (
    TEXTS,
    assert_forward_gradients,
    assert_right,
    call_of,
    small_chunks,
)


@pytest.mark.parametrize("name", TEXTS)
def test_head(name, machine):
    for size in (130, 1001, 520), (3, 2001, 40), (50, 9, 8):
        call = call_of(name, BF16, *size)
        assert_right(launch.gemm(*call), *call)


@pytest.mark.parametrize("name", ["smoothed", "log_softmax"])
def test_head_after_pytorchs_product(name, monkeypatch):
    small_chunks(monkeypatch)
    call = call_of(name, F32, 70, 2001, 24)
    assert_right(plan_for(problem_of(*call), choice.LIBRARY)(*call[:2], *call[2]), *call)


@pytest.mark.parametrize("algo", [choice.TILES, choice.FEW_ROWS, choice.LIBRARY], ids=str)
def test_a_label_in_any_column_counts_once(algo, machine):
    for columns in [*range(1, 6 * machine.vectors.lanes + 2), 383, 384, 385, 767, 768, 769]:
        a, b, (bias, _), text = call_of("loss", F32, 3, columns, 8)
        # Far below zero, so that a lane past the edge would be the maximum.
        sides = [bias - 100, torch.tensor([[0], [columns // 2], [columns - 1]])]
        assert_right(plan_for(problem_of(a, b, sides, text), algo)(a, b, *sides), a, b, sides, text)


@pytest.mark.parametrize("name", ["loss", "softmax"])
@pytest.mark.parametrize("value", [-math.inf, math.inf, math.nan])
@pytest.mark.parametrize("where", [slice(1), slice(900), slice(None)], ids=str)
def test_logits_that_are_not_finite(where, value, name):
    a, b, sides, text = call_of(name, F32, 40, 1001, 8)
    sides[0][where] = value
    wanted = evaluate_product(bind(parse(text), a, b, sides), a, b, sides)
    torch.testing.assert_close(launch.gemm(a, b, sides, text), wanted, equal_nan=True)


@pytest.mark.parametrize("name", ["loss", "smoothed"])
def test_forward_gradients(name):
    a, b, sides, text = call_of(name, BF16, 600, 1001, 16)
    assert_forward_gradients(a, b, sides, text)
