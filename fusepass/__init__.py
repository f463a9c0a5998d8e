"""Fuses matmul + bias + activation in PyTorch graphs, forward and backward, into Triton kernels."""

from __future__ import annotations

import importlib.metadata

from fusepass import ops  # noqa: F401 (importing `ops` registers torch.ops.fusepass)
from fusepass.api import backend_report, explain, fuse, unfuse
from fusepass.patterns import DEFAULT_PATTERNS
from fusepass.report import Report

__all__ = ["DEFAULT_PATTERNS", "Report", "backend_report", "explain", "fuse", "unfuse"]

# Installed, the backend is found by its entry point. A bare checkout has none.
if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="fusepass"):
    from fusepass.backend import register

    register()
