"""Triton's private and version-dependent names. Most of them serve the cached launcher, on NVIDIA's GPUs."""

from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

# What the functions below raise once a new Triton has changed one of their names or signatures.
CHANGED = (AttributeError, ImportError, LookupError, TypeError)

# A tensor map reaches the driver as its 128 bytes, then its shape and its strides.
TENSOR_MAP_TYPES = ("nvTmaDesc", "i32", "i32", "i64", "i64")
STREAM_AT = 3  # among what a launcher takes before the parameters

_loaded: dict[tuple[str, int], tuple[Any, int]] = {}


@tl.core.builtin
def is_cuda(_semantic: Any = None) -> Any:
    """For kernels. Triton's own asks the driver, which Inductor's compiling processes may not."""
    return tl.constexpr(_semantic.builder.options.backend_name == "cuda")


def python_function(function: Any) -> Callable[..., Any] | None:
    """What `@triton.jit` was applied to, or None if this is no such function."""
    return function.fn if type(function) in (triton.JITFunction, InterpretedFunction) else None


def shared_bytes(kernel: Any) -> int:
    return kernel.metadata.shared


def fits_tensor_memory(kernel: Any) -> bool:
    """Blackwell has 512 columns of it. Our launcher bypasses the loader in which Triton checks that."""
    return (getattr(kernel.metadata, "tmem_size", None) or 0) <= 512


def in_order(kernel: Any, arguments: Mapping[str, Any]) -> list[Any]:
    """The arguments as a compiled kernel takes them."""
    return [arguments[name] for name in kernel.src.signature]


def parameters(kernel: Any, arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The type and value of each part of an argument that was not compiled in."""

    def parts(signature: Any, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(signature, tuple):
            for part in zip(signature, value, strict=True):
                yield from parts(*part)
        elif signature != "constexpr":
            yield signature, value

    return parts(tuple(kernel.src.signature.values()), in_order(kernel, arguments))


def flat_launcher(kernel: Any, types: list[str], programs: int) -> tuple[Callable[..., None], list[Any]]:
    """Loads the kernel on the current GPU. Returns its launcher, and what that takes before the parameters.

    The launcher takes the parameters flat, with addresses for pointers and with tensor maps encoded.
    """
    driver = triton.runtime.driver.active
    device = driver.get_current_device()
    if (kernel.hash, device) not in _loaded:
        flat = SimpleNamespace(signature=dict(enumerate(types)), constants={})
        launcher = driver.launcher_cls(flat, kernel.metadata._replace(tensordesc_meta=None))
        # The module is never unloaded: a CUDA graph may outlive every plan that uses it.
        _, function, *_ = driver.utils.load_binary(kernel.name, kernel.kernel, kernel.metadata.shared, device)
        _loaded[kernel.hash, device] = launcher, function
    launcher, function = _loaded[kernel.hash, device]
    # The grid, stream, function and its metadata, then profiling's metadata and two hooks.
    return launcher, [programs, 1, 1, None, function, kernel.packed_metadata, None, None, None]


def encoded_tensor_map(
    kernel: Any, number: int, address: int, shape: tuple[int, int], strides: tuple[int, int]
) -> Any:
    """For the kernel's tensor map of this number, counted in the order of its parameters."""
    from triton.backends.nvidia.driver import make_tensordesc_arg

    base = SimpleNamespace(data_ptr=lambda: address)
    described = SimpleNamespace(
        base=base, shape=shape, strides=strides, padding="zero", round_f32_to_tf32=False
    )
    # Triton 3.8 added a third parameter, which the NVIDIA backend ignores.
    unused = (None,) * (make_tensordesc_arg.__code__.co_argcount - 2)
    return make_tensordesc_arg(described, kernel.metadata.tensordesc_meta[number], *unused)[0]
