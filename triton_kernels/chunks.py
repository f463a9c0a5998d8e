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


def _results(
    run: Run, kinds: Sequence[SideKind], chunk: slice, a: torch.Tensor, b: torch.Tensor, sides: Tensors
) -> Tensors:
    def part(kind: SideKind, tensor: torch.Tensor) -> torch.Tensor:
        if kind == "labels":
            return tensor - chunk.start if chunk.start else tensor
        return tensor if kind in ("column", "scalar") or not tensor.dim() else tensor[..., chunk]

    return run(a, b[:, chunk], *map(part, kinds, sides))


def forward(
    run: Run, epilogue: Epilogue, chunks: list[slice], a: torch.Tensor, b: torch.Tensor, *sides: torch.Tensor
) -> list[Tensors]:
    """The results of each chunk."""
    return [_results(run, epilogue.sides, chunk, a, b, sides) for chunk in chunks]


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
    flat = a.reshape(a.shape[:-1].numel(), a.shape[-1])
    (grad_a, earlier), grad_b, others = onto, None, []
    if wanted[1]:
        grad_b = b.new_empty(b.shape[::-1]) if earlier is None else earlier.t()
    for chunk in chunks:
        results = list(_results(run, epilogue.sides, chunk, flat, b, sides))
        if wanted[0]:
            grad_a = wide_product(results[0], b[:, chunk].t(), grad_a)
        if grad_b is not None:
            grad_b[chunk].addmm_(results[0].t(), flat, beta=0 if earlier is None else 1)
        del results[: any(wanted)]  # so that the next chunk can have its memory
        others.append(results)
    return [
        grad_a,
        None if grad_b is None else grad_b.t(),
        *(torch.cat(each, -1) for each in zip(*others, strict=True)),
    ]


def wide_product(a: torch.Tensor, b: torch.Tensor, total: torch.Tensor | None = None) -> torch.Tensor:
    """a @ b, not rounded to 16 bits. If there is a `total`, it is added to that in place."""
    if a.dtype.itemsize == 2 and a.is_cuda and cards.card_of(a.device):
        if total is None:
            return torch.mm(a, b, torch.float32)
        return torch.addmm(total, a, b, torch.float32, out=total)
    if a.dtype.itemsize == 2:  # only the kernels' cards have a 16-bit product with an fp32 result
        a, b = a.float(), b.float()
    return a @ b if total is None else total.addmm_(a, b)
