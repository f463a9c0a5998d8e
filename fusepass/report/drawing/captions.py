"""The words on each box and frame."""

import os
import re
import textwrap
from collections import Counter
from typing import Literal, NamedTuple

from fusepass.report.drawing.boxes import Box
from fusepass.report.drawing.sketch import Product
from fusepass.report.repeats import Repeat
from fusepass.report.rows import Row
from fusepass.report.table import cells, printable

Kind = Literal["other", "product", "epilogue", "fused", "refused", "region", "repeat", "graph"]

_COLUMNS = 30


class Caption(NamedTuple):
    kind: Kind
    title: str
    lines: tuple[str, ...] = ()
    reason: tuple[str, ...] = ()
    tooltip: str = ""


def box_caption(box: Box, ops: list[str], products: list[Product], fused: bool) -> Caption:
    if box.role != "product":
        counts = ", ".join(
            op if n == 1 else f"{op}\N{MULTIPLICATION SIGN}{n}" for op, n in Counter(ops).items()
        )
        return Caption("epilogue" if box.role == "epilogue" else "other", "", _wrapped(counts, 3), (), counts)
    _, region, row = products[box.product]
    _, module, source, shapes, dtype, result = cells(row)
    lines = (_tail(module or os.path.basename(row["source"] or "")), shapes or "")
    tooltip = "\n".join(filter(None, (module, source, f"{shapes}  {dtype}", result)))
    if row["reason"]:
        return Caption("refused", ops[0], lines, _wrapped(row["reason"].replace("aten.", ""), 7), tooltip)
    if region and not fused:
        return Caption("product", ops[0], lines, (), tooltip)
    return Caption("fused", row["fused"] or "", lines, (), tooltip)


def repeat_caption(repeat: Repeat, products: list[Product]) -> Caption:
    first, last = (_module(products[repeat.products[index]].row) for index in (0, -repeat.period))
    while first and last and first[-1] == last[-1]:
        first, last = first[:-1], last[:-1]
    span = f": {_tail('.'.join(first))} to {last[-1]}" if first and last else ""
    return Caption("repeat", f"{repeat.times} times{span}")


def _module(row: Row) -> list[str]:
    return printable(row["module"] or "").split(".")


def _tail(name: str) -> str:
    """The end of a module's path says most about it."""
    if len(name) <= _COLUMNS:
        return name
    return "…" + re.sub(r"^\w*\.", "", name[1 - _COLUMNS :])


def _wrapped(text: str, lines: int) -> tuple[str, ...]:
    words = (word if len(word) <= _COLUMNS else word[: _COLUMNS - 1] + "…" for word in text.split())
    return tuple(textwrap.wrap(" ".join(words), _COLUMNS, max_lines=lines, placeholder=" …"))
