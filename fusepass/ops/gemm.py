"""The two fused ops:

    gemm_epilogue(a, b, side, epilogue)        finishes a @ b
    gated_epilogue(a, b, c, side, epilogue)    finishes a @ b and a @ c together

Their schemas are stored in users' `.pt2` files. There is one overload for each number of results up to six,
and `gemm_epilogue.many` for a loss that has more.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusepass._compat._torch import OpOverload, untraced
from fusepass.epilogue.evaluate import check_indices, evaluate_product
from fusepass.epilogue.text import EpilogueError, parse
from fusepass.ops.calls import FusedCall, read_call
from fusepass.runtime import launch
from fusepass.runtime.loss import ways
from fusepass.runtime.problem import Tensors

LIBRARY = torch.library.Library("fusepass", "DEF")

# The kernels take any strides, so Inductor need not copy an operand to suit them.
TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)

_COUNTS = ("default", "two", "three", "four", "five", "six")


def _define(name: str, operands: str) -> list[OpOverload]:
    for count, overload in enumerate(_COUNTS, start=1):
        full_name, returns = f"{name}.{overload}".removesuffix(".default"), ", ".join(["Tensor"] * count)
        LIBRARY.define(f"{full_name}({operands}, Tensor[] side, str epilogue) -> ({returns})", tags=TAGS)
    return [getattr(getattr(torch.ops.fusepass, name), overload) for overload in _COUNTS]


_GEMM = _define("gemm_epilogue", "Tensor a, Tensor b")
_GATED = _define("gated_epilogue", "Tensor a, Tensor b, Tensor c")
LIBRARY.define("gemm_epilogue.many(Tensor a, Tensor b, Tensor[] side, str epilogue) -> Tensor[]", tags=TAGS)
MANY = torch.ops.fusepass.gemm_epilogue.many

# Every overload, with the number of tensors that it returns. `many` returns that number or more.
OVERLOADS = {op: count for ops in ([*_GEMM, MANY], _GATED) for count, op in enumerate(ops, start=1)}


@functools.lru_cache(maxsize=1024)
def overload_for(text: str) -> OpOverload:
    epilogue = parse(text)
    count = len(epilogue.results)
    return MANY if count > len(_COUNTS) else (_GATED if epilogue.is_gated else _GEMM)[count - 1]


def is_fused(node: torch.fx.Node) -> bool:
    return node.target in OVERLOADS


def run_fused(operands: Sequence[torch.Tensor], side: Sequence[torch.Tensor], text: str) -> Tensors:
    """Calls the overload that suits the epilogue."""
    results = overload_for(text)(*operands, list(side), text)
    return (results,) if isinstance(results, torch.Tensor) else tuple(results)


def as_returned(op: OpOverload, text: str, results: Tensors) -> Any:
    if op is not overload_for(text):
        raise EpilogueError(f"this epilogue needs {overload_for(text)}, not {op}")
    return results[0] if len(results) == 1 else list(results) if op is MANY else results


@untraced
def _implementation(run: Callable[[FusedCall], Tensors], op: OpOverload, *args: Any) -> Any:
    call = read_call(args)
    return as_returned(op, call.text, run(call))


@untraced
def on_target(op: OpOverload, *args: Any) -> Any:
    """Each microsecond here counts in a small call, so it does without a `FusedCall`."""
    a, b, *c, sides, text = args
    if parse(text).has_stages and not c:
        return as_returned(op, text, ways.forward(parse(text), a, b, sides))
    return as_returned(op, text, launch.gemm(a, b, sides, text, *c))


def _evaluate(call: FusedCall) -> Tensors:
    bound = call.bind()
    check_indices(bound.epilogue, call.sides, call.shape[-1])
    return evaluate_product(bound, call.a, call.weights[0], call.sides, *call.weights[1:])


def allocate(call: FusedCall) -> Tensors:
    return tuple(call.a.new_empty(size, dtype=dtype) for size, dtype in call.bind().result_types(call.shape))


# Takes the overload, then its arguments.
in_aten = functools.partial(_implementation, _evaluate)

for _op in OVERLOADS:
    LIBRARY.impl(_op, functools.partial(on_target, _op), "CompositeExplicitAutograd")
    LIBRARY.impl(_op, functools.partial(in_aten, _op), "FuncTorchBatchedDecomposition")
    torch.library.register_fake(_op, functools.partial(_implementation, allocate, _op), lib=LIBRARY)
