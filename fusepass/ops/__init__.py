"""The fused ops in `torch.ops.fusepass`. Importing this package registers them."""

import importlib

from fusepass import _dtensor, targets  # noqa: F401
from fusepass._imports import after_import
from fusepass.ops import ahead, autocast, autograd, gemm  # noqa: F401

_dtensor.import_after("fusepass.ops.sharding")
# That module imports Triton.
after_import("torch.utils.flop_counter", lambda: importlib.import_module("fusepass.ops.flops"))
