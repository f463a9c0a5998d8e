"""How much more memory the process may take on a device."""

import re
from collections.abc import Iterator
from pathlib import Path

import torch

ROOT = Path("/")
# For each version of cgroups: its folder, and the files with its limit and what is used of that.
_UNIFIED = "sys/fs/cgroup", "memory.max", "memory.current"
_LEGACY = "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + _cached_bytes(device)
    available = (1024 * count for count in _numbers(ROOT / "proc/meminfo", r"MemAvailable:\s*"))
    return min((*available, *_left_in_cgroups()), default=torch.inf)


def _cached_bytes(device: torch.device) -> int:
    if torch.cuda.get_allocator_backend() == "pluggable":  # such as RMM, which keeps no count
        return 0
    return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def _left_in_cgroups() -> Iterator[int]:
    """A container or a batch job may have a limit on its own group, or on any above it."""
    for controller, name in re.findall(r"^\d+:(memory|):/(.*)$", _text(ROOT / "proc/self/cgroup"), re.M):
        top, limit_file, used_file = _LEGACY if controller else _UNIFIED
        for folder in (ROOT / top / each for each in (name, *Path(name).parents)):
            reclaimable = max(_numbers(folder / "memory.stat", "(?:total_)?inactive_file "), default=0)
            for limit in _numbers(folder / limit_file):
                yield limit - sum(_numbers(folder / used_file)) + reclaimable


def _numbers(path: Path, label: str = "") -> list[int]:
    return [int(number) for number in re.findall(rf"^{label}(\d+)", _text(path), re.M)]


def _text(path: Path) -> str:
    return path.read_text() if path.exists() else ""
