"""Runs a product with row reductions a few columns at a time, so that its whole result never exists.

Splitting the columns lets each chunk write its own rows of the weight's gradient.
"""

import itertools
from collections.abc import Callable, Sequence

import torch

from fusepass.epilogue.program import Epilogue
from fusepass.runtime.problem import Tensors
from fusepass.runtime.target import target_for

Run = Callable[..., Tensors]  # takes a, some columns of b, and the side inputs for those

# A kernel keeps the product in registers. A library writes it in fp32 too, so its chunks are narrower.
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


def _sides(chunk: slice, epilogue: Epilogue, sides: Tensors) -> list[torch.Tensor]:
    return [kind.in_columns(x, chunk) for kind, x in zip(epilogue.sides, sides, strict=True)]


def forward(
    run: Run, epilogue: Epilogue, chunks: list[slice], a: torch.Tensor, b: torch.Tensor, *sides: torch.Tensor
) -> list[Tensors]:
    """The results of each chunk."""
    return [run(a, b[:, chunk], *_sides(chunk, epilogue, sides)) for chunk in chunks]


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
    `onto` holds what other columns gave a's gradient and other rows b's, in fp32. Those are added to in
    place, and the gradient of a is never rounded to 16 bits.
    """
    flat = a if a.dim() == 2 else a.reshape(a.shape[:-1].numel(), a.shape[-1])
    (grad_a, grad_b), others, target = onto, [], target_for(a.device)
    adds = grad_b is not None
    if wanted[1] and grad_b is None:
        grad_b = b.new_empty(b.shape[::-1]).t()
    for chunk in chunks:
        weight = b[:, chunk]
        results = list(run(flat, weight, *_sides(chunk, epilogue, sides)))
        if wanted[0]:
            grad_a = wide_product(results[0], weight.t(), grad_a)
        if grad_b is not None:
            target.multiply_into(grad_b[:, chunk].t(), results[0].t(), flat, adds)
        del results[: any(wanted)]  # so that the next chunk can have its memory
        others.append(results)
    joined = others[0] if len(others) == 1 else [torch.cat(each, -1) for each in zip(*others, strict=True)]
    return [grad_a, grad_b, *joined]


def wide_product(a: torch.Tensor, b: torch.Tensor, total: torch.Tensor | None = None) -> torch.Tensor:
    """a @ b, not rounded to 16 bits. If there is a `total`, it is added to that in place."""
    out = a.new_empty((len(a), b.shape[1]), dtype=wide(a.dtype)) if total is None else total
    target_for(a.device).multiply_into(out, a, b, total is not None)
    return out


def wide(dtype: torch.dtype) -> torch.dtype:
    """That of a partial sum."""
    return torch.float32 if dtype.itemsize == 2 else dtype
