"""The result checker of `verify`, tuning and the benchmark. docs/numerics.md states its rules.

One fused call is held, value by value, to the bounds that rounding leaves it:

    Expected(bound, a, b, sides).problem(results)

Any other tensor is held to eager's own distance from float64:

    compare(name, Run(result, in_float64), Run(eager, in_float64))["problem"]

Both give None for a right result, and otherwise say what is wrong.
"""

from fusepass.checking.accuracy import (
    NOTHING_TO_COMPARE,
    Errors,
    Incomparable,
    Noise,
    Run,
    Tolerance,
    compare,
    noise_of,
)
from fusepass.checking.calls import Expected

__all__ = [
    "NOTHING_TO_COMPARE",
    "Errors",
    "Expected",
    "Incomparable",
    "Noise",
    "Run",
    "Tolerance",
    "compare",
    "noise_of",
]
