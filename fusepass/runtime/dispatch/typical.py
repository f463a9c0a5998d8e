"""Numbers for dynamic sizes, where a choice has to be made for all of them at once.

The sizes of the first call would tie a model's speed to the order of its requests. So every symbol gets one
value, which makes the largest dynamic M, N or K typical for the device. The value is odd, because nothing may
count on a dynamic size being aligned.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from fusepass._compat._torch import size_at
from fusepass.runtime.problem import Layout, Problem
from fusepass.runtime.target import target_for

_VALUES = [2**power - 1 for power in range(5, 15)]


def with_typical_sizes(layouts: Sequence[Layout], operands: int) -> list[Layout]:
    """The first `operands` of the layouts are a and the weights, or finished products."""
    a, last = layouts[0].shape, layouts[operands - 1].shape
    rows = math.prod(a[-2:-1] if len(a) == len(last) > 2 and operands > 1 else a[:-1])
    dynamic = [size for size in (rows, a[-1], last[-1]) if not isinstance(size, int)]
    enough = 0.9 * target_for(layouts[0].device).typical_size
    fitting = (
        value for value in _VALUES if max((size_at(x, value) for x in dynamic), default=enough) >= enough
    )
    value = next(fitting, _VALUES[-1])

    def numbers(sizes: Sequence[int]) -> tuple[int, ...]:
        return tuple(size_at(size, value) for size in sizes)

    return [
        x._replace(shape=numbers(x.shape), strides=numbers(x.strides), offset=size_at(x.offset, value))
        for x in layouts
    ]


def standing_in(example: Problem, shape_of_a: Sequence[int]) -> Problem:
    """Marks the problem of typical sizes as such, if the real rows are dynamic."""
    return replace(example, has_typical_rows=not all(isinstance(size, int) for size in shape_of_a[:-1]))
