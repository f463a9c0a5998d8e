"""Runs a product with row reductions a few columns at a time, so that its whole result never exists.

Splitting the columns lets each chunk write its own rows of the weight's gradient.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch

from fusepass.epilogue.program import Epilogue, SideKind
from fusepass.triton_kernels import cards
from fusepass.triton_kernels.problem import Tensors

Run = Callable[..., Tensors]  # takes a, some columns of b, and the side inputs for those

# A kernel keeps the product in registers. cuBLAS and ATen write it in fp32 too, so their chunks are narrower.
PARTS, PARTS_UNFUSED = 8, 32
# In elements. A card needs more of them than a CPU does to outlast the launches.
SMALLEST_ON_CARD, SMALLEST = 2**23, 2**16
LARGEST = 2**28
TILE_COLUMNS, ALIGNED_COLUMNS = 256, 64


def column_chunks(a: torch.Tensor, columns: int, parts: int) -> list[slice]:
    rows = max(a.shape[:-1].numel(), 1)
    width = max(
        min(columns // parts, LARGEST // rows), (SMALLEST_ON_CARD if a.is_cuda else SMALLEST) // rows, 1
    )
    edges = list(range(0, columns, width + -width % TILE_COLUMNS))
    return between(*edges, *[aligned(columns)] * (len(edges) > 1), columns)


def aligned(columns: int) -> int:
    """Rows of an odd length, as with 50,257 classes, would slow TMA and cuBLAS down for a whole chunk."""
    return columns - columns % ALIGNED_COLUMNS


def between(*edges: int) -> list[slice]:
    return [slice(*pair) for pair in itertools.pairwise(sorted(set(edges)))]


def _columns(chunk: slice, tensor: torch.Tensor) -> torch.Tensor:
    """A view costs the host about half of what a launch does, so none is made of a whole tensor."""
    return tensor if chunk.stop - chunk.start == tensor.shape[-1] else tensor[..., chunk]


def _side(chunk: slice, kind: SideKind, tensor: torch.Tensor) -> torch.Tensor:
    if kind == "labels":
        return tensor - chunk.start if chunk.start else tensor
    return tensor if kind in ("column", "scalar") or not tensor.dim() else _columns(chunk, tensor)


def _sides(chunk: slice, epilogue: Epilogue, sides: Tensors) -> list[torch.Tensor]:
    return [_side(chunk, *each) for each in zip(epilogue.sides, sides, strict=True)]


def forward(
    run: Run, epilogue: Epilogue, chunks: list[slice], a: torch.Tensor, b: torch.Tensor, *sides: torch.Tensor
) -> list[Tensors]:
    """The results of each chunk."""
    return [run(a, _columns(chunk, b), *_sides(chunk, epilogue, sides)) for chunk in chunks]


def backward(
    run: Run,
    epilogue: Epilogue,
    chunks: list[slice],
    wanted: tuple[bool, bool],
    a: torch.Tensor,
    b: torch.Tensor,
    *sides: torch.Tensor,
    onto: Sequence[torch.Tensor | None] = (None, None),
) -> list[torch.Tensor | None]:
    """The gradients of a and b, then the epilogue's other outputs, with a column of row sums for each chunk.

    If a or b is wanted, the first output is the product's gradient, which is used up chunk by chunk.
    `onto` holds what other columns gave a's gradient and other rows b's. Those are added to in place.
    The gradient of a is not rounded to 16 bits.
    """
    flat = a if a.dim() == 2 else a.reshape(a.shape[:-1].numel(), a.shape[-1])
    (grad_a, grad_b), others = onto, []
    beta = 0 if grad_b is None else 1
    if wanted[1] and grad_b is None:
        grad_b = b.new_empty(b.shape[::-1]).t()
    for chunk in chunks:
        weight = _columns(chunk, b)
        results = list(run(flat, weight, *_sides(chunk, epilogue, sides)))
        if wanted[0]:
            grad_a = wide_product(results[0], weight.t(), grad_a)
        if grad_b is not None:
            _columns(chunk, grad_b).addmm_(flat.t(), results[0], beta=beta)
        del results[: any(wanted)]  # so that the next chunk can have its memory
        others.append(results)
    joined = others[0] if len(others) == 1 else [torch.cat(each, -1) for each in zip(*others, strict=True)]
    return [grad_a, grad_b, *joined]


def wide_product(a: torch.Tensor, b: torch.Tensor, total: torch.Tensor | None = None) -> torch.Tensor:
    """a @ b, not rounded to 16 bits. If there is a `total`, it is added to that in place."""
    if a.dtype.itemsize == 2 and a.is_cuda and cards.card_of(a.device):
        if total is None:
            return torch.mm(a, b, torch.float32)
        return torch.addmm(total, a, b, torch.float32, out=total)
    if a.dtype.itemsize == 2:  # only the kernels' cards have a 16-bit product with an fp32 result
        a, b = a.float(), b.float()
    return a @ b if total is None else total.addmm_(a, b)
