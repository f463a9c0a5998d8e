"""Rounding may send a value near a tie to either integer. That is no fault, and it must hide none."""

import pytest
import torch
import torch.nn.functional as F

from fusepass.benchmark.models import quantised
from fusepass.testing import verify
from fusepass.testing.runs import Runner
from fusepass.testing.sampling import judge_stored
from tests.helpers import export, mlp
from tests.testing.test_checker import plant, with_block  # noqa: F401


def layer(x, w):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return F.gelu(torch._int_mm((x / scale).round().to(torch.int8), w) * scale / 256)


def arguments():
    return torch.randn(64, 32), torch.randint(-128, 128, (32, 32), dtype=torch.int8)


@pytest.mark.parametrize("tie", [2.5, 3.5])
def test_another_machine_may_break_a_tie_the_other_way(tie, in_aten):
    x, w = arguments()
    x[0, :2] = torch.tensor([127, tie])

    def problem(change):
        stored = layer(with_block(x, 0, 1, tie + change), w)
        return judge_stored(Runner(layer, (x, w), {}, False), {"output": stored})["output"]["problem"]

    assert [problem(1e-6), problem(-1e-6)] == [None, None] and problem(100)


def test_a_kernel_that_is_off_by_less_than_a_flip_is_found(plant, in_cpp):  # noqa: F811
    args = arguments()
    program = export(lambda x, w: layer(layer(x, w), w), *args)
    assert len(verify(program).nodes) == 2
    plant(lambda kernel, *inputs: tuple(y * 1.0001 for y in kernel(*inputs)))
    with pytest.raises(AssertionError, match="node 0"):
        verify(program)


@pytest.mark.parametrize("exports", [False, True])
@pytest.mark.parametrize("weights_only", [False, True])
def test_torchao_models_are_verified_and_left_as_they_were(weights_only, exports, in_aten):
    pytest.importorskip("torchao")
    model, x = quantised(mlp(), weights_only), torch.randn(20, 16)
    before = model(x)
    result = verify(export(model, x) if exports else model, (x,), backward=True)
    assert "int8" in result.nodes[0]["label"] and torch.equal(model(x), before)
