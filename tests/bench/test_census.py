"""A few models of the census. `python -m bench.census` runs them all."""

import pytest

from bench.census import count
from bench.census_models import MODELS


@pytest.mark.parametrize(
    ("name", "route", "precision"),
    [
        ("BERT", "export", "autocast"),
        ("GPT-2", "backend", "autocast"),
        ("T5 v1.1", "export", "fp32"),
        ("Llama", "backend", "fp32"),
        ("Phi-3", "backend", "autocast"),
    ],
)
def test_every_mlp_activation_fuses_and_agrees(name, route, precision, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    model = MODELS[name]
    assert count(model, route, precision) == (model.mlps, model.mlps, [])


@pytest.mark.parametrize(
    ("name", "route"), [("BERT in dynamic int8", "backend"), ("Llama with LoRA on int8", "export")]
)
def test_so_does_each_of_a_quantised_model(name, route, in_aten):
    pytest.importorskip("torchao")
    model = MODELS[name]
    assert count(model, route, "fp32") == (model.mlps, model.mlps * model.trains, [])
