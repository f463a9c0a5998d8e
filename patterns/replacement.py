"""Turns the chosen members of a region into one `fusepass.gemm_epilogue` node."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

import torch
from torch.fx import Node

from fusepass._torch import size_hint, size_key
from fusepass.engine.nodes import op_name, shape, val
from fusepass.engine.pattern import Emit, Match
from fusepass.engine.rewrite import erasable
from fusepass.epilogue.bind import bind_types
from fusepass.epilogue.dtypes import type_of
from fusepass.epilogue.expr import ACC, inputs, side, substitute
from fusepass.epilogue.label import label
from fusepass.epilogue.program import MAX_SIDES, Epilogue, Output
from fusepass.epilogue.text import to_text
from fusepass.ops.gemm import OVERLOADS
from fusepass.patterns.region import Region
from fusepass.patterns.sizes import Sizes
from fusepass.triton_kernels.choice import why_slower

aten = torch.ops.aten

# Below the format's limits, to leave room for what training adds, and to keep a kernel in its registers.
_MAX_OUTPUTS = 4
_MAX_STEPS = 64
_MAX_TILES_READ = 3


class Replacement:
    def __init__(self, region: Region, chosen: list[Node]) -> None:
        self._region, self._product = region, region.product
        members = {node: region.members[node] for node in chosen}
        self._nodes = {*chosen, *(node for member in members.values() for node in member.absorbed)}

        read = [each for each in inputs(member.value for member in members.values()) if each is not ACC]
        tensors = [self._product.a, self._product.weight, *(each.value for each in read)]
        self._sizes = Sizes(tensors, self._size_arguments(chosen))
        self._size_readers = [user for node in chosen for user in node.users if self._can_answer(user)]
        self._nodes.update(self._size_readers)
        self._stored = self._find_stored(chosen)

        self._sides = [
            each for each in inputs(members[node].value for node in self._stored) if each is not ACC
        ]
        names = {each: side(index) for index, each in enumerate(self._sides)}
        self.epilogue = Epilogue(
            tuple(region.sides.kinds[each] for each in self._sides),
            tuple(
                Output("colsum" if member.role == "colsum" else "store", substitute(member.value, names))
                for member in map(members.__getitem__, self._stored)
            ),
            autocast=not region.context.compiled,
        )
        self._tensors = tensors

    def _size_arguments(self, chosen: list[Node]) -> list[Node]:
        root, context = self._region.root, self._region.context
        arguments = (each for node in chosen for each in node.all_input_nodes)
        numbers = (each for each in arguments if isinstance(each.meta.get("val"), torch.SymInt))
        return [number for number in numbers if context.why_not_wait(root, number) is None]

    def _can_answer(self, user: Node) -> bool:
        """A node that only asks for a size must not make the kernel write a tile."""
        if op_name(user) != "aten.sym_size":
            return False
        size = size_key(user.meta["val"])
        return not isinstance(size, int) and self._sizes.knows(size)

    def _find_stored(self, chosen: list[Node]) -> list[Node]:
        """The members that something outside still reads. Views stay in the graph, and so does aliasing."""
        members = self._region.members
        computed = [node for node in chosen if members[node].role != "view"]
        gone = erasable(self._nodes, [*computed, *self._size_readers])
        stored = [node for node in computed if node not in erasable([node], gone - {node})]
        return sorted(stored, key=lambda node: (members[node].role == "colsum", node is self._region.root))

    def why_unfit(self) -> str | None:
        epilogue = self.epilogue
        if not epilogue.outputs:
            return "nothing reads the result"
        if len(epilogue.outputs) > _MAX_OUTPUTS:
            return f"the epilogue would write more than {_MAX_OUTPUTS} results"
        if len(epilogue.steps) > _MAX_STEPS:
            return f"the epilogue would take more than {_MAX_STEPS} steps"
        if len(epilogue.sides) > MAX_SIDES or epilogue.sides.count("tile") > _MAX_TILES_READ:
            return "the epilogue would read too many tensors"
        if not all(self._sizes.can_view(shape(node)) for node in self._stored):
            return "the dynamic shape of the result is known only from the product itself"
        return None

    def match(self) -> Match:
        sizes = [size for node in self._stored for size in shape(node)]
        sizes += [size_key(node.meta["val"]) for node in self._size_readers]
        return Match(
            label(self.epilogue),
            nodes=self._nodes,
            inputs=[*self._tensors, *self._sizes.nodes_for(sizes)],
            outputs=[*self._stored, *self._size_readers],
            build=self._build,
            why_slower=self._why_slower,
        )

    def _build(self, emit: Emit) -> Sequence[Node]:
        a, b = self._product.a, self._product.emit_b(emit)
        shapes = {"store": (*val(a).shape[:-1], val(b).shape[1]), "colsum": (val(b).shape[1],)}
        # Views of the old values, so that the metadata still shows which nodes share memory.
        vals = tuple(
            val(node).view(shapes[output.kind])
            for node, output in zip(self._stored, self.epilogue.outputs, strict=True)
        )
        args = (a, b, [each.value for each in self._sides], to_text(self.epilogue))
        if len(vals) == 1:
            results = [emit(OVERLOADS[1], *args, val=vals[0])]
        else:
            fused = emit(OVERLOADS[len(vals)], *args, val=vals)
            results = [emit(operator.getitem, fused, index, val=each) for index, each in enumerate(vals)]
        results = [self._shaped_like(old, new, emit) for old, new in zip(self._stored, results, strict=True)]
        sizes = [self._sizes.emit(size_key(node.meta["val"]), emit) for node in self._size_readers]
        return [*results, *(size for size in sizes if isinstance(size, Node))]

    def _shaped_like(self, old: Node, new: Node, emit: Emit) -> Node:
        if shape(old) == shape(new):
            return new
        return emit(
            aten.view.default, new, [self._sizes.emit(size, emit) for size in shape(old)], val=val(old)
        )

    def _why_slower(self) -> str | None:
        result, a = val(self._region.root), val(self._product.a)
        rows, columns, depth = map(size_hint, (math.prod(a.shape[:-1]), result.shape[-1], a.shape[-1]))
        if rows is None or columns is None or depth is None:
            return "its size depends on data, so no kernel can be expected to win"
        bound = bind_types(
            self.epilogue, result.dtype, tuple(type_of(val(each.value)) for each in self._sides)
        )
        return why_slower(bound, rows, columns, depth, result.device)
