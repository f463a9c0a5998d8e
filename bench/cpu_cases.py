"""The cases for a CPU, and the quick set among them. Each names the contenders that its targets need."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

from bench import pretrained, workloads
from bench.cases import Case, adapted_mlp, experts, head, layer
from bench.contenders import (
    BACKEND,
    EXPORTED,
    INDUCTOR,
    ONEDNN,
    ONNX_RUNTIME,
    OWN_PRODUCT,
    PRODUCT,
    UNFUSED_EXPORT,
    WIDENED,
)
from bench.workloads import DTYPES

COMPILED = (INDUCTOR, BACKEND)
BOTH_ROUTES = (*COMPILED, UNFUSED_EXPORT, EXPORTED)


def _with(case: Case, *contenders: str) -> Case:
    return case._replace(contenders=contenders)


def _model(
    name: str, build: Callable[[bool], workloads.Workload], dtype: str, train: bool, size: str = ""
) -> Case:
    # An exported training step adds little to what the layers show, and in 16 bits it can take minutes.
    contenders = (*(COMPILED if train else BOTH_ROUTES), WIDENED)
    return Case(f"{name}-{dtype}{size}" + "-train" * train, build, DTYPES[dtype], train, contenders)


def _smollm2(tokens: int, train: bool) -> Case:
    return _model("smollm2", partial(pretrained.smollm2, tokens, train), "bf16", train, f"-{tokens}")


def _sweep() -> Iterator[Case]:
    """One weight that stays in the caches, and one that is too large for them."""
    for dtype, hidden, rows in itertools.product(DTYPES, (384, 2048), (1, 4, 16, 64, 128, 1024)):
        case = layer("linear", "gelu", dtype, rows, hidden, 4 * hidden, train=False)
        yield _with(case._replace(name=f"sweep-{case.name}"), *BOTH_ROUTES)


def _others() -> Iterator[Case]:
    for dtype, train in itertools.product(DTYPES, (False, True)):
        yield _model("reference", partial(workloads.reference, batch=2), dtype, train)
    yield layer("linear", "gelu", "fp32", 12544, 96, 384, train=False)
    yield from (layer("linear", "gelu", dtype, 1024, 768, 3072, train=False) for dtype in ("bf16", "fp16"))
    yield layer("mlp", "gelu", "fp32", 1024, 768, 3072, train=True)
    yield layer("gated", "silu", "fp32", 1024, 768, 2048, train=True)
    yield from (head(kind, "fp32", 1024, 384, 32_000, train=False) for kind in ("loss", "log_softmax"))


LINEAR = _with(
    layer("linear", "gelu", "fp32", 1024, 768, 3072, train=False),
    *BOTH_ROUTES,
    PRODUCT,
    OWN_PRODUCT,
    ONEDNN,
    ONNX_RUNTIME,
)
SHALLOW_MLP = _with(layer("mlp", "gelu", "fp32", 12544, 96, 384, train=False), *BOTH_ROUTES, ONNX_RUNTIME)
TRAINED_SHALLOW_MLP = layer("mlp", "gelu", "fp32", 12544, 96, 384, train=True)._replace(
    contenders=BOTH_ROUTES, cold=True
)
TRAINED_LOSS = _with(head("loss", "fp32", 1024, 384, 32_000, train=True), *BOTH_ROUTES)
MLPS_IN_16_BITS = [
    _with(layer(kind, activation, dtype, 1024, 768, inner, train=True), *COMPILED, WIDENED)
    for dtype in ("bf16", "fp16")
    for kind, activation, inner in [("mlp", "gelu", 3072), ("gated", "silu", 2048)]
]
MODELS = [
    _model("minilm", pretrained.minilm, "fp32", train=False),
    _model("vit", pretrained.vit, "fp32", train=False),
    _model("convnext", pretrained.convnext, "fp32", train=True),
]
SMOLLM2 = [_smollm2(256, train) for train in (False, True)]
ADAPTED_MLP = _with(adapted_mlp("fp32", 4096, 576, 1536), *COMPILED)
ADAPTED_SMOLLM2 = _with(
    _model("smollm2-lora", partial(pretrained.adapted_smollm2, 256), "bf16", True, "-256"), *COMPILED
)
EXPERTS, EXPERTS_IN_16_BITS = (_with(experts(dtype, 2048, 512, 256), *COMPILED) for dtype in ("fp32", "bf16"))

# The slowest come last, so that a run that is cut short keeps all the rest.
QUICK = [
    LINEAR,
    SHALLOW_MLP,
    TRAINED_SHALLOW_MLP,
    TRAINED_LOSS,
    ADAPTED_MLP,
    EXPERTS,
    *_sweep(),
    EXPERTS_IN_16_BITS,
    *MLPS_IN_16_BITS,
    *MODELS,
    _smollm2(1, train=False),
    *SMOLLM2,
    ADAPTED_SMOLLM2,
]
CASES = {case.name: case for case in (*QUICK, *_others())}
