"""Private PyTorch names that running and rewriting need. Those of the compiler are in `_inductor`."""

import contextlib
import ctypes
import functools
import operator
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["OpOverload", "TorchDispatchMode", "enable_python_dispatcher", "pytree"]


F = TypeVar("F", bound=Callable[..., Any])

OpOverloadPacket = torch._ops.OpOverloadPacket
HigherOrderOperator = torch._ops.HigherOrderOperator
FakeTensor = torch._subclasses.FakeTensor
FakeTensorMode = torch._subclasses.FakeTensorMode
KeySet = torch._C.DispatchKeySet
is_fake = torch._subclasses.fake_tensor.is_fake  # also inside a wrapper

SOFTMAX_BACKWARD: dict[str, Any] = {
    "softmax": torch._softmax_backward_data,
    "log_softmax": torch._log_softmax_backward_data,
}

# The calls by which Dynamo's graphs open and close an autocast region.
enter_autocast, exit_autocast = torch.amp._enter_autocast, torch.amp._exit_autocast
set_grad_enabled = torch._C._set_grad_enabled  # and the one by which they change grad mode
disable_dynamo = torch._disable_dynamo  # `torch.compiler.disable`, but it imports Dynamo only when called
# These take the shape, strides and dtype, and skip the dispatcher as Inductor's code does.
empty_on_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
# The address of the C function with which Inductor's kernels read a tensor's address.
DATA_PTR: int = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
# A view that autograd does not know of, so callers may overwrite it. Nothing else may hold the tensor.
reshaped_result = torch.ops.aten._unsafe_view.default
int_mm, grouped_mm = torch._int_mm, torch._grouped_mm
# Those in which every supported release can trace it.
GROUPED_MM_DTYPES = (torch.bfloat16,)
current_backward = torch._C._current_graph_task_id  # a new number for each backward pass, and -1 outside one
assert_on_device = torch._assert_async  # a GPU does not stop for it
is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]

# Outputs made under this guard carry no view history, so callers may write to them in place.
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView


def _keys(*names: str) -> int:
    sets = (KeySet(getattr(torch._C.DispatchKey, name)) for name in names)
    return functools.reduce(operator.or_, sets).raw_repr()


_DEVICES = "CPU", "CUDA"
_AUTOGRAD_ON_DEVICE = {_keys(device, f"Autograd{device}") for device in _DEVICES}
# A tensor's keys when it was made in inference mode, and when it was not.
_PLAIN = {
    _keys(device, f"Autocast{device}", *autograd)
    for device in _DEVICES
    for autograd in ((), (f"Autograd{device}", "ADInplaceOrView"))
}


def only_kernel_follows(keys: KeySet) -> bool:
    """Whether an op has nothing to do after autograd but run its kernel."""
    return keys.raw_repr() in _AUTOGRAD_ON_DEVICE


def redispatch(op: OpOverload, keys: KeySet, *args: Any) -> Any:
    """Continues a call after autograd."""
    with below_autograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *args)


def untraced(function: F) -> F:
    """Keeps Dynamo out of this function and all that it calls, at no cost to a call.

    Code that Dynamo has skipped can call an op, and Dynamo would then trace the op's kernel, down into
    Triton's compiler. `torch.compiler.disable` imports Dynamo, and adds microseconds to every call.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def is_transformed(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether torch.func or forward-mode differentiation is at work on these tensors."""
    if torch._C._are_functorch_transforms_active():
        return True
    return forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )


def fake(meta: torch.Tensor, device: torch.device) -> torch.Tensor:
    """It belongs to no trace, so work on it adds no guard."""
    return FakeTensor(_own_fake_mode(), meta, device)


_own_fake_mode = functools.cache(FakeTensorMode)


def was_written(tensor: torch.Tensor) -> bool:
    """Whether an in-place op may have changed this tensor, or one that shares its memory."""
    return tensor.is_inference() or tensor._version > 0


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def version_holder(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor that shares this one's count of writes, and does not keep its memory alive."""
    with torch._C._DisableTorchDispatch():
        holder = tensor.detach()
        holder.data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return holder


def release_saved_tensors(ctx: Any) -> None:
    """Frees them in the middle of a backward, unless the graph is retained."""
    ctx.maybe_clear_saved_tensors()


def are_plain(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether a kernel may read these tensors: their values are in memory, and nothing traces them."""
    for tensor in tensors:
        if torch._C._dispatch_keys(tensor).raw_repr() not in _PLAIN:
            return False
    return not torch._C._len_torch_dispatch_stack()


def is_capturing(device: torch.device) -> bool:
    """Then nothing may wait for the GPU."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def current_device() -> int:
    return torch._C._cuda_getDevice()


def current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


@functools.cache
def thread_functions() -> tuple[int | None, ...]:
    """The addresses of `at::parallel_for` and `at::get_num_threads` in torch's stable C interface."""
    library = ctypes.CDLL(torch._C.__file__)
    functions = library.torch_parallel_for, library.torch_get_num_threads
    return tuple(ctypes.cast(each, ctypes.c_void_p).value for each in functions)


def may_use_amx() -> bool:
    """Asks Linux to let this process use it."""
    return torch.cpu._init_amx()


def in_memory(x: torch.Tensor | None) -> torch.Tensor | None:
    """A gradient may be only flagged as zero or negated, which the dispatcher overlooks in a `Tensor?[]`."""
    return x.clone() if x is not None and (x.is_neg() or x._is_zerotensor()) else x


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    with _disable_current_modes(), torch._C._DisableAutocast(), torch.inference_mode(False):
        yield


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For work of our own on real tensors, which no mode, transform or default device may see or change."""
    with (
        torch._C.DisableTorchFunction(),
        temporarily_clear_interpreter_stack(),
        no_python_dispatcher(),
        outside_tracing(),
        torch.no_grad(),
    ):
        yield


def inductor_is_deterministic() -> bool:
    """Without the cost of importing Inductor."""
    config = sys.modules.get("torch._inductor.config")
    return config.deterministic if config else os.environ.get("TORCHINDUCTOR_DETERMINISTIC") == "1"


def is_packaging() -> bool:
    """Whether AOTInductor is compiling."""
    virtualized = sys.modules.get("torch._inductor.virtualized")
    return virtualized is not None and virtualized.V.aot_compilation is True


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


@functools.cache
def core_decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._decomp import core_aten_decompositions

    return dict(core_aten_decompositions().items())


def fp32_precision(backend: str) -> str:
    # `allow_tf32` and `get_float32_matmul_precision` raise once the user has set `fp32_precision`.
    return torch._C._get_fp32_precision_getter(backend, "matmul")


def schema(op: OpOverload) -> Any:
    return op._schema


def is_composite(op: OpOverload) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def size_key(size: int | torch.SymInt) -> Any:
    """A value that is equal for sizes that are always equal. Comparing keys adds no guard."""
    if isinstance(size, int):
        return size
    expr = size.node.expr
    return int(expr) if expr.is_number else expr


def size_hint(size: Any) -> int | None:
    """The size in the example that was traced, or None if it depends on data."""
    return size if isinstance(size, int) else size.node.hint


def size_at(size: Any, value: int) -> int:
    """The size where each of its symbols has this value, or the nearest that its range allows."""
    if isinstance(size, int):
        return size
    expr, ranges = size.node.expr, size.node.shape_env.var_to_range
    values = {x: max(ranges[x].lower, min(value, ranges[x].upper)) for x in expr.free_symbols}
    try:
        return int(expr.subs(values))
    except ZeroDivisionError:  # a view in groups divides by their count, and this value has no whole group
        return size_hint(size) or value


def with_graph(
    program: torch.export.ExportedProgram, module: torch.fx.GraphModule, signature: Any, calls: Any
) -> torch.export.ExportedProgram:
    """A program like this one around another graph. Weights are shared, not copied."""
    rebuilt = torch.export.ExportedProgram(
        root=module,
        graph=module.graph,
        graph_signature=signature,
        state_dict=dict(program.state_dict),
        range_constraints=dict(program.range_constraints),
        module_call_graph=calls,
        example_inputs=program.example_inputs,
        constants=dict(program.constants),
        verifiers=program.verifiers,
    )
    # The constructor derives the guards from the graph's sizes, which a loaded program has without them.
    rebuilt._guards_code = list(program._guards_code)
    # Whatever else the caller or a later PyTorch has put there.
    vars(rebuilt).update({name: value for name, value in vars(program).items() if name not in vars(rebuilt)})
    return rebuilt


def load_pt2(file: Any) -> Any:
    """`torch.export.load`, which turns the cause of a failure into a log line, without that."""
    from torch.export.pt2_archive import _package

    return _package.load_pt2(file)


REPLICATE = "_replicate_for_data_parallel"  # the method by which nn.DataParallel copies a module
