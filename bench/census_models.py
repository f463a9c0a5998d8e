"""Small versions of real models, built by their own libraries and left as those build them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusepass.benchmark.models import quantised, with_adapters

LAYERS, HIDDEN, INNER, HEADS, WORDS = 2, 32, 64, 2, 100
ENCODER = {
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
}
TEXT = ENCODER | {"vocab_size": WORDS}
DECODER = TEXT | {"num_key_value_heads": HEADS, "use_cache": False}
VISION = ENCODER | {"image_size": 16, "patch_size": 8}
SPECIAL_TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


class Model(NamedTuple):
    build: Callable[[], tuple[nn.Module, dict[str, Tensor]]]
    activation: str
    mlps: int  # how many times its MLPs apply that activation
    trains: bool = True  # no gradient passes through rows that are rounded to int8


def _tokens() -> Tensor:
    return torch.randint(3, WORDS, (2, 6))


def _images(size: int = 16) -> Tensor:
    return torch.randn(2, 3, size, size)


def _transformers(name: str, config: dict[str, Any], **inputs: Callable[[], Tensor]) -> Any:
    def build() -> tuple[nn.Module, dict[str, Tensor]]:
        import transformers

        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **config))
        return model, {key: make() for key, make in (inputs or {"input_ids": _tokens}).items()}

    return build


def _adapted_llama() -> tuple[nn.Module, dict[str, Tensor]]:
    model, inputs = _transformers("llama", DECODER)()
    return with_adapters(model), inputs


def _in_int8(build: Any, weights_only: bool) -> Any:
    def quantise() -> tuple[nn.Module, dict[str, Tensor]]:
        model, inputs = build()
        return quantised(model, weights_only), inputs

    return quantise


def _experts(name: str, **config: Any) -> Any:
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "experts_implementation": "grouped_mm"}
    return _transformers(name, DECODER | sizes | config)


def _poolformer() -> tuple[nn.Module, dict[str, Tensor]]:
    from timm.models import MetaFormer

    model = MetaFormer(num_classes=10, depths=(1, 1), dims=(8, 16), mlp_act=nn.GELU)
    return model.to(memory_format=torch.channels_last), {
        "x": _images(32).to(memory_format=torch.channels_last)
    }


def _convnext() -> tuple[nn.Module, dict[str, Tensor]]:
    from timm.models import ConvNeXt

    return ConvNeXt(depths=(1, 1, 1, 1), dims=(8, 16, 16, 16), num_classes=10), {"x": _images(64)}


def _mixer() -> tuple[nn.Module, dict[str, Tensor]]:
    from timm.models import MlpMixer

    model = MlpMixer(num_classes=10, img_size=16, patch_size=4, num_blocks=LAYERS, embed_dim=HIDDEN)
    nn.init.normal_(model.head.weight)  # it starts at zero, and so would every other gradient
    return model, {"x": _images()}


def _encoder_layer() -> tuple[nn.Module, dict[str, Tensor]]:
    return nn.TransformerEncoderLayer(HIDDEN, HEADS, INNER, batch_first=True), {
        "src": torch.randn(2, 6, HIDDEN)
    }


def _recommender() -> tuple[nn.Module, dict[str, Tensor]]:
    from torchvision.ops import MLP

    return MLP(26, [128, 64, 32, 1], dropout=0.1), {"input": torch.randn(16, 26)}


_T5 = {
    "d_model": HIDDEN,
    "d_ff": INNER,
    "d_kv": 16,
    "num_layers": LAYERS,
    "num_heads": HEADS,
    "vocab_size": WORDS,
}
_WHISPER = {
    **{
        f"{part}_{key}": size
        for part in ("encoder", "decoder")
        for key, size in [("layers", LAYERS), ("attention_heads", HEADS), ("ffn_dim", INNER)]
    },
    **{
        "d_model": HIDDEN,
        "num_mel_bins": 8,
        "max_source_positions": 8,
        "vocab_size": WORDS,
        "use_cache": False,
    },
    **SPECIAL_TOKENS,
    "decoder_start_token_id": 1,
}

MODELS = {
    "BERT": Model(_transformers("bert", TEXT), "gelu", LAYERS),
    "RoBERTa": Model(_transformers("roberta", TEXT), "gelu", LAYERS),
    "GPT-2": Model(
        _transformers(
            "gpt2",
            {"n_layer": LAYERS, "n_embd": HIDDEN, "n_head": HEADS, "vocab_size": WORDS, "use_cache": False}
            | SPECIAL_TOKENS,
        ),
        "gelu_tanh",
        LAYERS,
    ),
    "T5 v1.1": Model(
        _transformers(
            "t5",
            _T5 | {"feed_forward_proj": "gated-gelu", "use_cache": False},
            input_ids=_tokens,
            decoder_input_ids=_tokens,
        ),
        "gelu_tanh",
        2 * LAYERS,
    ),
    "Llama": Model(_transformers("llama", DECODER), "silu", LAYERS),
    "Qwen3": Model(_transformers("qwen3", DECODER | {"head_dim": 16}), "silu", LAYERS),
    "Phi-3": Model(_transformers("phi3", DECODER | SPECIAL_TOKENS), "silu", LAYERS),
    "Llama with LoRA": Model(_adapted_llama, "silu", LAYERS),
    "BERT in dynamic int8": Model(_in_int8(_transformers("bert", TEXT), False), "gelu", LAYERS, trains=False),
    "Llama with LoRA on int8": Model(_in_int8(_adapted_llama, True), "silu", LAYERS),
    "Mixtral": Model(_experts("mixtral"), "silu", LAYERS),
    "Qwen3-MoE": Model(_experts("qwen3_moe", moe_intermediate_size=INNER), "silu", LAYERS),
    "gpt-oss": Model(_experts("gpt_oss", head_dim=16), "quick_gelu", LAYERS),
    "CLIP": Model(
        _transformers(
            "clip",
            {"text_config": TEXT | SPECIAL_TOKENS, "vision_config": VISION, "projection_dim": 16},
            input_ids=_tokens,
            pixel_values=_images,
        ),
        "quick_gelu",
        2 * LAYERS,
    ),
    "Whisper": Model(
        _transformers(
            "whisper", _WHISPER, input_features=lambda: torch.randn(2, 8, 16), decoder_input_ids=_tokens
        ),
        "gelu",
        2 * LAYERS,
    ),
    "ViT": Model(_transformers("vit", VISION, pixel_values=_images), "gelu", LAYERS),
    "ConvNeXt": Model(_convnext, "gelu", 4),
    "PoolFormer": Model(_poolformer, "gelu", 2),
    "MLP-Mixer": Model(_mixer, "gelu", 2 * LAYERS),
    "TransformerEncoderLayer": Model(_encoder_layer, "relu", 1),
    "Recommender MLP": Model(_recommender, "relu", 3),
}
