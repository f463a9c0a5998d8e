"""A model beside eager and Inductor, for the demo and `fusepass check`."""

from collections.abc import Callable, Mapping
from statistics import median
from typing import Any

import torch

from fusepass.runtime.timing import interleaved

HEADERS = "eager", "Inductor", "fusepass", "speed-up over eager", "over Inductor"


def contenders(model: torch.nn.Module) -> dict[str, Callable[..., Any]]:
    torch.compiler.reset()  # models may share their code, and with it Dynamo's recompile limit
    return {
        "eager": model,
        "inductor": torch.compile(model, dynamic=False),
        "fusepass": torch.compile(model, backend="fusepass", dynamic=False),
    }


def milliseconds(
    calls: Mapping[str, Callable[[], object]], device: torch.device, seconds: float
) -> dict[str, float]:
    return {name: 1000 * median(each) for name, each in interleaved(calls, device, seconds).items()}


def cells(times: Mapping[str, float]) -> list[object]:
    """Under HEADERS."""
    eager, inductor, fused = times.values()
    return [eager, inductor, fused, f"{eager / fused:.2f}x", f"{inductor / fused:.2f}x"]
