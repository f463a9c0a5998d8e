"""What a device has to provide. `fusepass.targets` has the implementations, and registers them here."""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch

from fusepass.epilogue.bind import Bound
from fusepass.runtime import softmax
from fusepass.runtime.problem import Plan, Problem, Size


class Route(Protocol):
    """One of a target's ways to run a product."""

    def __hash__(self) -> int: ...

    @property
    def is_library(self) -> bool:
        """Whether PyTorch's own product runs, and the epilogue after it."""


class Target(abc.ABC):
    kind: str  # one word for programs to read
    name: str  # completes "Fused nodes ran ..."
    has_kernels = True
    # The fewest rows of a loss that are worth a pass over the weight's gradient, if they are not a card's.
    shortest_chunk: int | None = None
    # Up to this depth, a loss's backward may as well repeat the product. None if speed does not matter.
    deepest_repeated: int | None = None

    def runs(self, problem: Problem) -> bool:
        """Kernels compute in fp32, and an empty product has no tiles."""
        return not any(x.dtype == torch.float64 or 0 in (x.batch, x.rows, x.columns) for x in problem.inputs)

    @abc.abstractmethod
    def route(self, problem: Problem) -> Route: ...

    def route_for_chunk(self, problem: Problem, route: Route) -> Route:
        """The route for some of the columns of a product that took `route`."""
        return route

    def plan(self, problem: Problem, route: Route) -> Plan:
        if not problem.bound.epilogue.has_softmax:
            return self.product_plan(problem, route)
        product = self.product_plan(softmax.first_step(problem, route.is_library), route)
        return softmax.plan(problem, product, None if route.is_library else self.pointwise_plan)

    @abc.abstractmethod
    def product_plan(self, problem: Problem, route: Route) -> Plan:
        """For a product whose epilogue has no softmax."""

    @abc.abstractmethod
    def pointwise_plan(self, problem: Problem) -> Plan:
        """For an epilogue on products that are in memory.

        After the sides, the plan may be given a contiguous tensor that it may write its first result to.
        """

    def compile_together(self, jobs: Sequence[tuple[Problem, Route]], threads: int) -> None:  # noqa: B027
        """Compiles side by side what `product_plan` will need for each. It need not wait for them."""

    def multiply(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a @ b

    def multiply_into(self, out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, add: bool) -> None:
        """Writes a @ b to a contiguous matrix, or adds it. If that is fp32, nothing is rounded to 16 bits."""
        out.addmm_(a.to(out.dtype), b.to(out.dtype), beta=int(add))

    @abc.abstractmethod
    def why_slower(self, bound: Bound, size: Size, ahead: bool) -> str | None:
        """Why fusing would not beat Inductor. `ahead` is for a loss with gradients in the forward."""

    def speeds_up(self, dtype: torch.dtype, size: Size) -> bool:
        """Whether its product beats PyTorch's even with nothing to fuse."""
        return False


Finder = Callable[[torch.device], Target | None]

_finders: list[Finder] = []


def register(*finders: Finder) -> None:
    """Earlier ones are asked first. The last must serve every device and every problem."""
    _finders.extend(finders)


def _targets(device: torch.device) -> Iterator[Target]:
    return filter(None, (find(device) for find in _finders))


def target_for(device: torch.device) -> Target:
    return next(_targets(device))


def target_of(problem: Problem) -> Target:
    return next(target for target in _targets(problem.device) if target.runs(problem))
