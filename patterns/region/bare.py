"""A product that nothing fused with, on a device where fusepass's own product may beat PyTorch's."""

import dataclasses

from torch.fx import Node

from fusepass.engine.nodes import val
from fusepass.engine.pattern import Blocked, Context, Match, Pattern, Refusal, Turn
from fusepass.epilogue.expr import call
from fusepass.epilogue.primitives import CAST_TO
from fusepass.patterns.aten.products import products_of, read_product
from fusepass.patterns.region.growth import Region
from fusepass.patterns.region.replacement import Replacement
from fusepass.patterns.region.steps import reaches_memory
from fusepass.runtime.target import target_for


def match_bare(node: Node, context: Context) -> Match | Refusal | None:
    product = read_product(node, context, any_form=True)
    if isinstance(product, Refusal):
        return product
    if product.int8 or not target_for(val(node).device).takes_bare_products:
        return None
    try:
        region = Region({node: product}, context)
        replacement = Replacement(region, _with_widening(region))
    except Blocked as stop:
        return Refusal(str(stop))
    if reason := replacement.why_unfit():
        return Refusal(reason)
    # Even where the user asks to fuse always, a bare product is replaced only to be faster.
    match = dataclasses.replace(replacement.match(), is_bare=True)
    return match if context.only_faster or match.decide().reason is None else None


def _with_widening(region: Region) -> list[Node]:
    """Under autocast a weight's gradient is cast to fp32 at once. The kernel then rounds it as eager does."""
    root, (cast, *others) = region.root, region.root.users
    member = region.members.get(cast)
    if others or not member or member.role != "widening" or not reaches_memory(cast):
        return [root]
    rounded = call(CAST_TO[val(root).dtype], region.members[root].values[0])
    region.members[cast] = member._replace(values=(call("to_f32", rounded),))
    return [root, cast]


# In no set of patterns, because it depends on the device. The backend adds it last.
BARE_PRODUCTS = Pattern("bare products", match_bare, turn=Turn.BARE_PRODUCTS, roots=products_of)
