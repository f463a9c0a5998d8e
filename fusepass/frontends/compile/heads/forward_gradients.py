"""Has a trained loss take its gradients in the forward, which spares the backward a product.

That works if what follows the row reductions is linear in them, up to a node that all their gradients come
back through. Its derivatives are then known before the product runs, and the backward only scales.
"""

import functools
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import Node
from torch.fx.node import map_arg

from fusepass.engine.nodes import is_tensor, op_name, shape, val
from fusepass.engine.retrace import emit_graph, trace_at
from fusepass.engine.search import reached
from fusepass.epilogue.kinds import GROUPS, ROWMAX, ROWSUMEXP
from fusepass.frontends.compile.heads.gradient_flow import (
    following,
    passes_gradients,
    preceding,
    reads_values,
)
from fusepass.ops.calls import call_of
from fusepass.ops.loss.forward_gradients import LOSS
from fusepass.patterns.aten.views import is_view

aten = torch.ops.aten

# For each linear op: the positions of the arguments whose values its derivative depends on. A product's
# derivative by one factor is the other.
_POINTWISE: dict[str, Sequence[int]] = {
    **dict.fromkeys(("add", "sub", "rsub", "neg", "clone", "to", "_to_copy", "type_as", "mul"), ()),
    **{"where": (0,), "masked_fill": (1,), "div": (1,)},
}
_GATHERING = {"sum", "mean", "cat", "stack", "index_select"}

NOT_LINEAR = "its loss is not a weighted sum over the rows"


class ForwardGradients:
    """`node` is a fused op with row reductions, `trained` the graph's results that get a gradient, and
    `sources` its inputs that want one."""

    def __init__(self, node: Node, trained: Collection[Node], sources: Collection[Node]) -> None:
        self._node, self._call = node, call_of(node)
        items: list[Any] = list(node.users)
        self._kinds = {item: self._call.epilogue.outputs[item.args[1]].kind for item in items}
        differentiable = (item for item, kind in self._kinds.items() if kind is not ROWMAX)
        self._flow = preceding(trained, following(differentiable, passes_gradients))
        self._valued = following([node], reads_values)
        self._wanting = following(sources, passes_gradients)
        self._wanted = [x in self._wanting for x in self._call.tensors]
        self._loss = self._find_loss(trained)

    def why_not(self) -> str | None:
        if val(self._call.a).dtype == torch.float16:
            return "in float16 gradients have to wait for the loss scale"
        if any(kind.has_columns for item, kind in self._kinds.items() if item in self._flow):
            return "its logits get a gradient from elsewhere too"
        if any(
            flag and kind is GROUPS
            for flag, kind in zip(self._wanted[2:], self._call.epilogue.sides, strict=True)
        ):
            return "it has a trained bias for each sequence"
        return None if self._loss else NOT_LINEAR

    def _find_loss(self, trained: Collection[Node]) -> Node | None:
        """The first number that all gradients go through. If only rows want any, a column will do."""
        open_ends, column = self._flow & self._kinds.keys(), None
        by_rows = (True, False, *(kind.has_rows for kind in self._call.epilogue.sides))
        keeps_rows = all(has_rows for has_rows, flag in zip(by_rows, self._wanted, strict=True) if flag)
        for node in sorted(self._flow - self._kinds.keys()):
            if not self._is_linear(node):
                break
            read_later = (
                each
                for each in open_ends
                if each in trained or any(user > node for user in self._flow.intersection(each.users))
            )
            open_ends = {node, *read_later}
            is_pointwise = _word(node) in (*_POINTWISE, "log") and shape(node) == (
                *shape(self._call.a)[:-1],
                1,
            )
            keeps_rows = keeps_rows and is_pointwise
            if len(open_ends) == 1 and keeps_rows:
                column = column or node
            if len(open_ends) == 1 and all(size == 1 for size in shape(node)):
                return node
        return column

    def _is_linear(self, node: Node) -> bool:
        word, valued = _word(node), [isinstance(arg, Node) and arg in self._valued for arg in node.args]
        if not is_tensor(node) or val(node).dtype == torch.float16 or "rounding_mode" in node.kwargs:
            return False
        if any(self._kinds.get(each) is ROWSUMEXP for each in node.all_input_nodes):
            return word == "log" or not passes_gradients(node)
        if word == "where" and all(
            map(self._is_log_of_sum, node.all_input_nodes[0].all_input_nodes or [node])
        ):
            return True  # how a logsumexp gets past an infinite maximum
        if word in _POINTWISE:
            return not any(valued[at] for at in _POINTWISE[word]) and not (word == "mul" and all(valued))
        return (word in _GATHERING or is_view(node)) and not any(valued[1:])

    def _is_log_of_sum(self, node: Node) -> bool:
        return _word(node) == "log" and self._kinds.get(node.all_input_nodes[0]) is ROWSUMEXP

    def apply(self, for_memory: bool) -> Node:
        """Returns the node that takes the fused op's place."""
        node, loss, call = self._node, self._loss, self._call
        assert loss is not None
        dependent = set(reached([node], lambda each: each.users))
        for other in [
            each for each in node.graph.nodes if each > node and each not in dependent and each.op != "output"
        ]:
            node.prepend(other)
        tail = sorted(preceding([loss], dependent) - {node})
        operands = [
            *dict.fromkeys(each for step in tail for each in step.all_input_nodes if each not in dependent)
        ]

        def emit(target: Any, *args: Any, val: Any, kwargs: Any = None) -> Node:
            new = node.graph.call_function(target, args, kwargs)
            new.meta["val"] = val
            return new

        derivatives = functools.partial(self._derivatives, tail, operands)
        with node.graph.inserting_before(node):
            counted, *given = emit_graph(
                trace_at(derivatives, [val(x) for x in (call.a, *operands)], "aten"),
                [call.a, *operands],
                emit,
            )
        factors = dict(zip(self._results_with_gradient(), given, strict=True))
        per_row = any(size != 1 for size in shape(loss))
        only_counted = self._reads_only_counted_rows(tail)
        options: Any = {"for_memory": for_memory, "only_counted": only_counted, "per_row": per_row}
        zero = val(counted).new_empty(val(counted).shape if per_row else (), dtype=torch.float32)
        places = range(len(call.epilogue.outputs))
        node.target, node.kwargs = LOSS, options
        node.args = *call.operands, call.sides, [factors.get(at) for at in places], counted, call.text
        node.meta["val"] = [*node.meta["val"], zero]
        readers = list(loss.users)
        with node.graph.inserting_before(loss.next):
            new = emit(operator.getitem, node, len(places), val=zero)
            if per_row:
                new = emit(aten.view_as.default, new, loss, val=val(loss))
            new = emit(
                aten.add.Tensor, loss, emit(aten.type_as.default, new, loss, val=val(loss)), val=val(loss)
            )
        for reader in readers:
            reader.replace_input_with(loss, new)
        return node

    def _reads_only_counted_rows(self, tail: list[Node]) -> bool:
        """Whether no value and no gradient depends on the results of a row whose factors are all zero.

        The factors are the loss's own coefficients only if each path from a result to it has a gradient.
        """
        inner = self._valued & {self._node, *tail[:-1]}
        if any(_reads(user) for node in inner for user in node.users.keys() - tail):
            return False
        for node in self._valued.intersection(tail) - self._kinds.keys():
            if node not in self._flow:
                # A logsumexp asks whether its logarithm is NaN, which that of a finite row is not.
                if _word(node) != "ne" or not all(map(self._is_log_of_sum, node.all_input_nodes)):
                    return False
            elif _word(node) in ("mul", "div") and self._wanting & (set(node.all_input_nodes) - self._valued):
                return False  # a trained factor's gradient is the value that it multiplies
        return True

    def _results_with_gradient(self) -> list[Any]:
        return sorted(item.args[1] for item in self._flow & self._kinds.keys())

    def _derivatives(
        self, tail: list[Node], operands: list[Node], a: torch.Tensor, *given: Any
    ) -> list[torch.Tensor]:
        """The mask of the rows that count, and a factor for each result that has a gradient.

        The tail is linear, so it may as well be differentiated where all results are zero.
        """
        values, leaves = dict(zip(operands, given, strict=True)), list[tuple[Any, torch.Tensor]]()
        with (
            torch.enable_grad(),
            # The hooks of a checkpoint around the compiled call must not see what this saves.
            saved_tensors_hooks(lambda x: x, lambda x: x),
            # Dynamo cannot record a guard on a size from autograd's own thread for a GPU.
            torch.autograd.set_multithreading_enabled(False),
        ):
            for node in tail:
                result = node.all_input_nodes[0] if self._is_log_of_sum(node) else node
                if result in self._kinds:
                    values[node] = a.new_zeros(*a.shape[:-1], 1, dtype=torch.float32)
                    if node in self._flow and (node is not result or self._kinds[node] is not ROWSUMEXP):
                        leaves.append((result.args[1], values[node].requires_grad_()))
                else:
                    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                    values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
            loss, tensors = values[tail[-1]], [x for _, x in leaves]
            ones, nans = (
                torch.autograd.grad(
                    loss, tensors, a.new_full(loss.shape, seed, dtype=loss.dtype), retain_graph=True
                )
                for seed in (1, torch.nan)
            )
        factors = [
            functools.reduce(torch.add, (x for x, (own, _) in zip(ones, leaves, strict=True) if own == at))
            for at in self._results_with_gradient()
        ]
        return [
            functools.reduce(torch.add, nans).isnan().reshape(-1, 1),
            *(x.reshape(-1, 1).contiguous() for x in factors),
        ]


def _word(node: Node) -> str:
    return op_name(node).removeprefix("aten.").removesuffix("_")


def _reads(user: Node) -> bool:
    return user.op == "output" or (bool(user.users) and reads_values(user))
