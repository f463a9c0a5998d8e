import inspect
import json

import pytest
import torch
import torch.nn.functional as F

import fusepass
from tests.helpers import export, randn


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([torch.nn.Linear(8, 16), torch.nn.Linear(16, 8)])

    def forward(self, x, scale=1.0):
        hidden = self.layers[0](x * scale).relu()
        return self.layers[1](hidden)


LINE = inspect.getsourcelines(Block.forward)[1] + 1


@pytest.mark.parametrize("exported", [False, True])
def test_a_row_says_where_and_what(exported):
    model, x = Block().half(), torch.randn(4, 8).half()
    report = fusepass.explain(export(model, x)) if exported else fusepass.explain(model, x, scale=2.0)
    assert (
        json.loads(json.dumps(report))[0].items()
        >= {
            "graph": "forward",
            "module": "layers.0",
            "source": f"{__file__}:{LINE}",
            "code": "hidden = self.layers[0](x * scale).relu()",
            "shapes": [[4, 8], [8, 16]],
            "dtype": "float16",
            "fused": "matmul+bias+relu",
            "reason": None,
        }.items()
    )
    assert f"test_explain.py:{LINE}" in str(report) and f"test_explain.py:{LINE + 1}" in report.full()
    assert str(report).endswith("1 of 2 matrix products fused")


@pytest.mark.parametrize("exported", [False, True])
def test_backward_rows(exported):
    model, x = Block(), torch.randn(4, 8)
    report = (
        fusepass.explain(export(model, x), backward=True)
        if exported
        else fusepass.explain(model, x, backward=True)
    )
    assert [row["fused"] for row in report if row["graph"] == "backward" and row["fused"]] == [
        "matmul+relu_grad+bias_grad"
    ]
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_fused_program_explains_itself():
    program = export(Block(), torch.randn(4, 8), dynamic_shapes=({0: torch.export.Dim("rows")},))
    report = fusepass.explain(fusepass.fuse(program))
    assert report.full() == fusepass.explain(program).full()
    assert isinstance(report[0]["shapes"][0][0], str)


def test_an_opaque_transformer_layer_says_so():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    assert "set_fastpath_enabled(False)" in fusepass.explain(layer, torch.randn(2, 4, 16))[0]["reason"]


@pytest.mark.parametrize("exported", [False, True])
def test_what_fuses_depends_on_the_graph_and_what_is_taken_on_the_device(exported, as_machine):
    def explained():
        model, x = Block(), torch.randn(4, 8)
        return fusepass.explain(export(model, x)) if exported else fusepass.explain(model, x)

    if not torch.cuda.is_available():  # Triton's interpreter takes everything
        assert [row["taken"] for row in explained()] == [True, None]
    as_machine(None)
    report = explained()
    assert [(row["fused"], row["taken"]) for row in report] == [("matmul+bias+relu", False), (None, None)]
    assert "no kernels for this CPU" in report[0]["why_not_taken"]
    for text in str(report), report.full():
        assert "the backend would not take it here: " in text
    assert "would fuse 0 of the 1 that can fuse" in str(report)


def test_a_head_that_the_backend_would_leave_says_so(in_aten):
    def model(x, w, y):
        return F.cross_entropy(x @ w, y)

    head = fusepass.explain(model, *randn((4, 8), (8, 16)), torch.zeros(4).long(), backward=True)[0]
    assert "cross_entropy" in head["fused"]
    assert head["taken"] is False and "no kernels for this CPU" in head["why_not_taken"]


def test_a_program_on_the_meta_device():
    with torch.device("meta"):
        row = fusepass.explain(export(Block(), torch.randn(4, 8)))[0]
    assert (row["fused"], row["taken"]) == ("matmul+bias+relu", False)
