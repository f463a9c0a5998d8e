"""Places boxes, frames and arrows with Graphviz. It is given sizes only, never a user's text."""

import json
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

try:
    import pygraphviz
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "drawing needs fusepass's `draw` extra: pip install 'pygraphviz>=2'", name=error.name
    ) from error

Size = tuple[float, float]
Point = tuple[float, float]

_POINTS_PER_INCH = 72
FRAME_MARGIN = 10


class Rectangle(NamedTuple):
    x: float
    y: float
    width: float
    height: float


class Arrow(NamedTuple):
    curve: list[Point]  # a start, then three points for each cubic Bézier piece
    head: list[Point]


class Layout(NamedTuple):
    size: Size
    places: dict[Hashable, Rectangle]  # of boxes and frames
    arrows: list[Arrow]


def lay_out(
    sizes: Mapping[Any, Size], frames: Mapping[Any, Sequence[Any]], edges: Iterable[tuple[Any, Any]]
) -> Layout:
    """`frames` lists the frames around each box, outermost first. A frame's size is that of its caption."""
    names = {key: f"{'box' if key in frames else 'cluster'}{number}" for number, key in enumerate(sizes)}
    graph = pygraphviz.AGraph(directed=True, ranksep=0.35, nodesep=0.25, newrank=True)
    graph.edge_attr["arrowsize"] = 0.6
    for box, around in frames.items():
        parent = graph
        for frame in around:
            parent = parent.add_subgraph(
                name=names[frame], label=_blank(*sizes[frame]), labeljust="l", margin=FRAME_MARGIN
            )
        width, height = (each / _POINTS_PER_INCH for each in sizes[box])
        parent.add_node(names[box], label="", shape="box", fixedsize=True, width=width, height=height)
    graph.add_edges_from((names[source], names[target]) for source, target in edges)
    return _read(json.loads(graph.draw(format="json", prog="dot")), names)


def _blank(width: float, height: float) -> str:
    return f'<<table border="0"><tr><td width="{width:.0f}" height="{height:.0f}"></td></tr></table>>'


def _read(drawn: dict[str, Any], names: dict[Hashable, str]) -> Layout:
    _, _, width, height = map(float, drawn["bb"].split(","))

    def points(item: dict[str, Any], part: str) -> list[Point]:
        # Graphviz's y runs upwards.
        return [(x, height - y) for command in item[part] for x, y in command.get("points", ())]

    def bounds(item: dict[str, Any]) -> Rectangle:
        xs, ys = zip(*points(item, "_draw_"), strict=True)
        return Rectangle(min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys))

    objects = {item["name"]: item for item in drawn.get("objects", ())}
    arrows = [Arrow(points(edge, "_draw_"), points(edge, "_hdraw_")) for edge in drawn.get("edges", ())]
    return Layout((width, height), {key: bounds(objects[name]) for key, name in names.items()}, arrows)
