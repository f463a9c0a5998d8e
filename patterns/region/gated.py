"""Gated MLPs (SwiGLU, GeGLU, ReGLU), as one node that reads the weights where they lie:

act(x @ gate_weight) * (x @ up_weight)
act(left) * right, where left, right = (x @ weight).chunk(2, -1), or its even and odd columns
F.glu(x @ weight)
"""

from collections.abc import Iterator

import torch
from torch.fx import Node

from fusepass.engine.nodes import shape, val
from fusepass.engine.pattern import Blocked, Context, Match, Pattern, Turn
from fusepass.engine.search import reached
from fusepass.epilogue.expr import ACC, downstream, inputs, leaf, walk
from fusepass.epilogue.primitives import CASTS
from fusepass.patterns.aten.halves import half_taken, is_glu, splits_in_two
from fusepass.patterns.aten.pointwise import nodes_read, read_step
from fusepass.patterns.aten.product_forms import Product
from fusepass.patterns.aten.products import is_product, products_of, read_product
from fusepass.patterns.aten.quantisers import are_quantised_alike
from fusepass.patterns.aten.views import same_order
from fusepass.patterns.region.growth import Region
from fusepass.patterns.region.replacement import Replacement
from fusepass.patterns.region.selection import selections
from fusepass.patterns.region.steps import steps_of
from fusepass.patterns.region.sums import SUMS

# How many views, casts, scales, biases and adapters may stand between a product and its split or its gate.
_REACH = 14


def match_gated(node: Node, context: Context) -> Match | None:
    """Never refuses: what is not gated is for the other patterns to fuse, or to explain."""
    is_candidate = node in context.analysis(steps_of).before_activations
    product = read_product(node, context, any_form=True) if is_candidate else None
    if not isinstance(product, Product) or product.channels_last:
        return None
    try:
        matches = (_fit(region) for region in _regions(node, product, context))
        return next(filter(None, matches), None)
    except Blocked:
        return None


GATED = Pattern("gated", match_gated, turn=Turn.GATED, roots=products_of)


def _regions(node: Node, product: Product, context: Context) -> Iterator[Region]:
    after, sums = _followers(node, context), SUMS in context.patterns and product.is_plain
    if any(splits_in_two(each) or half_taken(each) or is_glu(each) for each in after):
        yield Region({node: product}, context, packed=True, sums=sums)
    if not any(map(context.analysis(steps_of).is_activation, after)):
        return
    for side in _factors(Region({node: product}, context, sums=sums)):
        for partner in _products_behind(side, context):
            other = read_product(partner, context, any_form=True) if partner is not node else None
            if isinstance(other, Product) and _are_alike(node, product, partner, other, context):
                yield Region({node: product, partner: other}, context, sums=sums)


def _factors(region: Region) -> list[Node]:
    """The tiles that something of the product is multiplied by. Only those can come from its partner."""
    values = [value for member in region.members.values() for value in member.values]
    on_product = downstream(values, [ACC])
    products = (step for step in walk(values) if step.op == "mul" and step in on_product)
    read = set(inputs(arg for step in products for arg in step.args if arg not in on_product))
    return [tile for tile in region.sides.tiles() if leaf(tile) in read]


def _followers(node: Node, context: Context) -> set[Node]:
    steps = context.analysis(steps_of)
    found = set(steps.readers(node))
    last = set(found)
    for _ in range(_REACH - 1):
        passing = (each for each in last if steps.step(each) or same_order(each))
        last = {reader for each in passing for reader in steps.readers(each)} - found
        if not last:
            break
        found |= last
    return found


def _products_behind(node: Node, context: Context) -> list[Node]:
    def sources(node: Node) -> list[Node]:
        step = context.analysis(steps_of).step(node)
        tiles = [each for each in nodes_read(step.expr) if shape(each) == shape(node)] if step else []
        return [source] if (source := same_order(node)) else tiles

    return [*filter(is_product, reached([node], sources, 3 * _REACH))]


def _are_alike(node: Node, product: Product, partner: Node, other: Product, context: Context) -> bool:
    (a, casts), (other_a, other_casts) = (_source(each.a, node, context) for each in (product, other))
    return (
        casts == other_casts
        and (a is other_a or (val(a).dtype == torch.int8 and are_quantised_alike(a, other_a, context)))
        and (shape(node), val(node).dtype, product.form) == (shape(partner), val(partner).dtype, other.form)
        and shape(product.a) == shape(other.a)
        and val(product.weight).dtype == val(other.weight).dtype
        and context.why_not_wait(node, partner) is None
    )


def _source(node: Node, product: Node, context: Context) -> tuple[Node, list[str]]:
    """Where an operand comes from, and the casts on the way: each product has its own views and casts."""
    casts = []
    while not context.barrier_between(node, product):
        step = read_step(node)
        if source := same_order(node):
            node = source
        elif step and step.op in CASTS:
            casts.append(step.op)
            (node,) = nodes_read(step)
        else:
            break
    return node, casts


def _fit(region: Region) -> Match | None:
    for chosen in selections(region):
        roles = {region.members[node].role for node in chosen}
        if not ({"activation", "gate"} <= roles or "glu" in roles):
            break
        replacement = Replacement(region, chosen)
        if replacement.why_unfit() is None and replacement.epilogue.is_gated:
            return replacement.match()
    return None
