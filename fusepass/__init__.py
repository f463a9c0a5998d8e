"""Fuses matmul + bias + activation in PyTorch graphs, forward and backward, into Triton and C++ kernels."""

import functools
import importlib.metadata
from typing import Any

from wrapt import register_post_import_hook

from fusepass import ops  # noqa: F401 (importing `ops` registers torch.ops.fusepass)
from fusepass.frontends.api import backend_report, explain, fuse, inductor_pass, package, unfuse
from fusepass.frontends.prepare import prepare
from fusepass.ops.gemm import OVERLOADS
from fusepass.patterns import DEFAULT_PATTERNS
from fusepass.patterns.user.activation import activation
from fusepass.patterns.user.fusion import pattern
from fusepass.report import Report
from fusepass.tuner import tune

__all__ = [
    "DEFAULT_PATTERNS",
    "Report",
    "activation",
    "backend_report",
    "explain",
    "fuse",
    "inductor_pass",
    "package",
    "pattern",
    "prepare",
    "tune",
    "unfuse",
]


def _lower(*args: Any) -> Any:
    from fusepass.frontends.compile.lowering import lower

    return lower(*args)


# Importing Inductor takes seconds, so our lowerings wait until something else has.
register_post_import_hook(
    lambda module: module.lowerings.update({op: functools.partial(_lower, op) for op in OVERLOADS}),
    "torch._inductor.lowering",
)

# Installed, the backend is found by its entry point. A bare checkout has none.
if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="fusepass"):
    from fusepass.frontends.compile.backend import register

    register()
