"""Differentiable steps between a DTensor and this rank's part of it.

DTensor's own `redistribute` sends a gradient back to where its tensor was, which costs a collective that no
ATen op makes. These leave a gradient where it is computed, as an ATen op does.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fusepass._compat import _torch
from fusepass.ops.dtensor.placements import Placements, summed

Step = Callable[[Any], torch.Tensor]


class _Linear(torch.autograd.Function):
    """A linear step, given with its transpose. Each is the other's backward, to any order."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, step: Step, transpose: Step) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.steps = transpose, step
        return step(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, None, None]:
        return None if grad is None else _Linear.apply(grad, *ctx.steps), None, None


class Shards:
    """The steps of one call.

    A write to a DTensor leaves the version of its local tensor as it was, so autograd would not see that a
    saved one was overwritten. Before the call's backward, this passes such writes on.
    """

    def __init__(self) -> None:
        self._watched: list[tuple[torch.Tensor, int, torch.Tensor]] = []

    def to_local(self, x: DTensor, placements: Placements, grad_placements: Placements) -> torch.Tensor:
        # Autograd copies a gradient whose layout is not its tensor's, and the copy can reduce a partial sum.
        whole = x.device_mesh, grad_placements, x.shape, x.dim() == 2 and not x.is_contiguous()
        local = _Linear.apply(x, lambda x: _share(x, placements), lambda grad: _whole(grad.detach(), *whole))
        self._watch(x, local)
        return local

    def from_local(
        self, local: torch.Tensor, mesh: DeviceMesh, placements: Placements, shape: Sequence[int]
    ) -> DTensor:
        of_grad = tuple(map(summed, placements))  # each part of a sum has the sum's gradient
        x = _Linear.apply(
            local,
            lambda x: _whole(x.detach(), mesh, placements, shape),
            lambda grad: _local(grad, of_grad).detach(),
        )
        if x.grad_fn is not None and self._watch(x, local):
            x.grad_fn.register_prehook(self._pass_writes_on)
        return x

    def _watch(self, x: DTensor, local: torch.Tensor) -> bool:
        if not torch.is_grad_enabled() or x.is_inference() or local.is_inference() or _torch.is_fake(local):
            return False
        self._watched.append((_torch.version_holder(x), _torch.version(x), _torch.version_holder(local)))
        return True

    def _pass_writes_on(self, grads: Any) -> None:
        written = [local for x, version, local in self._watched if _torch.version(x) != version]
        torch.autograd.graph.increment_version(written)


def _share(x: DTensor, placements: Placements) -> torch.Tensor:
    # `redistribute` makes no partial sums, so there each rank takes an equal share of a copy.
    held = [new if new == old else summed(new) for old, new in zip(x.placements, placements, strict=True)]
    shares = math.prod(n for dim, n in enumerate(x.device_mesh.shape) if held[dim] != placements[dim])
    local = _local(x, tuple(held))
    if shares > 1:
        return local / shares
    # `data` has a version of its own, so a write that is passed on to it disturbs no other call.
    return local.detach() if _torch.is_fake(local) else local.data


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
