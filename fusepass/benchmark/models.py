"""The models that are timed. They need transformers. At a tiny size nothing is downloaded."""

import copy
import re
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

from fusepass.benchmark.workloads import Tensors, Workload

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
VIT = "google/vit-base-patch16-224"
BERT = "google-bert/bert-base-uncased"
WHISPER = "openai/whisper-base"
_TINY = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}


class HiddenStates(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(*inputs).last_hidden_state


class Logits(HiddenStates):
    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(*inputs).logits


class Embeddings(HiddenStates):
    def forward(self, *inputs: Tensor) -> Tensor:
        return nn.functional.normalize((super().forward(*inputs) * inputs[1][..., None]).sum(1))


class NextTokenLoss(HiddenStates):
    def forward(self, *inputs: Tensor) -> Tensor:
        tokens, mask = inputs
        loss = self.model(tokens, mask, labels=tokens.masked_fill(mask == 0, -100)).loss
        # It is as exact as the 16-bit logits, not as its own fp32, and the check goes by a result's dtype.
        return loss.to(self.model.lm_head.weight.dtype)


class DecodingStep(HiddenStates):
    """The token after a prompt, with a static cache that is half full. Every call writes the same slot.

    The cache's tensors are buffers, so that they follow the model's dtype and go into a package.
    """

    def __init__(self, model: Any, prompt: Tensor) -> None:
        super().__init__(model)
        self.slots, self.layers = 2 * prompt.shape[1], nn.ModuleList()
        with torch.no_grad():
            model(prompt, cache=(cache := self._empty_cache()), use_cache=True)
        for layer in cache.layers:
            self.layers.append(held := nn.Module())
            held.keys, held.values = nn.Buffer(layer.keys.clone()), nn.Buffer(layer.values.clone())

    def _empty_cache(self) -> Any:
        from transformers import StaticCache

        return StaticCache(self.model.config, self.slots)

    def forward(self, *inputs: Tensor) -> Tensor:
        (token, mask, position), cache = inputs, self._empty_cache()
        for layer, held in zip(cache.layers, self.layers, strict=True):
            layer.keys, layer.values, layer.is_initialized = held.keys, held.values, True
            layer.cumulative_length, layer.device = position.reshape(()).clone(), token.device
        return self.model(token, mask, position, cache=cache, use_cache=True).logits


def _on_text(module: HiddenStates, batch: int, length: int, tiny: bool) -> Workload:
    """As a tokenizer pads them: the first text is the longest, and the others are at least half as long."""
    if tiny:
        batch, length = min(batch, 2), 8

    def draw() -> Tensors:
        mask = (torch.arange(length) < torch.linspace(length, length // 2, batch)[:, None]).long()
        return torch.randint(module.model.config.vocab_size, mask.shape) * mask, mask

    return Workload(module, draw)


def _smollm2(tiny: bool, **settings: int) -> Any:
    from transformers import LlamaForCausalLM

    model = _load(LlamaForCausalLM, SMOLLM2, tiny, **settings)
    model.config.use_cache = False
    return model


def smollm2(tokens: int, tiny: bool) -> Workload:
    return _on_text(Logits(_smollm2(tiny)), 1, tokens, tiny)


def smollm2_decoding(prompt: int, tiny: bool) -> Workload:
    model, prompt = _smollm2(tiny), 8 if tiny else prompt
    words = model.config.vocab_size

    def draw() -> Tensors:
        mask = (torch.arange(2 * prompt) <= prompt).long()
        return torch.randint(words, (1, 1)), mask[None], torch.tensor([[prompt]])

    return Workload(DecodingStep(model, torch.randint(words, (1, prompt))), draw)


def smollm2_loss(tokens: int, tiny: bool) -> Workload:
    return _on_text(NextTokenLoss(_smollm2(tiny)), 1, tokens, tiny)


def smollm2_4_layers(batch: int, length: int, tiny: bool) -> Workload:
    return _on_text(NextTokenLoss(_smollm2(tiny, num_hidden_layers=4)), batch, length, tiny)


def smollm2_lora(tokens: int, tiny: bool) -> Workload:
    workload = smollm2_loss(tokens, tiny)
    with_adapters(workload.module.get_submodule("model"))
    return workload


def _encoder(name: str, batch: int, length: int, tiny: bool) -> Workload:
    from transformers import BertModel

    model = _load(BertModel, name, tiny)
    model.pooler = None  # an embedding is the mean of the hidden states
    return _on_text(HiddenStates(model), batch, length, tiny)


def minilm(batch: int, length: int, tiny: bool) -> Workload:
    return _encoder(MINILM, batch, length, tiny)


def minilm_sentences(count: int, tiny: bool) -> Workload:
    """The quality of embeddings needs real text, and Python's language reference is always at hand."""
    from transformers import AutoTokenizer

    module, draw, _ = minilm(count, 32, tiny)
    if tiny:
        return Workload(Embeddings(module.model), draw)
    text = " ".join(" ".join(topics.values()).split())
    found = list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z ,]{30,150}\.", text)))[:count]
    batch = AutoTokenizer.from_pretrained(MINILM)(found, padding=True, return_tensors="pt")
    return Workload(Embeddings(module.model), lambda: (batch.input_ids, batch.attention_mask))


def bert_base(batch: int, length: int, tiny: bool) -> Workload:
    return _encoder(BERT, batch, length, tiny)


def minilm_classifier(batch: int, length: int, tiny: bool) -> Workload:
    from transformers import BertForSequenceClassification

    return _on_text(
        Logits(_load(BertForSequenceClassification, MINILM, tiny, num_labels=20)), batch, length, tiny
    )


def whisper_encoder(batch: int, tiny: bool) -> Workload:
    """Each input is thirty seconds of sound."""
    from transformers import WhisperConfig, WhisperModel

    small: dict[str, Any] = {
        "d_model": 24,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "max_source_positions": 8,
    }
    model = WhisperModel(WhisperConfig(**small)) if tiny else WhisperModel.from_pretrained(WHISPER)
    shape = batch, model.config.num_mel_bins, 2 * model.config.max_source_positions
    return Workload(HiddenStates(model.encoder), lambda: (torch.randn(shape),))


def vit_classifier(batch: int, tiny: bool) -> Workload:
    from transformers import ViTForImageClassification

    model = _load(ViTForImageClassification, VIT, tiny)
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


def _load(kind: Any, name: str, tiny: bool, **settings: int) -> Any:
    """With transformers' default attention."""
    if tiny:
        return kind(kind.config_class(**settings | _TINY, vocab_size=101, image_size=32))
    return kind.from_pretrained(name, dtype=torch.float32, **settings)


def with_adapters(model: nn.Module) -> nn.Module:
    """PEFT's LoRA of rank 16 on every layer but a head. Both factors are random, so all gradients show."""
    import peft

    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.inject_adapter_in_model(config, model)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.01)
    return adapted


def quantised(module: nn.Module, weights_only: bool) -> nn.Module:
    """A copy in torchao's int8. It shares the other parameters, so one step can train either module."""
    from torchao import quantization

    kind = "Int8WeightOnlyConfig" if weights_only else "Int8DynamicActivationInt8WeightConfig"
    # Its settings for Inductor are for GPUs, and would stay for the later cases of this process.
    config = getattr(quantization, kind)(set_inductor_config=False)
    module = copy.deepcopy(module, {id(parameter): parameter for parameter in module.parameters()})
    # As in QLoRA, a model with adapters keeps those and its head in floats.
    kept = (".lora_", "lm_head") if any(".lora_" in name for name, _ in module.named_modules()) else ()
    quantization.quantize_(
        module, config, lambda x, name: isinstance(x, nn.Linear) and not any(each in name for each in kept)
    )
    return module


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


# These three are for GPUs. They have random weights, no masks and no dropout.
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
    return {"attn_implementation": "unmasked"} | (_TINY if tiny else {})
