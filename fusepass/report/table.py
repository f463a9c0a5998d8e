"""The report as text."""

import os
from collections.abc import Sequence

from tabulate import tabulate

from fusepass.report.rows import Row


def every_row(rows: Sequence[Row], style: str = "simple") -> str:
    headers = ["graph", "module", "source", "shapes", "dtype", "result"]
    return tabulate(list(map(cells, rows)), headers, style, disable_numparse=True, missingval="")


def summary(report: Sequence[Row]) -> str:
    replaced = [row for row in report if row["fused"]]
    bare = sum(row["reason"] is not None for row in replaced)
    faster = f"; {bare} more run unfused, on a product that is faster than PyTorch's here" if bare else ""
    return f"{len(replaced) - bare} of {len(report)} matrix products fused{faster}"


def cells(row: Row) -> list[str | None]:
    source = row["source"] and f"{os.path.basename(row['source'])}  {_shortened(row['code'] or '')}".strip()
    shapes = " @ ".join(
        "x".join(str(n) if isinstance(n, int) else f"({n})" for n in each) for each in row["shapes"]
    )
    unfused = "faster product, not fused" if row["fused"] else "not fused"
    result = f"{unfused}: {row['reason']}" if row["reason"] else row["fused"]
    texts = [row["graph"], row["module"], source, shapes, row["dtype"], result]
    return [text and printable(text) for text in texts]


def printable(text: str) -> str:
    """Escapes control characters. A terminal would obey those in a name, and SVG may hold none."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _shortened(code: str) -> str:
    return code if len(code) <= 48 else code[:45] + "..."
