"""Draws in the pointwise kernel the dropout masks that no product's kernel took.

Inductor's code for a CPU draws one number at a time, and takes ten times as long for the same bits.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from fusepass._compat import _lowering
from fusepass._compat._torch import size_hint
from fusepass.engine.nodes import arguments, val
from fusepass.engine.rewrite import erase_unused
from fusepass.epilogue.bind import bind_types
from fusepass.epilogue.dtypes import Type
from fusepass.epilogue.expr import call, side
from fusepass.epilogue.kinds import SEED, STORE
from fusepass.epilogue.program import Epilogue, Output
from fusepass.frontends.compile.fusion import LOWERED_BY, Fusion
from fusepass.frontends.compile.lowering import lower_kernel
from fusepass.ops.gemm import LIBRARY, is_fused
from fusepass.patterns.aten.dropout import read_draw
from fusepass.patterns.region.single import ARITHMETIC
from fusepass.runtime.schedule import Map
from fusepass.runtime.target import target_for
from fusepass.runtime.verdicts import fallback

_FEWEST = 1024  # elements; a smaller mask takes less time than a call

# It exists only between this pass and its lowering, so nothing stores it and it has no implementation.
LIBRARY.define("dropout_mask(SymInt[] size, Tensor seed, float threshold) -> Tensor")
MASK = torch.ops.fusepass.dropout_mask.default


@torch.library.register_fake(MASK, lib=LIBRARY)
def _allocate(size: Sequence[int], seed: torch.Tensor, threshold: float) -> torch.Tensor:
    return seed.new_empty(size, dtype=torch.bool)


def take_masks(graph: Graph, fusion: Fusion) -> None:
    if ARITHMETIC not in fusion.patterns or fallback.is_off(None):
        return
    for mask in graph.find_nodes(op="call_function", target=torch.ops.aten.gt.Scalar):
        if (draw := read_draw(mask)) and _pays(mask):
            with graph.inserting_before(mask):
                drawn = graph.call_function(MASK, (arguments(draw.nodes[0])[0], draw.seed, draw.threshold))
            drawn.meta = {"val": val(mask), LOWERED_BY: fusion}
            mask.replace_all_uses_with(drawn)
            erase_unused([mask])


def read_seeds_in_place(graph: Graph) -> None:
    """Inductor would launch a kernel to copy each of them out of the tensor of all seeds."""
    for seed in graph.find_nodes(op="call_function", target=torch.ops.prims.inductor_lookup_seed.default):
        if all(is_fused(user) or user.target is MASK for user in seed.users):
            seed.target, seed.args = torch.ops.aten.select.int, (seed.args[0], 0, seed.args[1])


def _pays(mask: Node) -> bool:
    count = val(mask).numel()
    is_large = count >= _FEWEST if isinstance(count, int) else size_hint(count) is not None
    return is_large and target_for(val(mask).device).kind == "cpu"


def _lower(size: Sequence[Any], seed: Any, threshold: float) -> Any:
    epilogue = Epilogue((SEED,), (Output(STORE, call("gt", side(0), threshold)),))
    bound = bind_types(epilogue, torch.float32, (Type(torch.int64),))
    # The kernel takes its size from a product that it never reads. As one row, it fills every vector.
    product = _lowering.placeholder((1, math.prod(size)), torch.float32, seed.get_device())
    with _lowering.current_node().meta[LOWERED_BY].deciding():
        (mask,) = lower_kernel(Map(bound), product, seed)
    return _lowering.viewed(mask, size)


_lowering.register(MASK, _lower)
