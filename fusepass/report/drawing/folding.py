"""Finds repeated layers by their products, and draws each run of them once."""

import itertools
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from fusepass.report.drawing.boxes import Box, Boxes
from fusepass.report.drawing.sketch import Product

# Hiding fewer products than this costs the reader more than it saves.
_LEAST_HIDDEN = 3


class Repeat(NamedTuple):
    """`times` layers of `period` products each, the first of which is product number `start`."""

    start: int
    period: int
    times: int

    @property
    def products(self) -> range:
        return range(self.start, self.start + self.period * self.times)


class Folded(NamedTuple):
    boxes: dict[Box, Repeat | None]  # those left to draw, each with the repeat that it stands for
    edges: list[tuple[Box, Box]]


def find_repeats(products: list[Product]) -> list[Repeat]:
    # Layers differ only by the numbers in their modules' names.
    tokens = [repr(each.row | {"module": re.sub(r"\d+", "", each.row["module"] or "")}) for each in products]
    return list(_repeats([tokens.index(token) for token in tokens], 0))


def _repeats(tokens: Sequence[int], offset: int) -> Iterator[Repeat]:
    """The repeat that hides most, and in the same way those on either side of it."""
    best = max(_candidates(tokens), key=lambda each: each.period * (each.times - 1), default=None)
    if best and best.period * (best.times - 1) >= _LEAST_HIDDEN:
        yield from _repeats(tokens[: best.start], offset)
        yield best._replace(start=offset + best.start)
        yield from _repeats(tokens[best.products.stop :], offset + best.products.stop)


def _candidates(tokens: Sequence[int]) -> Iterator[Repeat]:
    for period in range(1, len(tokens) // 2 + 1):
        start = 0
        for same, run in itertools.groupby(a == b for a, b in zip(tokens, tokens[period:], strict=False)):
            length = len(list(run))
            if same and length >= period:
                yield Repeat(start, period, 1 + length // period)
            start += length


def fold(boxes: Boxes, repeats: list[Repeat]) -> Folded:
    """Merges the boxes that stand at the same place in their layers and hold the same ops."""
    repeat_of = {product: repeat for repeat in repeats for product in repeat.products}
    twins: dict[Hashable, list[Box]] = {}
    layer: dict[Box, int] = {}
    for box, ops in boxes.ops.items():
        key: Hashable = box
        if repeat := repeat_of.get(box.product):
            layer[box], position = divmod(box.product - repeat.start, repeat.period)
            key = (repeat, position, box.role, *sorted(ops))
        twins.setdefault(key, []).append(box)
    shown = {box: group[0] for group in twins.values() for box in group}
    frames = {first: repeat_of[first.product] if rest else None for first, *rest in twins.values()}

    def enters_next_layer(a: Box, b: Box) -> bool:
        return frames[shown[a]] is not None and frames[shown[a]] == frames[shown[b]] and layer[a] != layer[b]

    edges = ((shown[a], shown[b]) for a, b in boxes.edges if not enters_next_layer(a, b))
    return Folded(frames, list(dict.fromkeys(edges)))
