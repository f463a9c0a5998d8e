"""Grows a region from a product: all that an epilogue could compute from it. `selection` picks from that."""

from __future__ import annotations

import heapq
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch.fx import Node

from fusepass.engine.effects import reads_metadata_only
from fusepass.engine.nodes import (
    arguments,
    describe,
    is_contiguous,
    overload_name,
    shape,
    short_dtype,
    val,
    without_leading_ones,
)
from fusepass.engine.pattern import Context
from fusepass.epilogue.dtypes import FLOATS, Type, infer, type_of
from fusepass.epilogue.expr import ACC, Expr, call, inputs, substitute
from fusepass.epilogue.primitives import CAST_TO
from fusepass.patterns.pointwise import is_widening
from fusepass.patterns.products import Product
from fusepass.patterns.sides import Blocked, Sides, side_kind
from fusepass.patterns.steps import Step, steps_of
from fusepass.patterns.views import is_view, same_order

MAX_MEMBERS = 64

# Why a member is worth keeping follows from its role; see `selection`.
Role = Literal["product", "view", "widening", "narrowing", "step", "activation", "colsum"]


@dataclass(frozen=True)
class Member:
    role: Role
    value: Expr  # over ACC and the leaves of side inputs; for a colsum, what is summed
    parents: tuple[Node, ...] = ()  # the members that it reads
    absorbed: frozenset[Node] = field(default_factory=frozenset)  # other nodes whose work it does


class Region:
    def __init__(self, root: Node, product: Product, enabled: frozenset[str], context: Context) -> None:
        self.root, self.product, self.enabled, self.context = root, product, enabled, context
        self.steps = context.analysis(steps_of)
        self.sides = Sides(root, context)
        self.members = {root: Member("product", self._product_value())}
        self.stops: list[str] = []  # why pointwise readers could not join
        self.foreign_readers: list[Node] = []  # readers that no epilogue can compute
        self._grow()

    def _product_value(self) -> Expr:
        product = self.product
        value = ACC if product.alpha == 1 else ACC * product.alpha
        if product.bias is None:
            return value
        kind = side_kind(product.bias, self.root)
        if kind is None:
            raise Blocked("the bias is broadcast over only part of the rows")
        bias = self.sides.add(product.bias, kind)
        return call("bias", value, bias if product.beta == 1 else bias * product.beta)

    def _grow(self) -> None:
        # In graph order, so that each node's inputs have been settled before it is.
        seen = set(self.steps.readers(self.root))
        pending = sorted(seen)
        while pending and len(self.members) < MAX_MEMBERS:
            node = heapq.heappop(pending)
            try:
                member = self._member(node)
            except Blocked as stop:
                self.stops.append(str(stop))
                continue
            if member is None:
                continue
            self.members[node] = member
            if member.role != "colsum":
                for reader in set(self.steps.readers(node)) - seen:
                    seen.add(reader)
                    heapq.heappush(pending, reader)

    def _member(self, node: Node) -> Member | None:
        if reads_metadata_only(node):
            return None
        source, step = same_order(node), self.steps.step(node)
        if source is None and step is None and not _sums_columns(node):
            self.foreign_readers.append(node)
            if is_view(node) and self._leads_to_step(node):
                raise Blocked(
                    f"{describe(node)} rearranges or detaches the result before its pointwise steps"
                )
            if self.context.barrier[node] is node and describe(node).endswith("_"):
                raise Blocked(f"{describe(node)} writes in place to a tensor that is also seen elsewhere")
            return None
        if barrier := self.context.barrier_between(self.root, node):
            raise Blocked(f"{describe(barrier)} may change a tensor between the product and {describe(node)}")
        if not is_contiguous(node):
            raise Blocked(f"the result of {describe(node)} is not contiguous")
        if source is not None:
            return Member("view", self.members[source].value, (source,)) if self._has(source) else None
        for each in node.all_input_nodes:
            if self._has(each) and shape(each)[-1:] != shape(self.root)[-1:]:
                raise Blocked(f"the columns are regrouped before {describe(node)} reads them")
        return self._colsum(node) if step is None else self._pointwise(node, step)

    def _leads_to_step(self, view: Node) -> bool:
        return any(
            self._leads_to_step(user) if is_view(user) else self.steps.step(user) is not None
            for user in view.users
        )

    def _has(self, node: Node) -> bool:
        return node in self.members and self.members[node].role != "colsum"

    def _colsum(self, node: Node) -> Member:
        (source,) = node.all_input_nodes
        return Member("colsum", self._typed(self.members[source].value, node), (source,))

    def _pointwise(self, node: Node, step: Step) -> Member | None:
        parents = tuple(each.value for each in inputs([step.expr]) if self._has(each.value))
        if not parents:
            return None
        name = step.activation or describe(node)
        if step.activation and step.activation not in self.enabled:
            raise Blocked(f"{name} is not in the pattern set")
        if step.expr.op.endswith("_grad") and not any(self._has(g.value) for g in inputs(step.expr.args[:1])):
            return None  # it belongs with the product that makes its incoming gradient
        if any(without_leading_ones(shape(each)) != without_leading_ones(shape(node)) for each in parents):
            raise Blocked(f"{name} broadcasts the product to a larger shape")
        values, absorbed = {}, set(step.absorbed)
        for each in inputs([step.expr]):
            if each.value in parents:
                values[each] = self.members[each.value].value
            else:
                values[each] = self.sides.read(each.value, node, name, absorbed)
        value = self._typed(substitute(step.expr, values), node)
        return Member(_role(node, step, parents[0]), value, parents, frozenset(absorbed))

    def _typed(self, value: Expr, node: Node) -> Expr:
        """The value, cast if its steps alone would not give it the node's dtype."""
        dtype = val(node).dtype
        if dtype not in (*FLOATS, torch.bool):
            raise Blocked(f"{describe(node)} gives {short_dtype(dtype)}")
        if value.op in CAST_TO.values() and value.args[0].op == "to_f32":
            value = call(value.op, value.args[0].args[0])
        known = {each: type_of(val(each.value)) for each in inputs([value]) if each is not ACC}
        if infer([value], known | {ACC: Type(val(self.root).dtype)})[value].dtype == dtype:
            return value
        if dtype == torch.bool:
            raise Blocked(f"{describe(node)} does arithmetic on bool")
        return call(CAST_TO[dtype], value)


def _role(node: Node, step: Step, parent: Node) -> Role:
    if step.activation:
        return "activation"
    if step.expr.op not in CAST_TO.values():
        return "step"
    return "widening" if is_widening(node, step.expr) or val(parent).dtype == torch.bool else "narrowing"


def _sums_columns(node: Node) -> bool:
    if overload_name(node) != "aten.sum.dim_IntList":
        return False
    source, dims, *_ = arguments(node)
    sizes = shape(source)
    summed = {dim % len(sizes) for dim in dims or ()}
    rows = {dim for dim, size in enumerate(sizes[:-1]) if size != 1}
    return bool(summed) and rows <= summed and len(sizes) - 1 not in summed and val(source).dtype in FLOATS
