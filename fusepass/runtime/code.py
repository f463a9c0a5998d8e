"""A kernel as data: the tensors that it needs allocated, and the calls that fill them.

Tensors are numbered as in `Problem`, with the inputs first. Sizes may be symbolic, so Inductor can write the
calls into its own code. The eager op allocates the same tensors.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fusepass.runtime.problem import Empty, Plan, Problem, Tensors


@dataclass(frozen=True)
class Pointer:
    """Stands for the address of a call's tensor. It looks enough like a tensor for Triton to compile."""

    tensor: int
    dtype: torch.dtype
    aligned: bool = True

    def data_ptr(self) -> int:
        return 0 if self.aligned else self.dtype.itemsize


class Buffers(NamedTuple):
    """What a kernel writes. All are contiguous."""

    fresh: list[tuple[tuple[int, ...], torch.dtype]]
    returned: list[int]
    zeroed: Sequence[int] = ()

    @staticmethod
    def of_results(problem: Problem) -> "Buffers":
        fresh = problem.bound.result_types(problem.shape)
        return Buffers(fresh, [len(problem.inputs) + at for at in range(len(fresh))])


class HostCall(NamedTuple):
    """Of a function that runs on the CPU, and takes integers and tensors."""

    arguments: Sequence[Any]  # integers and `Pointer`s
    module: str  # what `python` needs imported
    python: str  # an expression that gives the function
    # Given a name for it, this returns the function's C++ definition. What that needs comes first, in parts
    # that other functions may share.
    cpp: Callable[[str], Sequence[str]] | None = None
    function: Any = None  # called with no arguments, it gives what `python` does

    def bound_to(self, tensors: Sequence[torch.Tensor]) -> Callable[[], None]:
        given = (tensors[x.tensor] if isinstance(x, Pointer) else x for x in self.arguments)
        return functools.partial(self.function(), *given)

    def run(self, tensors: Sequence[torch.Tensor]) -> None:
        self.bound_to(tensors)()


class TritonCall(NamedTuple):
    arguments: Mapping[str, Any]  # integers and `Pointer`s, by the names of the parameters
    programs: Any
    options: Mapping[str, Any]
    name: str
    preamble: str  # Python that defines all that the body needs
    body: str


class Code(NamedTuple):
    buffers: Buffers
    calls: Sequence[HostCall | TritonCall]


def allocating(problem: Problem, buffers: Buffers, empty: Empty, run: Callable[..., None]) -> Plan:
    """`run` takes all the tensors. One that is passed after the sides takes the first result's place."""
    count, copied = len(problem.inputs), problem.copied
    fresh = [
        (tuple(shape), torch.empty(shape, device="meta").stride(), dtype) for shape, dtype in buffers.fresh
    ]

    def plan(*inputs: torch.Tensor) -> Tensors:
        tensors = list(inputs)
        for index in copied:
            tensors[index] = tensors[index].contiguous()
        tensors += [empty(*each) for each in fresh[len(inputs) - count :]]
        for index in buffers.zeroed:
            tensors[index].zero_()
        run(*tensors)
        return tuple([tensors[index] for index in buffers.returned])

    def with_one_result(*inputs: torch.Tensor) -> Tensors:
        if len(inputs) > count:
            return plan(*inputs)
        run(*inputs, result := empty(*fresh[0]))
        return (result,)

    # Most calls are of this kind, and for a small one each microsecond counts.
    return with_one_result if len(fresh) == 1 and not copied and not buffers.zeroed else plan
