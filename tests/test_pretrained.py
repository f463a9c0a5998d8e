"""Pretrained models, unedited. The weights are downloaded from Hugging Face."""

import pytest
import torch

import fusepass
from fusepass.testing import assert_node_counts, verify
from tests.helpers import ALWAYS

pytestmark = pytest.mark.slow


@pytest.fixture
def distilbert(device, monkeypatch):
    from transformers import AutoModel, AutoTokenizer

    # At this size the interpreter takes minutes, so a CPU runs the epilogues in ATen.
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    name = "distilbert/distilbert-base-uncased"
    texts = ["Two kernels become one.", "The backward pass fuses as well, and it agrees with eager."]
    tokens = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt").to(device)
    inputs = {key: tokens[key] for key in ("input_ids", "attention_mask")}
    return AutoModel.from_pretrained(name).to(device).eval(), inputs


def test_distilbert_through_fuse(distilbert):
    model, inputs = distilbert
    result = verify(torch.export.export(model, (), inputs), backward=True)
    assert_node_counts(result.forward, {"matmul+bias+gelu": 6, "gelu": 0})
    assert len(result.errors) == 1 + len(list(model.parameters()))


def test_distilbert_through_the_backend(distilbert):
    model, inputs = distilbert

    def step(run):
        out = run(**inputs).last_hidden_state
        upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
        return out, torch.autograd.grad(out, list(model.parameters()), upstream)

    compiled = torch.compile(model, backend="fusepass", options=ALWAYS)
    torch.testing.assert_close(step(compiled), step(model), atol=1e-3, rtol=1e-3)
    labels = [row["fused"] for row in fusepass.backend_report()]
    assert labels.count("matmul+bias+gelu") == labels.count("matmul+gelu_grad+bias_grad") == 6
