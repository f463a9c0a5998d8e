"""What runs the kernels for a device: a GPU, Triton's interpreter, or nothing."""

import functools
import importlib.util
from typing import Any, NamedTuple

import torch

from fusepass.runtime.settings import interpreting


class Gpu(NamedTuple):
    name: str
    vendor: str
    arch: str  # as its compiler calls it
    processors: int
    shared_bytes: int  # the most that one program may use


NVIDIA, AMD = "nvidia", "amd"
HOPPER, MI200 = "sm_90", "gfx90a"
INTERPRETER = Gpu("Triton's interpreter", "interpreter", "", 2, 0)


@functools.cache
def triton_version() -> str | None:
    """None without Triton. Each GPU build of torch brings its own, in a distribution of another name."""
    return importlib.import_module("triton").__version__ if importlib.util.find_spec("triton") else None


def gpu_of(device: torch.device) -> Gpu | None:
    if device.type in ("cpu", "cuda") and interpreting():
        return INTERPRETER
    # A graph of fake CUDA tensors can be compiled on a machine with no GPU.
    if device.type != "cuda" or not (torch.cuda.is_initialized() or torch.cuda.is_available()):
        return None
    return _gpu(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _gpu(index: int) -> Gpu | None:
    if not triton_version():
        return None
    found: Any = torch.cuda.get_device_properties(index)  # its stub lacks the last field
    if torch.version.hip:
        arch = found.gcnArchName.partition(":")[0]
        gpu = Gpu(found.name, AMD, arch, found.multi_processor_count, found.shared_memory_per_block)
        return gpu if arch in (MI200, "gfx942", "gfx950") else None
    if found.major < 8:  # earlier GPUs have neither bf16 nor TF32 tensor cores
        return None
    arch = f"sm_{found.major}{found.minor}"
    return Gpu(found.name, NVIDIA, arch, found.multi_processor_count, found.shared_memory_per_block_optin)
