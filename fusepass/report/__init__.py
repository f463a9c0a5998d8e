"""Says what fused and why the rest did not: as rows, as a table and as a drawing."""

import os
from collections.abc import Sequence
from pathlib import Path

from fusepass.report import table
from fusepass.report.drawing.sketch import Sketch
from fusepass.report.rows import Row


class Report(list[Row]):
    """A list of plain dicts that prints as a table."""

    _sketches: Sequence[Sketch] | None = None

    def draw(self, path: str | os.PathLike[str] | None = None) -> str:
        """The graphs before and after, as SVG text that a notebook shows as a picture.

        With a `path` that ends in .svg or .html, also writes that file. Needs the `draw` extra.
        """
        if self._sketches is None:
            raise ValueError("this report keeps no graphs: draw the one that fusepass.explain returns")
        from fusepass.report.drawing import svg

        drawing = svg.draw([sketch for sketch in self._sketches if sketch.before])
        if path is not None:
            svg.save(drawing, table.every_row(self, "html"), Path(path))
        return drawing

    def __str__(self) -> str:
        return f"{table.every_row(self)}\n\n{table.summary(self)}" if self else "no matrix products"

    __repr__ = __str__


def report_of(sketches: Sequence[Sketch]) -> Report:
    """A report that can be drawn."""
    report = Report(product.row for sketch in sketches for product in sketch.products)
    report._sketches = sketches
    return report
