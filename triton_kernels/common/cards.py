"""What runs the kernels for a device: a card, Triton's interpreter, or nothing."""

import functools
import importlib.util
from typing import Any, NamedTuple

import torch

from fusepass.runtime.settings import interpreting


class Card(NamedTuple):
    name: str
    vendor: str
    arch: str  # as its compiler calls it
    processors: int
    shared_bytes: int  # the most that one program may use


NVIDIA, AMD = "nvidia", "amd"
HOPPER, MI200 = "sm_90", "gfx90a"
INTERPRETER = Card("Triton's interpreter", "interpreter", "", 2, 0)


@functools.cache
def triton_version() -> str | None:
    """None without Triton. Each GPU build of torch brings its own, in a distribution of another name."""
    return importlib.import_module("triton").__version__ if importlib.util.find_spec("triton") else None


def card_of(device: torch.device) -> Card | None:
    if device.type in ("cpu", "cuda") and interpreting():
        return INTERPRETER
    # A graph of fake CUDA tensors can be compiled on a machine with no card.
    if device.type != "cuda" or not (torch.cuda.is_initialized() or torch.cuda.is_available()):
        return None
    return _card(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _card(index: int) -> Card | None:
    if not triton_version():
        return None
    found: Any = torch.cuda.get_device_properties(index)  # its stub lacks the last field
    if torch.version.hip:
        arch = found.gcnArchName.partition(":")[0]
        card = Card(found.name, AMD, arch, found.multi_processor_count, found.shared_memory_per_block)
        return card if arch in (MI200, "gfx942", "gfx950") else None
    if found.major < 8:  # earlier cards have neither bf16 nor TF32 tensor cores
        return None
    arch = f"sm_{found.major}{found.minor}"
    return Card(found.name, NVIDIA, arch, found.multi_processor_count, found.shared_memory_per_block_optin)
