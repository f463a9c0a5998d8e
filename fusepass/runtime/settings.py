"""The settings of the process that a plan depends on."""

import os
from collections.abc import Hashable
from pathlib import Path

import torch

from fusepass._compat._torch import fp32_precision


def interpreting() -> bool:
    """Reads the variable as Triton does, without the cost of importing it."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def allows_tf32() -> bool:
    return fp32_precision("cuda") == "tf32"


def allows_bf16() -> bool:
    """Whether a CPU may round the operands of an fp32 product to bf16."""
    return fp32_precision("mkldnn") == "bf16"


def for_operand(x: torch.Tensor) -> Hashable:
    """Those that can change how a product of this operand runs."""
    is_fp32 = x.dtype is torch.float32
    return is_fp32 and allows_tf32(), x.is_cpu and (
        interpreting(),
        is_fp32 and allows_bf16(),
        torch.get_num_threads(),
    )


def cache_folder() -> Path:
    if chosen := os.environ.get("FUSEPASS_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "fusepass"
