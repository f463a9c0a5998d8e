"""Takes side products into a region: a LoRA adapter's, or the other terms of an input's gradient."""

from typing import Any, NamedTuple

from torch.fx import Node

from fusepass._compat._torch import size_hint
from fusepass.engine.effects import has_one_reader, is_private_write
from fusepass.engine.nodes import shape, val
from fusepass.engine.pattern import Blocked, Context
from fusepass.epilogue.expr import Expr, leaf, substitute
from fusepass.epilogue.kinds import LEFT, MATRIX
from fusepass.patterns.aten.pointwise import nodes_read
from fusepass.patterns.aten.product_forms import Product
from fusepass.patterns.aten.products import is_product, read_product
from fusepass.patterns.aten.views import same_rows
from fusepass.patterns.region.sides import Sides
from fusepass.patterns.region.steps import steps_of

# Enough for q, k and v with an adapter each. Every one takes an accumulator.
MAX_SIDE_GEMM = 6
# How many views, casts, scales and sums may stand between a product and the step that reads it.
REACH = 8


class Multiplied(NamedTuple):
    """Stands for a product that the kernel computes from its two factors."""

    node: Node
    product: Product

    @property
    def meta(self) -> dict[str, Any]:
        return self.node.meta


class Found(NamedTuple):
    value: Expr
    nodes: set[Node]  # whose work the epilogue then does


class SideProducts:
    def __init__(self, products: dict[Node, Product], sides: Sides, context: Context) -> None:
        self._own, self._sides, self._context = products, sides, context
        self._root, self._product = next(iter(products.items()))
        self._steps = context.analysis(steps_of)

    def read(self, node: Node, reader: Node, reach: int = REACH) -> Found | None:
        """The value of a node that only `reader` needs, if it comes from a product by pointwise steps."""
        if not reach or self._sides.kind(node, reader) is not MATRIX or not has_one_reader(node):
            return None
        if self._context.barrier_between(node, self._root) or is_private_write(node):
            return None
        if is_product(node):
            return self._multiplied(node)
        if source := same_rows(node):
            found = self.read(source, source, reach - 1)
            return found and Found(found.value, found.nodes | {node})
        return self._after_step(node, reach)

    def _after_step(self, node: Node, reach: int) -> Found | None:
        step = self._steps.step(node)
        if step is None or step.activation:
            return None
        parts = {each: self.read(each, node, reach - 1) for each in nodes_read(step.expr)}
        if not any(parts.values()):
            return None
        nodes = {node, *step.absorbed}.union(*(found.nodes for found in parts.values() if found))
        try:
            values = {
                leaf(each): found.value if found else self._sides.read(each, node, "", nodes)
                for each, found in parts.items()
            }
        except Blocked:  # then the node is read from memory, or has a reason of its own against that
            return None
        value = self._sides.typed(substitute(step.expr, values), node)
        return None if value is None else Found(value, nodes)

    def _multiplied(self, node: Node) -> Found | None:
        product = read_product(node, self._context, any_form=True)
        if not isinstance(product, Product) or node in self._own or self._product.batched:
            return None
        is_bare = (
            product.is_plain and not (product.batched or product.bias or product.int8) and product.alpha == 1
        )
        # The deepest product is the kernel's own, for which its blocks and tiles are chosen.
        if not is_bare or depth_of(product) > depth_of(self._product) or 0 in shape(product.a):
            return None
        if val(node).device != val(self._root).device or any(
            map(self._sides.why_late, (product.a, product.weight))
        ):
            return None
        if list(self._sides.kinds.values()).count(LEFT) >= MAX_SIDE_GEMM:
            return None
        return Found(self._sides.add(Multiplied(node, product), LEFT), {node})


def depth_of(product: Product) -> int:
    return size_hint(val(product.a).shape[-1]) or 0
