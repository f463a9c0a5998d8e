"""The fused ops in `torch.ops.fusepass`. Importing this package registers them."""

from fusepass import _dtensor, targets  # noqa: F401
from fusepass.ops import ahead, autocast, autograd, gemm  # noqa: F401

_dtensor.import_after("fusepass.ops.sharding")
