"""Every private or version-dependent Triton name: compiling, launching and interpreting a `Launch`.

Triton's own launch specialises each argument and encodes each tensor map anew, which for the Hopper kernel
takes longer than eager's two ops together. `ready` does all that once and leaves only addresses to fill in.
"""

import functools
import importlib
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from types import SimpleNamespace
from typing import Any

import numpy
import torch
import triton
import triton.language as tl
from triton.backends.nvidia import driver as nvidia
from triton.runtime import _async_compile
from triton.runtime.interpreter import InterpretedFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from fusepass.triton_kernels.codegen.steps import INTERPRETED
from fusepass.triton_kernels.common.arguments import Grouped, Launch, Pointer, Strided, TensorMap

# A plan serves every layer of its shape, and the caching allocator hands each the same addresses again.
_MAPS_KEPT = 256

_loaded: dict[tuple[str, int], tuple[Any, int]] = {}
_started: dict[str, Future[Any]] = {}
_interpreter_lock = threading.Lock()  # it patches triton.language while it runs


def is_tile_function(function: Any) -> bool:
    """Whether this is a `@triton.jit` function that can be called with one argument."""
    if type(function) not in (triton.JITFunction, InterpretedFunction):
        return False
    parameters = list(inspect.signature(function.fn).parameters.values())
    return bool(parameters) and all(each.default is not each.empty for each in parameters[1:])


@functools.cache
def has_gluon() -> bool:
    """Whether this Triton has the experimental names that the Hopper kernel is written in."""
    try:
        importlib.import_module("fusepass.triton_kernels.nvidia.hopper")
    except (ImportError, AttributeError) as error:
        warnings.warn(
            f"fusepass's Hopper kernel does not work with Triton {triton.__version__}, "
            f"so slower routes take its place: {error}",
            stacklevel=2,
        )
        return False
    return True


def loop_bound(count: int) -> Any:
    """With numpy 2.4, Triton 3.6's interpreter cannot loop up to a run-time value."""
    return tl.constexpr(count) if INTERPRETED else count


def jit_arguments(launch: Launch, tensors: Sequence[torch.Tensor] | None = None) -> dict[str, Any]:
    """The keyword arguments that Triton's JIT takes. Without tensors, they serve only to compile."""

    def filled(value: Any) -> Any:
        if isinstance(value, Pointer):
            return value if tensors is None else tensors[value.tensor]
        if isinstance(value, TensorMap):
            base = Pointer(value.tensor, value.dtype) if tensors is None else _base(value, tensors)
            return _descriptor(launch.kernel, value, base)
        if isinstance(value, Strided | Grouped):
            return value._replace(pointer=filled(value.pointer))
        return tuple(map(filled, value)) if isinstance(value, tuple) else value

    arguments = {name: filled(value) for name, value in launch.arguments.items()}
    return {**arguments, **launch.options, "enable_fp_fusion": False}  # see forms.py


def _base(tensor_map: TensorMap, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return tensors[tensor_map.tensor][..., tensor_map.start :].view(tensor_map.dtype)


def _descriptor(kernel: Any, tensor_map: TensorMap, base: Any) -> Any:
    matrix, block = tensor_map.matrix, list(tensor_map.block)
    described = (base, [matrix.rows, matrix.columns], [matrix.row_stride, 1], block)
    if INTERPRETED or not kernel.is_gluon():
        return TensorDescriptor(*described)
    from fusepass._compat import _gluon  # no other kernel needs its names

    return _gluon.descriptor(*described)


def interpret(launch: Launch, tensors: Sequence[torch.Tensor]) -> None:
    # Lanes past a tile's edge may overflow or divide by zero, and a card does not warn of that.
    with _interpreter_lock, numpy.errstate(all="ignore"):
        launch.kernel[(launch.programs,)](**jit_arguments(launch, tensors))


def compiled(launch: Launch) -> Any:
    """Compiles for the current card, or finds the result in Triton's caches. Nothing is loaded or run."""

    def here(key: str, build: Callable[[], Any], keep: Callable[[Any], None]) -> Any:
        # The other thread leaves its kernel in the disk cache. If it failed, `build` raises the cause here.
        if (started := _started.pop(key, None)) and not started.cancel():
            wait([started])
        keep(kernel := build())
        return kernel

    return _compiled_by(here, launch)


def compile_later(launch: Launch, threads: int) -> None:
    """Reads the kernel's source, and leaves the rest of Triton's compiler, which needs no GIL, to a thread.

    Reading is not safe in another thread. It asks for the current card, it swaps the warning filters in
    Triton 3.6, and before Python 3.11.8 two calls of `ast.parse` at once can fail.
    """

    def elsewhere(key: str, build: Callable[[], Any], keep: Callable[[Any], None]) -> None:
        if key not in _started and _read_source(build) and not _exiting():
            _started[key] = _pool(threads).submit(lambda: _exiting() or build())

    _compiled_by(elsewhere, launch)


class _SourceRead(Exception):
    """Stops Triton's compiler after its first stage."""


def _read_source(build: Callable[[], Any]) -> bool:
    """Makes the next `build` start from the kernel's IR. False if the disk cache has the finished kernel."""
    source = inspect.getclosurevars(build).nonlocals["src"]
    make_ir = source.make_ir

    def first_time(*args: Any) -> None:
        module = make_ir(*args)
        source.make_ir = lambda *_: module
        raise _SourceRead

    source.make_ir = first_time
    try:
        build()
    except _SourceRead:
        return True
    return False


def _exiting() -> bool:
    """Python then refuses new jobs, and waits for those in the queue."""
    return threading._SHUTTING_DOWN  # type: ignore[attr-defined]


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "fusepass-compile")


def _compiled_by(submit: Callable[..., Any], launch: Launch) -> Any:
    """Triton calls `submit` for a kernel that it does not have in memory.

    Its own `AsyncCompileMode` will not do: leaving that waits for every kernel.
    """
    # Triton 3.9 also passes a function that forgets a failed future, and `submit` never returns a future.
    mode = SimpleNamespace(submit=lambda key, build, keep, *_: submit(key, build, keep))
    token = _async_compile.active_mode.set(mode)
    try:
        return launch.kernel.run(grid=None, warmup=True, **jit_arguments(launch))
    finally:
        _async_compile.active_mode.reset(token)


def shared_bytes(launch: Launch) -> int:
    return compiled(launch).metadata.shared


def ready(launch: Launch) -> Callable[[int, Sequence[int]], None]:
    """Loads the kernel on the current card. The result launches it, given a stream and tensors' addresses."""
    kernel = compiled(launch)
    maps = iter(kernel.metadata.tensordesc_meta or ())
    # The grid, stream, function and its metadata, then profiling's metadata and two hooks.
    template: list[Any] = [launch.programs, 1, 1, None, None, kernel.packed_metadata, None, None, None]
    types, pointers, tensor_maps = [], [], []
    for name, signature in kernel.src.signature.items():
        for kind, value in _parameters(signature, launch.arguments[name]):
            if isinstance(value, TensorMap):
                tensor_maps.append((len(template), value.tensor, _encoder(value, next(maps))))
                types += ["nvTmaDesc", "i32", "i32", "i64", "i64"]
                template += [None, value.matrix.rows, value.matrix.columns, value.matrix.row_stride, 1]
                continue
            if isinstance(value, Pointer):
                pointers.append((len(template), value.tensor))
            types.append(kind)
            template.append(value)
    launcher, template[4] = _load(kernel, types)

    def run(stream: int, addresses: Sequence[int]) -> None:
        arguments = template.copy()  # another thread may be in here too
        arguments[3] = stream
        for at, tensor in pointers:
            arguments[at] = addresses[tensor]
        for at, tensor, encode in tensor_maps:
            arguments[at] = encode(addresses[tensor])
        launcher(*arguments)

    return run


def _parameters(signature: Any, value: Any) -> Iterator[tuple[str, Any]]:
    """The type and value of each part of an argument that was not compiled in."""
    if isinstance(signature, tuple):
        for part in zip(signature, value, strict=True):
            yield from _parameters(*part)
    elif signature != "constexpr":
        yield signature, value


def _load(kernel: Any, types: list[str]) -> tuple[Any, int]:
    """A launcher that takes the kernel's parameters flat, with tensor maps encoded, and the CUDA function."""
    driver = triton.runtime.driver.active
    device = driver.get_current_device()
    if (kernel.hash, device) not in _loaded:
        flat = SimpleNamespace(signature=dict(enumerate(types)), constants={})
        launcher = driver.launcher_cls(flat, kernel.metadata._replace(tensordesc_meta=None))
        # The module is never unloaded: a CUDA graph may outlive every plan that uses it.
        _, function, *_ = driver.utils.load_binary(kernel.name, kernel.kernel, kernel.metadata.shared, device)
        _loaded[kernel.hash, device] = launcher, function
    return _loaded[kernel.hash, device]


def _encoder(tensor_map: TensorMap, metadata: dict[str, Any]) -> Callable[[int], Any]:
    matrix = tensor_map.matrix
    shape, strides = (matrix.rows, matrix.columns), (matrix.row_stride, 1)
    offset = tensor_map.start * matrix.dtype.itemsize
    # Triton 3.8 added a third parameter, which the NVIDIA backend ignores.
    unused = (None,) * (len(inspect.signature(nvidia.make_tensordesc_arg).parameters) - 2)

    @functools.lru_cache(maxsize=_MAPS_KEPT)  # a map is only numbers, so it cannot go stale
    def encode(address: int) -> Any:
        base = SimpleNamespace(data_ptr=lambda: address + offset)
        described = SimpleNamespace(
            base=base, shape=shape, strides=strides, padding="zero", round_f32_to_tf32=False
        )
        return nvidia.make_tensordesc_arg(described, metadata, *unused)[0]

    return encode
