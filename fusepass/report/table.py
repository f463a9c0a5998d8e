"""The report in full, with a line for each product."""

import os
from collections.abc import Sequence

from tabulate import tabulate

from fusepass.report.rows import Row, is_fusion, is_in_graph


def every_row(rows: Sequence[Row], style: str = "simple") -> str:
    headers = ["graph", "module", "source", "shapes", "dtype", "result"]
    return tabulate(list(map(cells, rows)), headers, style, disable_numparse=True, missingval="")


def summary(rows: Sequence[Row], graph_breaks: int = 0) -> str:
    rows = list(filter(is_in_graph, rows))
    fused = sum(map(is_fusion, rows))
    text = f"{fused} of {len(rows)} matrix products fused" if rows else "no matrix products"
    if graph_breaks:
        breaks = "1 graph break" if graph_breaks == 1 else f"{graph_breaks} graph breaks"
        text += f" in the compiled graphs; code outside them ({breaks}) is not fused or counted"
    if bare := sum(row["fused"] is not None for row in rows) - fused:
        text += f"; {bare} of the others run on fusepass's own product"
    return text


def cells(row: Row) -> list[str | None]:
    source = row["source"] and f"{os.path.basename(row['source'])}  {_shortened(row['code'] or '')}".strip()
    texts = [row["graph"], row["module"], source, shapes_text(row), row["dtype"], _result(row)]
    return [text and printable(text) for text in texts]


def _result(row: Row) -> str:
    unfused = "own product, not fused" if row["fused"] else "not fused"
    untaken = "the backend would not take it here" if row["fused"] else "left on PyTorch's product"
    parts = (
        f"{unfused}: {row['reason']}" if row["reason"] else row["fused"],
        row["linked"],
        row["why_not_more"] and f"no more fused: {row['why_not_more']}",
        row["why_not_taken"] and f"{untaken}: {row['why_not_taken']}",
        # A reason that comes from timing has both times in it.
        row["fused"] and not row["why_not_taken"] and times_text(row),
    )
    return "; ".join(part for part in parts if part)


def shapes_text(row: Row) -> str:
    return " @ ".join("x".join(str(n) if isinstance(n, int) else f"({n})" for n in x) for x in row["shapes"])


def times_text(row: Row) -> str | None:
    ours, theirs = row["microseconds"], row["rival_microseconds"]
    if ours is None or theirs is None:
        return None
    times = f"takes {ours / 1000:.3g} ms and {row['rival']} {theirs / 1000:.3g} ms"
    return f"timed at {row['timed_at']}, the fused kernel {times}"


def printable(text: str) -> str:
    """Escapes control characters. A terminal would obey those in a name, and SVG may hold none."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _shortened(code: str) -> str:
    return code if len(code) <= 48 else code[:45] + "..."
