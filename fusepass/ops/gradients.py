"""What both backward formulas share: that with stored slopes, and that which repeats the product."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from fusepass._torch import is_transformed
from fusepass.epilogue.program import SideKind

Optionals = Sequence[torch.Tensor | None]


def savable(x: torch.Tensor | None) -> torch.Tensor | None:
    """Autograd saves no tensor that was made in inference mode, and eager may have had no need to."""
    return x.clone() if x is not None and x.is_inference() else x


def is_differentiated(grads: Optionals) -> bool:
    """Whether the backward that got these is itself differentiated or batched, which takes ATen ops."""
    return torch.is_grad_enabled() or is_transformed([grad for grad in grads if grad is not None])


def side_gradient(grad: torch.Tensor | None, kind: SideKind, shape: torch.Size) -> torch.Tensor | None:
    """Finishes a side input's gradient, from a tile or from its sums over the rows."""
    if grad is None:
        return None
    if kind == "groups":
        groups = math.prod(shape[:-1])
        grad = grad.reshape(groups, math.prod(grad.shape[:-1]) // torch.sym_max(groups, 1), shape[-1]).sum(1)
    return (grad.sum(-1) if kind in ("column", "scalar") else grad).reshape(shape)
