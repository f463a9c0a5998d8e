"""Fuses matmul + bias + activation in PyTorch graphs, forward and backward, into Triton kernels."""

import importlib.metadata

from fusepass import ops  # noqa: F401 (importing `ops` registers torch.ops.fusepass)
from fusepass.frontends.api import backend_report, explain, fuse, inductor_pass, unfuse
from fusepass.frontends.prepare import prepare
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
    "pattern",
    "prepare",
    "tune",
    "unfuse",
]

# Installed, the backend is found by its entry point. A bare checkout has none.
if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="fusepass"):
    from fusepass.frontends.compile.backend import register

    register()
