"""Draws each run of repeated layers once."""

from collections.abc import Hashable
from typing import NamedTuple

from fusepass.report.drawing.boxes import Box, Boxes
from fusepass.report.repeats import Repeat


class Folded(NamedTuple):
    boxes: dict[Box, Repeat | None]  # those left to draw, each with the repeat that it stands for
    edges: list[tuple[Box, Box]]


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
