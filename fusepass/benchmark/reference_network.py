"""The network by which epilogue passes are compared. The demo, the tests and the benchmarks use it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class ReferenceNetwork(nn.Module):
    """Its loss is the mean of its output. With `loss=True` that is computed inside the graph."""

    def __init__(self, act: Callable[[Tensor], Tensor], hidden: int = 768, loss: bool = False) -> None:
        super().__init__()
        self.up = nn.Linear(hidden, 4 * hidden)
        self.down = nn.Linear(4 * hidden, hidden)
        self.side = nn.Linear(hidden, hidden)
        self.act, self.loss = act, loss

    def forward(self, x: Tensor, y: Tensor, e: Tensor) -> Tensor:
        h = self.down(self.act(self.up(x)))
        branch = self.act(self.side(h))
        out = self.act(branch @ y + e) + h @ y
        return out.mean() if self.loss else out


def reference_inputs(
    batch: int = 64, sequence: int = 128, hidden: int = 768, *, dtype: torch.dtype, device: str
) -> tuple[Tensor, ...]:
    shapes = [(batch, sequence, hidden), (1, hidden, hidden), (hidden,)]
    return tuple((torch.rand(shape) - 0.5).to(device, dtype) for shape in shapes)
