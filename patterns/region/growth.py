"""Grows a region from a product: all that an epilogue could compute from it. `selection` picks from that."""

import heapq
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch.fx import Node

from fusepass.engine.effects import is_private_write, reads_metadata_only
from fusepass.engine.nodes import (
    arguments,
    describe,
    is_contiguous,
    op_name,
    overload_name,
    shape,
    val,
    without_leading_ones,
)
from fusepass.engine.pattern import Blocked, Context
from fusepass.engine.rewrite import in_the_way
from fusepass.engine.search import reached
from fusepass.epilogue.dtypes import FLOATS, dtype_name
from fusepass.epilogue.expr import ACC, ACC2, ACCS, Expr, call, inputs, inputs_of, leaf, substitute, walk
from fusepass.epilogue.kinds import MATRIX, ROW
from fusepass.epilogue.primitives import CAST_TO, activation_of, is_gradient
from fusepass.patterns.aten.dropout import read_draw
from fusepass.patterns.aten.halves import (
    Joined,
    half_placed,
    half_taken,
    is_glu,
    joined_halves,
    splits_in_two,
)
from fusepass.patterns.aten.pointwise import is_widening, nodes_read
from fusepass.patterns.aten.product_forms import Product
from fusepass.patterns.aten.products import USE_FLOATS, is_product
from fusepass.patterns.aten.views import is_view, same_order
from fusepass.patterns.region.side_products import SideProducts
from fusepass.patterns.region.sides import Sides, side_kind
from fusepass.patterns.region.steps import RegionStep, steps_of
from fusepass.runtime.target import target_for

MAX_MEMBERS = 64
# More would not fit a kernel's registers.
MAX_TILES_READ = 4
TOO_MANY_READ = (
    "the ops after it read more tensors than one kernel can; combine some of them before the product"
)

REARRANGED = "the arithmetic after it needs the result rearranged, as in a rotary embedding or a q or k norm"

# Whether a member is worth keeping follows from its role; see `selection`.
Role = Literal[
    "product", "view", "widening", "narrowing", "step", "sum", "activation", "gate", "glu", "colsum",
    "mask", "dropout",
]  # fmt: skip

# In the `meta` of a node that no kernel may take in: the reason.
STAYS = "fusepass_stays"


class Member(NamedTuple):
    role: Role
    # Over the accumulators and the leaves of side inputs; for a colsum, what is summed.
    # A node of 2 N columns has two, its left half and its right.
    values: tuple[Expr, ...]
    parents: tuple[Node, ...] = ()  # the members that it reads
    absorbed: frozenset[Node] = frozenset()  # other nodes whose work it does


class Region:
    """Starts from one product, from two with the same left operand, or from the halves of a packed one."""

    def __init__(
        self,
        products: dict[Node, Product],
        context: Context,
        packed: bool = False,
        sums: bool = False,
        draws: bool = True,
    ) -> None:
        """With `sums`, it takes in side products that meet its own before any activation.

        With `draws`, it takes in dropouts' masks where the device's kernel can draw them.
        """
        self.products, self.context, self.packed = products, context, packed
        self.root, self._product = next(iter(products.items()))
        self.steps = context.analysis(steps_of)
        self.sides = Sides(products, context)
        self.columns: Any = shape(self.sides.as_rows(self.root))[-1] // (1 + packed)
        self.interleaved: bool | None = None  # how halves lie, once one has been taken or joined
        self._side_gemm = SideProducts(products, self.sides, context) if sums else None
        self._draws = draws and context.compiled and not self._product.channels_last
        self.members = {
            node: Member("product", self._product_values(node, ACCS if packed else (acc,)))
            for node, acc in zip(products, ACCS, strict=False)
        }
        for node, product in products.items():
            if product.unshifted:
                self.members[product.unshifted] = Member("view", self.members[node].values, (node,))
        if packed and self._product.int8 and self._product.int8.block[1] > 1:
            raise Blocked("a scale is shared by columns that the two halves may not both have")
        self.stops: list[str] = []  # why pointwise readers could not join
        self.foreign_readers: list[Node] = []  # readers that no epilogue can compute
        self._grow()

    def _product_values(self, node: Node, accs: tuple[Expr, ...]) -> tuple[Expr, ...]:
        product = self.products[node]
        values = tuple(acc if product.alpha == 1 else acc * product.alpha for acc in accs)
        if product.bias is None:
            return values
        kind = ROW if product.channels_last else side_kind(product.bias, node)
        if kind is None:
            raise Blocked("the bias repeats along only some dimensions; expand it to the result's shape")
        bias = self.sides.add(product.bias, kind)
        if product.beta == 0:  # a NaN in it must not spread, and yet it has a gradient of zeros
            bias = call("where", call("lt", bias, -math.inf), bias, 0)
        parts = self.sides.parts(bias if product.beta in (0, 1) else bias * product.beta, len(accs))
        return tuple(call("bias", value, part) for value, part in zip(values, parts, strict=True))

    def _grow(self) -> None:
        # In graph order, so that each node's inputs have been settled before it is.
        seen = {reader for node in self.members for reader in self._readers(node)}
        pending = sorted(seen - self.members.keys())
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
                for reader in set(self._readers(node)) - seen:
                    seen.add(reader)
                    heapq.heappush(pending, reader)

    def _readers(self, node: Node) -> list[Node]:
        readers = self.steps.readers(node)
        sums = {
            each: user for each in readers if half_placed(each) for user in each.users if joined_halves(user)
        }
        return [sums.get(each, each) for each in readers]

    def _member(self, node: Node) -> Member | None:
        if reads_metadata_only(node):
            return None
        step = self.steps.step(node)
        member = None if self._product.channels_last else self._view(node) or self._gathering(node)
        member = member or (self._pointwise(node, step) if step else None)
        if member is None:
            if step is None:
                self._note_foreign(node)
            return None
        if barrier := self.context.barrier_between(self.root, node):
            raise Blocked(in_the_way(barrier))
        if STAYS in node.meta:
            raise Blocked(node.meta[STAYS])
        if member.role == "view":
            return member
        if not is_contiguous(self.sides.as_rows(node)):
            raise Blocked(
                f"the result of {describe(node)} is not contiguous; make its other inputs contiguous"
            )
        if not all(map(self._has_rows, member.parents)):
            is_avoidable = self._could_come_first(member.parents)
            raise Blocked(_regrouped(describe(node)) if is_avoidable else REARRANGED)
        return member

    def _note_foreign(self, node: Node) -> None:
        self.foreign_readers.append(node)
        if is_view(node) and self._leads_to_step(node):
            if not self._could_come_first([node]):
                raise Blocked(REARRANGED)
            does = "detaches" if describe(node) == "aten.detach" else "rearranges"
            raise Blocked(
                f"{describe(node)} {does} the result before the activation or arithmetic; apply those first"
            )
        if self.context.barrier[node] is node and describe(node).endswith("_"):
            raise Blocked(
                f"{describe(node)} writes in place to a tensor that others also read; write it out of place"
            )

    def _leads_to_step(self, view: Node) -> bool:
        return any(
            self._leads_to_step(user) if is_view(user) else self.steps.step(user) is not None
            for user in view.users
        )

    def _could_come_first(self, views: Sequence[Node]) -> bool:
        """Whether the steps after these views hold an activation, or read no other tensor."""

        def readers(node: Node) -> list[Node]:
            found = self.steps.readers(node)
            return [x for x in found if is_view(x) or self.steps.step(x) or op_name(x) == "aten.cat"]

        after = reached(views, readers, MAX_MEMBERS)
        steps = list(filter(None, map(self.steps.step, after)))
        read = {each for step in steps for each in nodes_read(step.expr)}
        return any(step.activation for step in steps) or read <= {*after, *self.members}

    def has(self, role: Role) -> bool:
        return any(member.role == role for member in self.members.values())

    def _has(self, node: Any) -> bool:
        return node in self.members and self.members[node].role != "colsum"

    def _has_rows(self, node: Node) -> bool:
        """A view may pass through any shape, but work is done only on the product's own rows."""
        return splits_in_two(node) or shape(self.sides.as_rows(node))[-1:] == (
            self.columns * len(self.members[node].values),
        )

    def _view(self, node: Node) -> Member | None:
        source = node.all_input_nodes[0]
        if not self._has(source):
            return None
        values = self.members[source].values
        if same_order(node):
            return Member("view", values, (source,))
        if len(values) == 1 or not self._has_rows(source):
            return None
        if splits_in_two(node):
            return Member("view", values, (source,)) if self._halves_lie(interleaved=False) else None
        if is_glu(node) and self._halves_lie(interleaved=False) and "sigmoid" in self.steps.enabled:
            return Member("glu", (self._typed(values[0] * call("sigmoid", values[1]), node),), (source,))
        part = half_taken(node)
        return (
            Member("view", (values[part.half],), (source,))
            if part and self._halves_lie(part.interleaved)
            else None
        )

    def _halves_lie(self, interleaved: bool) -> bool:
        """The first halves that it meets decide for all others."""
        self.interleaved = interleaved if self.interleaved is None else self.interleaved
        return self.interleaved == interleaved

    def _gathering(self, node: Node) -> Member | None:
        """A sum over the rows, or two tiles put together."""
        if _sums_columns(node) and self._product.ends is None:
            (source,) = node.all_input_nodes
            return Member(
                "colsum", tuple(self._typed(each, node) for each in self.members[source].values), (source,)
            )
        halves, interleaved, interior = joined_halves(node) or Joined([])
        are_members = all(self._has(half) and len(self.members[half].values) == 1 for half in halves)
        if halves and are_members and self._halves_lie(interleaved):
            values = tuple(self.members[half].values[0] for half in halves)
            return Member("step", values, tuple(halves), frozenset(interior))
        return None

    def _pointwise(self, node: Node, step: RegionStep) -> Member | None:
        self._take_mask(node, step)
        parents = tuple(filter(self._has, nodes_read(step.expr)))
        name = step.activation or describe(node)
        # A gradient belongs with the product that makes its incoming gradient.
        if not any(map(self._has, nodes_read(step.expr.args[0]) if is_gradient(step.expr) else parents)):
            return None
        if step.activation and step.activation not in self.steps.enabled:
            raise Blocked(f"{name} is not among the patterns that you passed; add it")
        is_float = val(node).dtype in FLOATS and not step.activation
        if not is_float and any(val(each).dtype == torch.int32 for each in parents):
            raise Blocked(
                f"{name} works on the int32 sums, and an epilogue on floats; cast or scale them first"
            )
        if any(without_leading_ones(shape(each)) != without_leading_ones(shape(node)) for each in parents):
            raise Blocked(
                f"{name} broadcasts the product to a larger shape, which a fused kernel cannot write"
            )
        count, absorbed = len(self.members[parents[0]].values), set(step.absorbed)
        read = {
            each: self.members[each.value].values
            if each.value in parents
            else self.sides.parts(self._read(each.value, node, step, parents, absorbed), count)
            for each in inputs_of(step.expr)
        }
        if any(len(parts) != count for parts in read.values()):
            raise Blocked(_regrouped(name))
        values = tuple(
            self._typed(substitute(step.expr, {each: parts[half] for each, parts in read.items()}), node)
            for half in range(count)
        )
        if self._tiles_read(values) > MAX_TILES_READ:  # else each branch of a long sum would follow all of it
            raise Blocked(TOO_MANY_READ)
        role = _role(node, step, parents[0], values[0])
        role = "sum" if role == "step" and any(map(is_product, absorbed)) else role
        role = "dropout" if role == "step" and self._is_dropout(step, parents) else role
        overwritten = read.get(leaf(node.all_input_nodes[0]))
        if overwritten and len(read) > 1 and is_private_write(node):
            # Under autocast the operands' dtypes may differ, and then the overwritten one's counts.
            values = tuple(call("type_as", *pair) for pair in zip(values, overwritten, strict=True))
        return Member(role, values, parents, frozenset(absorbed))

    def _take_mask(self, node: Node, step: RegionStep) -> None:
        """If this is a dropout, its mask becomes a member, which is stored if the backward reads it."""
        factors = nodes_read(step.expr)
        if not self._draws or step.expr.op != "mul" or len(factors) != 2:
            return
        mask, kept = sorted(factors, key=self._has)
        draw = read_draw(mask)
        is_whole = self._has(kept) and len(self.members[kept].values) == 1
        if not draw or not is_whole or shape(mask) != shape(kept):
            return
        # Another reader might stand before the fused op, or feed it.
        is_read_elsewhere = any(user is not node and user.op != "output" for user in mask.users)
        if is_read_elsewhere or self.sides.why_late(draw.seed):
            return
        can_draw = target_for(val(mask).device).draws_masks(self.sides.type_of(ACC).dtype)
        if can_draw and not self.context.barrier_between(self.root, draw.nodes[0]):
            value = call("gt", self.sides.uniform(draw.seed), draw.threshold)
            self.members[mask] = Member("mask", (value,), absorbed=frozenset(draw.nodes))

    def _is_dropout(self, step: RegionStep, parents: tuple[Node, ...]) -> bool:
        """Whether the step applies a drawn mask, or is the scale or the residual that follows that."""
        members = [self.members[each] for each in parents]
        if any(each.role == "mask" for each in members):
            return True
        is_scale = step.expr.op == "mul" and step.expr.args[1].op == "const"
        follows = any(each.role == "dropout" and each.values[0].op != "add" for each in members)
        return follows and (is_scale or step.expr.op == "add")

    def _read(
        self, node: Node, reader: Node, step: RegionStep, parents: tuple[Node, ...], absorbed: set[Node]
    ) -> Expr:
        """The value of an input that is no member."""
        if self._side_gemm and not step.activation:
            before = walk(value for parent in parents for value in self.members[parent].values)
            if not any(map(activation_of, before)) and (found := self._side_gemm.read(node, reader)):
                absorbed |= found.nodes
                return found.value
        return self.sides.read(node, reader, step.activation or describe(reader), absorbed)

    def _tiles_read(self, values: tuple[Expr, ...]) -> int:
        if len(self.sides.kinds) <= MAX_TILES_READ:
            return 0
        return sum(self.sides.kinds.get(each) is MATRIX for each in inputs(values))

    def _typed(self, value: Expr, node: Node) -> Expr:
        if val(node).dtype not in (*FLOATS, torch.bool):
            raise Blocked(f"{describe(node)} gives {dtype_name(val(node).dtype)}; {USE_FLOATS}")
        typed = self.sides.typed(value, node)
        if typed is None:
            raise Blocked(
                f"{describe(node)} does arithmetic on bool tensors; use a logical op, or cast them to a float"
            )
        return typed


def _regrouped(name: str) -> str:
    return f"the result's last dimension is reshaped or split before {name}, which must come first to fuse"


def _role(node: Node, step: RegionStep, parent: Node, value: Expr) -> Role:
    if step.activation:
        return "activation"
    if step.expr.op == "mul" and {frozenset(inputs_of(arg)) & {ACC, ACC2} for arg in value.args} == _ONE_EACH:
        return "gate"
    if step.expr.op not in CAST_TO.values():
        return "step"
    return "widening" if is_widening(node, step.expr) or val(parent).dtype == torch.bool else "narrowing"


_ONE_EACH = {frozenset([ACC]), frozenset([ACC2])}


def _sums_columns(node: Node) -> bool:
    if overload_name(node) != "aten.sum.dim_IntList":
        return False
    source, dims, *_ = arguments(node)
    sizes = shape(source)
    summed = {dim % max(len(sizes), 1) for dim in dims or ()}
    rows = {dim for dim, size in enumerate(sizes[:-1]) if size != 1}
    return bool(summed) and rows <= summed and len(sizes) - 1 not in summed and val(source).dtype in FLOATS
