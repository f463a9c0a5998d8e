"""Finds repeated layers by their products, so that the table and the drawing show each of them once."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fusepass.report.rows import Row

_NUMBER = re.compile(r"(\d+)")

# Hiding fewer products than this costs the reader more than it saves.
_LEAST_HIDDEN = 3


class Repeat(NamedTuple):
    """`times` layers of `period` products each, the first of which is product number `start`."""

    start: int
    period: int
    times: int

    @property
    def products(self) -> range:
        return range(self.start, self.start + self.period * self.times)


def _likeness(row: Row) -> str:
    """Layers differ only by the numbers in the names of their modules and subgraphs."""
    return repr(
        row | {"graph": _NUMBER.sub("0", row["graph"]), "module": _NUMBER.sub("0", row["module"] or "")}
    )


def alike(rows: Iterable[Row]) -> list[list[Row]]:
    """The rows in groups, each of which is one product in all the layers that have it."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(_likeness(row), []).append(row)
    return list(groups.values())


def common_name(names: Iterable[str]) -> str:
    """For names that are alike: one with a star for each number that differs, such as layers.*.up."""
    parts = zip(*map(_NUMBER.split, names), strict=True)
    return "".join(part[0] if len(set(part)) == 1 else "*" for part in parts)


def find_repeats(rows: Sequence[Row]) -> list[Repeat]:
    """The runs of layers that follow each other."""
    group_of = {id(row): number for number, group in enumerate(alike(rows)) for row in group}
    return list(_repeats([group_of[id(row)] for row in rows], 0))


def _repeats(tokens: Sequence[int], offset: int) -> Iterator[Repeat]:
    """The repeat that hides most, and in the same way those on either side of it."""
    best = max(_candidates(tokens), key=lambda each: each.period * (each.times - 1), default=None)
    if best and best.period * (best.times - 1) >= _LEAST_HIDDEN:
        yield from _repeats(tokens[: best.start], offset)
        yield best._replace(start=offset + best.start)
        yield from _repeats(tokens[best.products.stop :], offset + best.products.stop)


def _candidates(tokens: Sequence[int]) -> Iterator[Repeat]:
    for period in range(1, len(tokens) // 2 + 1):
        start = 0
        for same, run in itertools.groupby(a == b for a, b in zip(tokens, tokens[period:], strict=False)):
            length = len(list(run))
            if same and length >= period:
                yield Repeat(start, period, 1 + length // period)
            start += length
