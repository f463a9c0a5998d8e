"""The layers that are timed, and the models for a card, which are built from their configs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusepass.cli.reference_network import ReferenceNetwork, reference_inputs

Tensors = tuple[Tensor, ...]

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Workload(NamedTuple):
    module: nn.Module
    draw: Callable[[], Tensors]  # new random arguments for it
    is_layer: bool = False  # if so, a training step also takes the gradients of the arguments


class Layer(nn.Module):
    """Takes its weights as arguments, so that they can rotate with the inputs and stay out of the cache."""

    def __init__(self, activation: str) -> None:
        super().__init__()
        self.act = getattr(F, activation)


class Linear(Layer):
    def forward(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return self.act(F.linear(x, weight, bias))


class MLP(Layer):
    def forward(self, x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor) -> Tensor:
        return F.linear(self.act(F.linear(x, up, up_bias)), down, down_bias)


class GatedMLP(Layer):
    def forward(self, x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return F.linear(self.act(F.linear(x, gate)) * F.linear(x, up), down)


class Head(nn.Module):
    """A language model's last product and its loss, with the upcast that transformers makes."""

    def __init__(self, reduction: str) -> None:
        super().__init__()
        self.reduction = reduction

    def forward(self, x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        logits = F.linear(x, weight)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return F.cross_entropy(logits, labels, reduction=self.reduction)


class LogSoftmax(nn.Module):
    def forward(self, x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        return F.linear(x, weight).log_softmax(-1)


class HiddenStates(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).last_hidden_state


def layer(kind: str, activation: str, rows: int, hidden: int, inner: int, tiny: bool) -> Workload:
    if tiny:
        rows, hidden, inner = min(rows, 16), 32, 64
    up, down = (inner, hidden), (hidden, inner)
    module, shapes = {
        "linear": (Linear, [up, (inner,)]),
        "mlp": (MLP, [up, (inner,), down, (hidden,)]),
        "gated": (GatedMLP, [up, up, down]),
    }[kind]

    def draw() -> Tensors:
        return torch.randn(rows, hidden), *(torch.randn(shape) / shape[-1] ** 0.5 for shape in shapes)

    return Workload(module(activation), draw, is_layer=True)


def head(kind: str, rows: int, hidden: int, classes: int, tiny: bool) -> Workload:
    if tiny:
        rows, hidden, classes = 16, 32, 101

    def draw() -> Tensors:
        weight = torch.randn(classes, hidden) / hidden**0.5
        return torch.randn(rows, hidden), weight, torch.randint(classes, (rows,))

    module = {"loss": Head("mean"), "row_losses": Head("none"), "log_softmax": LogSoftmax()}[kind]
    return Workload(module, draw, is_layer=True)


def with_adapters(model: nn.Module) -> nn.Module:
    """PEFT's LoRA of rank 16 on every layer but a head. Both factors are random, so all gradients show."""
    import peft

    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.inject_adapter_in_model(config, model)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.01)
    return adapted


def adapted_mlp(rows: int, hidden: int, inner: int, tiny: bool) -> Workload:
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


def reference(tiny: bool, batch: int = 64) -> Workload:
    batch, sequence, hidden = (2, 8, 32) if tiny else (batch, 128, 768)
    device = torch.get_default_device().type
    return Workload(
        ReferenceNetwork(F.gelu, hidden),
        lambda: reference_inputs(batch, sequence, hidden, dtype=torch.float32, device=device),
    )


# Dropout is off in all three models, because the contenders' results could not be compared with it on.
def bert(tiny: bool, batch: int = 64) -> Workload:
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **model_settings(tiny))
    model, shape = BertModel(config, add_pooling_layer=False), (2, 8) if tiny else (batch, 128)
    return Workload(HiddenStates(model), lambda: (torch.randint(config.vocab_size, shape),))


def vit(tiny: bool) -> Workload:
    from transformers import ViTConfig, ViTModel

    batch, side = (2, 32) if tiny else (64, 224)
    model = ViTModel(ViTConfig(image_size=side, **model_settings(tiny)), add_pooling_layer=False)
    return Workload(HiddenStates(model), lambda: (torch.randn(batch, 3, side, side),))


def gpt2(tiny: bool) -> Workload:
    from transformers import GPT2Config, GPT2Model

    config = GPT2Config(
        resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False, **model_settings(tiny)
    )
    shape = (2, 8) if tiny else (16, 512)
    return Workload(HiddenStates(GPT2Model(config)), lambda: (torch.randint(config.vocab_size, shape),))


def model_settings(tiny: bool) -> dict[str, Any]:
    """The configs' defaults are the base models."""
    from transformers import AttentionInterface

    # Under its own name, "sdpa" gets a dense mask while it is compiled or captured and none in plain eager,
    # so contenders would run different attention kernels. Under another name it never gets one.
    AttentionInterface.register("unmasked", AttentionInterface()["sdpa"])
    small = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    return {"attn_implementation": "unmasked"} | (small if tiny else {})
