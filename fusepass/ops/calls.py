"""Reads the arguments of a fused op, so that nothing else has to know their order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fusepass._compat import _torch
from fusepass.engine.nodes import arguments, val
from fusepass.epilogue.bind import Bound, bind, bind_types
from fusepass.epilogue.dtypes import type_of
from fusepass.epilogue.products import product_dtype, product_shape
from fusepass.epilogue.program import Epilogue
from fusepass.epilogue.stages import stages
from fusepass.epilogue.text import parse
from fusepass.runtime.dispatch.typical import standing_in, with_typical_sizes
from fusepass.runtime.problem import Layout, Problem, describe


class FusedCall(NamedTuple):
    """Holds tensors, or the nodes that stand for them."""

    a: Any
    weights: Sequence[Any]  # a gated op has two
    sides: Sequence[Any]
    text: str

    @property
    def epilogue(self) -> Epilogue:
        return parse(self.text)

    @property
    def operands(self) -> tuple[Any, ...]:
        return self.a, *self.weights

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self.a, *self.weights, *self.sides

    @property
    def args(self) -> tuple[Any, ...]:
        return self.a, *self.weights, list(self.sides), self.text

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the product."""
        return product_shape(self.epilogue, self.a, self.weights[0], self.sides)

    def bind(self) -> Bound:
        return bind(self.epilogue, self.a, self.weights[0], self.sides, *self.weights[1:])

    def examples(self) -> "FusedCall | None":
        """For nodes: fake tensors with typical numbers for dynamic sizes, unless those depend on data."""
        layouts, count = [Layout.of(val(node)) for node in self.tensors], len(self.operands)
        if any(_torch.size_hint(size) is None for x in layouts for size in (*x.shape, *x.strides, x.offset)):
            return None
        with _torch.unobserved():
            tensors = [
                _torch.fake(torch.empty(0, dtype=x.dtype, device="meta").as_strided(*x[:3]), x.device)
                for x in with_typical_sizes(layouts, count)
            ]
        return FusedCall(tensors[0], tensors[1:count], tensors[count:], self.text)

    def foreseen(self) -> Problem | None:
        """For nodes: the problem of their examples. For an epilogue with stages it is that of the first."""
        if (call := self.examples()) is None:
            return None
        # Typical sizes need not agree where only a check at run time makes the real ones equal.
        bound = bind_types(
            self.epilogue, product_dtype(self.epilogue, call.a), tuple(map(type_of, call.sides))
        )
        example = describe(stages(bound.epilogue)[0].bound(bound), call.operands, call.sides)
        return standing_in(example, val(self.a).shape)


def read_call(args: Sequence[Any]) -> FusedCall:
    """Also of the ops that give a loss's gradients, which have more arguments around their text."""
    sides = 2 if isinstance(args[2], list | tuple) else 3
    return FusedCall(args[0], args[1:sides], args[sides], next(x for x in args[sides:] if isinstance(x, str)))


def call_of(node: Node) -> FusedCall:
    return read_call(arguments(node))
