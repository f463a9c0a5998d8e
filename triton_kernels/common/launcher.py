"""Compiles, launches and interprets a `Launch`.

Triton's own launch specialises each argument and encodes each tensor map anew, which for the Hopper kernel
takes longer than eager's two ops together. The cached launcher does all that once, and leaves only addresses
to fill in. It needs Triton's private names, so where those fail, or on another vendor's GPU, Triton's runs.
"""

import contextlib
import contextvars
import functools
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy
import torch
import triton
import triton.language as tl

from fusepass._compat import _triton
from fusepass.runtime.code import Pointer
from fusepass.triton_kernels.codegen.steps import INTERPRETED
from fusepass.triton_kernels.common.arguments import Grouped, Launch, Strided, TensorMap
from fusepass.triton_kernels.common.gpus import NVIDIA, Gpu

Launcher = Callable[[int, Sequence[torch.Tensor]], None]  # takes a stream and the call's tensors

# A plan serves every layer of its shape, and the caching allocator hands each the same addresses again.
_MAPS_KEPT = 256

OPTIONS = {"enable_fp_fusion": False}  # see forms.py

_interpreter_lock = threading.Lock()  # it patches triton.language while it runs


def loop_bound(count: int) -> Any:
    """With numpy 2.4, Triton 3.6's interpreter cannot loop up to a run-time value."""
    return tl.constexpr(count) if INTERPRETED else count


def jit_arguments(launch: Launch, tensors: Sequence[torch.Tensor] | None = None) -> dict[str, Any]:
    """The keyword arguments that Triton's JIT takes. Without tensors, they serve only to compile."""

    def filled(value: Any) -> Any:
        if isinstance(value, Pointer):
            return value if tensors is None else tensors[value.tensor]
        if isinstance(value, TensorMap):
            return _descriptor(value, tensors)
        if isinstance(value, Strided | Grouped):
            return value._replace(pointer=filled(value.pointer))
        return tuple(map(filled, value)) if isinstance(value, tuple) else value

    arguments = {name: filled(value) for name, value in launch.arguments.items()}
    return {**arguments, **launch.options, **OPTIONS}


def _descriptor(tensor_map: TensorMap, tensors: Sequence[torch.Tensor] | None) -> Any:
    from fusepass._compat import _gluon  # a kernel without tensor maps must not depend on Gluon

    matrix = tensor_map.matrix
    base: Any = Pointer(tensor_map.tensor, tensor_map.dtype)
    if tensors is not None:
        base = tensors[tensor_map.tensor][..., tensor_map.start :].view(tensor_map.dtype)
    return _gluon.descriptor(base, [matrix.rows, matrix.columns], [matrix.row_stride, 1], [*tensor_map.block])


def interpret(kernel: Any, programs: int, /, *args: Any, **kwargs: Any) -> None:
    # Lanes past a tile's edge may overflow or divide by zero, and a GPU does not warn of that.
    with _interpreter_lock, numpy.errstate(all="ignore"):
        kernel[(programs,)](*args, **kwargs)


def compiled(launch: Launch) -> Any:
    """Compiles for the current GPU, or finds the result in Triton's caches. Nothing is loaded or run."""
    return launch.kernel.warmup(grid=None, **jit_arguments(launch))


def compile_together(launches: Iterable[Launch], pool: Executor) -> None:
    """Fills Triton's caches. What fails here, `compiled` tries again, and it raises the cause."""

    def submit_all() -> None:
        # In each thread, Triton 3.6 swaps the process's warning filters.
        with warnings.catch_warnings(), triton.AsyncCompileMode(pool, ignore_errors=True):
            for launch in launches:
                with contextlib.suppress(Exception):
                    compiled(launch)

    contextvars.Context().run(submit_all)  # the caller may have a mode of its own, and they do not nest


def ready(launch: Launch, gpu: Gpu) -> Launcher:
    """Compiles the kernel, and loads it on the current GPU."""
    kernel = compiled(launch)
    if gpu.vendor != NVIDIA:
        return _tritons_launcher(kernel, launch)

    def instead(error: Exception) -> Launcher:
        warnings.warn(
            f"fusepass's cached launcher does not work with Triton {triton.__version__}, "
            f"so each launch takes the CPU longer: {error}",
            stacklevel=1,
        )
        return _tritons_launcher(kernel, launch)

    try:
        launcher = _cached_launcher(kernel, launch)
    except _triton.CHANGED as error:
        return instead(error)

    def run(stream: int, tensors: Sequence[torch.Tensor]) -> None:
        nonlocal launcher
        try:
            launcher(stream, tensors)
        except _triton.CHANGED as error:  # raised over its arguments, before anything is launched
            launcher = instead(error)
            launcher(stream, tensors)

    return run


def _tritons_launcher(kernel: Any, launch: Launch) -> Launcher:
    """It skips the JIT's look-up, which could compile another binary than the one that was checked."""
    start = kernel[launch.programs, 1, 1]
    return lambda stream, tensors: start(
        *_triton.in_order(kernel, jit_arguments(launch, tensors)), stream=stream
    )


def _cached_launcher(kernel: Any, launch: Launch) -> Launcher:
    types: list[str] = []
    values: list[Any] = []
    pointers: list[tuple[int, int]] = []
    tensor_maps: list[tuple[int, int, Callable[[int], Any]]] = []
    for kind, value in _triton.parameters(kernel, launch.arguments):
        if isinstance(value, TensorMap):
            tensor_maps.append((len(values), value.tensor, _encoder(kernel, len(tensor_maps), value)))
            types += _triton.TENSOR_MAP_TYPES
            values += [None, value.matrix.rows, value.matrix.columns, value.matrix.row_stride, 1]
            continue
        if isinstance(value, Pointer):
            pointers.append((len(values), value.tensor))
        types.append(kind)
        values.append(value)
    start, header = _triton.flat_launcher(kernel, types, launch.programs)
    first = len(header)

    def run(stream: int, tensors: Sequence[torch.Tensor]) -> None:
        arguments = header + values  # a copy, since another thread may be in here too
        arguments[_triton.STREAM_AT] = stream
        for at, tensor in pointers:
            arguments[first + at] = tensors[tensor].data_ptr()
        for at, tensor, encode in tensor_maps:
            arguments[first + at] = encode(tensors[tensor].data_ptr())
        start(*arguments)

    return run


def _encoder(kernel: Any, number: int, tensor_map: TensorMap) -> Callable[[int], Any]:
    matrix = tensor_map.matrix
    shape, strides = (matrix.rows, matrix.columns), (matrix.row_stride, 1)
    offset = tensor_map.start * matrix.dtype.itemsize

    @functools.lru_cache(maxsize=_MAPS_KEPT)  # a map is only numbers, so it cannot go stale
    def encode(address: int) -> Any:
        return _triton.encoded_tensor_map(kernel, number, address + offset, shape, strides)

    return encode
