"""The pass is linear in the size of a wide graph. Its work is counted in calls, which no load can change."""

import cProfile

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import fusepass
from bench import pass_time
from fusepass.engine import many_inputs
from fusepass.testing import assert_node_counts
from tests.helpers import FUSED, check, export, randn, reasons

GRAPHS = {
    "summed": lambda x, ws: sum(F.gelu(x @ w) for w in ws),
    "weighted": lambda x, ws: sum(F.gelu(x @ w) * x[:, :1] for w in ws),
    "gated": lambda x, ws: sum(F.silu(x @ w) * (x @ w.t()) for w in ws),
    "readers": lambda x, ws: (lambda t: [F.gelu(t @ w) + t for w in ws])(2 * x),
}


def calls_to_fuse(graph, branches):
    x, *ws = randn((2, 4), *[(4, 4)] * branches, grad=False)
    traced = make_fx(graph, pre_dispatch=True)(x, ws)
    with cProfile.Profile() as profile:
        fused = fusepass.fuse(traced)
    assert_node_counts(fused, {"aten.matmul": 0})
    torch.testing.assert_close(fused(x, ws), graph(x, ws), atol=1e-4, rtol=1e-4)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("graph", GRAPHS.values(), ids=GRAPHS)
def test_three_times_the_branches_take_three_times_the_work(graph):
    _, few, many = (calls_to_fuse(graph, branches) for branches in (2, 10, 30))
    assert many <= 3.4 * few


def test_every_branch_of_the_benchmark_fuses(capsys):
    pass_time.main(["--graphs", "summed", "readers", "--layers", "6", "--rounds", "1"])
    assert capsys.readouterr().out.count("6 of 6") == 2


@pytest.mark.parametrize(
    "join", [list, torch.stack, lambda ys: torch.cat(ys, -1)], ids=["list", "stack", "cat"]
)
def test_a_node_with_many_inputs_keeps_them_in_order(join, monkeypatch):
    def model(x, *ws):
        return join([x, *(F.gelu(x @ w) for w in ws), x.sin()])

    monkeypatch.setattr(many_inputs, "_WIDE", 4)
    monkeypatch.setattr(many_inputs, "_GROUP", 3)
    result = check("export", model, randn((2, 4), *[(4, 4)] * 5), {FUSED: 5, "gelu": 0})
    result.forward[0].graph.lint()
    assert len(result.forward[0].graph.find_nodes(op="output")) == 1


def test_a_sum_of_more_tiles_than_an_epilogue_reads():
    def model(x, w, *tiles):
        return sum(tiles, x @ w)

    assert_node_counts(fusepass.fuse(export(model, *randn(*[(4, 4)] * 6))), {FUSED: 1, "aten.add": 0})
    (reason,) = reasons(model, *randn(*[(4, 4)] * 7))
    assert "read more tensors than one kernel can" in reason
