"""What both backward formulas share: that with stored slopes, and that which repeats the product."""

import torch

from fusepass._compat._torch import is_transformed
from fusepass.runtime.problem import Optionals


def savable(x: torch.Tensor | None) -> torch.Tensor | None:
    """Autograd saves no tensor that was made in inference mode, and eager may have had no need to."""
    return x.clone() if x is not None and x.is_inference() else x


def is_differentiated(grads: Optionals) -> bool:
    """Whether the backward that got these is itself differentiated or batched, which takes ATen ops."""
    return torch.is_grad_enabled() or is_transformed([grad for grad in grads if grad is not None])
