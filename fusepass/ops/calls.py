"""Reads the arguments of a fused op, so that nothing else has to know their order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from fusepass.engine.nodes import arguments
from fusepass.epilogue.bind import Bound, bind
from fusepass.epilogue.program import Epilogue
from fusepass.epilogue.text import parse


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
        return *self.a.shape[:-1], self.weights[0].shape[-1]

    def bind(self) -> Bound:
        return bind(self.epilogue, self.a, self.weights[0], self.sides, *self.weights[1:])


def read_call(args: Sequence[Any]) -> FusedCall:
    """Also of the ops that give a loss's gradients, which have more arguments before their text."""
    sides = 2 if isinstance(args[2], list | tuple) else 3
    return FusedCall(args[0], args[1:sides], args[sides], args[-1])


def call_of(node: Node) -> FusedCall:
    return read_call(arguments(node))
