"""Makes an AOTInductor package refuse inputs that it was not compiled for.

AOTInductor checks them only if a variable is set where it runs, and even then not their number of dimensions,
that two dynamic sizes agree, or the program's guards. Any kernel would read outside such a tensor.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._inductor import config, ir
from torch._inductor.codegen.cpp_utils import DEVICE_TO_INT, cexpr
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree

_HOOK = "_pre_fusion_custom_pass"  # the first that runs once there is a wrapper to write to
_MARK = "// The inputs are checked for fusepass's kernels."


def checking_inputs(program: torch.export.ExportedProgram, patches: dict[str, Any]) -> dict[str, Any]:
    """Settings that add the checks, also where no kernel of ours does, and with the program's guards."""
    users = patches.get(_HOOK, getattr(config, _HOOK))

    def hook(nodes: Any) -> Any:
        refuse_wrong_inputs(program)
        return users(nodes) if users else nodes

    return patches | {_HOOK: hook}


def refuse_wrong_inputs(program: torch.export.ExportedProgram | None = None) -> None:
    """Puts the checks before all other code of the graph that is being packaged, unless they are there."""
    graph: Any = V.graph
    while hasattr(graph, "parent"):
        graph = graph.parent
    if not graph.aot_mode or graph.is_const_graph or _MARK in graph.wrapper_code.lines[:1]:
        return
    tensors = {
        name: (at, graph.graph_inputs_original[name])
        for at, (name, x) in enumerate(graph.graph_inputs.items())
        if isinstance(x, ir.TensorBox)
    }
    conditions = [each for name, (at, x) in tensors.items() for each in _layout(name, f"input {at}", x)]
    shapes = {at: x.get_size() for at, x in tensors.values()}
    conditions += _ranges(shapes, graph.sizevars.shape_env)
    conditions += _guards(program, list(shapes.values())) if program and program._guards_code else []
    lines = [f"if (!({test})) throw std::runtime_error({_quoted(message)});" for test, message in conditions]
    graph.wrapper_code.lines[:0] = [_MARK, *lines]


def _quoted(message: str) -> str:
    return json.dumps(f"this package cannot take these inputs: {message}")


def _layout(name: str, title: str, x: Any) -> Iterator[tuple[str, str]]:
    dtype, device, shape = str(x.get_dtype()).removeprefix("torch."), x.get_device().type, x.get_size()
    yield f"{_asked('dtype', name)} == aoti_torch_dtype_{dtype}()", f"{title} must be {dtype}"
    yield f"{_asked('device_type', name)} == {DEVICE_TO_INT[device]}", f"{title} must be a {device} tensor"
    sizes = (f"{name}.sizes()[{dim}] == {cexpr(size)}" for dim, size in enumerate(shape))
    tests = f"{_asked('dim', name, 'int64_t')} == {len(shape)}", *sizes
    yield " && ".join(tests), f"{title} must have the shape {list(shape)}"
    # The stride of a dimension with one element, or of an empty tensor, leads nowhere.
    is_empty = "".join(f"{name}.sizes()[{dim}] == 0 || " for dim in range(len(shape)))
    for dim, stride in enumerate(x.get_stride()):
        test = f"{is_empty}{name}.sizes()[{dim}] == 1 || {name}.strides()[{dim}] == {cexpr(stride)}"
        yield test, f"{title} must have the strides {list(x.get_stride())}, as its example had"


def _ranges(shapes: dict[int, Sequence[Any]], sizes: ShapeEnv) -> Iterator[tuple[str, str]]:
    """`shapes` are by the input's position. A symbol is named by the first dimension that has it."""
    titles: dict[sympy.Symbol, str] = {}
    for at, shape in shapes.items():
        for dim, size in enumerate(map(sympy.sympify, shape)):
            for symbol in sorted(size.free_symbols, key=str):
                title = f"dimension {dim} of input {at}"
                titles.setdefault(symbol, title if size == symbol else f"{title} is {size}, and {symbol}")
    for symbol, title in titles.items():
        limits = sizes.var_to_range[symbol]
        if limits.lower > 2:  # export assumes 2 of every size, and then allows less
            yield f"{symbol} >= {limits.lower}", f"{title} must be at least {limits.lower}"
        if limits.upper < 2**62:
            yield f"{symbol} <= {limits.upper}", f"{title} must be at most {limits.upper}"


def _guards(program: Any, shapes: Sequence[Sequence[Any]]) -> Iterator[tuple[str, str]]:
    """The guards are Python. Run on sizes of which nothing is known, they leave their conditions behind."""
    sizes, real, remaining = ShapeEnv(), dict[Any, Any](), iter(shapes)

    def unknown(hint: int, size: Any) -> Any:
        if not sympy.sympify(size).free_symbols:
            return hint
        symbol = sizes.create_symbol(hint, ConstantSource(f"size{len(real)}"), DimDynamic.DYNAMIC)
        real[symbol] = size
        return sizes.create_symintnode(symbol, hint=hint)

    with unset_fake_temporarily():
        check = program.module()._guards_fn.forward
    with FakeTensorMode(shape_env=sizes):
        leaves = pytree.tree_leaves(program.example_inputs)
        check(
            *(
                torch.empty(list(map(unknown, x.shape, next(remaining)))) if torch.is_tensor(x) else x
                for x in leaves
            )
        )
    for condition in (guard.expr.xreplace(real) for guard in sizes.guards):
        yield cexpr(condition), f"the program was exported for sizes with {condition}"


def _asked(what: str, tensor: str, kind: str = "int32_t") -> str:
    return f"[&] {{ {kind} found = -1; aoti_torch_get_{what}({tensor}, &found); return found; }}()"
