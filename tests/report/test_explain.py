import inspect
import json

import pytest
import torch

import fusepass
from tests.helpers import export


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
    assert json.loads(json.dumps(report))[0] == {
        "graph": "forward",
        "module": "layers.0",
        "source": f"{__file__}:{LINE}",
        "code": "hidden = self.layers[0](x * scale).relu()",
        "shapes": [[4, 8], [8, 16]],
        "dtype": "float16",
        "fused": "matmul+bias+relu",
        "reason": None,
    }
    assert f"test_explain.py:{LINE + 1}" in str(report)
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
    assert report == fusepass.explain(program)
    assert isinstance(report[0]["shapes"][0][0], str)


def test_an_opaque_transformer_layer_says_so():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    assert "set_fastpath_enabled(False)" in fusepass.explain(layer, torch.randn(2, 4, 16))[0]["reason"]
