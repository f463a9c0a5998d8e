"""Makes the `offline` process treat CPU tensors as if they were on a GPU, with the stub as driver.

Everything from `launch.gemm` down to cuLaunchKernelEx is real: Triton's compiler, launcher and tensor maps.
"""

import contextlib
import ctypes
import os
import re
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver

from fusepass._compat import _torch
from fusepass.triton_kernels.common import gpus
from tests.triton_kernels.cases import GPUS, H100

state = SimpleNamespace(gpu=H100, stream=0, current_device=None, guards=0, library=None)


class Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_uint64),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


class Launched(NamedTuple):
    cubin_address: int
    grid: tuple
    block: tuple
    shared_bytes: int
    stream: int
    attribute_count: int
    parameters: list  # the bytes of each


def install():
    state.library = ctypes.CDLL(f"{os.environ['TRITON_LIBCUDA_PATH']}/libcuda.so.1", ctypes.RTLD_GLOBAL)
    driver = CudaDriver()
    # Triton keeps compiled kernels by device number, so each kind of GPU gets its own.
    driver.get_current_device = lambda: [gpu.arch for gpu in GPUS].index(state.gpu.arch)
    driver.get_current_target = target
    driver.get_current_stream = _torch.current_stream = lambda device: state.stream
    triton.runtime.driver.set_active(driver)
    gpus.gpu_of = lambda device: state.gpu
    _torch.current_device = lambda: state.current_device
    _torch.empty_on_gpu = lambda shape, strides, dtype: torch.empty(shape, dtype=dtype)
    torch.cuda.device = guard
    torch.cuda.set_device = lambda index: state.library.cuCtxSetCurrent(ctypes.c_void_p(1))


def target():
    """A kernel for an AMD GPU compiles here, but cannot be launched."""
    if state.gpu.vendor == gpus.AMD:
        return GPUTarget("hip", state.gpu.arch, 64)
    return GPUTarget("cuda", int(state.gpu.arch.removeprefix("sm_")), 32)


@contextlib.contextmanager
def guard(index):
    previous, state.current_device = state.current_device, index
    state.guards += 1
    yield
    state.current_device = previous


@contextlib.contextmanager
def pretending(**changes):
    previous = {name: getattr(state, name) for name in changes}
    vars(state).update(changes)
    try:
        yield
    finally:
        vars(state).update(previous)


def maps_encoded():
    return ctypes.c_int.in_dll(state.library, "maps_encoded").value


def parameter_sizes(kernel):
    """As the PTX declares them, which is how the real driver knows how much to copy."""
    declared = re.search(r"\.entry \w+\((.*?)\)", kernel.asm["ptx"], re.DOTALL)[1]
    found = re.findall(r"\.param .*?\.[bsu](\d+) .*?_param_\d+(?:\[(\d+)\])?", declared)
    return [int(bits) // 8 * int(count or 1) for bits, count in found]


def cubin_address(kernel):
    return ctypes.cast(ctypes.c_char_p(kernel.kernel), ctypes.c_void_p).value


@contextlib.contextmanager
def launches(kernels=()):
    """Collects what reaches the driver, with the parameters of the given compiled kernels."""
    sizes, seen = {cubin_address(kernel): parameter_sizes(kernel) for kernel in kernels}, []

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(Config), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
    def on_launch(pointer, function, parameters):
        config = pointer.contents
        values = [ctypes.string_at(parameters[at], size) for at, size in enumerate(sizes.get(function, ()))]
        shape = tuple(config.grid), tuple(config.block)
        seen.append(
            Launched(function, *shape, config.shared_bytes, config.stream, config.attribute_count, values)
        )

    hook = ctypes.c_void_p.in_dll(state.library, "on_launch")
    hook.value = ctypes.cast(on_launch, ctypes.c_void_p).value
    try:
        yield seen
    finally:
        hook.value = None
