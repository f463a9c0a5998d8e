"""The built-in activations, as people write them out.

Operand order and grouping do not matter, and each spelling's gradient is derived from it. So a spelling
is listed only if it calls other functions than the rest do.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fusepass.engine.pattern import Context, Pattern, Turn
from fusepass.epilogue.expr import Expr
from fusepass.patterns.aten.products import products_of

Spelling = Callable[..., Tensor]


@dataclass(frozen=True)
class Activation(Pattern):
    """Lets regions hold the activation of this name, and its gradient."""

    turn: Turn = field(default=Turn.ACTIVATIONS, repr=False, kw_only=True)
    roots: Callable[[Context], Iterable[Node]] = field(default=products_of, repr=False, kw_only=True)
    # A user's activation is no step of the language, so it brings its own formula, and the forms in which
    # compilers write it and its gradient.
    formula: Expr | None = field(default=None, repr=False)
    decomposed: Expr | None = field(default=None, repr=False)
    gradient: Expr | None = field(default=None, repr=False)

    def fingerprint(self) -> str:
        return f"{self.name} {self.formula!r}"


def _cubic(x: Tensor) -> Tensor:
    return math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)


# Keyed by the activation's name in the epilogue language. One with no spelling is one op or one `where`.
SPELLINGS: dict[str, tuple[Spelling, ...]] = {
    # clamp(x, min=0), maximum(x, 0) and where(x > 0, x, 0) differ from ReLU at NaN or in the gradient at 0.
    # They fuse as written.
    "relu": (),
    "gelu": (lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))),),
    "gelu_tanh": (
        lambda x: 0.5 * x * (1 + torch.tanh(_cubic(x))),
        lambda x: x * torch.sigmoid(2 * _cubic(x)),
    ),
    "quick_gelu": (lambda x: x * torch.sigmoid(1.702 * x),),
    "silu": (lambda x: x / (1 + torch.exp(-x)),),
    "mish": (lambda x: x * torch.tanh(F.softplus(x)), lambda x: x * torch.tanh(torch.log1p(torch.exp(x)))),
    "hardswish": (lambda x: x * torch.clamp(x + 3, 0, 6) / 6,),
    "squared_relu": (lambda x: F.relu(x) ** 2, lambda x: torch.maximum(x, torch.zeros_like(x)) ** 2),
    "leaky_relu": (),
    "sigmoid": (),
    "tanh": (),
}

# At a kink, the gradient of these depends on the spelling, and on the release of PyTorch.
KINKED = frozenset({"hardswish"})

# Gradients that autograd writes in a way that follows from no spelling above.
GRADIENT_SPELLINGS: dict[str, Spelling] = {
    "squared_relu": lambda x, grad: torch.where(x <= 0, 0, 2 * x * grad),
}
