"""Keeps logits that a compiled step returns beside its loss out of that step's backward.

Mostly nothing differentiates them, and the backward would yet be given a gradient of zeros as large as they
are. So the graph returns them detached, with what they were computed from, and they rejoin autograd outside.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable
from torch.fx import GraphModule, Node

from fusepass._compat._torch import is_alias_of
from fusepass.frontends.compile.heads.calls import Head, is_product
from fusepass.frontends.compile.heads.gradient_flow import preceding
from fusepass.frontends.compile.heads.lowering import lower
from fusepass.frontends.compile.heads.nodes import name, tensors, value


class _Returned(NamedTuple):
    position: int  # among the graph's results
    compute: Callable[..., Any]
    inputs: slice  # of those results
    copied: list[bool]  # for each input: whether eager would let the program overwrite it


class ReturnedLogits:
    def __init__(self, module: GraphModule) -> None:
        self._output, self._found = module.graph.output_node(), list[_Returned]()

    def can_detach(self, logits: Node, head: Head) -> bool:
        others = logits.users.keys() - head.calls
        is_once = others == {self._output} and self._results().count(logits) == 1
        return is_once and all(
            isinstance(value(node), torch.Tensor | torch.SymInt) for node in _part(head, logits).inputs
        )

    def detach(self, logits: Node, head: Head) -> None:
        """The caller must put a detached tensor in their place."""
        part, results = _part(head, logits), self._results()
        inputs = slice(len(results), len(results) + len(part.inputs))
        compute, copied = GraphModule({}, lower(part)).forward, [not _is_saved(x, part) for x in part.inputs]
        self._found.append(_Returned(results.index(logits), compute, inputs, copied))
        self._output.args = ((*results, *part.inputs),)

    def _results(self) -> list[Any]:
        results = self._output.args[0]
        return list(results) if isinstance(results, list | tuple) else []

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """The function that has the graph's original results."""
        if not (found := self._found):
            return compiled

        @functools.wraps(compiled)
        def run(*args: Any) -> Any:
            results = list(compiled(*args))
            for position, compute, inputs, copied in found:
                kept = (x.clone() if flag else x for x, flag in zip(results[inputs], copied, strict=True))
                results[position] = _Rejoin.apply(compute, [results[position]], *kept)
            return results[: found[0].inputs.start]

        return run


def _part(head: Head, logits: Node) -> Head:
    calls = sorted(preceding([logits], head.calls))
    inputs = [each for each in head.inputs if not each.users.keys().isdisjoint(calls)]
    return Head(calls, inputs, [logits])


def _is_saved(node: Node, part: Head) -> bool:
    """Whether it is a size, or a factor that a product saves as it is, for the other factor's gradient."""
    if not torch.is_tensor(value(node)):
        return True
    products = filter(is_product, part.calls)
    pairs = (tensors(call)[:2] if name(call) == "linear" else tensors(call)[-2:] for call in products)
    orders = (order for pair in pairs for order in itertools.permutations(pair, 2))
    saved = (own for own, other in orders if other.requires_grad and (own.dim() < 3 or own.is_contiguous()))
    return any(is_alias_of(value(node), own) for own in saved)


class _Rejoin(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, compute: Callable[..., Any], logits: list[torch.Tensor], *inputs: Any
    ) -> torch.Tensor:
        ctx.compute, ctx.sizes = compute, {at: x for at, x in enumerate(inputs) if not torch.is_tensor(x)}
        ctx.save_for_backward(*(x if torch.is_tensor(x) else None for x in inputs))
        ctx.set_materialize_grads(False)
        return logits[0].detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        wanted = ctx.needs_input_grad[2:]
        if grad is None:
            return (None,) * (2 + len(wanted))
        saved = enumerate(zip(ctx.saved_tensors, wanted, strict=True))
        inputs = [ctx.sizes[at] if x is None else x.detach().requires_grad_(flag) for at, (x, flag) in saved]
        leaves = [x for x, flag in zip(inputs, wanted, strict=True) if flag]
        with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
            found = iter(torch.autograd.grad(ctx.compute(*inputs), leaves, [grad], allow_unused=True))
        return None, None, *(next(found) if flag else None for flag in wanted)
