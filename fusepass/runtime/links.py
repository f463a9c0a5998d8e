"""How products that run as one call stand to each other."""

import enum

MOST_LINKED = 4


class Link(enum.Enum):
    """The numbers are those of cpu_kernels/source/call.h."""

    ALONE = 0
    SIBLINGS = 1  # all read the same left operand, which is packed once
    CHAIN = 2  # the first's only result is the second's left operand, and need not be written
    FORCED_CHAIN = 3  # for the self-check, whose rows are too few for a chain to pay
