"""The two fused ops:

    gemm_epilogue(a, b, side, epilogue)        finishes a @ b
    gated_epilogue(a, b, c, side, epilogue)    finishes a @ b and a @ c together

Their schemas are stored in users' `.pt2` files. There is one overload for each number of results, because
DTensor cannot shard an op that returns a list.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusepass._torch import (
    OpOverload,
    below_autograd,
    needs_dispatcher,
    untraced,
)
from fusepass.epilogue.bind import bind
from fusepass.epilogue.evaluate import check_labels, evaluate_product
from fusepass.epilogue.text import EpilogueError, parse
from fusepass.runtime import launch

Tensors = tuple[torch.Tensor, ...]

LIBRARY = torch.library.Library("fusepass", "DEF")

# The attribute of each overload that Inductor's generated code calls in its place. It needs no import there.
DIRECT = "fusepass_direct"

_COUNTS = ("default", "two", "three", "four", "five", "six")


def _define(name: str, operands: str) -> list[OpOverload]:
    for count, overload in enumerate(_COUNTS, start=1):
        full_name, returns = f"{name}.{overload}".removesuffix(".default"), ", ".join(["Tensor"] * count)
        LIBRARY.define(
            f"{full_name}({operands}, Tensor[] side, str epilogue) -> ({returns})",
            # The kernels take any strides, so Inductor need not copy an operand to suit them.
            tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout),
        )
    return [getattr(getattr(torch.ops.fusepass, name), overload) for overload in _COUNTS]


_GEMM = _define("gemm_epilogue", "Tensor a, Tensor b")
_GATED = _define("gated_epilogue", "Tensor a, Tensor b, Tensor c")

# Every overload, with the number of tensors that it returns.
OVERLOADS = {op: count for ops in (_GEMM, _GATED) for count, op in enumerate(ops, start=1)}


@functools.lru_cache(maxsize=1024)
def overload_for(text: str) -> OpOverload:
    epilogue = parse(text)
    return (_GATED if epilogue.is_gated else _GEMM)[len(epilogue.results) - 1]


def is_fused(node: torch.fx.Node) -> bool:
    return node.target in OVERLOADS


def run_fused(operands: Sequence[torch.Tensor], side: Sequence[torch.Tensor], text: str) -> Tensors:
    """Calls the overload that suits the epilogue."""
    results = _direct(overload_for(text), *operands, list(side), text)
    return (results,) if isinstance(results, torch.Tensor) else tuple(results)


@untraced
def _direct(op: OpOverload, a: torch.Tensor, b: torch.Tensor, *rest: Any) -> Any:
    """Runs the overload that suits the epilogue. The trip through C++ and back would double its host time."""
    *c, side, text = rest
    if needs_dispatcher((a, b, *c, *side)):
        return op(a, b, *rest)
    with below_autograd():
        results = launch.gemm(a, b, side, text, *c)
    return results[0] if len(results) == 1 else results


def as_returned(op: OpOverload, text: str, results: Tensors) -> torch.Tensor | Tensors:
    if op is not overload_for(text):
        raise EpilogueError(f"this epilogue needs {overload_for(text)}, not {op}")
    return results[0] if len(results) == 1 else results


@untraced
def _implementation(
    run: Callable[..., Tensors], op: OpOverload, a: torch.Tensor, b: torch.Tensor, *rest: Any
) -> Any:
    *c, side, text = rest
    return as_returned(op, text, run(a, b, side, text, *c))


def _evaluate(a: torch.Tensor, b: torch.Tensor, side: Tensors, text: str, *c: torch.Tensor) -> Tensors:
    bound = bind(parse(text), a, b, side, *c)
    check_labels(bound.epilogue, side, b.shape[-1], at_once=False)
    return evaluate_product(bound, a, b, side, *c)


def _allocate(a: torch.Tensor, b: torch.Tensor, side: Tensors, text: str, *c: torch.Tensor) -> Tensors:
    types = bind(parse(text), a, b, side, *c).result_types((*a.shape[:-1], b.shape[-1]))
    return tuple(a.new_empty(shape, dtype=dtype) for shape, dtype in types)


# Takes the overload, then its arguments.
in_aten = functools.partial(_implementation, _evaluate)

for _op in OVERLOADS:
    setattr(_op, DIRECT, functools.partial(_direct, _op))
    LIBRARY.impl(_op, functools.partial(_implementation, launch.gemm, _op), "CompositeExplicitAutograd")
    LIBRARY.impl(_op, functools.partial(in_aten, _op), "FuncTorchBatchedDecomposition")
    torch.library.register_fake(_op, functools.partial(_implementation, _allocate, _op), lib=LIBRARY)
