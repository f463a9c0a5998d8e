"""Copies of what a fused backward reads and eager's does not, which the program is free to overwrite:

    snapshot(x)

A compiler would drop a `clone`, or make it only in the backward. A traced step may be saved with this op in
it, so its schema is part of the stored format.
"""

import functools
from collections.abc import Sequence

import torch

from fusepass.epilogue.derivative import gradients
from fusepass.epilogue.expr import ACC, Expr, side
from fusepass.epilogue.kinds import LEFT, MATRIX
from fusepass.epilogue.program import Epilogue


@torch.library.custom_op("fusepass::snapshot", mutates_args=(), tags=[torch.Tag.pt2_compliant_tag])
def _snapshot(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


_snapshot.register_fake(lambda x: x.clone())
_snapshot.register_autograd(lambda _, grad: grad)
SNAPSHOT = torch.ops.fusepass.snapshot.default


def as_of_now(epilogue: Epilogue, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """a, b and the side inputs, for a backward that repeats the product.

    Those that eager saves stay as they are, so that overwriting one raises eager's error.
    """
    saved = _saved_by_eager(epilogue, tuple(x.requires_grad for x in inputs))
    return [x if at in saved else SNAPSHOT(x) for at, x in enumerate(inputs)]


@functools.lru_cache(maxsize=256)
def _saved_by_eager(epilogue: Epilogue, wanted: tuple[bool, ...]) -> set[int]:
    """Their positions. It looks only at those that are costly to copy: factors of products, and tiles."""
    if len(wanted) != 2 + len(epilogue.sides):  # which the op itself reports
        return set()
    saved, trained = set(), [side(at) for at, flag in enumerate(wanted[2:]) if flag]
    for left, product in {0: ACC, **{2 + at: side(at) for at in epilogue.sides_of(LEFT)}}.items():
        saved.update([left] * wanted[left + 1] + [left + 1] * wanted[left])
        trained += [product] * (wanted[left] or wanted[left + 1])

    def has_gradient(value: Expr) -> bool:
        return any(gradients([(value, ACC)], trained))

    def is_saved(tile: Expr, step: Expr) -> bool:
        if step.op == "where":
            return step.args[0] is tile and has_gradient(step)
        return step.op == "mul" and tile in step.args and has_gradient(step.args[step.args[0] is tile])

    tiles = epilogue.sides_of(MATRIX)
    return saved | {2 + at for at in tiles if any(is_saved(side(at), step) for step in epilogue.steps)}
