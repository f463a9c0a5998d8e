"""Which reason stays when several patterns look at one product."""

import torch
import torch.nn.functional as F

import fusepass
from fusepass.engine.pattern import Pattern, Refusal
from fusepass.engine.run import WHY_NOT_MORE, run_patterns
from fusepass.patterns.aten.products import products_of
from tests.helpers import export, randn

FIRST = Pattern("first", lambda node, context: Refusal("the first cause"), roots=products_of)


def run(**options):
    graph = export(lambda x, w: (x @ w).relu(), *randn((4, 8), (8, 8))).graph
    (outcome,) = run_patterns(graph, [FIRST, *fusepass.DEFAULT_PATTERNS], **options).values()
    return graph, outcome


def test_a_later_match_that_is_too_slow_does_not_replace_the_reason(in_aten):
    assert run(only_faster=True)[1].reason == "the first cause"


def test_a_smaller_fusion_keeps_the_reason_against_the_larger():
    graph, outcome = run()
    assert (outcome.fused, outcome.reason) == ("matmul+relu", None)
    assert graph.output_node().all_input_nodes[0].meta[WHY_NOT_MORE] == "the first cause"


def test_a_head_whose_softmax_inductor_rewrites_keeps_its_reason(in_aten):
    def model(x, w, y):
        return F.log_softmax(x @ w / 0.7, -1).gather(-1, y).sum()

    torch.compile(model, backend="fusepass")(*randn((4, 8), (8, 16)), torch.zeros(4, 1).long()).backward()
    head, *gradients = (row["reason"] for row in fusepass.backend_report())
    assert "no kernels for this CPU" in head
    assert ["no activation or arithmetic follows" in each for each in gradients] == [True, True]
