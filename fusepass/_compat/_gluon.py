"""Gluon's version-dependent names. Gluon is experimental, so only the Hopper kernel may depend on these."""

from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

__all__ = [
    "descriptor",
    "gl",
    "gluon",
    "hopper",
    "mbarrier",
    "reinterpret",
    "store_wait",
    "tma",
    "tma_load",
    "tma_store",
]

# Triton 3.9 renamed both copies, and left the old names as stubs that raise.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
store_wait = tma.store_wait
# The same memory under another shape. Triton 3.9 made it public.
reinterpret = (
    getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
)

_DTYPES = {torch.float16: gl.float16, torch.bfloat16: gl.bfloat16, torch.uint8: gl.uint8}


def descriptor(base: Any, shape: list[int], strides: list[int], block: list[int]) -> Any:
    layout = gl.NVMMASharedLayout.get_default_for(block, _DTYPES[base.dtype])
    return TensorDescriptor(base, shape, strides, block, layout)
