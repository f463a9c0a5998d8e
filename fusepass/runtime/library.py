"""PyTorch's own products, for a call where no kernel of ours wins. The pointwise kernel finishes them."""

import dataclasses
from collections.abc import Sequence

import torch

from fusepass._compat._torch import is_fake, reshaped_result
from fusepass.epilogue.bind import Bound
from fusepass.epilogue.expr import ACCS, Expr
from fusepass.epilogue.kinds import LEFT, ROW
from fusepass.epilogue.products import as_rows, loaded, multiply, with_tiles
from fusepass.epilogue.program import Epilogue
from fusepass.runtime.problem import Optionals, Tensors


def after_products(bound: Bound, takes_bias: bool) -> tuple[Bound, tuple[int | None, ...]]:
    """What is left for the pointwise kernel, and for each product the side input that `addmm` adds.

    cuBLAS has no batched product with a bias: baddbmm first copies it into the result.
    """
    biases, bound = [], bound.after_prologue()
    takes_bias &= bound.epilogue.is_plain and not bound.epilogue.is_integer
    for acc in ACCS[: 1 + bound.epilogue.is_gated]:
        biased = _leading_bias(bound, acc) if takes_bias else None
        biases.append(None if biased is None else list(bound.epilogue.side_kinds).index(biased.args[1]))
        bound = bound if biased is None else bound.substituted(biased, acc)
    rest, read = with_tiles(bound.epilogue)
    dtypes = tuple(bound.side_dtypes[at] for at in read)
    return dataclasses.replace(bound, epilogue=rest, side_dtypes=dtypes), tuple(biases)


def _leading_bias(bound: Bound, acc: Expr) -> Expr | None:
    """The `bias(acc, row)` that is the product's only reader, if `addmm` can take it, as it does in eager."""
    biased = bound.epilogue.linear(acc)
    for (row, kind), dtype in zip(bound.epilogue.side_kinds.items(), bound.side_dtypes, strict=True):
        if biased.args == (acc, row) and kind is ROW and dtype == bound.dtype:
            return biased
    return None


def products(
    epilogue: Epilogue, biases: Sequence[int | None], a: torch.Tensor, *rest: torch.Tensor
) -> Tensors:
    """That of each weight with its bias, then each side product, and then a prologue's row values."""
    a, weights, sides = loaded(epilogue, a, rest[: len(biases)], rest[len(biases) :])
    addends = [None if at is None else sides[at] for at in biases]
    if epilogue.has_ends or epilogue.is_integer:
        found = [multiply(epilogue, a, b, sides).contiguous() for b in weights]
    elif packed := _packed(weights, addends):
        found = list(_multiply(a, *packed).chunk(2, -1))
    else:
        found = [_multiply(a, b, bias) for b, bias in zip(weights, addends, strict=True)]
    found += [_multiply(sides[at], sides[at + 1], None) for at in epilogue.sides_of(LEFT)]
    return *found, *sides[len(epilogue.sides) :]


def _multiply(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    b = b.to(a.dtype)
    if b.dim() > 2 and bias is None:
        y = torch.bmm(a.flatten(0, -3), b.flatten(0, -3))
    else:  # cuBLASLt takes only a 1-D bias into its own epilogue
        b = b.flatten(0, -2)  # with a bias, it is a batch of one at most
        y = torch.mm(as_rows(a), b) if bias is None else torch.addmm(bias.flatten(), as_rows(a), b)
    return y if y.dim() == a.dim() else reshaped_result(y, (*a.shape[:-1], b.shape[-1]))


def is_own(product: torch.Tensor) -> bool:
    """Whether it is all of its memory. The halves of a packed weight's product share theirs."""
    return is_fake(product) or product.untyped_storage().nbytes() == product.nbytes


def _packed(
    weights: Sequence[torch.Tensor], biases: Optionals
) -> tuple[torch.Tensor, torch.Tensor | None] | None:
    """The one weight and bias of which a gated op's are the halves. Eager runs those as one product."""
    if len(weights) == 1 or is_fake(weights[0]):
        return None
    weight, bias = _whole(*weights), _whole(*biases)
    fits = bias is not None or all(each is None for each in biases)
    return (weight, bias) if weight is not None and fits else None


def _whole(left: torch.Tensor | None, right: torch.Tensor | None) -> torch.Tensor | None:
    if left is None or right is None or not left.dim():
        return None
    *leading, columns = left.shape
    are_alike = (left.shape, left.stride()) == (right.shape, right.stride())
    follows = right.storage_offset() == left.storage_offset() + columns * left.stride(-1)
    if not (are_alike and follows) or left.untyped_storage().data_ptr() != right.untyped_storage().data_ptr():
        return None
    return left.as_strided((*leading, 2 * columns), left.stride())
