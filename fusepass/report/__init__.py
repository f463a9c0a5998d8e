"""Says what fused and why the rest did not: as rows, as a table and as a drawing."""

import os
from collections.abc import Sequence
from pathlib import Path

from fusepass.report import overview, table
from fusepass.report.drawing.sketch import Sketch
from fusepass.report.graph_breaks import GraphBreak
from fusepass.report.rows import Row

_NOTHING_COMPILED = (
    "The fusepass backend has compiled nothing. It compiles at the first call, and torch.compile(model)\n"
    "covers only model(...) itself. For a method such as encode, call fusepass.prepare(model) first."
)


class Report(list[Row]):
    """A list of plain dicts that prints as an overview."""

    graph_breaks: Sequence[GraphBreak] = ()
    is_compiled = True  # False in the backend's report before its first graph
    _sketches: Sequence[Sketch] | None = None

    def full(self) -> str:
        """A table with a line for each product, and every graph break."""
        return f"{table.every_row(self)}\n\n{self._notes()}" if self else self._notes()

    def draw(self, path: str | os.PathLike[str] | None = None) -> str:
        """The graphs before and after, as SVG text that a notebook shows as a picture.

        With a `path` that ends in .svg or .html, also writes that file. Needs the `draw` extra.
        """
        if self._sketches is None:
            raise ValueError("this report keeps no graphs: draw that of explain() or backend_report()")
        from fusepass.report.drawing import svg

        drawing = svg.draw([sketch for sketch in self._sketches if sketch.before], len(self.graph_breaks))
        if path is not None:
            svg.save(drawing, table.every_row(self, "html"), self._notes(), Path(path))
        return drawing

    def _notes(self) -> str:
        if self._is_of_nothing():
            return _NOTHING_COMPILED
        breaks = self.graph_breaks
        sections = overview.failures(self), overview.graph_breaks(breaks, len(breaks))
        return "\n\n".join(
            [*("\n".join(each) for each in sections if each), table.summary(self, len(breaks))]
        )

    def __str__(self) -> str:
        return _NOTHING_COMPILED if self._is_of_nothing() else overview.overview(self, self.graph_breaks)

    def _is_of_nothing(self) -> bool:
        return not (self.is_compiled or self or self.graph_breaks)

    __repr__ = __str__


def report_of(sketches: Sequence[Sketch], graph_breaks: Sequence[GraphBreak] = ()) -> Report:
    """A report that can be drawn."""
    report = Report(product.row for sketch in sketches for product in sketch.products)
    report._sketches, report.graph_breaks = sketches, graph_breaks
    return report
