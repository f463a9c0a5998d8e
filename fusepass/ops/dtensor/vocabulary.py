"""Row reductions whose columns lie on several ranks. Only a few numbers for each row change ranks."""

import dataclasses
import functools
from collections.abc import Sequence

import torch

from fusepass.epilogue.bind import bind_types
from fusepass.epilogue.dtypes import type_of
from fusepass.epilogue.evaluate import evaluate
from fusepass.epilogue.expr import call, side, substitute
from fusepass.epilogue.kinds import COLUMN, LABELS, OutputKind
from fusepass.epilogue.program import Epilogue, Output
from fusepass.epilogue.text import parse, to_text
from fusepass.runtime import joins


def with_own_labels(
    text: str, sides: Sequence[torch.Tensor], numbers: torch.Tensor, classes: int
) -> tuple[list[torch.Tensor], str]:
    """The side inputs and the text for a rank whose columns have these numbers among all `classes`."""
    own, masks = list(sides), []
    for at in parse(text).sides_of(LABELS):
        labels = sides[at] - numbers[0]
        masks.append((labels >= 0) & (labels < len(numbers)))
        is_valid = (sides[at] >= 0) & (sides[at] < classes)  # any other has to stay an error
        own[at] = labels.where(masks[-1], sides[at].where(~is_valid, 0))
    return [*own, *masks], _with_masked_labels(text)


@functools.lru_cache(maxsize=256)
def _with_masked_labels(text: str) -> str:
    epilogue = parse(text)
    places = epilogue.sides_of(LABELS)
    names = {side(at): call("and", side(at), side(new)) for new, at in enumerate(places, len(epilogue.sides))}
    outputs = tuple(Output(kind, substitute(value, names)) for kind, value in epilogue.outputs)
    return to_text(
        dataclasses.replace(epilogue, sides=epilogue.sides + (COLUMN,) * len(places), outputs=outputs)
    )


def joined(kinds: Sequence[OutputKind], parts: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """The row reductions, from tensors with a column for each rank's."""
    join: Epilogue = joins.of_two(tuple(kinds))
    whole, *others = zip(*(x.split(1, -1) for x in parts), strict=True)
    for other in others:
        first, *rest = *whole, *other
        whole = evaluate(bind_types(join, first.dtype, tuple(map(type_of, rest))), first, rest)
    return whole
