"""The patterns that users have defined in this process, so that tests can count by their names."""

import re

from fusepass.engine.pattern import Pattern
from fusepass.epilogue.label import WORDS
from fusepass.epilogue.primitives import PRIMITIVES

DEFINED: dict[str, Pattern] = {}


class PatternError(ValueError):
    """A mistake in the definition of a pattern."""


def check_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w{0,63}", name, re.ASCII):
        raise PatternError(f"{name!r} cannot name a pattern: pass name=, with up to 64 letters, digits and _")
    if name in {*WORDS, *PRIMITIVES, "matmul", "gated", "arithmetic"} or name.endswith(("grad", "slope")):
        raise PatternError(f"labels already use {name!r}, or its ending: pass another name=")
    return name
