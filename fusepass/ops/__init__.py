"""The fused ops in `torch.ops.fusepass`. Importing this package registers them."""

from importlib import import_module

from wrapt import register_post_import_hook

from fusepass import targets  # noqa: F401
from fusepass.ops import autocast, autograd, gemm  # noqa: F401
from fusepass.ops.loss import forward_gradients  # noqa: F401

# Importing either library takes seconds, so our part waits until the user has.
register_post_import_hook(lambda _: import_module(f"{__name__}.dtensor.sharding"), "torch.distributed.tensor")
register_post_import_hook(lambda _: import_module(f"{__name__}.flops"), "torch.utils.flop_counter")
