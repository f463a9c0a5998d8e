"""What the two ways of training a loss share: repeating the product, and taking the gradients ahead."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fusepass.epilogue.bind import Bound, bind_types
from fusepass.epilogue.dtypes import type_of
from fusepass.epilogue.evaluate import evaluate_product
from fusepass.epilogue.kinds import ROWMAX
from fusepass.epilogue.row_derivative import plan_recompute
from fusepass.epilogue.text import parse
from fusepass.runtime.problem import Optionals, Tensors


class Differential:
    """The epilogue that differentiates a forward one, and the tensors on either side of it."""

    def __init__(
        self,
        text: str,
        dtype: torch.dtype,
        grads: Optionals,
        wanted: Sequence[bool],
        logarithmic: bool = False,
        differentiable: bool = False,
    ) -> None:
        self.forward, self._dtype, self._wanted = parse(text), dtype, wanted
        # A maximum has no gradient, so all that counts in its place is a mask of the rows.
        flags, maxima = (wanted[0] or wanted[1], *wanted[2:]), self.forward.positions(ROWMAX)
        given = tuple(
            grad is not None and (index not in maxima or grad.dtype == torch.bool)
            for index, grad in enumerate(grads)
        )
        self._plan = plan_recompute(self.forward, flags, given, dtype, logarithmic, differentiable)
        self._has_gradient = self._plan.results[0] is not None
        # Whether a and b have a gradient, and the outputs that come after the product's.
        self.operands = wanted[0] and self._has_gradient, wanted[1] and self._has_gradient
        self.others = self._plan.epilogue.outputs[self._has_gradient :]

    def reading(self, sides: Optionals, outputs: Any, grads: Optionals) -> tuple[Bound, list[torch.Tensor]]:
        """The epilogue and its side inputs. `outputs` has the forward's results by their position."""
        known: dict[str, Any] = {"side": sides, "output": outputs, "grad": grads}
        read = [known[kind][position] for kind, position in self._plan.sources]
        return bind_types(self._plan.epilogue, self._dtype, tuple(map(type_of, read))), read

    def gradients(self, found: Sequence[Any], inputs: Tensors) -> list[torch.Tensor]:
        """The wanted ones of a, b and the side inputs, from those of a and b and the `others`."""
        grads, others = list(found[:2]), found[2:]
        for at, kind, x in zip(self._plan.results[1:], self.forward.sides, inputs[2:], strict=True):
            grads.append(None if at is None else kind.gradient(others[at - self._has_gradient], x.shape))
        return [
            _like(x, index).zero_() if grad is None else grad.view(x.shape).to(x.dtype)
            for index, (grad, x) in enumerate(zip(grads, inputs, strict=True))
            if self._wanted[index]
        ]

    def at_once(
        self, a: torch.Tensor, b: torch.Tensor, sides: Tensors, outputs: Any, grads: Optionals
    ) -> list[torch.Tensor]:
        """Holds the whole gradient of the logits, and can be traced."""
        flat, (bound, read) = (
            a.reshape(math.prod(a.shape[:-1]), a.shape[-1]),
            self.reading(sides, outputs, grads),
        )
        with torch.autocast(a.device.type, enabled=False):
            results = evaluate_product(bound, flat, b, read)
            grad_a = results[0] @ b.t() if self.operands[0] else None
            grad_b = (results[0].t() @ flat).t() if self.operands[1] else None
        return self.gradients([grad_a, grad_b, *results[self._has_gradient :]], (a, b, *sides))


def empty_gradients(inputs: Tensors, wanted: Sequence[bool]) -> list[torch.Tensor]:
    return [_like(x, index) for index, x in enumerate(inputs) if wanted[index]]


def _like(x: torch.Tensor, index: int) -> torch.Tensor:
    """The weight's gradient is transposed like Linear's weight, so that autograd need not copy it."""
    return x.new_empty(x.shape[::-1]).t() if index == 1 else x.new_empty(x.shape)
