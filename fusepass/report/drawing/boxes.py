"""Gathers a graph's steps into boxes: one for each product, and one for each run of steps between them."""

from collections import defaultdict
from typing import Literal, NamedTuple

from fusepass.report.drawing.sketch import Product, SketchNode


class Box(NamedTuple):
    product: int  # its number in the sketch
    role: Literal["feeds", "product", "epilogue", "follows"]


class Boxes(NamedTuple):
    ops: dict[Box, list[str]]
    edges: list[tuple[Box, Box]]


# What comes before all products and belongs to none of them, such as a mask that every layer reads.
_PROLOGUE = Box(-1, "follows")


def boxes_of(steps: dict[str, SketchNode], products: list[Product], *, fused: bool) -> Boxes:
    box_of = _with_the_rest(steps, _claimed(steps, products, fused))
    ops = defaultdict(list)
    for name, step in steps.items():
        ops[box_of[name]].append(step.op)
    edges = ((box_of[source], box_of[name]) for name, step in steps.items() for source in step.inputs)
    return Boxes(dict(ops), [(a, b) for a, b in dict.fromkeys(edges) if a != b])


def _claimed(steps: dict[str, SketchNode], products: list[Product], fused: bool) -> dict[str, Box]:
    """The products and, before fusion, their epilogues."""
    numbers = {product.name: number for number, product in enumerate(products)}
    claimed = {}
    if not fused:
        claimed = {name: Box(numbers[each.name], "epilogue") for each in products for name in each.region}
    for name, step in steps.items():
        if step.origin in numbers:
            claimed[name] = Box(numbers[step.origin], "product")
    return claimed


def _with_the_rest(steps: dict[str, SketchNode], claimed: dict[str, Box]) -> dict[str, Box]:
    """Any other step goes with the last product it depends on or, if there is none, with its readers."""
    box_of, readers = dict(claimed), defaultdict(list)
    for name, step in steps.items():
        for source in step.inputs:
            readers[source].append(name)
        earlier = [box_of[source].product for source in step.inputs if source in box_of]
        if earlier and name not in box_of:
            box_of[name] = Box(max(earlier), "follows")
    for name in reversed(steps):
        if name not in box_of:
            homes = {_home_of_input(box_of[reader]) for reader in readers[name]}
            box_of[name] = homes.pop() if len(homes) == 1 else _PROLOGUE
    return box_of


def _home_of_input(reader: Box) -> Box:
    return reader if reader.role == "follows" else Box(reader.product, "feeds")
