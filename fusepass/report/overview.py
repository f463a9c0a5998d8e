"""The report on one screen: repeated layers once, and the misses that cost most first."""

import itertools
import os
import textwrap
from collections.abc import Callable, Iterator, Sequence

from fusepass.report.graph_breaks import GraphBreak
from fusepass.report.repeats import alike, common_name
from fusepass.report.rows import Row, is_fusion, is_in_graph
from fusepass.report.table import printable, shapes_text, summary, times_text

WIDTH = 120
# A section shows this many groups, and a group this many lines of products.
_GROUPS, _LINES = 6, 4
_MORE = "more; report.full() or --full shows all"

Group = tuple[str, list[Row]]  # a heading, and the products of which it is true


def overview(rows: Sequence[Row], breaks: Sequence[GraphBreak]) -> str:
    sections = [
        _section("Fused:", _fusions(rows)),
        _section("Not fused, by the memory traffic that fusing would save:", _misses(rows)),
        failures(rows),
        graph_breaks(breaks, _GROUPS // 2),
        _totals(rows, breaks),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _grouped(rows: Sequence[Row], heading: Callable[[Row], str | None]) -> list[Group]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        if text := heading(row):
            groups.setdefault(text, []).append(row)
    return list(groups.items())


def _fusions(rows: Sequence[Row]) -> list[Group]:
    def heading(row: Row) -> str:
        if row["why_not_taken"]:
            return f"{row['fused']}, but the backend would not take it here: {row['why_not_taken']}"
        return ": ".join(filter(None, (row["fused"], times_text(row))))

    groups = _grouped(list(filter(is_fusion, rows)), heading)
    return sorted(groups, key=lambda group: (group[1][0]["taken"] is False, -len(group[1])))


def _misses(rows: Sequence[Row]) -> list[Group]:
    def heading(row: Row) -> str | None:
        return row["reason"] or (row["why_not_more"] and f"only {row['fused']} fused: {row['why_not_more']}")

    groups = _grouped([row for row in rows if row["bytes"] != 0], heading)
    groups.sort(key=lambda group: -_bytes(group[1]))
    return [(f"{_size_text(_bytes(each))}: {reason}", each) for reason, each in groups]


def _bytes(rows: Sequence[Row]) -> int:
    return sum(row["bytes"] or 0 for row in rows)


def _size_text(count: float) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB"), (0, "bytes")):
        if (size := count / 2**power) >= 1:
            return f"{size:.{int(size < 10 and power > 0)}f} {unit}"
    return "unknown size"


def _section(title: str, groups: list[Group]) -> list[str]:
    folded = [sorted(alike(rows), key=lambda layers: -_bytes(layers)) for _, rows in groups[:_GROUPS]]
    aligned = iter(_aligned([_cells(layers) for products in folded for layers in products[:_LINES]]))
    lines = []
    for (heading, _), products in zip(groups, folded, strict=False):
        lines += _wrapped(heading)
        lines += itertools.islice(aligned, min(len(products), _LINES))
        if products[_LINES:]:
            lines.append(f"      and {sum(map(len, products[_LINES:]))} more")
    if groups[_GROUPS:]:
        lines.append(f"  and {sum(len(rows) for _, rows in groups[_GROUPS:])} {_MORE}")
    return lines and [title, *lines]


def _cells(layers: list[Row]) -> list[str]:
    row = layers[0]
    graph, module = common_name(x["graph"] for x in layers), common_name(x["module"] or "" for x in layers)
    source, times = os.path.basename(row["source"] or ""), f"{len(layers)} times" if layers[1:] else ""
    return list(map(printable, (graph, module, source, shapes_text(row), row["dtype"] or "", times)))


def _aligned(table: list[list[str]]) -> Iterator[str]:
    """The widest columns lose their beginnings until a line fits, as the end of a name says most."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    while 4 + sum(width + 2 for width in widths) > WIDTH:
        widths[widths.index(max(widths))] -= 1
    for cells in table:
        fitted = (
            cell.ljust(width) if len(cell) <= width else "..." + cell[3 - width :]
            for cell, width in zip(cells, widths, strict=True)
            if width
        )
        yield f"      {'  '.join(fitted)}".rstrip()


def _wrapped(text: str, indent: str = "  ") -> list[str]:
    return textwrap.wrap(
        printable(text), WIDTH, initial_indent=indent, subsequent_indent=f"{indent}  ", break_on_hyphens=False
    )


def failures(rows: Sequence[Row]) -> list[str]:
    lines = [line for failure, _ in _grouped(rows, lambda row: row["failure"]) for line in _wrapped(failure)]
    return lines and ["Kernels that failed on this machine, and are not used:", *lines]


def graph_breaks(breaks: Sequence[GraphBreak], most: int) -> list[str]:
    lines = []
    for each in breaks[:most]:
        lines += _wrapped(f"{os.path.basename(each['source'])}: {each['reason']}")
        if each["skipped"]:
            lines += _wrapped(f"not compiled: {', '.join(each['skipped'])}", " " * 6)
    if breaks[most:]:
        lines.append(f"  and {len(breaks[most:])} {_MORE}")
    return lines and ["Graph breaks, where code runs outside the compiled graphs and cannot fuse:", *lines]


def _totals(rows: Sequence[Row], breaks: Sequence[GraphBreak]) -> list[str]:
    lines = []
    if idle := [row for row in filter(is_in_graph, rows) if row["reason"] is not None and row["bytes"] == 0]:
        counted = "1 product has" if len(idle) == 1 else f"{len(idle)} products have"
        lines.append(
            f"{counted} nothing to fuse, such as weight gradients and those before a norm or attention."
        )
    if declined := sum(row["why_not_taken"] is not None for row in idle):
        lines.append(
            f"Of those, PyTorch's product keeps {declined}, for their size or by a timing; "
            "report.full() says which."
        )
    if asked := [row["taken"] for row in rows if row["taken"] is not None]:
        lines.append(f"On this device the backend would fuse {sum(asked)} of the {len(asked)} that can fuse.")
    return lines + _wrapped(summary(rows, len(breaks)), "")
