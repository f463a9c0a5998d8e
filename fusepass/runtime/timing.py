"""Times calls side by side, for the demo and `fusepass bench`."""

import platform
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

_LEAST_ROUNDS = 5
# A sample is this long, so that waiting for the device is a small part of it.
_SAMPLE_SECONDS = 0.01


def interleaved(
    calls: Mapping[str, Callable[[], object]], device: torch.device, seconds: float
) -> dict[str, list[float]]:
    """Seconds per call, for each call in each round. Taking turns spreads the machine's drift over all."""
    for call in calls.values():
        call()  # compiles the kernels
    counts = {name: max(1, round(_SAMPLE_SECONDS / _time(call, 1, device))) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    turns, end = list(calls), time.monotonic() + seconds
    while len(samples[turns[0]]) < _LEAST_ROUNDS or time.monotonic() < end:
        for name in turns:
            samples[name].append(_time(calls[name], counts[name], device))
        turns.reverse()
    return samples


def _time(call: Callable[[], object], count: int, device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait(device)
    start = time.perf_counter()
    for _ in range(count):
        call()
    wait(device)
    return (time.perf_counter() - start) / count


def hardware(device: torch.device) -> str:
    """What a time on this device was measured on."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return str(device)
    threads = torch.get_num_threads()
    return f"{cpu_name()} ({torch.backends.cpu.get_cpu_capability()}, {threads} thread{'s' * (threads > 1)})"


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.machine()
