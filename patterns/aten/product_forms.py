"""The ops that are matrix products, each read into one description."""

import dataclasses
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fusepass.engine.nodes import arguments, is_dense, overload_name, shape, val
from fusepass.epilogue.int8 import Int8
from fusepass.epilogue.kinds import DEPTH_ENDS, ROW_ENDS, SideKind


@dataclass(frozen=True)
class Product:
    """`alpha * (a @ weight) + beta * bias`, with the weight's last two dimensions swapped if `transposed`."""

    a: Node
    weight: Node
    transposed: bool = False
    bias: Node | None = None
    alpha: Any = 1
    beta: Any = 1
    # Whether each matrix of `a` has its own weight. If not, all the weight's matrices are one and the same.
    batched: bool = False
    # Where groups end, if each has its own weight (ROW_ENDS) or its own result (DEPTH_ENDS).
    ends: tuple[SideKind, Node] | None = None
    # The op that picked the rows of `a`, and the views after it, if the kernel does that in their place.
    gather: tuple[Node, ...] = ()
    channels_last: bool = False  # a 1 x 1 convolution: its rows are the pixels, and its columns the channels
    backward: Node | None = None  # the op that gives this product beside other gradients
    int8: Int8 | None = None
    # Of an int8 weight that is widened: the matrix that it is viewed as, and its scale and any zero point.
    matrix: tuple[Any, ...] = ()
    scales: tuple[Node, ...] = ()
    loads: frozenset[Node] = frozenset()  # whose work loading the operands does
    # The op that corrects the result for a shifted `a`, which makes it the product of the unshifted one.
    unshifted: Node | None = None
    why_floats: str | None = None  # why a quantised weight is not read as it is

    @property
    def is_plain(self) -> bool:
        return not (self.ends or self.channels_last)

    @property
    def form(self) -> tuple[Any, ...]:
        """All but its own weight and terms. Two products can share a kernel only if these are equal."""
        return (
            self.batched,
            self.ends,
            self.gather,
            self.channels_last,
            self.backward,
            self.int8,
            len(self.scales),
        )


def _addmm(bias: Node, a: Node, b: Node, beta: Any, alpha: Any) -> Product:
    return Product(a, b, bias=bias, alpha=alpha, beta=beta)


def _einsum(equation: str, tensors: list[Node], path: Any) -> Product | None:
    factors, _, result = equation.replace(" ", "").replace("...", "*").partition("->")
    if len(tensors) != 2 or not result:
        return None
    pair = list(zip(factors.split(","), tensors, strict=True))
    for (left, a), (right, weight) in (pair, pair[::-1]):
        rows, k, n, batch = left[:-1], left[-1:], result[-1:], right[:-2]
        letters = left + n
        if result != rows + n or right[-2:] not in (k + n, n + k) or len(set(letters)) != len(letters):
            continue
        if "*" not in k + n and (not batch or (batch == rows[:-1] and rows[-1] != "*")):
            return Product(a, weight, transposed=right[-1] == k)
    return None


def _grouped(a: Node, b: Node, ends: Node | None, bias: Any = None, dtype: Any = None) -> Product | None:
    if not (ends and all(map(is_dense, (a, b, ends)))) or bias or dtype not in (None, val(a).dtype):
        return None
    kind = {(2, 3): ROW_ENDS, (2, 2): DEPTH_ENDS}.get((val(a).dim(), val(b).dim()))
    return Product(a, b, ends=(kind, ends)) if kind and val(ends).dtype == torch.int32 else None


def _grouped_backward(a: Node, b: Node, ends: Node, grad: Node) -> Product | None:
    product = _grouped(grad, b, ends)
    return product and dataclasses.replace(product, transposed=True)


def _conv2d(x: Node, weight: Node, bias: Node | None, stride: Any, padding: Any, _: Any, groups: int) -> Any:
    is_pointwise = is_dense(x) and is_dense(weight) and val(x).dim() == 4 and shape(weight)[2:] == (1, 1)
    if not is_pointwise or groups != 1 or set(stride) != {1} or any(padding):
        return None
    return Product(x, weight, transposed=True, bias=bias, channels_last=True)


def _convolution(*args: Any) -> Product | None:
    *common, is_transposed, _, groups = args
    return None if is_transposed else _conv2d(*common, groups)  # type: ignore[call-arg]


def _convolution_backward(grad: Node, x: Node, weight: Node, _: Any, *settings: Any) -> Product | None:
    product = _convolution(grad, weight, None, *settings[:-1])
    return product and dataclasses.replace(product, transposed=False)


_READERS: dict[str, Callable[..., Product | None]] = {
    "aten._grouped_mm.default": _grouped,
    "transformers.grouped_mm_fallback.default": _grouped,
    "aten.conv2d.default": _conv2d,
    "aten.convolution.default": _convolution,
    "aten._int_mm.default": Product,
    "aten.mm.default": Product,
    "aten.bmm.default": Product,
    "aten.matmul.default": Product,
    "aten.addmm.default": _addmm,
    "aten.baddbmm.default": _addmm,
    "aten.linear.default": lambda a, weight, bias: Product(a, weight, transposed=True, bias=bias),
    "aten.einsum.default": _einsum,
}


# These give a layer's gradients together. The first, that of the input, is a product that we can finish.
_BACKWARD_READERS: dict[str, Callable[..., Product | None]] = {
    "aten.convolution_backward.default": _convolution_backward,
    "transformers.grouped_mm_fallback_backward.default": _grouped_backward,
}
ALWAYS_PRODUCTS = {name.rpartition(".")[0] for name in _READERS if "conv" not in name}


def gives_gradients(node: Node) -> bool:
    return overload_name(node) in _BACKWARD_READERS


def as_written(node: Node) -> Product | None:
    if node.target is operator.getitem:
        source, position = node.args
        assert isinstance(source, Node)
        reader = _BACKWARD_READERS.get(overload_name(source)) if position == 0 else None
        product = reader(*arguments(source)) if reader else None
        return product and dataclasses.replace(product, backward=source)
    reader = _READERS.get(overload_name(node))
    return reader(*arguments(node)) if reader else None
