"""The fused ops in `torch.ops.fusepass`. Importing this package registers them."""

from fusepass.ops import autocast, autograd, gemm  # noqa: F401
