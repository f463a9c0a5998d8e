"""Splits an epilogue whose row reductions read earlier ones, as an entropy reads its softmax's sum.

Each stage is an ordinary epilogue. After the whole one's side inputs it takes earlier results as columns.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from fusepass.epilogue.bind import Bound
from fusepass.epilogue.expr import side, substitute
from fusepass.epilogue.kinds import COLUMN
from fusepass.epilogue.program import Epilogue, Output, result

T = TypeVar("T")


class Stage(NamedTuple):
    epilogue: Epilogue
    writes: tuple[int, ...]  # the positions of its outputs in the whole epilogue
    reads: tuple[int, ...]  # and of the results that it takes

    def bound(self, whole: Bound) -> Bound:
        """If the stage is one of `whole.epilogue`."""
        read, written = (tuple(whole.output_dtypes[at] for at in each) for each in (self.reads, self.writes))
        return Bound(self.epilogue, whole.dtype, whole.side_dtypes + read, written)


@functools.lru_cache(maxsize=256)
def stages(epilogue: Epilogue) -> tuple[Stage, ...]:
    levels: list[int] = []
    for value in epilogue.values:
        levels.append(max((levels[at] + 1 for at in epilogue.results_read([value])), default=0))
    groups = ([at for at, own in enumerate(levels) if own == level] for level in range(max(levels) + 1))
    return tuple(_stage(epilogue, tuple(group)) for group in groups)


def _stage(epilogue: Epilogue, writes: tuple[int, ...]) -> Stage:
    outputs = [epilogue.outputs[at] for at in writes]
    reads = tuple(epilogue.results_read([output.value for output in outputs]))
    names = {result(at): side(index) for index, at in enumerate(reads, len(epilogue.sides))}
    renamed = tuple(Output(kind, substitute(value, names)) for kind, value in outputs)
    return Stage(
        replace(epilogue, sides=epilogue.sides + (COLUMN,) * len(reads), outputs=renamed), writes, reads
    )


def in_stages(epilogue: Epilogue, run: Callable[[Stage, list[T]], Sequence[T]]) -> tuple[T, ...]:
    """All results. `run` gives those of one stage, from the earlier ones that it reads."""
    found: dict[int, T] = {}
    for stage in stages(epilogue):
        found.update(zip(stage.writes, run(stage, [found[at] for at in stage.reads]), strict=True))
    return tuple(found[at] for at in range(len(found)))
