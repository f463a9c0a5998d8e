"""What the backend did to each graph. Inductor stores it with the graph, so a cache hit reports it too."""

import json
import logging

from fusepass._compat import _graph_breaks, _inductor
from fusepass.report import Report, report_of
from fusepass.report.drawing.sketch import Sketch, from_json
from fusepass.report.graph_breaks import graph_breaks_of
from fusepass.report.rows import failure_row
from fusepass.report.table import cells
from fusepass.runtime.verdicts import fallback

log = logging.getLogger("fusepass")

_REPORT_KEY, _COMPILED_KEY = "fusepass report ", "fusepass graphs"


def add(sketch: Sketch) -> None:
    _inductor.replayed_counter()[_REPORT_KEY + json.dumps(sketch)] += 1
    for product in sketch.products:
        log.info("%s", " | ".join(filter(None, cells(product.row))))


def note_compile() -> None:
    """Also for a graph with no product, or one that Inductor never passes to us."""
    _inductor.replayed_counter()[_COMPILED_KEY] += 1


def forget() -> None:
    _inductor.replayed_counter().pop(_COMPILED_KEY, None)
    for key in _recorded_keys():
        del _inductor.replayed_counter()[key]


def _recorded_keys() -> list[str]:
    return [key for key in _inductor.replayed_counter() if key.startswith(_REPORT_KEY)]


def recorded_report() -> Report:
    keys = (key for key in _recorded_keys() for _ in range(_inductor.replayed_counter()[key]))
    sketches = [from_json(key.removeprefix(_REPORT_KEY)) for key in keys]
    report = report_of(sketches, graph_breaks_of(_graph_breaks.stops()))
    report.is_compiled = bool(sketches) or _COMPILED_KEY in _inductor.replayed_counter()
    # A kernel may also fail after the pass, when it is first called.
    named = {row["failure"] for row in report}
    report += [failure_row(*each) for each in fallback.failures.values() if each.text not in named]
    return report
