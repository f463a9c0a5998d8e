"""The table of cases, and the sets of them that each command runs on each kind of device."""

import fnmatch
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from fusepass.benchmark import heads, models, workloads
from fusepass.benchmark.contenders import (
    BACKEND,
    CHUNKED_LOSSES,
    CUBLASLT,
    EXPORTED,
    FROZEN,
    INDUCTOR,
    ONEDNN,
    ONNX_RUNTIME,
    OPENVINO,
    OWN_PRODUCT,
    PACKAGE,
    PRODUCT,
    TUNED,
    UNFUSED_EXPORT,
    UNQUANTISED,
    WIDENED,
    ZENTORCH,
)
from fusepass.benchmark.workloads import DTYPES, Workload

COMPILED = INDUCTOR, BACKEND
# A case gets those of these that apply to it and to its device.
_ALL = *COMPILED, UNFUSED_EXPORT, EXPORTED, CUBLASLT, ONEDNN, ONNX_RUNTIME, WIDENED, PRODUCT, OWN_PRODUCT


class Case(NamedTuple):
    name: str
    build: Callable[[bool], Workload]  # given True, at a tiny size
    dtype: torch.dtype
    train: bool
    contenders: tuple[str, ...] = _ALL  # beside eager
    cold: bool = False  # whether its first call is also timed in processes of its own
    tiny: bool = False
    prefer: str = "speed"  # the backend's option
    autocast: bool = False  # to bf16
    dropout: bool = False  # whether its step draws random numbers
    quantised: bool = False  # to int8: in fp32 with its activations, and in bf16 only its weights
    title: str = ""  # in the summary and the chart


def _case(
    stem: str, build: Callable[..., Workload], dtype: str, *size: int, train: bool = False, **more: Any
) -> Case:
    """The dtype "autocast" is fp32 under bf16 autocast. "int8" and "int8w" are fp32 and bf16, quantised."""
    name = "-".join(filter(None, [stem, dtype, "x".join(map(str, size)), "train" * train]))
    floats = DTYPES[{"autocast": "fp32", "int8": "fp32", "int8w": "bf16"}.get(dtype, dtype)]
    more |= {"autocast": dtype == "autocast", "quantised": "int8" in dtype}
    return Case(name, partial(build, *size), floats, train, **more)


def layer(kind: str, activation: str, dtype: str, *size: int, **more: Any) -> Case:
    """`size` is the rows, the hidden size and the inner size."""
    return _case(f"{kind}-{activation}", partial(workloads.layer, kind, activation), dtype, *size, **more)


def head(kind: str, dtype: str, *size: int, **more: Any) -> Case:
    """`size` is the rows, the hidden size and the classes."""
    return _case(f"head-{kind}", partial(heads.workload, kind), dtype, *size, **more)


def model(build: Callable[..., Workload], dtype: str, *size: int, **more: Any) -> Case:
    return _case(build.__name__, build, dtype, *size, **more)


LINEAR = layer("linear", "gelu", "fp16", 8192, 768, 3072)
LINEAR_FP32 = layer("linear", "gelu", "fp32", 8192, 768, 3072)
GELU_MLP = layer("mlp", "gelu", "fp16", 8192, 768, 3072, train=True, cold=True)
RELU_MLP = layer("mlp", "relu", "bf16", 16384, 1024, 4096, train=True)
GATED = layer("gated", "silu", "bf16", 8192, 1024, 2816, train=True)
GATED_LARGE = layer("gated", "silu", "bf16", 8192, 4096, 14336, train=True)
BERT, VIT = model(models.bert, "bf16", 64, train=True), model(models.vit, "bf16", 64, train=True)
LOSSES, TRAINED_LOSSES = (
    [head("loss", "bf16", 8192, *size, train=train) for size in [(768, 50_257), (2048, 128_256)]]
    for train in (False, True)
)
# Where fusing is most likely to lose: decoding, few tiles, and a deep product.
_EXTREMES = [
    layer("linear", "gelu", "bf16", rows, hidden, 4 * hidden)
    for rows, hidden in [(1, 4096), (16, 768), (512, 768), (8192, 4096)]
]

CPU_LINEAR = layer("linear", "gelu", "fp32", 1024, 768, 3072)
SHALLOW_MLP = layer("mlp", "gelu", "fp32", 12544, 96, 384)
TRAINED_SHALLOW_MLP = layer("mlp", "gelu", "fp32", 12544, 96, 384, train=True)
CPU_LOSS = head("loss", "fp32", 1024, 384, 32_000, train=True)
ADAPTED_MLP = model(models.lora, "fp32", 4096, 576, 1536, train=True, contenders=COMPILED)
EXPERTS = [
    model(models.experts, each, 2048, 512, 256, train=True, contenders=COMPILED) for each in ("fp32", "bf16")
]
MLPS_IN_16_BITS = [
    layer(kind, activation, dtype, 1024, 768, inner, train=True, contenders=(*COMPILED, WIDENED))
    for dtype in ("bf16", "fp16")
    for kind, activation, inner in [("mlp", "gelu", 3072), ("gated", "silu", 2048)]
]
# Twenty layers that are so small that their time is that of the calls.
CALLS = {dtype: model(workloads.stack, dtype, 20, 8, 32) for dtype in ("fp32", "fp16")}
MINILM = [
    model(models.minilm, "fp32", *size, contenders=(*COMPILED, PACKAGE)) for size in [(1, 16), (8, 128)]
]
CPU_MODELS = [
    *MINILM,
    model(models.vit_classifier, "fp32", 2, contenders=COMPILED),
    model(models.convnext, "fp32", 4, train=True, contenders=COMPILED),
]
CPU_BERT = model(models.bert, "fp32", 4, train=True, contenders=COMPILED, cold=True)
DECODING = model(models.smollm2_decoding, "bf16", 128, contenders=COMPILED, cold=True)
SMOLLM2 = [
    model(models.smollm2, "bf16", 256, contenders=(*COMPILED, WIDENED)),
    model(models.smollm2_loss, "bf16", 256, train=True, contenders=(*COMPILED, WIDENED)),
    model(models.smollm2_lora, "bf16", 256, train=True, contenders=COMPILED),
]

_SERVERS = FROZEN, ZENTORCH, ONNX_RUNTIME, OPENVINO, BACKEND, PACKAGE


def _served(title: str, build: Callable[..., Workload], dtype: str, *size: int) -> Case:
    contenders = (*COMPILED, TUNED, ONNX_RUNTIME, PACKAGE) if dtype == "int8" else _SERVERS
    return model(build, dtype, *size, contenders=contenders, title=f"{title}, {dtype}")


def _trained(title: str, build: Callable[..., Workload], dtype: str, *size: int, **more: Any) -> Case:
    title = f"{title}, {dtype.replace('autocast', 'bf16 autocast')}"
    return model(build, dtype, *size, train=True, contenders=COMPILED, title=title, **more)


SERVING = [
    *(
        _served(f"{title}, {batch} x {length}", build, dtype, batch, length)
        for title, build, dtype, sizes in [
            ("MiniLM", models.minilm, "fp32", [(1, 16), (1, 128), (32, 128)]),
            ("MiniLM", models.minilm, "bf16", [(1, 128), (32, 128)]),
            ("BERT-base", models.bert_base, "fp32", [(1, 16), (1, 128)]),
        ]
        for batch, length in sizes
    ),
    _served("ViT-B, one image", models.vit_classifier, "fp32", 1),
    _served("Whisper-base's encoder", models.whisper_encoder, "fp32", 1),
    _served("SmolLM2-135M, 256 tokens", models.smollm2, "bf16", 256),
    # ONNX has no way to write to a cache in place.
    DECODING._replace(
        contenders=(*COMPILED, PACKAGE), cold=False, title="SmolLM2-135M, decoding a token, bf16"
    ),
]
TRAINING = [
    *(
        _trained("MiniLM classifier, 16 x 128", models.minilm_classifier, dtype, 16, 128, dropout=True)
        for dtype in ("fp32", "autocast")
    ),
    *(
        _trained("SmolLM2 with 4 layers, 2 x 512", models.smollm2_4_layers, dtype, 2, 512)
        for dtype in ("fp32", "autocast")
    ),
    _trained("SmolLM2-135M with LoRA, 256 tokens", models.smollm2_lora, "bf16", 256),
    _trained("ViT-B, 4 images", models.vit_classifier, "fp32", 4),
    _trained("BERT-base, 8 x 512", models.bert_base, "fp32", 8, 512, dropout=True),
]
INT8_MINILM = [_served(f"MiniLM, {batch} x 128", models.minilm, "int8", batch, 128) for batch in (1, 32)]
INT8_BASES = [
    _served("BERT-base, 1 x 128", models.bert_base, "int8", 1, 128),
    _served("ViT-B, one image", models.vit_classifier, "int8", 1),
]
INT8_DECODING = _served("SmolLM2-135M, decoding a token", models.smollm2_decoding, "int8w", 128)._replace(
    contenders=(*COMPILED, TUNED, PACKAGE, UNQUANTISED)
)
INT8_LORA = model(models.smollm2_lora, "int8w", 256, train=True, contenders=(*COMPILED, UNQUANTISED))
INT8_SENTENCES = model(models.minilm_sentences, "int8", 256, contenders=(ONNX_RUNTIME, BACKEND))
INT8 = [*INT8_MINILM, *INT8_BASES, INT8_DECODING, INT8_LORA, INT8_SENTENCES]
NAMED_SETS = {"serving": SERVING, "training": TRAINING, "int8": INT8}

# The models come last: compiling them takes longest, and a run that is cut short keeps all the rest.
QUICK = {
    "gpu": [
        LINEAR,
        LINEAR_FP32,
        GELU_MLP,
        RELU_MLP,
        GATED,
        GATED_LARGE,
        *_EXTREMES,
        *LOSSES,
        *TRAINED_LOSSES,
        CALLS["fp16"],
        BERT,
        VIT,
    ],
    "cpu": [
        CPU_LINEAR,
        SHALLOW_MLP,
        TRAINED_SHALLOW_MLP,
        CPU_LOSS,
        ADAPTED_MLP,
        *EXPERTS,
        *MLPS_IN_16_BITS,
        CALLS["fp32"],
        *CPU_MODELS,
        CPU_BERT,
        DECODING,
        *SMOLLM2,
    ],
}
# With their float64 references, these fit on a GPU of 8 GiB. On a CPU without 16-bit instructions, PyTorch's
# product may take a hundred times as long, so those cases are small.
HEADLINES = {
    "gpu": [LINEAR, GELU_MLP, GATED, head("loss", "bf16", 4096, 768, 32_000, train=True)],
    "cpu": [
        CPU_LINEAR,
        layer("linear", "gelu", "bf16", 128, 768, 3072),
        TRAINED_SHALLOW_MLP,
        head("loss", "fp32", 1024, 192, 16_000, train=True),
    ],
}
# On a CPU, fusing gains most where products are shallow: this is ConvNeXt-T's first stage, for four images.
DEMO = {
    "gpu": [model(workloads.reference, "fp16", 64, 128, 768, train=train) for train in (False, True)],
    "cpu": [
        model(workloads.reference, dtype, 4, 3136, 96, train=train)
        for dtype, train in [("fp32", False), ("fp32", True), ("fp16", False)]
    ],
}


def _others() -> Iterator[Case]:
    sizes = itertools.product((1, 4, 16, 64, 128, 512, 1024, 8192, 65536), (384, 768, 2048, 4096, 8192))
    # The float64 reference and every contender's graph must fit on one GPU.
    for (rows, hidden), dtype in itertools.product([x for x in sizes if x[0] * x[1] <= 2**26], DTYPES):
        yield layer("linear", "gelu", dtype, rows, hidden, 4 * hidden)
        yield layer("mlp", "gelu", dtype, rows, hidden, 4 * hidden, train=True)
    # The heads of SmolLM2-135M, Qwen3-0.6B and Llama-8B.
    shapes = [(576, 49_152), (1024, 151_936), (4096, 128_256)]
    for kind, dtype, size in itertools.product(heads.LOSSES, ("fp32", "bf16"), shapes):
        yield head(
            kind, dtype, 4096, *size, train=True, contenders=(*COMPILED, *CHUNKED_LOSSES), prefer="memory"
        )
    yield head("log_softmax", "bf16", 8192, 768, 50_257)
    yield model(models.lora, "bf16", 4096, 576, 1536, train=True)
    for build, train in itertools.product((models.bert, models.vit, models.gpt2), (False, True)):
        yield model(build, "bf16", 16 if build is models.gpt2 else 64, train=train)


_SETS = (case for each in (HEADLINES, DEMO, QUICK) for cases in each.values() for case in cases)
CASES = {case.name: case for case in (*_others(), *_SETS, *SERVING, *TRAINING, *INT8)}


def select(patterns: Sequence[str]) -> list[Case]:
    """The named sets, with those sets' contenders, and the cases that match shell-style patterns."""
    selected: dict[str, Case] = {}
    for pattern in patterns:
        if not (found := NAMED_SETS.get(pattern) or [CASES[name] for name in fnmatch.filter(CASES, pattern)]):
            raise ValueError(f"no case matches {pattern!r}; --list '*' names them all")
        selected |= {case.name: case for case in found}
    return list(selected.values())


def drawn(generator: random.Random, kind_of_device: str) -> Case:
    """A layer that nothing was tuned to. Sizes are log-uniform, and half are rounded to multiples of 64."""
    kind, dtype = generator.choice(["linear", "mlp", "gated"]), generator.choice(list(DTYPES))
    activation, train = generator.choice(["gelu", "relu", "silu"]), generator.random() < 0.25
    multiple = generator.choice([1, 64])
    # On a CPU with no 16-bit instructions, PyTorch's products would take minutes.
    most = 2**40 if kind_of_device == "gpu" else 2**30 if dtype == "fp32" else 2**22 if train else 2**26
    while True:
        rows = round(2 ** generator.uniform(0, 13))
        hidden, inner = (round(2 ** generator.uniform(6, 12) / multiple) * multiple for _ in range(2))
        if rows * hidden * inner <= most:
            return layer(kind, activation, dtype, rows, hidden, inner, train=train, contenders=COMPILED)
