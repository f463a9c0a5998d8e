"""The models that are timed on a CPU. At a tiny size they have random weights, and nothing is downloaded."""

from typing import Any

import torch
from torch import Tensor, nn

from bench.workloads import HiddenStates, Workload, model_settings, with_adapters

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
VIT = "google/vit-base-patch16-224"


class Logits(HiddenStates):
    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).logits


class NextTokenLoss(HiddenStates):
    def forward(self, tokens: Tensor) -> Tensor:
        # It is as exact as the 16-bit logits, not as its own fp32, and the check goes by a result's dtype.
        return self.model(tokens, labels=tokens).loss.to(self.model.lm_head.weight.dtype)


def smollm2(tokens: int, loss: bool, tiny: bool) -> Workload:
    from transformers import LlamaForCausalLM

    model = _load(LlamaForCausalLM, SMOLLM2, tiny, vocab_size=101)
    model.config.use_cache = False
    shape = (1, min(tokens, 8) if tiny else tokens)
    wrapped = NextTokenLoss(model) if loss else Logits(model)
    return Workload(wrapped, lambda: (torch.randint(model.config.vocab_size, shape),))


def adapted_smollm2(tokens: int, tiny: bool) -> Workload:
    workload = smollm2(tokens, True, tiny)
    with_adapters(workload.module.get_submodule("model"))
    return workload


def minilm(tiny: bool) -> Workload:
    from transformers import BertModel

    model, shape = _load(BertModel, MINILM, tiny, vocab_size=101), (2, 8) if tiny else (8, 128)
    model.pooler = None  # an embedding is the mean of the hidden states
    return Workload(HiddenStates(model), lambda: (torch.randint(model.config.vocab_size, shape),))


def vit(tiny: bool) -> Workload:
    from transformers import ViTForImageClassification

    model = _load(ViTForImageClassification, VIT, tiny, image_size=32)
    return _on_images(model, 2, model.config.image_size)


def convnext(tiny: bool) -> Workload:
    """ConvNeXt-T is the config's default. Its weights are random."""
    from transformers import ConvNextConfig, ConvNextForImageClassification

    small = {"num_stages": 1, "hidden_sizes": [16], "depths": [1]} if tiny else {}
    # At the initial scale of 1e-6, a wrong MLP would not show in the output.
    config = ConvNextConfig(num_labels=1000, layer_scale_init_value=0.5, **small)
    return _on_images(ConvNextForImageClassification(config), 4, 16 if tiny else 224)


def _on_images(model: nn.Module, batch: int, side: int) -> Workload:
    return Workload(Logits(model), lambda: (torch.randn(batch, 3, side, side),))


def _load(kind: Any, name: str, tiny: bool, **when_tiny: int) -> Any:
    if tiny:
        return kind(kind.config_class(**model_settings(tiny), **when_tiny))
    return kind.from_pretrained(name, **model_settings(tiny))
