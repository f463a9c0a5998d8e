"""A product that nothing fused with, on a device where fusepass's own product is faster than PyTorch's."""

import dataclasses

from torch.fx import Node

from fusepass.engine.nodes import val
from fusepass.engine.pattern import Blocked, Context, Match, Pattern, Refusal, Turn
from fusepass.patterns.aten.products import products_of, read_product, size_of
from fusepass.patterns.region.growth import Region
from fusepass.patterns.region.replacement import Replacement
from fusepass.runtime.target import target_for


def match_bare(node: Node, context: Context) -> Match | Refusal | None:
    product = read_product(node, context)
    if isinstance(product, Refusal):
        return product
    size = size_of(product, node)
    if size is None or not target_for(val(node).device).speeds_up(val(node).dtype, size):
        return None
    try:
        replacement = Replacement(Region({node: product}, context), [node])
    except Blocked as stop:
        return Refusal(str(stop))
    reason = replacement.why_unfit()
    return Refusal(reason) if reason else dataclasses.replace(replacement.match(), is_bare=True)


# In no set of patterns, because it depends on the device. The backend adds it last.
BARE_PRODUCTS = Pattern("bare products", match_bare, turn=Turn.BARE_PRODUCTS, roots=products_of)
