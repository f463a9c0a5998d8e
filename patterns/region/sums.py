"""Sums of products, as one node that writes none of them:

x @ weight + scale * (x @ down) @ up        a LoRA adapter, with whatever follows it
dq @ wq + dk @ wk + dv @ wv                 the gradient of an input that several layers read
"""

from torch.fx import Node

from fusepass.engine.nodes import CAST_OPS, op_name
from fusepass.engine.pattern import Blocked, Context, Match, Pattern, Turn
from fusepass.engine.search import reached
from fusepass.patterns.aten.pointwise import read_step
from fusepass.patterns.aten.product_forms import Product, as_written
from fusepass.patterns.aten.products import is_product, read_product
from fusepass.patterns.aten.views import same_rows
from fusepass.patterns.region.growth import Region
from fusepass.patterns.region.replacement import Replacement
from fusepass.patterns.region.selection import selections
from fusepass.patterns.region.side_products import REACH, depth_of


def match_sum(node: Node, context: Context) -> Match | None:
    """Never refuses: the other patterns fuse or explain each product by itself."""
    product = read_product(node, context, any_form=True)
    if not isinstance(product, Product) or not product.is_plain:
        return None
    try:
        region = Region({node: product}, context, sums=True)
    except Blocked:
        return None
    for chosen in selections(region) if region.has("sum") else ():
        if all(region.members[each].role != "sum" for each in chosen):
            break
        if (replacement := Replacement(region, chosen)).why_unfit() is None:
            return replacement.match()
    return None


def _summed_products(context: Context) -> list[Node]:
    """The products that meet another one in a sum, deepest first."""
    found: dict[Node, int] = {}
    for node in context.graph.nodes:
        if op_name(node) in ("aten.add", "aten.add_", "aten.sub") and len(node.all_input_nodes) > 1:
            terms = [each for each in reached(node.all_input_nodes, _terms, 3 * REACH) if is_product(each)]
            products = {each: as_written(each) for each in terms if len(terms) > 1}
            found |= {each: depth_of(product) for each, product in products.items() if product}
    return sorted(found, key=lambda node: (-found[node], node))


def _terms(node: Node) -> list[Node]:
    name = op_name(node)
    passes = same_rows(node) or (name in _LINEAR and read_step(node))
    return node.all_input_nodes if passes else []


_LINEAR = {*CAST_OPS, "aten.add", "aten.add_", "aten.sub", "aten.mul", "aten.div", "aten.neg"}
SUMS = Pattern("sums", match_sum, turn=Turn.SUMS, roots=_summed_products)
