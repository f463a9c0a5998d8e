"""A report never passes off the compiled graphs as the whole model."""

import inspect

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusepass
import fusepass.testing
from fusepass.testing import Recorder

W = torch.eye(4)
OUTSIDE = "in the compiled graphs; code outside them (1 graph break) is not fused or counted"


@torch.compiler.disable
def uncompiled(x):
    return (x @ W).relu()


def calls_uncompiled(x):
    return (uncompiled(x) @ W).relu()


def branches(x):
    return (x @ W).relu() if x.sum() > 0 else x


def breaks_in_a_loop(x):
    for _ in range(2):
        x = uncompiled(x @ W)
    return x


def checkpointed(x):
    calls = []

    def layer(x):
        calls.append(1)
        return (x @ W).relu()

    return (checkpoint(layer, x, use_reentrant=False) @ W).relu()


def test_rows_that_a_mask_picks_name_the_setting():
    (found,) = fusepass.explain(lambda x: (x @ W)[x[:, 0] > 0].relu(), torch.ones(4, 4)).graph_breaks
    assert "a mask picks rows; pass fullgraph=True" in found["reason"]


def line_of(function, offset):
    return inspect.getsourcelines(function)[1] + offset


@pytest.mark.parametrize(
    ("model", "offset", "reason"),
    [
        (calls_uncompiled, 1, "torch.compiler.disable"),
        (branches, 1, "branches on a tensor's value; use torch.where"),
        (checkpointed, 4, "fusepass.prepare(model), or set"),
    ],
)
def test_a_graph_break_is_named(model, offset, reason):
    report = fusepass.explain(model, torch.ones(4, 4))
    (found,) = report.graph_breaks
    assert found["source"] == f"{__file__}:{line_of(model, offset)}" and reason in found["reason"]
    for text in str(report), report.full():
        assert text.endswith(f"1 of 1 matrix products fused {OUTSIDE}")
        assert f"test_graph_breaks.py:{line_of(model, offset)}: " in text


def test_the_advice_on_checkpoints_works():
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        assert str(fusepass.explain(checkpointed, W)).endswith("2 of 2 matrix products fused")


def test_a_skipped_function_is_named_whoever_compiled_it_before():
    def names_it(report):
        skipped = f"breaks_in_a_loop (test_graph_breaks.py:{line_of(breaks_in_a_loop, 0)})"
        return str(report).endswith(f"no matrix products {OUTSIDE}") and f"not compiled: {skipped}" in str(
            report
        )

    assert names_it(fusepass.explain(breaks_in_a_loop, W))
    assert not fusepass.backend_report().graph_breaks
    torch.compile(breaks_in_a_loop, backend="fusepass")(W)
    assert names_it(fusepass.backend_report())
    assert names_it(fusepass.explain(breaks_in_a_loop, W))
    assert not fusepass.explain(lambda x: x @ W, W).graph_breaks
    assert names_it(fusepass.backend_report())
    torch.compiler.reset()
    assert not fusepass.backend_report().graph_breaks


def test_the_recompile_limit_is_named():
    def model(x, name):
        return x + len(name)

    with torch._dynamo.config.patch(recompile_limit=1):
        compiled = torch.compile(model, backend=Recorder())
        compiled(W, "a"), compiled(W, "bb")
    (found,) = fusepass.backend_report().graph_breaks
    assert "recompile limit" in found["reason"] and found["skipped"][0].startswith("model (")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_checkpointing_in_transformers_is_named_and_prepare_avoids_it():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).train()
    model.gradient_checkpointing_enable()
    tokens = torch.zeros(2, 8).long()
    report = fusepass.explain(model, tokens, labels=tokens, backward=True)
    assert "fusepass.prepare(model)" in report.graph_breaks[0]["reason"]
    assert "forward (modeling_llama.py:" in str(report) and not str(report).endswith("products fused")

    recorder = Recorder()
    fusepass.prepare(model, backend=recorder)(tokens, labels=tokens)
    assert "matmul+silu+gate" in [row["fused"] for row in recorder.report]
    assert "checkpointed" not in str(fusepass.backend_report())


def test_a_failed_count_names_the_graph_break_before_the_activation():
    def model(x, w):
        h = x @ w
        print("between")
        return h.relu()

    recorder = fusepass.testing.Recorder()
    torch.compile(model, backend=recorder)(torch.randn(4, 4), torch.randn(4, 4))
    with pytest.raises(AssertionError, match=r"the graph break at test_graph_breaks.py:\d+ comes before"):
        fusepass.testing.assert_node_counts(recorder, {"matmul+relu": 1})


def test_the_report_says_when_nothing_was_compiled():
    class Embedder(torch.nn.Linear):
        def encode(self, x):
            return self(x)

    model = torch.compile(Embedder(4, 4), backend="fusepass")
    model.encode(torch.randn(4))
    for text in str(fusepass.backend_report()), fusepass.backend_report().full():
        assert "has compiled nothing" in text and "fusepass.prepare(model)" in text
    torch.compile(torch.sin, backend="fusepass")(torch.randn(4))
    assert str(fusepass.backend_report()) == "no matrix products"
