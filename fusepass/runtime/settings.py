"""The settings of the process that a plan depends on."""

import collections
import contextlib
import contextvars
import functools
import hashlib
import os
from collections.abc import Hashable, Iterator
from pathlib import Path

import torch

from fusepass._compat._torch import current_backward, fp32_precision, inductor_is_deterministic

# Set while a graph runs that was compiled with Inductor's option `deterministic`, which its ops cannot see.
_untimed = contextvars.ContextVar("untimed", default=False)
_untimed_backwards = collections.deque[int](maxlen=16)  # the last few passes through such a graph


def _is_on(variable: str, default: str = "0") -> bool:
    return (os.environ.get(variable) or default).lower() in ("1", "true", "on", "yes", "y")


def interpreting() -> bool:
    """Reads the variable as Triton does, without the cost of importing it."""
    return _is_on("TRITON_INTERPRET")


def is_strict() -> bool:
    return _is_on("FUSEPASS_STRICT")


def checks_kernels() -> bool:
    return _is_on("FUSEPASS_SELF_CHECK", "1")


def disabled() -> list[str]:
    return sorted(set(os.environ.get("FUSEPASS_DISABLE", "").replace(",", " ").split()))


def allows_timing() -> bool:
    """A timed choice may differ between two runs, and with it the last bits of a result."""
    return _is_on("FUSEPASS_TIMING", "1") and not (_is_deterministic() or inductor_is_deterministic())


def _is_deterministic() -> bool:
    is_untimed = _untimed.get() or current_backward() in _untimed_backwards
    return is_untimed or torch.are_deterministic_algorithms_enabled()


@contextlib.contextmanager
def untimed() -> Iterator[None]:
    token = _untimed.set(True)
    try:
        yield
    finally:
        _untimed.reset(token)


def untime_backward() -> None:
    """For the rest of the backward pass that is running."""
    _untimed_backwards.append(current_backward())


def allows_tf32() -> bool:
    return fp32_precision("cuda") == "tf32"


def allows_bf16() -> bool:
    """Whether a CPU may round the operands of an fp32 product to bf16."""
    return fp32_precision("mkldnn") == "bf16"


def for_operand(x: torch.Tensor) -> Hashable:
    """Those that can change how a product of this operand runs. Every call of an op asks."""
    if x.dtype is not torch.float32:
        return _is_deterministic()
    return _is_deterministic(), allows_tf32(), x.is_cpu and allows_bf16()


def cache_folder() -> Path:
    if chosen := os.environ.get("FUSEPASS_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "fusepass"


@functools.cache
def source_digest(*folders: str) -> str:
    """Of these folders of the package, or of all of it."""
    # Unlike a recursive glob, this follows the links to the folders beside the package.
    walks = (os.walk(Path(__file__).parents[1] / each, followlinks=True) for each in folders or [""])
    files = (Path(folder, name) for walk in walks for folder, _, names in walk for name in names)
    sources = sorted(file for file in files if file.suffix in (".py", ".h", ".cpp"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()


def exists(device: torch.device) -> bool:
    """A graph of fake CUDA tensors can be compiled on a machine with no GPU."""
    return device.type != "cuda" or torch.cuda.is_available()
