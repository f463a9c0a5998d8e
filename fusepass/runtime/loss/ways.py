"""Runs a loss and its gradients on real tensors, in the way that is cheapest for their sizes."""

from collections.abc import Sequence
from typing import Any

import torch

from fusepass.epilogue.bind import Bound, bind
from fusepass.epilogue.evaluate import check_indices
from fusepass.epilogue.kinds import LEFT, ROWSUMEXP, STORE
from fusepass.epilogue.products import as_rows
from fusepass.epilogue.program import Epilogue
from fusepass.epilogue.stages import stages
from fusepass.epilogue.text import to_text
from fusepass.runtime import chunks, launch, plans
from fusepass.runtime.dispatch.decisions import algo_of
from fusepass.runtime.loss import row_chunks
from fusepass.runtime.loss.gradients import Differential, Totals
from fusepass.runtime.loss.unread_rows import Rows, are_finite, rows_with_gradient
from fusepass.runtime.problem import Optionals, Problem, Tensors, describe
from fusepass.runtime.target import target_for

# Of the logits' bytes: the most that a loss may take where memory is preferred.
_LARGEST_SHARE = 0.16


def forward(epilogue: Epilogue, a: torch.Tensor, b: torch.Tensor, sides: Sequence[torch.Tensor]) -> Tensors:
    if not epilogue.has_stages:
        return launch.gemm(a, b, sides, to_text(epilogue))
    bound = bind(epilogue, a, b, sides)
    check_indices(epilogue, sides, b.shape[1])
    with torch.autocast(a.device.type, enabled=False):
        return _like_rows(row_chunks.forward(bound, as_rows(a), b, tuple(sides)), a)


def backward(
    differential: Differential, inputs: Tensors, outputs: dict[int, Any], grads: Optionals
) -> list[torch.Tensor]:
    """Computes the product again. `outputs` has the results that the forward saved, by their position."""
    (a, b, *sides), epilogue = inputs, differential.forward
    # On the algorithm of a forward with one stage, the product comes out bit for bit the same. After several,
    # its last bit may differ, so the gradient's epilogue caps each logit at the saved maximum.
    algo = algo_of(describe(bind(stages(epilogue)[0].epilogue, a, b, sides), (a, b), sides))
    flat = as_rows(a), b, *sides
    if rows := rows_with_gradient(epilogue, flat, grads, outputs.values()):
        flat, grads = rows.inputs(flat), rows.columns(grads)
        outputs = dict(zip(outputs, rows.columns(list(outputs.values())), strict=True))
    with torch.autocast(a.device.type, enabled=False):
        terms = _repeated(differential, algo, flat, outputs, grads)
    return differential.shaped(rows.spread(terms) if rows else terms, inputs)


def _repeated(
    differential: Differential, algo: Any, inputs: Tensors, outputs: Any, grads: Optionals
) -> Optionals:
    """A chunk of columns at a time, so that each writes its own rows of the weight's gradient."""
    (a, b, *sides), totals = inputs, Totals(differential, inputs)
    gradient = differential.bound(read := differential.read(sides, outputs, grads))
    if not gradient.epilogue.outputs:
        return totals.terms
    # The library's algorithm also writes each side product, and a kernel only its stored results.
    tiles = (
        1 + len(gradient.epilogue.sides_of(LEFT))
        if algo.is_library
        else len(gradient.epilogue.positions(STORE))
    )
    buffer, parts = (
        chunks.Buffer(a, a.dtype),
        chunks.PARTS_UNFUSED if algo.is_library else chunks.PARTS,
    )
    for columns in chunks.column_chunks(a, b.shape[1], parts * max(tiles, 1)):
        own, weight = chunks.in_columns(gradient.epilogue, read, columns), b[:, columns]
        out = [buffer.matrix(len(a), weight.shape[1])] if totals.has_product else []
        totals.add(slice(0, len(a)), columns, plans.on_algo(gradient, algo, a, weight, *own, out=out))
    return totals.terms


def with_gradients(
    differential: Differential, inputs: Tensors, factors: Optionals, for_memory: bool, only_counted: bool
) -> list[torch.Tensor]:
    """As `gemm_epilogue.with_grads`."""
    (a, b, *sides), epilogue = inputs, differential.forward
    bound, flat = bind(epilogue, a, b, sides), (as_rows(a), b, *sides)
    check_indices(epilogue, sides, b.shape[1])
    factors = [None if x is None else x.reshape(-1, 1) for x in factors]
    rows = None if epilogue.positions(STORE) else rows_with_gradient(epilogue, flat, factors)
    with torch.autocast(a.device.type, enabled=False):
        if rows and (whole := _of_other_rows(bound, rows, flat, only_counted)):
            own, terms = _with_gradients(
                bound, differential, rows.inputs(flat), rows.columns(factors), for_memory
            )
            results = tuple(x.index_copy_(0, rows.numbers, y) for x, y in zip(whole, own, strict=True))
            terms = rows.spread(terms)
        else:
            results, terms = _with_gradients(bound, differential, flat, factors, for_memory)
    return [*_like_rows(results[: len(factors)], a), *differential.shaped(terms, inputs)]


def _with_gradients(
    bound: Bound, differential: Differential, inputs: Tensors, factors: Optionals, for_memory: bool
) -> tuple[Tensors, Optionals]:
    a, b, *sides = inputs
    if blocks := _chunks_of_rows(bound, differential, inputs, for_memory):
        return row_chunks.with_gradients(bound, differential, blocks, inputs, factors)
    results = forward(differential.forward, a, b, sides)
    algo = algo_of(describe(stages(bound.epilogue)[0].bound(bound), (a, b), sides))
    return results, _repeated(differential, algo, inputs, results, factors)


def _chunks_of_rows(
    bound: Bound, differential: Differential, inputs: Tensors, for_memory: bool
) -> list[slice] | None:
    """None where it takes less memory to repeat the product, and that is preferred."""
    (a, b, *_), wanted, products = inputs, differential.wanted, differential.products
    weights = [inputs[at + 1] for at in products if wanted[at + 1]]
    with_gradient = [inputs[at].dtype for at in products[1:] if wanted[at] or wanted[at + 1]]
    parts = row_chunks.parts_for(bound, row_chunks.ROW_PARTS, a.dtype, *with_gradient)
    is_short = for_memory or 2 * sum(map(len, weights)) < a.shape[1]  # there is no large gradient to add to
    # Each chunk rounds an fp32 weight twice, so it takes the memory of the 16-bit copies that it spares.
    shortest = max(target_for(a.device).shortest_chunk, 2 * len(b) * (b.dtype != a.dtype))
    blocks = row_chunks.row_chunks(len(a), parts, 1 if is_short else shortest)
    # In rows of logits. A 16-bit weight's gradient is summed over the chunks in fp32, and then rounded.
    held = blocks[0].stop + sum(2 * len(weight) for weight in weights if weight.dtype.itemsize == 2)
    if for_memory and weights and held > _LARGEST_SHARE * len(a):
        return None
    return blocks if held < len(a) else [slice(0, len(a))]


def _of_other_rows(bound: Bound, rows: Rows, inputs: Tensors, only_counted: bool) -> Tensors | None:
    """A column for each result, filled in for the rows without a gradient. None if one is not finite."""
    a, epilogue = inputs[0], rows.epilogue
    if only_counted and not epilogue.has_stages:  # any finite results will do
        types = zip(epilogue.outputs, bound.output_dtypes, strict=True)
        return tuple(a.new_full((len(a), 1), kind is ROWSUMEXP, dtype=dtype) for (kind, _), dtype in types)
    others, b, *sides = rows.others.inputs(inputs)
    found = forward(epilogue, others, b, sides)
    if not are_finite(found):
        return None
    return tuple(x.new_empty(len(a), 1).index_copy_(0, rows.other_numbers, x) for x in found)


def products_of_chunks(
    epilogue: Epilogue, inputs: Tensors, differential: Differential | None = None, for_memory: bool = False
) -> list[Problem]:
    """Those that `forward` runs a few rows at a time, or with a `differential` those of `with_gradients`.

    The inputs may be fake.
    """
    a, b, *sides = inputs
    bound, a = bind(epilogue, a, b, sides), as_rows(a)
    blocks = differential and _chunks_of_rows(bound, differential, (a, b, *sides), for_memory)
    logits = row_chunks.HeldLogits(bound, a, b, sides, a.dtype if blocks else chunks.wide(a.dtype))
    blocks = blocks or (row_chunks.forward_chunks(bound, a) if epilogue.has_stages else [])
    return [problem for rows in blocks[:1] + blocks[1:][-1:] for problem in logits.products(rows)]


def _like_rows(results: Sequence[torch.Tensor], a: torch.Tensor) -> Tensors:
    # Resized, because autograd would forbid the caller to overwrite a view.
    return tuple(x.resize_(*a.shape[:-1], x.shape[-1]) for x in results)
