"""What a case is, the cases for a card, and the quick set among them."""

import fnmatch
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from bench import workloads
from bench.contenders import DEFAULT
from bench.workloads import DTYPES


class Case(NamedTuple):
    name: str
    build: Callable[[bool], workloads.Workload]  # given True, at a tiny size
    dtype: torch.dtype
    train: bool
    contenders: tuple[str, ...] = DEFAULT  # unless others are asked for
    cold: bool = False  # whether its first call is also timed in a process of its own
    tiny: bool = False


def layer(kind: str, activation: str, dtype: str, rows: int, hidden: int, inner: int, train: bool) -> Case:
    name = f"{kind}-{activation}-{dtype}-{rows}x{hidden}x{inner}" + "-train" * train
    return Case(name, partial(workloads.layer, kind, activation, rows, hidden, inner), DTYPES[dtype], train)


def head(kind: str, dtype: str, rows: int, hidden: int, classes: int, train: bool) -> Case:
    name = f"head-{kind}-{dtype}-{rows}x{hidden}x{classes}" + "-train" * train
    return Case(name, partial(workloads.head, kind, rows, hidden, classes), DTYPES[dtype], train)


def adapted_mlp(dtype: str, rows: int, hidden: int, inner: int) -> Case:
    build = partial(workloads.adapted_mlp, rows, hidden, inner)
    return Case(f"lora-{dtype}-{rows}x{hidden}x{inner}-train", build, DTYPES[dtype], train=True)


def experts(dtype: str, rows: int, hidden: int, inner: int) -> Case:
    build = partial(workloads.experts, rows, hidden, inner)
    return Case(f"experts-{dtype}-{rows}x{hidden}x{inner}-train", build, DTYPES[dtype], train=True)


def _head(kind: str, hidden: int, classes: int, train: bool) -> Case:
    return head(kind, "bf16", 8192, hidden, classes, train)


def _model(build: Callable[[bool], workloads.Workload], dtype: str, train: bool) -> Case:
    return Case(f"{build.__name__}-{dtype}" + "-train" * train, build, DTYPES[dtype], train)


def _sweep() -> Iterator[Case]:
    for rows, hidden in itertools.product((1, 16, 128, 512, 2048, 8192, 65536), (384, 768, 1024, 4096, 8192)):
        if rows * hidden > 2**26:  # the float64 reference and every contender's graph must fit on one card
            continue
        for dtype in DTYPES if hidden in (768, 4096) else ["bf16"]:
            yield layer("linear", "gelu", dtype, rows, hidden, 4 * hidden, train=False)
            if rows >= 512:
                yield layer("mlp", "gelu", dtype, rows, hidden, 4 * hidden, train=True)
    yield layer("linear", "relu", "fp16", 8192, 768, 3072, train=False)
    yield from (_head("log_softmax", 768, classes, train=False) for classes in (32_000, 50_257))
    yield _head("row_losses", 768, 50_257, train=True)  # this one repeats its product
    yield from (adapted_mlp("bf16", 4096, 576, 1536), experts("bf16", 2048, 512, 256))
    for train in (False, True):
        yield from (_model(workloads.reference, dtype, train) for dtype in ("fp16", "fp32"))
        yield from (_model(build, "bf16", train) for build in (workloads.bert, workloads.vit, workloads.gpt2))


LINEAR = layer("linear", "gelu", "fp16", 8192, 768, 3072, train=False)
LINEAR_FP32 = layer("linear", "gelu", "fp32", 8192, 768, 3072, train=False)
GELU_MLP = layer("mlp", "gelu", "fp16", 8192, 768, 3072, train=True)._replace(cold=True)
RELU_MLP = layer("mlp", "relu", "bf16", 16384, 1024, 4096, train=True)
GATED = layer("gated", "silu", "bf16", 8192, 1024, 2816, train=True)
GATED_LARGE = layer("gated", "silu", "bf16", 8192, 4096, 14336, train=True)
BERT = _model(workloads.bert, "bf16", train=True)
VIT = _model(workloads.vit, "bf16", train=True)
LOSSES, TRAINED_LOSSES = (
    [_head("loss", *size, train) for size in [(768, 50_257), (2048, 128_256)]] for train in (False, True)
)
# Where fusing is most likely to lose: decoding, few tiles, and a deep product.
EXTREMES = [
    layer("linear", "gelu", "bf16", rows, hidden, 4 * hidden, train=False)
    for rows, hidden in [(1, 4096), (16, 768), (512, 768), (8192, 4096)]
]

# The models come last: compiling them takes longest, and a run that is cut short keeps all the rest.
QUICK = [
    LINEAR,
    LINEAR_FP32,
    GELU_MLP,
    RELU_MLP,
    GATED,
    GATED_LARGE,
    *EXTREMES,
    *LOSSES,
    *TRAINED_LOSSES,
    BERT,
    VIT,
]
CASES = {case.name: case for case in (*QUICK, *_sweep())}


def select(patterns: Sequence[str], known: Mapping[str, Case]) -> list[Case]:
    """The cases that match shell-style patterns."""
    names: list[str] = []
    for pattern in patterns:
        if not (found := fnmatch.filter(known, pattern)):
            raise ValueError(f"no case for this device matches {pattern!r}; --list '*' names them all")
        names += found
    return [known[name] for name in dict.fromkeys(names)]
