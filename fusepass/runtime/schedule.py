"""What a fused call runs, as data: a few instructions, each a kernel or some ATen ops, over numbered tensors.

The call's inputs have the first numbers, and each instruction's results take the next. A schedule holds no
size. The eager op runs it on real tensors, and Inductor's lowering runs the same schedule on its buffers.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from fusepass.epilogue.bind import Bound
from fusepass.epilogue.evaluate import check_indices, evaluate
from fusepass.epilogue.expr import ACCS, inputs_of
from fusepass.epilogue.kinds import GATHER, INDICES, LABELS, LEFT, SOFTMAXES, STORE, OutputKind
from fusepass.epilogue.program import Output
from fusepass.runtime import library, softmax
from fusepass.runtime.problem import Problem, Tensors
from fusepass.runtime.target import Algo, target_of

T = TypeVar("T")


class Gemm(NamedTuple):
    """A kernel that multiplies the call's operands, and finishes them with this epilogue."""

    bound: Bound
    algo: Algo


class Map(NamedTuple):
    """The pointwise kernel. It reads products that are in memory, and then the side inputs."""

    bound: Bound
    overwritten: int | None = None  # the product whose memory the first result may take

    def in_aten(self, *tensors: torch.Tensor) -> Tensors:
        count = len(tensors) - len(self.bound.side_dtypes)
        return evaluate(self.bound, tensors[0], tensors[count:], *tensors[1:count])


class Instruction(NamedTuple):
    op: Gemm | Map | Callable[..., Tensors]  # a function runs ATen ops, and can be traced
    reads: tuple[int, ...]


class Schedule(NamedTuple):
    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]

    def run(self, ready: Callable[[Any], Callable[..., Sequence[T]]]) -> Callable[..., tuple[T, ...]]:
        """A function of the inputs. `ready` turns each op into one."""
        steps = [(ready(op), reads) for op, reads in self.instructions]

        def call(*inputs: T) -> tuple[T, ...]:
            values = list(inputs)
            for function, reads in steps:
                values += function(*[values[at] for at in reads])
            return tuple([values[at] for at in self.results])

        return call


class _Builder:
    def __init__(self, problem: Problem) -> None:
        self.inputs = list(range(len(problem.inputs)))
        self._count, self._instructions = len(self.inputs), list[Instruction]()

    def add(self, op: Any, reads: Sequence[int], writes: int) -> list[int]:
        self._instructions.append(Instruction(op, tuple(reads)))
        self._count += writes
        return list(range(self._count - writes, self._count))

    def returning(self, results: Sequence[int]) -> Schedule:
        return Schedule(tuple(self._instructions), tuple(results))


def schedule_for(problem: Problem, algo: Algo) -> Schedule:
    """For an epilogue of one stage, on a device that has kernels."""
    build = _Builder(problem)
    if problem.checks_indices and (algo.is_library or not target_of(problem).checks_indices):
        _check_indices(build, problem)
    places = problem.bound.epilogue.positions(*SOFTMAXES)
    # After a library's product the reductions would take a pass, and PyTorch's softmax needs none.
    bound = softmax.storing_logits(problem.bound, with_reductions=not algo.is_library)
    if algo.is_library:
        results = _through_library(build, problem, bound)
    else:
        results = build.add(Gemm(bound, algo), build.inputs, len(bound.epilogue.results))
    for index in reversed(places):
        if algo.is_library:
            op, reads = partial(_along_rows, problem.bound.epilogue.outputs[index].kind), [results[index]]
        else:
            *results, maximum, total = results
            op = Map(softmax.normalising(problem.bound, index), overwritten=0)  # type: ignore[assignment]
            reads = [results[index], maximum, total]
        (results[index],) = build.add(op, reads, 1)
    return build.returning(results)


def _along_rows(kind: OutputKind, logits: torch.Tensor) -> Tensors:
    return (kind.compute(logits),)


def _check_indices(build: _Builder, problem: Problem) -> None:
    epilogue, first = problem.bound.epilogue, len(problem.operands)
    if epilogue.sides_of(LABELS, *INDICES):
        rows = [first + at for at in epilogue.sides_of(GATHER)]
        for at, checked in zip(
            rows, build.add(partial(_checked, problem.bound), build.inputs, len(rows)), strict=True
        ):
            build.inputs[at] = checked


def _checked(bound: Bound, a: torch.Tensor, *rest: torch.Tensor) -> Tensors:
    """Indexing fails as eager's does, and leaves a kernel contiguous row numbers that are not negative."""
    sides = rest[len(rest) - len(bound.side_dtypes) :]
    check_indices(bound.epilogue, sides, rest[0].shape[-1])
    return tuple(
        torch.arange(a.shape[0], device=a.device)[sides[at]] for at in bound.epilogue.sides_of(GATHER)
    )


def _through_library(build: _Builder, problem: Problem, bound: Bound) -> list[int]:
    """PyTorch's own products, and then one pointwise kernel."""
    epilogue, count = bound.epilogue, problem.products
    rest, biases = library.after_products(bound, takes_bias=problem.batch == 1)
    lefts, sides = epilogue.sides_of(LEFT), build.inputs[1 + count :]
    writes = count + len(lefts) + len(epilogue.row_values)
    made = build.add(partial(library.products, epilogue, biases), build.inputs, writes)
    values = dict(enumerate(sides)) | dict(zip(lefts, made[count:], strict=False))
    read = [values[at] for at, kind in enumerate(epilogue.sides) if kind.is_value]
    return _finish(build, rest, made[:count], read + made[count + len(lefts) :])


def _finish(build: _Builder, bound: Bound, products: list[int], sides: list[int]) -> list[int]:
    """A result that is a product is not written again, and another may take the place of a product."""
    if bound.epilogue.joined:
        return build.add(Map(bound), products + sides, len(bound.epilogue.results))
    written = list(zip(bound.epilogue.outputs, bound.output_dtypes, strict=True))
    itself = [(Output(STORE, acc), bound.dtype) for acc in ACCS]
    # For each result that is a product, in their order: its position, and the product's.
    passed = sorted((written.index(each), product) for product, each in enumerate(itself) if each in written)
    for at, _ in reversed(passed):
        del written[at]
    results = []
    if written:
        left = bound.writing(*zip(*written, strict=True))
        # Once the second product is no longer read, the kernel takes only the first.
        read = products[: 1 + left.epilogue.is_gated] + sides
        results = build.add(Map(left, _overwritten(left, [each for _, each in passed])), read, len(written))
    for at, product in passed:
        results[at:at] = build.add(_as_result, [products[product]], 1)
    return results


def _as_result(product: torch.Tensor) -> Tensors:
    return (product if library.is_own(product) else product.clone(memory_format=torch.contiguous_format),)


def _overwritten(bound: Bound, kept: Sequence[int]) -> int | None:
    first = bound.epilogue.outputs[0]
    if first.kind is not STORE or bound.output_dtypes[0] != bound.dtype:
        return None
    # Only an element that the result is computed from is sure to be read before it is written.
    return next((at for at, acc in enumerate(ACCS) if at not in kept and acc in inputs_of(first.value)), None)


def as_compiled(problem: Problem) -> Problem:
    """That of the kernel which multiplies. It only prepares a softmax, and a `Map` finishes that."""
    return dataclasses.replace(problem, bound=softmax.storing_logits(problem.bound, with_reductions=True))
