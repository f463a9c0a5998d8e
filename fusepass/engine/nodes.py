"""Reading FX nodes: their op, arguments and tensor metadata. Nothing here adds a shape guard."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusepass._compat._torch import FakeTensor, OpOverload, schema, size_key

Size = int | torch.SymInt

CAST_OPS = frozenset({"aten.to", "aten._to_copy", "aten.type_as", "prims.convert_element_type"})

# By the operator's id, because its hash runs in Python. Each entry holds its operator, so no id is reused.
_NAMES: dict[int, tuple[str, str, object]] = {}


def graph_modules(module: GraphModule) -> Iterator[tuple[str, GraphModule]]:
    """A module and the subgraphs in it: branches of `torch.cond`, autocast and no_grad regions."""
    return ((name, each) for name, each in module.named_modules() if isinstance(each, GraphModule))


def op_name(node: Node) -> str:
    """Such as "aten.addmm", whatever the overload. Empty for a node that calls no operator."""
    return (_NAMES.get(id(node.target)) or _names(node.target))[0]


def overload_name(node: Node) -> str:
    """Such as "aten.add.Tensor"."""
    return (_NAMES.get(id(node.target)) or _names(node.target))[1]


def _names(target: object) -> tuple[str, str, object]:
    if not isinstance(target, OpOverload):
        return "", "", target
    return _NAMES.setdefault(id(target), (str(target.overloadpacket), str(target), target))


def describe(node: Node) -> str:
    if node.op == "output":
        return "the graph's output"
    if node.target is operator.getitem:  # which the user did not write
        return describe(node.all_input_nodes[0])
    return op_name(node) or getattr(node.target, "__name__", str(node.target))


def leave_note(node: Node, key: str, text: str) -> None:
    """Unlike other metadata, a note on a node of Dynamo's graph reaches the ATen nodes that it becomes."""
    node.meta["custom"] = {**node.meta.get("custom", {}), key: text}


def note_on(node: Node, key: str) -> str | None:
    """The nodes of the backward inherit their forward's notes, which are not meant for them."""
    return None if "fwd_source_fn_stack" in node.meta else node.meta.get("custom", {}).get(key)


def arguments(node: Node) -> list[Any]:
    """Every argument in the order of the op's schema, with defaults filled in."""
    assert isinstance(node.target, OpOverload)
    rest = _parameters(node.target)[len(node.args) :]
    return [*node.args, *(node.kwargs.get(name, default) for name, default in rest)]


@functools.cache
def _parameters(op: OpOverload) -> list[tuple[str, Any]]:
    return [(parameter.name, parameter.default_value) for parameter in schema(op).arguments]


def val(node: Node) -> torch.Tensor:
    return node.meta["val"]


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), torch.Tensor)


def why_not_dense(node: Node) -> str | None:
    """What keeps a kernel from reading this node's value as plain strided memory."""
    problem = _how_it_differs(node.meta.get("val"))
    return problem and f"{problem}, and fused kernels read only plain dense tensors"


def _how_it_differs(tensor: object) -> str | None:
    if not isinstance(tensor, torch.Tensor):
        return "has no recorded shape (it may be sparse)"
    if tensor.is_nested:
        return "is a nested tensor"
    if tensor.layout != torch.strided:
        return f"is sparse ({tensor.layout})"
    if type(tensor) not in (FakeTensor, torch.Tensor, torch.nn.Parameter):
        return f"is a {type(tensor).__name__}"
    return None


def is_dense(node: object) -> bool:
    return isinstance(node, Node) and _how_it_differs(node.meta.get("val")) is None


def shape(node: Node) -> tuple[Any, ...]:
    """The node's sizes as values that can be compared freely."""
    return size_keys(node.meta["val"].shape)


def size_keys(sizes: Sequence[Size]) -> tuple[Any, ...]:
    for size in sizes:
        if type(size) is not int:
            return tuple(map(size_key, sizes))
    return tuple(sizes)


def without_leading_ones(sizes: Sequence[Any]) -> tuple[Any, ...]:
    for start, size in enumerate(sizes):
        if size != 1:
            return tuple(sizes[start:])
    return ()


def is_contiguous(node: Node) -> bool:
    tensor = val(node)
    expected: Size = 1
    sizes = shape(node)
    if 0 in sizes or size_keys(tensor.stride()) == _dense_strides(sizes):
        return True
    for size, stride in reversed(list(zip(tensor.shape, tensor.stride(), strict=True))):
        if size_key(size) == 1:
            continue
        if size_key(stride) != size_key(expected) and not statically_known_true(stride == expected):
            return False
        expected = stride * torch.sym_max(size, 1)
    return True


def is_channels_last(node: Node) -> bool:
    """For a node that is dense in some order. With one channel or one pixel, only its strides can tell."""
    tensor = val(node)
    if tensor.dim() not in (4, 5) or 0 in shape(node):
        return False
    if not is_contiguous(node):
        return True
    # Contiguous strides have 1 for the channels only if there is one pixel, and then 1 for the width too.
    strides, (_, channels, *_) = size_keys(tensor.stride()), shape(node)
    return strides[1] == 1 and strides[-1] == channels and set(shape(node)[1:]) != {1}


def _dense_strides(sizes: tuple[Any, ...]) -> tuple[int, ...] | None:
    """The usual strides for static sizes."""
    strides = [1]
    for size in reversed(sizes):
        if type(size) is not int:
            return None
        strides.append(strides[-1] * size)
    return tuple(strides[-2::-1])
