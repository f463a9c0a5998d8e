"""The tensors of a generated program. Random normal ones hide most faults, so few are."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

IGNORED = -100
KINKS = torch.tensor([0, 0, 0, 0, 0, 0, 1, 1, -1, 3, -3, 6])


def _quarters(shape):
    """The first product is exact in every dtype, and often lands right on a kink."""
    return torch.randint(-4, 5, shape) / 4


def _cancelling(shape):
    """Sums over the rows and over the columns are far smaller than their first halves."""
    x = torch.ones(shape)
    for dim, size in enumerate(shape):
        x.narrow(dim, size // 2, size - size // 2).neg_()
    return x + torch.randn(shape) / 16


def _sorted(shape):
    return torch.randn(math.prod(shape)).sort().values.view(shape)


VALUES = {
    "quarters": _quarters,
    "whole": lambda shape: torch.randint(-2, 3, shape).float(),
    "kinks": lambda shape: KINKS[torch.randint(len(KINKS), shape)].float(),
    "normal": torch.randn,
    "sorted": _sorted,
    "biased": lambda shape: 1 + torch.randn(shape) / 4,
    "cancelling": _cancelling,
}
# For factors that are exactly zero in some rows, or in all.
SPARSE = {"zeros": torch.zeros, "some zeros": lambda shape: torch.rand(shape) * (torch.rand(shape) < 0.4)}
EXACT = ("quarters", "whole", "kinks")

# For rows that are quantised. In the last, the scale is a power of two and most quotients are ties.
FOR_ROWS = {
    "zero rows": lambda shape: torch.randn(shape) * (torch.rand(*shape[:-1], 1) < 0.6),
    "outliers": lambda shape: torch.randn(shape) * (1 + 40 * (torch.rand(shape) < 0.03)),
    "level": lambda shape: torch.randn(*shape[:-1], 1).sign().expand(shape).clone(),
    "ties": lambda shape: F.pad(torch.randint(-127, 127, shape)[..., 1:] + 0.5, (1, 0), value=127) / 64,
}
# With the last two, a deep sum passes 16 bits, and the whole numbers of fp32.
INTEGERS = {
    "any": lambda shape: torch.randint(-128, 128, shape),
    "bell": lambda shape: (torch.randn(shape) * 40).clamp(-128, 127),
    "ends": lambda shape: torch.randint(2, shape) * 255 - 128,
    "lowest": lambda shape: (torch.rand(shape) < 0.02).long() - 128,
}

LABELS = {
    "random": lambda count, classes: torch.randint(classes, (count,)),
    "sorted": lambda count, classes: torch.arange(count) * classes // max(count, 1),
    "last": lambda count, classes: (classes - 1 - torch.randint(2, (count,))).clamp(min=0),
    "some ignored": lambda count, classes: torch.randint(classes, (count,)).masked_fill(
        torch.rand(count) < 0.4, IGNORED
    ),
    "all ignored": lambda count, classes: torch.full((count,), IGNORED),
}


def _with(value, share):
    return lambda shape: torch.randn(shape).masked_fill(torch.rand(shape) <= share, value)


UPSTREAM = {
    "normal": torch.randn,
    "ones": torch.ones,
    "zero": torch.zeros,
    "some zeros": _with(0, 0.5),
    "inf": _with(math.inf, 1),
    "some inf": _with(-math.inf, 0.05),
    "NaN": _with(math.nan, 1),
    "some NaN": _with(math.nan, 0.05),
}


@dataclass(frozen=True)
class Input:
    shape: tuple
    dtype: torch.dtype
    values: str
    scale: float = 1  # for labels, the number of classes
    layout: str = "contiguous"
    grad: bool = False

    def make(self, device):
        if self.dtype == torch.int64:
            return LABELS[self.values](math.prod(self.shape), self.scale).view(self.shape).to(device)
        x = (VALUES | SPARSE | FOR_ROWS | INTEGERS)[self.values](self.shape) * self.scale
        return (x > 0 if self.dtype == torch.bool else x.to(self.dtype)).to(device).requires_grad_(self.grad)

    def lay_out(self, x):
        """The same values with other strides. What lies between them would show in a result."""
        if self.layout == "transposed" and x.dim() > 1:
            return x.mT.contiguous().mT
        if self.layout == "channels last" and x.dim() == 4:
            return x.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format).permute(0, 3, 1, 2)
        if self.layout == "padded" and x.dim():
            return F.pad(x, (1, 2), value=7)[..., 1:-2]
        if self.layout == "stepped" and x.dim():
            return torch.stack([torch.full_like(x, 7), x], -1)[..., 1]
        return x
