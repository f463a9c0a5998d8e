import json
import pickle
import sys
from xml.etree import ElementTree

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.fx.experimental.proxy_tensor import make_fx

import fusepass
import fusepass.report.drawing
from fusepass.report.table import printable
from tests.helpers import ALWAYS, export, mlp

pytest.importorskip("pygraphviz")

SVG = "{http://www.w3.org/2000/svg}"


def texts(drawing):
    return [each.text for each in ElementTree.fromstring(drawing).iter(f"{SVG}text")]


def boxes(drawing, kind):
    """The words in each box of this kind, before and then after."""
    groups = ElementTree.fromstring(drawing).iterfind(f".//{SVG}g[@class='node {kind}']")
    return [" ".join(text.text for text in group.iter(f"{SVG}text")) for group in groups]


def tooltips(drawing):
    links = ElementTree.fromstring(drawing).iter(f"{SVG}a")
    return [link.get("{http://www.w3.org/1999/xlink}title").replace("\xa0", " ") for link in links]


def arrows(drawing):
    return len(ElementTree.fromstring(drawing).findall(f".//{SVG}g[@class='edge']"))


def layers(count):
    return nn.Sequential(*(nn.Sequential(mlp(), nn.LayerNorm(16)) for _ in range(count)))


def test_regions_are_marked_and_refusals_labelled():
    drawing = fusepass.explain(export(mlp(), torch.randn(4, 16))).draw()
    assert {"forward, before", "forward, after: 1 of 2 fused"} <= set(texts(drawing))
    assert boxes(drawing, "product") == ["linear 0 4x16 @ 16x32"]
    assert boxes(drawing, "epilogue") == ["gelu"]
    assert boxes(drawing, "fused") == ["matmul+bias+gelu 0 4x16 @ 16x32"]
    assert ["no activation or arithmetic follows" in each for each in boxes(drawing, "refused")] == [True] * 2
    assert arrows(drawing) == 2 + 1


def test_views_casts_and_parameters_are_left_out():
    def model(x, w):
        return (x.half().flatten(0, 1) @ w.t().half()).relu().view(2, 2, 8).softmax(0)

    drawing = fusepass.explain(export(model, torch.randn(2, 2, 8), torch.randn(8, 8))).draw()
    assert boxes(drawing, "other") == ["softmax", "softmax"]
    assert arrows(drawing) == 2 + 1


def test_repeated_layers_fold():
    x = torch.randn(4, 16)
    few, many = (fusepass.explain(export(layers(count), x)).draw() for count in (3, 24))
    assert texts(many).count("24 times: 0 to 23") == 2
    assert "forward, after: 24 of 48 fused" in texts(many)
    assert (len(texts(many)), arrows(many)) == (len(texts(few)), arrows(few))


def test_a_layer_that_differs_is_not_folded_away():
    model = layers(7)
    model[3][0][1] = nn.ReLU()
    model[6].append(nn.Softmax(-1))
    drawing = fusepass.explain(export(model, torch.randn(4, 16))).draw()
    assert "matmul+bias+relu 3.0.0 4x16 @ 16x32" in boxes(drawing, "fused")
    assert boxes(drawing, "other").count("layer_norm, softmax") == 2
    assert sum(text.startswith("3 times") for text in texts(drawing)) == 4


def test_layers_fold_without_module_names():
    model = layers(5)
    assert "5 times" in texts(fusepass.explain(make_fx(model)(torch.randn(4, 16))).draw())


def test_the_backward_graph_is_drawn():
    drawing = fusepass.explain(mlp(), torch.randn(4, 16), backward=True).draw()
    assert "backward, before" in texts(drawing)
    labels = [each.split()[0] for each in boxes(drawing, "fused")]
    assert labels == ["matmul+bias+gelu", "matmul+gelu_grad+bias_grad"]


def test_a_subgraph_is_drawn():
    def model(x):
        with torch.autocast("cpu"):
            return (x @ x).relu()

    drawing = fusepass.explain(export(model, torch.randn(8, 8))).draw()
    assert [each.split()[0] for each in boxes(drawing, "fused")] == ["matmul+relu"]


def test_a_fused_program_is_drawn_as_fused_on_both_sides():
    drawing = fusepass.explain(fusepass.fuse(export(mlp(), torch.randn(4, 16)))).draw()
    assert [each.split()[0] for each in boxes(drawing, "fused")] == ["matmul+bias+gelu"] * 2


@pytest.mark.parametrize(("model", "expected"), [(torch.sin, ["sin", "sin"]), (torch.t, [])])
def test_a_graph_without_products(model, expected):
    assert boxes(fusepass.explain(export(model, torch.randn(4, 4))).draw(), "other") == expected


@pytest.mark.parametrize(
    "name",
    [
        '<script>"&\\N{层}\x07',
        "<<b>a</b>>",
        "&amp;&#60;&alpha;",
        "\\G\\n\\l\\\\E\\",
        'a\\"]]>-->',
        "\0\n\ud800\uffff",
    ],
    ids=ascii,
)
def test_a_users_text_stays_text(name, tmp_path):
    program = export(mlp(), torch.randn(4, 16))
    for node in program.graph.nodes:
        node.meta["nn_module_stack"] = {"key": (name, "Linear")}
        node.meta["stack_trace"] = 'File "model.py", line 1, in forward\n    y = "</svg><img src=x>"'
    drawing = fusepass.explain(program).draw(tmp_path / "graph.html")
    assert printable(name) in texts(drawing)
    assert any(tooltip.startswith(f"{printable(name)}\nmodel.py:1") for tooltip in tooltips(drawing))
    page = (tmp_path / "graph.html").read_text(encoding="utf-8")
    assert "<script" not in page and "<img" not in page and "&lt;img" in page


def test_files_and_notebooks_get_the_same_picture(tmp_path):
    report = fusepass.explain(export(mlp(), torch.randn(4, 16)))
    drawing = report.draw(str(tmp_path / "graph.svg"))
    report.draw(tmp_path / "graph.html")
    assert (tmp_path / "graph.svg").read_text(encoding="utf-8") == drawing._repr_svg_()
    page = (tmp_path / "graph.html").read_text(encoding="utf-8")
    assert drawing in page and "<table>" in page and "href" not in page and "src=" not in page
    with pytest.raises(ValueError, match=r"ends in \.html or \.svg"):
        report.draw(tmp_path / "graph.png")


def test_a_report_stays_plain_data():
    program = export(mlp(), torch.randn(4, 16))
    before = [(node.name, set(node.meta)) for node in program.graph.nodes]
    report = fusepass.explain(program)
    assert json.loads(json.dumps(report)) == report
    assert pickle.loads(pickle.dumps(report)).draw() == report.draw()
    assert [(node.name, set(node.meta)) for node in program.graph.nodes] == before


def test_a_report_without_graphs_says_which_can_be_drawn():
    with pytest.raises(ValueError, match=r"draw that of explain\(\) or backend_report\(\)"):
        fusepass.Report().draw()


def test_the_backends_report_is_drawn_alike_from_the_cache(device):
    class Gated(nn.ModuleList):
        def forward(self, x):
            return self[2](nn.functional.silu(self[0](x)) * self[1](x))

    model, drawings = Gated(nn.Linear(16, 16, bias=False, device=device) for _ in range(3)), []
    for _ in range(2):
        torch.compiler.reset()
        counters["inductor"]["fxgraph_cache_hit"] = 0
        torch.compile(model, backend="fusepass", options=ALWAYS)(
            torch.randn(4, 16, device=device)
        ).sum().backward()
        drawings.append(fusepass.backend_report().draw())
    assert counters["inductor"]["fxgraph_cache_hit"] == 2 and drawings[0] == drawings[1]
    assert boxes(drawings[1], "product")[:2] == ["mm 0 4x16 @ 16x16", "mm 1 4x16 @ 16x16"]
    assert "mul" in boxes(drawings[1], "epilogue")[0]
    assert [each.split()[0] for each in boxes(drawings[1], "fused")] == [
        "matmul+silu+gate",
        "matmul+mul+silu_grad",
    ]


def test_a_missing_layout_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    monkeypatch.delitem(sys.modules, "fusepass.report.drawing.svg", raising=False)
    monkeypatch.delattr(fusepass.report.drawing, "svg", raising=False)
    with pytest.raises(ModuleNotFoundError, match="pip install 'pygraphviz>=2'"):
        fusepass.explain(export(mlp(), torch.randn(4, 16))).draw()
