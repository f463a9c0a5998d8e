"""The layers that are timed. They need nothing but torch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusepass.benchmark.reference_network import ReferenceNetwork, reference_inputs

Tensors = tuple[Tensor, ...]

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Workload(NamedTuple):
    module: nn.Module
    draw: Callable[[], Tensors]  # new random arguments for it
    is_layer: bool = False  # if so, a training step also takes the gradients of the arguments


class Layer(nn.Module):
    """Takes its weights as arguments, so that they can rotate with the inputs and stay out of the cache."""

    def __init__(self, activation: str) -> None:
        super().__init__()
        self.act = getattr(F, activation)


class Linear(Layer):
    def forward(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return self.act(F.linear(x, weight, bias))


class MLP(Layer):
    def forward(self, x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor) -> Tensor:
        return F.linear(self.act(F.linear(x, up, up_bias)), down, down_bias)


class GatedMLP(Layer):
    def forward(self, x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return F.linear(self.act(F.linear(x, gate)) * F.linear(x, up), down)


def layer(kind: str, activation: str, rows: int, hidden: int, inner: int, tiny: bool) -> Workload:
    if tiny:
        rows, hidden, inner = min(rows, 16), 32, 64
    up, down = (inner, hidden), (hidden, inner)
    kinds: dict[str, tuple[type[Layer], list[tuple[int, ...]]]] = {
        "linear": (Linear, [up, (inner,)]),
        "mlp": (MLP, [up, (inner,), down, (hidden,)]),
        "gated": (GatedMLP, [up, up, down]),
    }
    module, shapes = kinds[kind]

    def draw() -> Tensors:
        return torch.randn(rows, hidden), *(torch.randn(shape) / shape[-1] ** 0.5 for shape in shapes)

    return Workload(module(activation), draw, is_layer=True)


def stack(layers: int, rows: int, hidden: int, tiny: bool) -> Workload:
    module = nn.Sequential(*(each for _ in range(layers) for each in (nn.Linear(hidden, hidden), nn.GELU())))
    return Workload(module, lambda: (torch.randn(rows, hidden),))


def reference(batch: int, sequence: int, hidden: int, tiny: bool) -> Workload:
    if tiny:
        batch, sequence, hidden = 2, 8, 32
    device = torch.get_default_device().type
    return Workload(
        ReferenceNetwork(F.gelu, hidden),
        lambda: reference_inputs(batch, sequence, hidden, dtype=torch.float32, device=device),
    )
