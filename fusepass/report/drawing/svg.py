"""Has Graphviz draw the sketches as one SVG."""

import html
import itertools
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

from fusepass.report.drawing.boxes import boxes_of
from fusepass.report.drawing.captions import Caption, Kind, box_caption, repeat_caption
from fusepass.report.drawing.folding import fold
from fusepass.report.drawing.sketch import Sketch
from fusepass.report.repeats import find_repeats
from fusepass.report.rows import is_fusion
from fusepass.report.table import printable

try:
    import pygraphviz
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "drawing needs fusepass's `draw` extra: pip install 'pygraphviz>=2'", name=error.name
    ) from error

_INK = "#1f2328"
# Fill, outline, text.
_COLOURS: dict[Kind, tuple[str, str, str]] = {
    "graph": ("#ffffff", "#ffffff", _INK),
    "other": ("#f6f8fa", "#d0d7de", "#57606a"),
    "product": ("#ffffff", "#1a7f37", _INK),
    "epilogue": ("#ffffff", "#1a7f37", _INK),
    "region": ("#dafbe1", "#4ac26b", "#116329"),
    "fused": ("#1a7f37", "#116329", "#ffffff"),
    "refused": ("#fffbe0", "#d4a72c", "#4d2d00"),
    "repeat": ("#f5faff", "#54aeff", "#0550ae"),
}
_LEGEND: dict[Kind, str] = {
    "region": "will fuse",
    "fused": "fused",
    "refused": "not fused, and why",
    "other": "other ops",
    "repeat": "repeated layers",
}
_NOTE = "Inputs, parameters, views and casts are left out. Hover over a box for more."
_FONT = {"fontname": "Helvetica", "fontsize": 11}
_PAGE = """<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><title>fusepass</title>
<style>
body {{ margin: 0; font: 13px system-ui, sans-serif }}
table, pre {{ margin: 32px; border-collapse: collapse }}
th, td {{ padding: 3px 16px 3px 0; border-bottom: 1px solid #d0d7de; text-align: left; white-space: nowrap }}
</style>
{svg}
{table}
<pre>{notes}</pre>
</html>
"""


class Drawing(str):
    """SVG text, which a notebook shows as a picture."""

    def _repr_svg_(self) -> str:
        return str(self)


def save(drawing: Drawing, table: str, notes: str, path: Path) -> None:
    if path.suffix.lower() not in (".html", ".svg"):
        raise ValueError(f"the name of a drawing ends in .html or .svg, and {path.name!r} does not")
    page = _PAGE.format(svg=drawing, table=table, notes=html.escape(notes))
    path.write_text(drawing if path.suffix.lower() == ".svg" else page, encoding="utf-8")


def draw(sketches: list[Sketch], graph_breaks: int) -> Drawing:
    graph = pygraphviz.AGraph(name="fusepass", directed=True, ranksep=0.3, pad=0.3, labelloc="t", **_FONT)
    # Two panels to a row, aligned at their tops, in the order of `sortv`.
    graph.graph_attr.update(label=_legend(graph_breaks), pack=24, packmode="array_tu2")
    graph.node_attr.update(shape="box", height=0, **_FONT)
    graph.edge_attr.update(color="#8c959f", arrowsize=0.6, tooltip=" ")
    numbers = itertools.count()
    for sketch, fused in itertools.product(sketches, (False, True)):
        _panel(graph, sketch, fused, numbers)
    text = graph.draw(format="svg", prog="dot").decode()
    return Drawing(text[text.index("<svg") :])


def _panel(graph: Any, sketch: Sketch, fused: bool, numbers: Iterator[int]) -> None:
    def frame(parent: Any, caption: Caption) -> Any:
        number = next(numbers)
        return parent.add_subgraph(name=f"cluster{number}", sortv=number, labeljust="l", **_looks(caption))

    products = sketch.products
    rows = [product.row for product in products]
    whole = boxes_of(sketch.after if fused else sketch.before, products, fused=fused)
    folded = fold(whole, find_repeats(rows))
    state = f"after: {sum(map(is_fusion, rows))} of {len(rows)} fused" if fused else "before"
    panel = frame(graph, Caption("graph", f"{printable(sketch.title)}, {state}"))
    frames: dict[Hashable, Any] = {None: panel}
    names = {box: f"box{next(numbers)}" for box in folded.boxes}
    for box, repeat in folded.boxes.items():
        if repeat and repeat not in frames:
            frames[repeat] = frame(panel, repeat_caption(repeat, products))
        parent, caption = frames[repeat], box_caption(box, whole.ops[box], products, fused)
        if caption.kind in ("product", "epilogue"):
            # Products that one node replaces share a frame.
            key = repeat, frozenset(products[box.product].region)
            if key not in frames:
                frames[key] = frame(parent, Caption("region", rows[box.product]["fused"] or ""))
            parent = frames[key]
        parent.add_node(names[box], **_looks(caption))
    panel.add_edges_from((names[source], names[target]) for source, target in folded.edges)


def _looks(caption: Caption) -> dict[str, str]:
    fill, outline, ink = _COLOURS[caption.kind]
    lines = [f"<b>{_text(caption.title)}</b>"] if caption.title else []
    lines += [_text(line) for line in caption.lines if line]
    lines += [f"<i>{_text(line)}</i>" for line in caption.reason]
    return {
        "class": caption.kind,
        "label": f"<{'<br/>'.join(lines)}>",
        # Graphviz reads the backslashes of a tooltip twice.
        "tooltip": _text(caption.tooltip.replace("\\", "\\\\")) or " ",
        "style": "rounded,filled,dashed" if caption.kind == "repeat" else "rounded,filled",
        "fillcolor": fill,
        "color": outline,
        "fontcolor": ink,
    }


def _text(text: str) -> str:
    r"""Graphviz would read tags, entities and escapes such as \N in a user's text."""
    return html.escape(text.replace("\\", "\\\\"), quote=False)


def _legend(graph_breaks: int) -> str:
    keys = (
        '<td border="1" bgcolor="{}" color="{}"><font color="{}">{}</font></td>'.format(
            *_COLOURS[kind], words
        )
        for kind, words in _LEGEND.items()
    )
    outside = "<br/><b>Code that runs outside these graphs, at a graph break, is not shown.</b>"
    note = f'<td colspan="{len(_LEGEND)}">{_NOTE}{outside if graph_breaks else ""}</td>'
    return (
        f'<<table border="0" cellspacing="6" cellpadding="4"><tr>{"".join(keys)}</tr><tr>{note}</tr></table>>'
    )
