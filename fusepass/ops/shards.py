"""Differentiable steps between a DTensor and this rank's part of it.

DTensor's own `redistribute` sends a gradient back to where its tensor was, which costs a collective that no
ATen op makes. These leave a gradient where it is computed, as an ATen op does.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fusepass.ops.placements import Placements, summed


class ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: DTensor, placements: Placements, grad_placements: Placements) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        # Autograd copies a gradient whose layout is not its tensor's, and the copy can reduce a partial sum.
        transposed = x.dim() == 2 and not x.is_contiguous()
        ctx.whole = x.device_mesh, grad_placements, x.shape, transposed
        # `redistribute` makes no partial sums, so there each rank takes an equal share of a copy.
        held = [new if new == old else summed(new) for old, new in zip(x.placements, placements, strict=True)]
        shares = math.prod(n for dim, n in enumerate(x.device_mesh.shape) if held[dim] != placements[dim])
        local = _local(x, tuple(held))
        return local.detach() if shares == 1 else local / shares

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[DTensor | None, None, None]:
        return None if grad is None else _whole(grad, *ctx.whole), None, None


class FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, local: torch.Tensor, mesh: DeviceMesh, placements: Placements, shape: Sequence[int]
    ) -> DTensor:
        ctx.set_materialize_grads(False)
        ctx.placements = tuple(map(summed, placements))  # each part of a sum has the sum's gradient
        return _whole(local.detach(), mesh, placements, shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: DTensor | None) -> tuple[torch.Tensor | None, None, None, None]:
        return None if grad is None else _local(grad, ctx.placements), None, None, None


def _local(x: DTensor, placements: Placements) -> torch.Tensor:
    return (x if x.placements == placements else x.redistribute(placements=placements)).to_local()


def _whole(
    local: torch.Tensor,
    mesh: DeviceMesh,
    placements: Placements,
    shape: Sequence[int],
    transposed: bool = False,
) -> DTensor:
    """The shape is given because shards may be uneven."""
    if transposed:
        return DTensor.from_local(
            local.t().contiguous().t(), mesh, placements, shape=torch.Size(shape), stride=(1, shape[0])
        )
    stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return DTensor.from_local(local.contiguous(), mesh, placements, shape=torch.Size(shape), stride=stride)
