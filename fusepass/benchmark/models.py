"""The models that are timed. They need transformers. At a tiny size nothing is downloaded."""

from typing import Any

import torch
from torch import Tensor, nn

from fusepass.benchmark.workloads import Tensors, Workload

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
VIT = "google/vit-base-patch16-224"


class HiddenStates(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).last_hidden_state


class Logits(HiddenStates):
    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).logits


class NextTokenLoss(HiddenStates):
    def forward(self, tokens: Tensor) -> Tensor:
        # It is as exact as the 16-bit logits, not as its own fp32, and the check goes by a result's dtype.
        return self.model(tokens, labels=tokens).loss.to(self.model.lm_head.weight.dtype)


def smollm2(tokens: int, tiny: bool, wrapper: type[HiddenStates] = Logits) -> Workload:
    from transformers import LlamaForCausalLM

    model = _load(LlamaForCausalLM, SMOLLM2, tiny, vocab_size=101)
    model.config.use_cache = False
    shape = (1, min(tokens, 8) if tiny else tokens)
    return Workload(wrapper(model), lambda: (torch.randint(model.config.vocab_size, shape),))


def smollm2_loss(tokens: int, tiny: bool) -> Workload:
    return smollm2(tokens, tiny, NextTokenLoss)


def smollm2_lora(tokens: int, tiny: bool) -> Workload:
    workload = smollm2_loss(tokens, tiny)
    with_adapters(workload.module.get_submodule("model"))
    return workload


def minilm(batch: int, length: int, tiny: bool) -> Workload:
    from transformers import BertModel

    model, shape = _load(BertModel, MINILM, tiny, vocab_size=101), (2, 8) if tiny else (batch, length)
    model.pooler = None  # an embedding is the mean of the hidden states
    return Workload(HiddenStates(model), lambda: (torch.randint(model.config.vocab_size, shape),))


def vit_classifier(batch: int, tiny: bool) -> Workload:
    from transformers import ViTForImageClassification

    model = _load(ViTForImageClassification, VIT, tiny, image_size=32)
    return _on_images(model, batch, model.config.image_size)


def convnext(batch: int, tiny: bool) -> Workload:
    """ConvNeXt-T is the config's default. Its weights are random."""
    from transformers import ConvNextConfig, ConvNextForImageClassification

    small: dict[str, Any] = {"num_stages": 1, "hidden_sizes": [16], "depths": [1]} if tiny else {}
    # At the initial scale of 1e-6, a wrong MLP would not show in the output.
    config = ConvNextConfig(num_labels=1000, layer_scale_init_value=0.5, **small)
    return _on_images(ConvNextForImageClassification(config), batch, 16 if tiny else 224)


def _on_images(model: nn.Module, batch: int, side: int) -> Workload:
    return Workload(Logits(model), lambda: (torch.randn(batch, 3, side, side),))


def _load(kind: Any, name: str, tiny: bool, **when_tiny: int) -> Any:
    if tiny:
        return kind(kind.config_class(**model_settings(tiny), **when_tiny))
    return kind.from_pretrained(name, **model_settings(tiny))


def with_adapters(model: nn.Module) -> nn.Module:
    """PEFT's LoRA of rank 16 on every layer but a head. Both factors are random, so all gradients show."""
    import peft

    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.inject_adapter_in_model(config, model)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.01)
    return adapted


def lora(rows: int, hidden: int, inner: int, tiny: bool) -> Workload:
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

    if tiny:
        rows, hidden, inner = 16, 32, 64
    mlp = LlamaMLP(LlamaConfig(hidden_size=hidden, intermediate_size=inner))
    return Workload(with_adapters(mlp), lambda: (torch.randn(rows, hidden),), is_layer=True)


def experts(rows: int, hidden: int, inner: int, tiny: bool) -> Workload:
    """32 of them, and 4 for each token."""
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

    if tiny:
        rows, hidden, inner = 16, 32, 64
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_local_experts": 32}
    module = MixtralExperts(MixtralConfig(**sizes, experts_implementation="grouped_mm"))
    for weight in module.parameters():
        nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)

    def draw() -> Tensors:
        scores, chosen = torch.randn(rows, 32).topk(4)
        return torch.randn(rows, hidden), chosen, scores.softmax(-1)

    return Workload(module, draw, is_layer=True)


# Dropout is off in these three models, because the contenders' results could not be compared with it on.
def bert(batch: int, tiny: bool) -> Workload:
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **model_settings(tiny))
    model, shape = BertModel(config, add_pooling_layer=False), (2, 8) if tiny else (batch, 128)
    return Workload(HiddenStates(model), lambda: (torch.randint(config.vocab_size, shape),))


def vit(batch: int, tiny: bool) -> Workload:
    from transformers import ViTConfig, ViTModel

    batch, side = (2, 32) if tiny else (batch, 224)
    model = ViTModel(ViTConfig(image_size=side, **model_settings(tiny)), add_pooling_layer=False)
    return Workload(HiddenStates(model), lambda: (torch.randn(batch, 3, side, side),))


def gpt2(batch: int, tiny: bool) -> Workload:
    from transformers import GPT2Config, GPT2Model

    config = GPT2Config(
        resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False, **model_settings(tiny)
    )
    shape = (2, 8) if tiny else (batch, 512)
    return Workload(HiddenStates(GPT2Model(config)), lambda: (torch.randint(config.vocab_size, shape),))


def model_settings(tiny: bool) -> dict[str, Any]:
    """The configs' defaults are the base models."""
    from transformers import AttentionInterface

    # Under its own name, "sdpa" gets a dense mask while it is compiled or captured and none in plain eager,
    # so contenders would run different attention kernels. Under another name it never gets one.
    AttentionInterface.register("unmasked", AttentionInterface()["sdpa"])
    small = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    return {"attn_implementation": "unmasked"} | (small if tiny else {})
