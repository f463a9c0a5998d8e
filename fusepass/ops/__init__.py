"""The fused ops in `torch.ops.fusepass`. Importing this package registers them."""

from fusepass import _dtensor
from fusepass.ops import ahead, autocast, autograd, gemm  # noqa: F401

_dtensor.import_after("fusepass.ops.sharding")
