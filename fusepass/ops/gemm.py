"""`fusepass::gemm_epilogue(a, b, side, epilogue)`: the product `a @ b`, finished by an epilogue.

The schemas are stored in users' `.pt2` files. There is one overload for each number of outputs, because
DTensor cannot shard an op that returns a list.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from fusepass._torch import OpOverload
from fusepass.epilogue.bind import bind
from fusepass.epilogue.evaluate import evaluate_product
from fusepass.epilogue.text import EpilogueError, parse
from fusepass.triton_kernels import launch

Tensors = tuple[torch.Tensor, ...]
Implementation = Callable[[torch.Tensor, torch.Tensor, Sequence[torch.Tensor], str], Tensors]

LIBRARY = torch.library.Library("fusepass", "DEF")


def _define(overload: str, count: int) -> OpOverload:
    name = "gemm_epilogue" if overload == "default" else f"gemm_epilogue.{overload}"
    returns = ", ".join(["Tensor"] * count)
    LIBRARY.define(
        f"{name}(Tensor a, Tensor b, Tensor[] side, str epilogue) -> ({returns})",
        # The kernels take any strides, so Inductor need not copy an operand to suit them.
        tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout),
    )
    return getattr(torch.ops.fusepass.gemm_epilogue, overload)


OVERLOADS = {
    count: _define(overload, count)
    for count, overload in enumerate(("default", "two", "three", "four", "five", "six"), start=1)
}


def is_fused(node: torch.fx.Node) -> bool:
    return node.target in OVERLOADS.values()


def gemm_epilogue(a: torch.Tensor, b: torch.Tensor, side: Sequence[torch.Tensor], text: str) -> Tensors:
    """Calls the overload that suits the epilogue."""
    results = OVERLOADS[len(parse(text).outputs)](a, b, list(side), text)
    return (results,) if isinstance(results, torch.Tensor) else tuple(results)


def in_aten(a: torch.Tensor, b: torch.Tensor, side: Sequence[torch.Tensor], text: str) -> Tensors:
    return evaluate_product(bind(parse(text), a, b, side), a, b, side)


def as_returned(count: int, results: Tensors) -> torch.Tensor | Tensors:
    """The results as the overload with `count` outputs returns them."""
    if len(results) != count:
        raise EpilogueError(
            f"for {len(results)} outputs call {OVERLOADS[len(results)]}, not {OVERLOADS[count]}"
        )
    return results[0] if count == 1 else results


def _run(
    implementation: Implementation,
    count: int,
    a: torch.Tensor,
    b: torch.Tensor,
    side: Sequence[torch.Tensor],
    epilogue: str,
) -> torch.Tensor | Tensors:
    return as_returned(count, implementation(a, b, side, epilogue))


def _allocate(a: torch.Tensor, b: torch.Tensor, side: Sequence[torch.Tensor], text: str) -> Tensors:
    bound = bind(parse(text), a, b, side)
    shapes = {"store": (*a.shape[:-1], b.shape[1]), "colsum": (b.shape[1],)}
    return tuple(
        a.new_empty(shapes[output.kind], dtype=dtype)
        for output, dtype in zip(bound.epilogue.outputs, bound.output_dtypes, strict=True)
    )


KERNELS = {count: functools.partial(_run, launch.gemm, count) for count in OVERLOADS}

for _count, _op in OVERLOADS.items():
    LIBRARY.impl(_op, KERNELS[_count], "CompositeExplicitAutograd")
    LIBRARY.impl(_op, functools.partial(_run, in_aten, _count), "FuncTorchBatchedDecomposition")
    torch.library.register_fake(_op, functools.partial(_run, _allocate, _count), lib=LIBRARY)
