"""One seeded run of a model, forward and backward, with every result under a name."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fusepass.checking import Incomparable
from fusepass.engine.search import reached
from fusepass.frontends.tracing import fresh_copy, has_changed, named_tensors, undisturbed, writable
from fusepass.ops.autograd import FusedProduct
from fusepass.testing.reference import widened_in_place

Results = dict[str, Any]


@dataclass
class Runner:
    model: Callable[..., Any]  # unfused
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    backward: bool
    # Gives an output its upstream gradient. By default that is random, because the gradients of a sum
    # or a mean are too regular or too small to show a fault.
    upstream: Callable[[torch.Tensor], torch.Tensor] | None = None
    # These are fixed by the first run, so that all runs answer the same question.
    _written: list[str] | None = None
    _weights: dict[str, torch.Tensor] | None = None
    _upstream: dict[str, torch.Tensor] = field(default_factory=dict)
    _generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def run(
        self,
        model: Callable[..., Any],
        mode: contextlib.AbstractContextManager[Any] | None = None,
        *,
        float64: bool = False,
    ) -> Results:
        given = (self.args, self.kwargs)
        copies = fresh_copy(given)
        inputs = _inputs(*copies)
        wide = [*inputs.values(), *(self._weights or {}).values(), *self._state()] if float64 else []
        with undisturbed(self.model), widened_in_place(wide), torch.set_grad_enabled(self.backward):
            args, kwargs = writable(copies, given)
            before = fresh_copy(self._writable(args, kwargs))
            torch.manual_seed(0)
            with mode or contextlib.nullcontext():
                outputs = named_tensors("output", model(*args, **kwargs))
            after = self._writable(args, kwargs)
            written = [name for name in after if name not in before or has_changed(after[name], before[name])]
            if self._written is None:
                self._written = written
            new_values = {f"new value of {name}": after.get(name) for name in (*self._written, *written)}
            results = fresh_copy(outputs | new_values)
            if self.backward:
                # Watched, a fused op's own backward would run in ATen, and its kernel would go unchecked.
                is_watched = mode is not None and not _has_fused_backward(outputs)
                with mode if mode and is_watched else contextlib.nullcontext():
                    results |= self._gradients(outputs, inputs)
        return results

    def twin(self, model: Callable[..., Any]) -> Runner:
        """Asks the same question of a model that has its own weights and buffers, under the same names."""
        return replace(self, model=model, _weights=None)

    def scaled(self, factor: float) -> Runner:
        """Asks the same question with this multiple of the upstream gradients."""
        other = copy.copy(self)
        other._upstream = {name: x * factor for name, x in self._upstream.items()}
        return other

    def _random_like(self, y: torch.Tensor) -> torch.Tensor:
        return torch.randn(y.shape, generator=self._generator).to(y)

    def _state(self) -> Iterator[torch.Tensor]:
        if isinstance(self.model, torch.nn.Module):
            yield from itertools.chain(self.model.parameters(), self.model.buffers())

    def _writable(self, args: Any, kwargs: Any) -> dict[str, torch.Tensor]:
        buffers = self.model.named_buffers() if isinstance(self.model, torch.nn.Module) else ()
        return _inputs(args, kwargs) | {name: x for name, x in buffers if not torch.nn.parameter.is_lazy(x)}

    def _gradients(self, outputs: Results, inputs: dict[str, torch.Tensor]) -> Results:
        roots = {name: y for name, y in outputs.items() if y.requires_grad}
        if self._weights is None:
            if not roots:
                cure = "leave inference mode" if torch.is_inference_mode_enabled() else "set requires_grad"
                raise Incomparable(f"no output requires a gradient: pass backward=False, or {cure}")
            self._weights = self._find_weights(list(roots.values()), list(inputs.values()))
        if not self._upstream:
            self._upstream = {name: (self.upstream or self._random_like)(y) for name, y in roots.items()}
        if any(name not in roots or roots[name].shape != x.shape for name, x in self._upstream.items()):
            return {}  # they then count as missing
        leaves = {name: x for name, x in inputs.items() if x.requires_grad} | self._weights
        ys = [outputs[name] for name in self._upstream]
        upstream = [grad.to(y.dtype) for grad, y in zip(self._upstream.values(), ys, strict=True)]
        grads = torch.autograd.grad(ys, list(leaves.values()), upstream, materialize_grads=True)
        return {f"grad of {name}": grad for name, grad in zip(leaves, grads, strict=True)}

    def _find_weights(self, roots: list[torch.Tensor], inputs: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Every other leaf of the autograd graph: parameters, and tensors that a function closes over."""
        found = {id(leaf): leaf for leaf in _leaves(roots)}
        parameters = self.model.named_parameters() if isinstance(self.model, torch.nn.Module) else ()
        weights = {name: found.pop(id(x)) for name, x in parameters if id(x) in found}
        others = [x for x in found.values() if not any(x is each for each in inputs)]
        return weights | {f"captured tensor {index}": x for index, x in enumerate(others)}


def _inputs(args: Any, kwargs: Any) -> dict[str, torch.Tensor]:
    return named_tensors("args", args) | named_tensors("kwargs", kwargs)


def _leaves(roots: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    return (node.variable for node in _autograd_nodes(roots) if hasattr(node, "variable"))


def _has_fused_backward(outputs: Results) -> bool:
    """A compiled graph has none: its backward is a graph too, with fused nodes of its own."""
    names = {node.name() for node in _autograd_nodes(list(outputs.values()))}
    return f"{FusedProduct.__name__}Backward" in names


def _autograd_nodes(roots: list[torch.Tensor]) -> list[Any]:
    first = filter(None, (root.grad_fn for root in roots))
    return reached(first, lambda node: [each for each, _ in node.next_functions if each is not None])
