"""What both backward formulas share: that with stored slopes, and that which repeats the product."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from fusepass.epilogue.program import SideKind

Optionals = Sequence[torch.Tensor | None]


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "a fused product has no second derivative, so create_graph=True cannot pass through it; "
            "use torch.func, or the program from fusepass.unfuse"
        )


def side_gradient(grad: torch.Tensor | None, kind: SideKind, shape: torch.Size) -> torch.Tensor | None:
    """Finishes a side input's gradient, from a tile or from its sums over the rows."""
    if grad is None:
        return None
    if kind == "groups":
        groups = math.prod(shape[:-1])
        grad = grad.reshape(groups, math.prod(grad.shape[:-1]) // torch.sym_max(groups, 1), shape[-1]).sum(1)
    return (grad.sum(-1) if kind in ("column", "scalar") else grad).reshape(shape)
