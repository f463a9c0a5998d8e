"""The fusions of one product with what follows it:

    product + bias + activation + residual          (forward)
    product + activation gradient + bias gradient   (backward)
    product + any other allow-listed arithmetic

All are one region and one op. They differ in what makes the region worth fusing.
"""

import torch
from torch.fx import Node

from fusepass.engine.nodes import describe, note_on
from fusepass.engine.pattern import FROM_THE_PRODUCT, Blocked, Context, Match, Pattern, Refusal, Turn
from fusepass.engine.search import users_up_to
from fusepass.ops.gemm import is_fused
from fusepass.patterns.activations.spellings import SPELLINGS, Activation
from fusepass.patterns.aten.products import is_product, products_of, read_product
from fusepass.patterns.aten.views import is_view
from fusepass.patterns.region.growth import REARRANGED, Region
from fusepass.patterns.region.replacement import Replacement
from fusepass.patterns.region.selection import selections
from fusepass.patterns.region.steps import steps_of

# The note on a product whose graph ends at a graph break: where that is.
BEFORE_A_BREAK = "fusepass_before_a_break"


def match_activation(node: Node, context: Context) -> Match | Refusal | None:
    if ARITHMETIC in context.patterns and node not in context.analysis(steps_of).before_activations:
        return None
    return _match(node, context, with_activation=True)


def match_arithmetic(node: Node, context: Context) -> Match | Refusal | None:
    return _match(node, context, with_activation=False)


ACTIVATION_PATTERNS = tuple(Activation(name, match_activation) for name in SPELLINGS)
ARITHMETIC = Pattern("arithmetic", match_arithmetic, turn=Turn.ARITHMETIC, roots=products_of)


def _match(node: Node, context: Context, *, with_activation: bool) -> Match | Refusal | None:
    product = read_product(node, context, any_form=True)
    if isinstance(product, Refusal):
        return product
    try:
        region = Region({node: product}, context)
    except Blocked as stop:
        return Refusal(str(stop))
    if region.has("activation") == with_activation:
        found = _largest_fit(region)
        return Refusal(product.why_floats) if product.why_floats and isinstance(found, Refusal) else found
    if with_activation and ARITHMETIC not in context.patterns:
        return Refusal(
            next(
                iter(region.stops),
                "no activation follows, and arithmetic is not among the patterns that you passed; add it",
            )
        )
    return None


def _largest_fit(region: Region) -> Match | Refusal:
    reason = None
    for chosen in selections(region):
        roles = {region.members[node].role for node in chosen}
        if roles <= {"product", "view", "widening", "narrowing"} and not region.products[region.root].int8:
            break
        replacement = Replacement(region, chosen)
        reason = replacement.why_unfit()
        if reason is None:
            match = replacement.match()
            if match.label in ("matmul", "matmul+bias", "matmul+grouped"):
                return Refusal("only a bias and casts follow it, so fusing would save nothing", is_miss=False)
            return match
    return Refusal(reason) if reason else _why_nothing(region)


def _why_nothing(region: Region) -> Refusal:
    if REARRANGED in region.stops:  # whatever else stands in the way
        return Refusal(REARRANGED, is_miss=False)
    if region.stops:
        return Refusal(region.stops[0], is_miss=not region.stops[0].endswith(FROM_THE_PRODUCT))
    if region.products[region.root].channels_last and "aten.glu" in map(describe, region.foreign_readers):
        return Refusal("a gate fuses only with a Linear; use one in place of the convolution")
    for node in filter(_is_pointwise, region.foreign_readers):
        # One that has to wait for another reader, such as a sum, is not what stands in the way.
        if node not in users_up_to([each for each in region.foreign_readers if each < node], node):
            return Refusal(
                f"fused kernels cannot compute {describe(node)} as it is called here; "
                "write it with simpler ops, such as exp, tanh and where"
            )
    readers = ", ".join(sorted({_reader(node) for node in region.foreign_readers})[:3]) or "other ops"
    ends_there = region.foreign_readers and all(
        _last_reader(x).op == "output" for x in region.foreign_readers
    )
    if ends_there and (place := note_on(region.root, BEFORE_A_BREAK)):
        return Refusal(f"the graph break at {place} comes before whatever follows it; remove that or move it")
    if region.has("step") or region.has("colsum"):
        return Refusal(
            f"the arithmetic after it goes to {readers}, whose kernel can do it for free", is_miss=False
        )
    return Refusal(f"no activation or arithmetic follows; it goes to {readers}", is_miss=False)


def _is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or describe(node) in (
        "aten.glu",
        "aten.prelu",
    )


def _last_reader(node: Node) -> Node:
    while is_view(node) and len(node.users) == 1:
        (node,) = node.users
    return node


def _reader(node: Node) -> str:
    node = _last_reader(node)
    return "another product" if is_product(node) else "a fused node" if is_fused(node) else describe(node)
