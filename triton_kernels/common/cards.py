"""What runs the kernels for a device: an NVIDIA card, Triton's interpreter, or nothing."""

import functools
from typing import Any, NamedTuple

import torch

from fusepass.runtime.settings import interpreting


class Card(NamedTuple):
    name: str
    capability: int  # 90 for sm_90
    processors: int
    shared_bytes: int  # the most that one program may use


INTERPRETER = Card("Triton's interpreter", 0, 2, 0)
HOPPER = 90
OLDEST = 80  # earlier cards have neither bf16 nor TF32 tensor cores


def card_of(device: torch.device) -> Card | None:
    if device.type in ("cpu", "cuda") and interpreting():
        return INTERPRETER
    # A graph of fake CUDA tensors can be compiled on a machine with no card.
    if (
        device.type != "cuda"
        or torch.version.hip
        or not (torch.cuda.is_initialized() or torch.cuda.is_available())
    ):
        return None
    card = _cuda_card(torch.cuda.current_device() if device.index is None else device.index)
    return card if card.capability >= OLDEST else None


@functools.cache
def _cuda_card(index: int) -> Card:
    found: Any = torch.cuda.get_device_properties(index)  # its stub lacks the last field
    capability = 10 * found.major + found.minor
    return Card(found.name, capability, found.multi_processor_count, found.shared_memory_per_block_optin)
