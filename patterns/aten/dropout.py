"""A dropout's mask as Inductor writes it: `inductor_random(shape, seed, "rand").to(dtype) > p`.

That is a pure function of the seed. Every other graph draws from a generator, and keeps its random numbers.
"""

from typing import NamedTuple

import torch
from torch.fx import Node

from fusepass._compat import _random
from fusepass.engine.nodes import arguments, op_name, overload_name, val
from fusepass.epilogue.bind import round_to
from fusepass.epilogue.dtypes import FLOATS


class Draw(NamedTuple):
    seed: Node
    threshold: float  # the mask is true where the fp32 number is above it
    nodes: tuple[Node, ...]  # what only the mask reads, with the one that draws first


def read_draw(mask: Node) -> Draw | None:
    """None unless a kernel of ours would draw Inductor's very bits. A backward may draw them again."""
    if overload_name(mask) != "aten.gt.Scalar":
        return None
    compared, probability = arguments(mask)
    is_cast = op_name(compared) == "prims.convert_element_type"
    nodes = (compared.args[0], compared) if is_cast else (compared,)
    if op_name(nodes[0]) != "prims.inductor_random" or any(len(node.users) > 1 for node in nodes):
        return None
    _, seed, mode, *_ = arguments(nodes[0])
    dtype = val(compared).dtype
    if mode != "rand" or dtype not in FLOATS or not isinstance(probability, float):
        return None
    threshold = _random.compared_with(probability, dtype)
    if threshold is None or not _random.draws_by_offset(val(mask).device):
        return None
    return Draw(seed, round_to(threshold, torch.float32), nodes)
