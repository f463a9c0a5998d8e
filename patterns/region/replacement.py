"""Turns the chosen members of a region into one fused node."""

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from fusepass._compat._torch import size_key
from fusepass.engine.nodes import is_channels_last, is_contiguous, is_tensor, op_name, shape, size_keys, val
from fusepass.engine.pattern import Emit, Match
from fusepass.engine.rewrite import PARTNER, SIDE_GEMM, erasable, origin
from fusepass.epilogue.expr import Expr, inputs, leaf, side, substitute
from fusepass.epilogue.kinds import COLSUM, LEFT, MATRIX, RIGHT, STORE, SideKind
from fusepass.epilogue.label import label
from fusepass.epilogue.program import MAX_SIDES, Epilogue, Output, result
from fusepass.epilogue.text import to_text
from fusepass.ops.calls import FusedCall
from fusepass.ops.gemm import overload_for
from fusepass.patterns.aten.products import is_product
from fusepass.patterns.aten.sizes import Sizes
from fusepass.patterns.region.growth import MAX_TILES_READ, TOO_MANY_READ, Region
from fusepass.patterns.region.operands import Operands, RightFactor, how_to_multiply, nodes_behind, permuted
from fusepass.patterns.region.other_gradients import emit_other_results, other_results
from fusepass.patterns.region.selection import with_ancestors
from fusepass.patterns.region.sides import Derived
from fusepass.runtime.dispatch.decisions import Decision, decide, decide_in_chunks

aten = torch.ops.aten

# Below the format's limits, to leave room for what training adds, and to keep a kernel in its registers.
_MAX_OUTPUTS, _MAX_OUTPUTS_OF_LOSS = 4, 16
_MAX_STEPS = 64
_STORED_LATER = {"product": 1, "mask": 2, "colsum": 3}
_ARITHMETIC = {f"aten.{name}" for name in ("add", "sub", "rsub", "mul", "div")}


@dataclass
class Head:
    """What a head puts after the members of a region. A plain region has none of it."""

    nodes: Collection[Node] = ()
    costly: Collection[Node] = ()
    results: Sequence[Node] = ()  # the nodes that it replaces
    outputs: Sequence[Output] = ()  # from which it computes them
    inputs: Sequence[Node] = ()  # what else it reads for that
    shapes: Sequence[Sequence[Any]] = ()  # those through which it views them
    left_out: str | None = None  # why some loss is not among them

    def emit_side(self, side: Any, a: Node, weight: Node, sizes: Sizes, emit: Emit) -> Node:
        raise NotImplementedError

    def emit_results(self, outputs: Sequence[Node], sizes: Sizes, emit: Emit) -> Sequence[Node]:
        return outputs


class Replacement:
    def __init__(self, region: Region, chosen: list[Node], head: Head | None = None) -> None:
        self._region, self._product = region, region.products[region.root]
        self._members, self._head = {node: region.members[node] for node in chosen}, head or Head()
        self._nodes = {*chosen, *(node for member in self._members.values() for node in member.absorbed)}
        self._nodes.update(self._head.nodes, *(product.loads for product in region.products.values()))
        self._unread = how_to_multiply(region)

        self._other_results = other_results(self._product.backward, region.root)
        self._nodes.update(
            filter(None, (*self._product.gather, self._product.backward, *self._other_results))
        )

        self._tensors = [self._product.a, *(product.weight for product in region.products.values())]
        self._tensors += [node for each in self._side_inputs(chosen) for node in nodes_behind(each.value)]
        self._sizes = Sizes(self._tensors, self._size_arguments())
        self._side_gemm = [node for node in self._nodes if is_product(node) and node not in region.products]
        tiles = (
            *chosen,
            *self._head.nodes,
            *(sorted(self._nodes) if self._side_gemm else self._product.gather),
        )
        self._size_readers = [
            *dict.fromkeys(user for node in tiles for user in node.users if self._can_answer(user))
        ]
        self._nodes.update(self._size_readers)

        self._stored = self._find_stored()
        self._results = [*self._stored, *self._head.results]
        self._sides = self._side_inputs(self._stored)
        self.epilogue = self._write_epilogue()

    def _side_inputs(self, nodes: list[Node]) -> list[Expr]:
        values = [value for node in nodes for value in self._members[node].values]
        values += [output.value for output in self._head.outputs]
        found = []
        for each in (each for each in inputs(values) if each in self._region.sides.kinds):
            found += [each, leaf(RightFactor(each.value))] if self._kind(each) is LEFT else [each]
        return found + list(map(leaf, self._unread))

    def _kind(self, side: Expr) -> SideKind:
        if isinstance(side.value, RightFactor):
            return RIGHT
        return self._unread.get(side.value) or self._region.sides.kinds[side]

    def _size_arguments(self) -> list[Node]:
        arguments = (each for node in (*self._members, *self._head.nodes) for each in node.all_input_nodes)
        numbers = (each for each in arguments if isinstance(each.meta.get("val"), torch.SymInt))
        return [number for number in numbers if self._region.sides.why_late(number) is None]

    def _can_answer(self, user: Node) -> bool:
        """A node that only asks for a size must not make the kernel write a tile."""
        if op_name(user) != "aten.sym_size":
            return False
        size = size_key(user.meta["val"])
        return not isinstance(size, int) and self._sizes.knows(size)

    def _find_stored(self) -> list[Node]:
        """The members that something outside still reads. Views stay in the graph, and so does aliasing."""
        computed = [node for node, member in self._members.items() if member.role != "view"]
        gone = erasable(
            self._nodes, [*computed, *self._size_readers, *self._head.results, *self._other_results]
        )
        stored = [node for node in computed if node not in erasable([node], gone - {node})]
        return sorted(stored, key=lambda node: _STORED_LATER.get(self._members[node].role, 0))

    def _write_epilogue(self) -> Epilogue:
        names = {each: side(index) for index, each in enumerate(self._sides)}
        outputs: list[Output] = []
        joined = []
        for member in map(self._members.__getitem__, self._stored):
            kind = COLSUM if member.role == "colsum" else STORE
            outputs += [Output(kind, substitute(value, names)) for value in member.values]
            joined += [len(outputs) - 1] * (len(member.values) - 1)
        names |= {result(at): result(len(outputs) + at) for at in range(len(self._head.outputs))}
        outputs += [Output(kind, substitute(value, names)) for kind, value in self._head.outputs]
        kinds, region = tuple(map(self._kind, self._sides)), self._region
        return Epilogue(
            kinds,
            tuple(outputs),
            not region.context.compiled,
            tuple(joined),
            bool(joined and region.interleaved),
            self._product.int8,
        )

    def why_unfit(self) -> str | None:
        epilogue = self.epilogue
        if not epilogue.outputs:
            return "nothing reads its result"
        if any(val(node).dtype == torch.int32 for node in self._stored):
            return (
                "its int32 sums are also used as they are, and a fused kernel writes floats; cast them first"
            )
        limit = _MAX_OUTPUTS_OF_LOSS if epilogue.reduces_rows else _MAX_OUTPUTS
        if len(epilogue.outputs) > limit:
            return f"the ops after it have more than {limit} results, which is too many for one kernel"
        if epilogue.joined and self._head.outputs:
            return "its result is both split in two and given to a softmax or a loss, which no kernel does"
        if len(epilogue.steps) > _MAX_STEPS:
            return f"more than {_MAX_STEPS} ops follow it, which is too many for one kernel"
        if len(epilogue.sides) > MAX_SIDES or epilogue.sides.count(MATRIX) > MAX_TILES_READ:
            return TOO_MANY_READ
        if not all(map(self._sizes.can_view, self._shapes())):
            return "its result has a dynamic size that only the product gives; take that size from an input"
        return None

    def _shapes(self) -> list[Sequence[Any]]:
        return [*map(shape, self._results), *self._head.shapes]

    def match(self) -> Match:
        sizes = [size for each in self._shapes() for size in each]
        sizes += [size_key(node.meta["val"]) for node in self._size_readers]
        return Match(
            label(self.epilogue),
            nodes=self._nodes,
            costly=[*self._region.products, *self._side_gemm, *self._head.costly],
            inputs=[
                *self._tensors,
                *self._head.inputs,
                *self._backward_inputs(),
                *self._sizes.nodes_for(sizes),
            ],
            outputs=[*self._results, *self._size_readers, *self._other_results],
            build=self._build,
            decide=self._decide,
            why_not_more=(self._head.left_out if self._stored else None) or self._product.why_floats,
        )

    def _backward_inputs(self) -> list[Node]:
        return self._product.backward.all_input_nodes if self._product.backward else []

    def _emit_inputs(self, emit: Emit) -> tuple[Node, Sequence[Node], list[Node]]:
        """The op's a, weights and sides."""
        operands = Operands(self._region, self._sizes, emit)

        def emit_side(each: Any) -> Node:
            if isinstance(each, Derived):
                return self._head.emit_side(each, operands.a, operands.weights[0], self._sizes, emit)
            return operands.side(each)

        return operands.a, operands.weights, [emit_side(each.value) for each in self._sides]

    def _build(self, emit: Emit) -> Sequence[Node]:
        results = self._emit_results(*self._emit_inputs(emit), emit)
        results = [self._shaped_like(old, new, emit) for old, new in zip(self._results, results, strict=True)]
        sizes = [self._sizes.emit(size_key(node.meta["val"]), emit) for node in self._size_readers]
        results += [size for size in sizes if isinstance(size, Node)]
        if self._product.backward and self._other_results:
            results += emit_other_results(
                self._product.backward, self._other_results, emit, self._region.context.compiled
            )
        return results

    def _emit_results(self, a: Node, weights: Sequence[Node], sides: list[Node], emit: Emit) -> list[Node]:
        text, vals = to_text(self.epilogue), self._vals(val(a))
        results = [emit(overload_for(text), a, *weights, sides, text, val=vals if len(vals) > 1 else vals[0])]
        for partner in list(self._region.products)[1:]:
            results[0].meta[PARTNER] = origin(partner)
        if side_gemm := [each.value.node for each in self._sides if self._kind(each) is LEFT]:
            results[0].meta[SIDE_GEMM] = list(map(origin, side_gemm))
        if len(vals) > 1:
            results = emit_items(results[0], emit)
        count = len(self._stored)
        return [*results[:count], *self._head.emit_results(results[count:], self._sizes, emit)]

    def _vals(self, a: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The metadata of the op's results."""
        leading = val(self._region.root).shape[:-1] if self._product.gather else a.shape[:-1]
        vals = [
            _viewed(self._region.sides.as_rows(node), () if self._members[node].role == "colsum" else leading)
            for node in self._stored
        ]
        if self.epilogue.has_softmax:
            return *vals, *(_viewed(node, a.shape[:-1]) for node in self._head.results)
        return *vals, *(a.new_empty((*a.shape[:-1], 1), dtype=torch.float32) for _ in self._head.outputs)

    def _shaped_like(self, old: Node, new: Node, emit: Emit) -> Node:
        """With its strides too. Even that of a dimension of size 1 decides a later convolution's layout."""
        if not is_channels_last(old) or (is_contiguous(old) and self._follows_equal_shapes(old)):
            is_alike = shape(old) == shape(new) and not self._product.channels_last
            return new if is_alike else self._view(new, val(old), emit)
        rank = len(shape(old))
        if not self._product.channels_last:
            new = self._view(new, val(old).movedim(1, -1), emit)
        return permuted(new, [0, rank - 1, *range(1, rank - 1)], emit)

    def _follows_equal_shapes(self, node: Node) -> bool:
        """Eager's result is then contiguous if the operands are, whatever the graph's metadata says."""
        steps = with_ancestors([node], self._region) if node in self._members else ()
        return any(
            _has_equal_shapes(each)
            for each in steps
            if self._region.members[each].role not in ("product", "view")
        )

    def _view(self, x: Node, like: torch.Tensor, emit: Emit) -> Node:
        return emit(
            aten.view.default, x, [self._sizes.emit(size, emit) for size in size_keys(like.shape)], val=like
        )

    def _decide(self) -> Decision:
        a, weights, sides = self._emit_inputs(emit_elsewhere)
        problem = FusedCall(a, weights, sides, to_text(self.epilogue)).foreseen()
        if problem is None:
            return Decision("its size depends on data, so no kernel can be expected to win")
        if self.epilogue.has_stages and problem.is_packaged:
            return Decision(
                "its row reductions read each other, which takes a loop that a package cannot hold"
            )
        return (
            decide_in_chunks(problem) if self.epilogue.has_stages else decide(problem, against_inductor=True)
        )


def _has_equal_shapes(step: Node) -> bool:
    """Arithmetic takes a number as a tensor with no dimensions."""
    shapes = [shape(each) for each in step.args if isinstance(each, Node) and is_tensor(each)]
    return len(set(shapes)) == 1 and not (len(shapes) == 1 and op_name(step) in _ARITHMETIC)


def emit_elsewhere(target: Any, *args: Any, val: Any, kwargs: Any = None) -> Node:
    """A node with the value that it would have, which leaves the graph as it is."""
    node = Graph().placeholder("unused")
    node.meta["val"] = val
    return node


def emit_items(node: Node, emit: Emit) -> list[Node]:
    return [emit(operator.getitem, node, index, val=each) for index, each in enumerate(node.meta["val"])]


def _viewed(node: Node, leading: Sequence[int]) -> torch.Tensor:
    """A view of the old value, so that the metadata still shows which nodes share memory."""
    old = val(node)
    return old if shape(node)[:-1] == tuple(map(size_key, leading)) else old.view(*leading, old.shape[-1])
