"""Paints the sketches as one SVG. ElementTree writes it, so a user's text stays text.

There is no style sheet, script or id, any of which could clash with a notebook's own.
"""

import re
import unicodedata
from collections.abc import Hashable
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from fusepass.report.drawing.boxes import boxes_of
from fusepass.report.drawing.captions import Caption, Kind, box_caption, repeat_caption
from fusepass.report.drawing.folding import Repeat, find_repeats, fold
from fusepass.report.drawing.layout import FRAME_MARGIN, Arrow, Point, Rectangle, Size, lay_out
from fusepass.report.drawing.sketch import Sketch

_FONT_SIZE, _LINE, _PADDING, _GAP, _SCREEN = 12, 15, 7, 32, 1700
_CHARACTER = 0.61 * _FONT_SIZE  # monospace, so that a text's width is known without its font
_INK, _ARROW = "#1f2328", "#8c959f"
# Fill, outline, text.
_COLOURS: dict[Kind, tuple[str, str, str]] = {
    "other": ("#f6f8fa", "#d0d7de", "#57606a"),
    "product": ("#ffffff", "#1a7f37", _INK),
    "epilogue": ("#ffffff", "#1a7f37", _INK),
    "region": ("#dafbe1", "#4ac26b", "#116329"),
    "fused": ("#1a7f37", "#116329", "#ffffff"),
    "refused": ("#fffbe0", "#d4a72c", "#4d2d00"),
    "repeat": ("#f5faff", "#54aeff", "#0550ae"),
}
_LEGEND = (
    Caption("region", "will fuse"),
    Caption("fused", "fused"),
    Caption("refused", "not fused, and why"),
    Caption("other", "other ops"),
    Caption("repeat", "repeated layers"),
)
_NOTE = "Inputs, parameters, views and casts are left out. Hover over a box for more."
_NOT_XML = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
_PAGE = """<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><title>fusepass</title>
<style>
body {{ margin: 0; font: 13px system-ui, sans-serif }}
table {{ margin: 32px; border-collapse: collapse }}
th, td {{ padding: 3px 16px 3px 0; border-bottom: 1px solid #d0d7de; text-align: left; white-space: nowrap }}
</style>
{svg}
{table}
</html>
"""


class Drawing(str):
    """SVG text, which a notebook shows as a picture."""

    def _repr_svg_(self) -> str:
        return str(self)


def save(drawing: Drawing, table: str, path: Path) -> None:
    if path.suffix.lower() not in (".html", ".svg"):
        raise ValueError(f"the name of a drawing ends in .html or .svg, and {path.name!r} does not")
    text = drawing if path.suffix.lower() == ".svg" else _PAGE.format(svg=drawing, table=table)
    path.write_text(text, encoding="utf-8")


def draw(sketches: list[Sketch]) -> Drawing:
    root = Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
    _add(root, "rect", width="100%", height="100%", fill="white")
    page = _add(root, "g", font_family="Menlo, Consolas, 'DejaVu Sans Mono', monospace", font_size=_FONT_SIZE)
    width, y = _legend(page)
    for sketch in sketches:
        right, y = _pair(page, sketch, y)
        width = max(width, right + _GAP)
    root.attrib.update(width=f"{width:.0f}", height=f"{y + _GAP:.0f}")
    root.set("viewBox", f"0 0 {root.get('width')} {root.get('height')}")
    return Drawing(_NOT_XML.sub("\ufffd", ElementTree.tostring(root, encoding="unicode")))


def _legend(page: Element) -> Point:
    """Returns its lower right corner."""
    x = float(_GAP)
    for caption in _LEGEND:
        width, height = _size(caption)
        _box(page, caption, Rectangle(x, _GAP / 2, width, height))
        x += width + _PADDING
    _add(page, "text", _NOTE, x=_GAP, y=2 * _GAP, fill=_COLOURS["other"][2])
    return max(x, _GAP + _width(_NOTE)) + _GAP, 2 * _GAP


def _pair(page: Element, sketch: Sketch, top: float) -> Point:
    """Before and after, side by side if they fit a screen. Returns their lower right corner."""
    repeats = find_repeats(sketch.products)
    before, after = _add(page, "g"), _add(page, "g")
    width, height = _panel(before, sketch, repeats, fused=False)
    after_width, after_height = _panel(after, sketch, repeats, fused=True)
    x, y = (width + 2 * _GAP, 0.0) if width + after_width <= _SCREEN else (0.0, height + 2 * _GAP)
    top += 2 * _GAP
    before.set("transform", f"translate({_GAP} {top:.0f})")
    after.set("transform", f"translate({_GAP + x:.0f} {top + y:.0f})")
    return _GAP + max(width, x + after_width), top + max(height, y + after_height)


def _panel(parent: Element, sketch: Sketch, repeats: list[Repeat], fused: bool) -> Size:
    products = sketch.products
    whole = boxes_of(sketch.after if fused else sketch.before, products, fused=fused)
    folded = fold(whole, repeats)
    boxes = {box: box_caption(box, whole.ops[box], products, fused) for box in folded.boxes}
    captions: dict[Hashable, Caption] = {}
    frames = {}
    for box, repeat in folded.boxes.items():
        around: dict[Hashable, Caption] = {repeat: repeat_caption(repeat, products)} if repeat else {}
        if boxes[box].kind in ("product", "epilogue"):
            # Products that one node replaces share a region, and so a frame.
            _, region, row = products[box.product]
            around[repeat, frozenset(region)] = Caption("region", row["fused"] or "")
        captions |= around
        frames[box] = list(around)
    sizes = {key: (_width(caption.title), _PADDING) for key, caption in captions.items()}
    layout = lay_out(sizes | {box: _size(caption) for box, caption in boxes.items()}, frames, folded.edges)

    count = sum(product.row["fused"] is not None for product in products)
    title = f"{sketch.title}, " + (f"after: {count} of {len(products)} fused" if fused else "before")
    _add(parent, "text", title, y=-_LINE, fill=_INK, font_size=1.25 * _FONT_SIZE, font_weight="bold")
    for key, caption in captions.items():
        _outline(parent, caption, layout.places[key])
    for arrow in layout.arrows:
        _arrow(parent, arrow)
    for key, caption in captions.items():
        _frame_title(parent, caption, layout.places[key])
    for box, caption in boxes.items():
        _box(parent, caption, layout.places[box])
    return max(layout.size[0], 1.25 * _width(title)), layout.size[1]


def _outline(parent: Element, caption: Caption, place: Rectangle) -> None:
    fill, stroke, _ = _COLOURS[caption.kind]
    dashes = "5 3" if caption.kind == "repeat" else "none"
    _add(parent, "rect", **place._asdict(), rx=6, fill=fill, stroke=stroke, stroke_dasharray=dashes)


def _frame_title(parent: Element, caption: Caption, place: Rectangle) -> None:
    fill, _, ink = _COLOURS[caption.kind]
    x, y = place.x + FRAME_MARGIN, place.y + _LINE + 2
    # The halo keeps it legible where an arrow passes behind it.
    halo = {"stroke": fill, "stroke_width": 5, "paint_order": "stroke"}
    _add(parent, "text", caption.title, x=x, y=y, fill=ink, font_weight="bold", **halo)


def _box(parent: Element, caption: Caption, place: Rectangle) -> None:
    group = _add(parent, "g", fill=_COLOURS[caption.kind][2], text_anchor="middle", data_kind=caption.kind)
    _add(group, "title", caption.tooltip)
    _outline(group, caption, place)
    for number, (line, style) in enumerate(_lines(caption)):
        x, y = place.x + place.width / 2, place.y + _PADDING + _FONT_SIZE + number * _LINE - 1
        _add(group, "text", line, x=x, y=y, **style)


def _arrow(parent: Element, arrow: Arrow) -> None:
    start, *curve = (f"{x:.1f},{y:.1f}" for x, y in arrow.curve)
    _add(parent, "path", d=f"M{start} C{' '.join(curve)}", fill="none", stroke=_ARROW)
    _add(parent, "polygon", points=" ".join(f"{x:.1f},{y:.1f}" for x, y in arrow.head), fill=_ARROW)


def _lines(caption: Caption) -> list[tuple[str, dict[str, str]]]:
    lines = [(caption.title, {"font_weight": "bold"}), *((line, {}) for line in caption.lines)]
    lines += ((line, {"font_style": "italic"}) for line in caption.reason)
    return [(line, style) for line, style in lines if line]


def _size(caption: Caption) -> Size:
    lines = _lines(caption)
    return max(_width(line) for line, _ in lines) + 3 * _PADDING, len(lines) * _LINE + 2 * _PADDING


def _width(text: str) -> float:
    return _CHARACTER * sum(2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in text)


def _add(parent: Element, tag: str, text: str | None = None, /, **attributes: object) -> Element:
    element = ElementTree.SubElement(parent, tag)
    element.text = text
    for name, value in attributes.items():
        element.set(name.replace("_", "-"), f"{value:.1f}" if isinstance(value, float) else str(value))
    return element
