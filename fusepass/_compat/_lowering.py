"""Inductor's private IR and wrapper code, as far as it takes to write a call of our own kernels into them.

A call is an `ExternKernel` that mutates empty buffers, as a user's Triton kernel is. Unlike a template, it is
offered no nodes to fuse, and may have any number of results.
"""

import functools
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.codegen.common import ArgName, SizeArg, TensorArg
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.codegen.triton_utils import config_of, signature_to_meta
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.runtime.triton_heuristics import FixedGrid
from torch._inductor.utils import convert_shape_to_inductor, convert_shape_to_symint
from torch._inductor.virtualized import V
from torch.fx import Graph, Node

Value: Any = ir.IRNode  # a tensor in Inductor's IR

_TRITON_SOURCE = """{imports}
{preamble}

@triton_heuristics.template(
    num_stages={stages},
    num_warps={warps},
    triton_meta={triton_meta!r},
    inductor_meta={inductor_meta!r},
    filename=__file__,
)
@triton.jit
def {name}({parameters}):
{body}
"""


def current_node() -> Node:
    return V.graph.current_node


def writes_cpp() -> bool:
    return V.graph.cpp_wrapper


def as_op(op: Any, *args: Any) -> Any:
    """The generated code calls the op through the dispatcher."""
    return lowering.fallback_handler(op, add_to_fallback_set=False)(*args)


def in_memory(x: Any) -> Any:
    """Computed into a buffer, or a view of one, whose strides no longer change."""
    realized = ir.ExternKernel.realize_input(x)
    ir.as_storage_and_layout(realized, freeze=True)
    return realized if isinstance(realized, ir.TensorBox) else ir.TensorBox(realized)


def prefer_contiguous(x: Any) -> None:
    """Settles the strides of a tensor that Inductor is still free to lay out. It never copies one."""
    if isinstance(x, ir.TensorBox) and isinstance(x.data, ir.StorageBox):
        x.realize()
        if isinstance(x.data.data, ir.ComputedBuffer) and isinstance(x.get_layout(), ir.FlexibleLayout):
            ir.as_storage_and_layout(x, freeze=True, stride_order=list(reversed(range(len(x.get_size())))))


def contiguous(x: Any) -> Any:
    return in_memory(ir.ExternKernel.require_contiguous(lowering.clone(x)))


def is_dense(x: Any) -> bool:
    layout = in_memory(x).get_layout()
    return layout.offset == 0 and layout.is_contiguous()


def layout_of(x: Any) -> tuple[Any, ...]:
    """The shape, strides, offset, dtype and device of a tensor that is in memory."""
    layout = x.get_layout()
    shape, strides, (offset,) = map(_symints, (layout.size, layout.stride, [layout.offset]))
    return shape, strides, offset, x.get_dtype(), x.get_device()


def _symints(sizes: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(convert_shape_to_symint([V.graph.sizevars.simplify(sympy.sympify(size)) for size in sizes]))


def fake(x: Any) -> torch.Tensor:
    shape, strides, _, dtype, device = layout_of(x)
    with V.fake_mode, V.graph.sizevars.shape_env.suppress_guards():
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def allocate(shape: Sequence[Any], dtype: torch.dtype, device: torch.device, zeroed: bool) -> Any:
    sizes = convert_shape_to_inductor(shape)
    if zeroed:
        return contiguous(lowering.full(sizes, 0, dtype=dtype, device=device))
    return lowering.empty_strided(sizes, None, dtype=dtype, device=device)


def allocate_permuted(
    shape: Sequence[Any], order: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Any:
    """`order` lists the dimensions from the outermost in memory to the innermost."""
    sizes, strides, step = convert_shape_to_inductor(shape), {}, sympy.S.One
    for dim in reversed(order):
        strides[dim], step = step, step * sizes[dim]
    return lowering.empty_strided(sizes, [strides[dim] for dim in sorted(order)], dtype=dtype, device=device)


def placeholder(shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Any:
    """A tensor of this shape in the memory of one element, which is never written."""
    return lowering.expand(allocate([1] * len(shape), dtype, device, zeroed=False), list(shape))


def viewed(x: Any, shape: Sequence[Any]) -> Any:
    return lowering.view(x, list(shape))


def register(op: Any, lower: Callable[..., Any]) -> None:
    lowering.lowerings[op] = lower


def inline(graph: Graph, inputs: Sequence[Any]) -> list[Any]:
    """Lowers ATen ops as if they stood in the graph. Each rounds its result, as it does in eager."""
    module: Any = graph.owning_module
    view_to_reshape(module)
    for node in graph.nodes:
        node.meta["low_precision_pointwise_barrier"] = True
    return list(lowering.process_subgraph_nodes(module, list(inputs)))


class NativeCall(ir.ExternKernel):
    """`write` gets the tensors as the wrapper names them, and adds the calls with the functions below."""

    def __init__(
        self, read: Sequence[Any], written: Sequence[Any], sizes: Sequence[Any], write: Callable[..., None]
    ) -> None:
        self.device, self._write = written[0].get_device(), write
        nothing = ir.NoneLayout(device=self.device)
        tensors = self.unwrap_storage([*read, *written])
        super().__init__(None, nothing, tensors, tuple(convert_shape_to_inductor(sizes)))
        self.mutation_outputs = [ir.MutationOutput(nothing, each, self) for each in written]
        V.graph.register_operation(self)

    def get_outputs(self) -> list[Any]:
        return list(self.mutation_outputs)

    def get_device(self) -> torch.device | None:
        return self.device

    def codegen(self, wrapper: Any) -> None:
        self._write([_cheapest(each) for each in self.inputs])


def _cheapest(x: Any) -> Any:
    """A kernel takes only an address, and making a view costs as much as calling a small one."""
    is_whole = isinstance(x, ir.ReinterpretView) and x.layout.offset == 0 and x.dtype == x.data.dtype
    return x.data if is_whole else x


def _size(x: Any) -> sympy.Expr:
    return V.graph.sizevars.simplify(convert_shape_to_inductor([x])[0])


def _defined(key: str, stem: str, define: Callable[[str], object]) -> str:
    """The name of what is defined once in each file."""
    wrapper = V.graph.wrapper_code
    if key not in wrapper.src_to_kernel:
        wrapper.src_to_kernel[key] = f"{stem}_{wrapper.next_kernel_suffix()}"
        define(wrapper.src_to_kernel[key])
    return wrapper.src_to_kernel[key]


def call_host(
    arguments: Sequence[Any], module: str, python: str, cpp: Callable[[str], Sequence[str]] | None
) -> None:
    wrapper = V.graph.wrapper_code

    def in_python(name: str) -> None:
        wrapper.add_import_once(f"import {module}")
        wrapper.define_kernel(name, python, gpu=False)

    def in_cpp(name: str) -> None:
        assert cpp is not None
        *shared, own = cpp(name)
        for text in shared:
            _defined(
                text,
                name,
                functools.partial(wrapper.define_kernel, kernel_body=text, gpu=False, cpp_definition=""),
            )
        wrapper.define_kernel(name, own, gpu=False, cpp_definition=own[: own.index(")") + 1] + ";")

    texts = [
        x.codegen_reference() if isinstance(x, Value) else wrapper.codegen_sizevar(_size(x))
        for x in arguments
    ]
    types = ["void*" if isinstance(x, Value) else "int64_t" for x in arguments]
    name = _defined(python, "fusepass_kernel", in_cpp if writes_cpp() else in_python)
    wrapper.generate_kernel_call(name, texts, device=torch.device("cpu"), triton=False, arg_types=types)


def call_triton(
    arguments: Mapping[str, Any],
    programs: Any,
    options: Mapping[str, Any],
    stem: str,
    preamble: str,
    body: str,
) -> None:
    """As Inductor defines and launches a template of its own."""
    wrapper, device = V.graph.wrapper_code, V.graph.get_current_device_or_throw()
    values = [x if isinstance(x, Value) else _size(x) for x in arguments.values()]
    triton_meta: Any = _triton_meta(dict(zip(arguments, values, strict=True)), device)
    triton_meta["enable_fp_fusion"] = options["enable_fp_fusion"]
    inductor_meta = FixedGrid.setup_grid_as_args()

    def source(name: str) -> str:
        return _TRITON_SOURCE.format(
            imports=TritonKernel.gen_common_triton_imports(),
            preamble=preamble,
            stages=options.get("num_stages", 3),
            warps=options["num_warps"],
            triton_meta=triton_meta,
            inductor_meta={"kernel_name": name, **TritonKernel.inductor_meta_common(), **inductor_meta},
            name=name,
            parameters=", ".join(arguments),
            body=textwrap.indent(body, "    "),
        )

    def define(name: str) -> None:
        text = source(name).replace("\\", "\\\\").replace("'''", r"\'\'\'").replace('"""', r"\"\"\"")
        wrapper.define_kernel(
            name, f"async_compile.triton({name!r}, '''\n{text}''', device_str={device.type!r})"
        )

    values += _size(programs), sympy.S.One, sympy.S.One
    wrapper.generate_kernel_call(
        _defined(source(stem), stem, define),
        [x.codegen_reference() if isinstance(x, Value) else x for x in values],
        device=device,
        arg_types=[x.get_dtype() if isinstance(x, Value) else type(x) for x in values],
        raw_keys=[*arguments, None, None, None],
        raw_args=values,
        triton_meta=triton_meta,
        inductor_meta=inductor_meta,
    )


def _triton_meta(arguments: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    signature: list[Any] = [
        TensorArg(name, x.get_name(), x.get_dtype(), x.get_layout().offset) if isinstance(x, Value)
        # Inductor would compile a 1 in, and those that are left here must stay arguments.
        else SizeArg(name, sympy.Integer(3) if x == 1 else x)
        for name, x in arguments.items()
    ]  # fmt: skip
    types = signature_to_meta(signature, size_dtype="tl.int64", argdefs=list(map(ArgName, arguments)))
    types |= {name: "i32" for name, x in arguments.items() if isinstance(x, sympy.Integer) and x < 2**31}
    return {
        "signature": types,
        "device": DeviceProperties.create(device),
        "constants": {},
        "configs": [config_of(signature)],
    }
