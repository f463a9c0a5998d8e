"""The route for shapes where no fused kernel wins: PyTorch's own product, and then one pointwise kernel."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch

from fusepass.epilogue.bind import Bound
from fusepass.epilogue.evaluate import evaluate
from fusepass.epilogue.expr import ACCS, Expr, inputs_of
from fusepass.epilogue.kinds import LEFT, ROW, STORE
from fusepass.epilogue.products import gathered, multiply, with_tiles
from fusepass.epilogue.program import Output
from fusepass.runtime.problem import ALIGNMENT, Matrix, Plan, Problem, Tensors


def plan(problem: Problem, pointwise: Callable[[Problem], Plan]) -> Plan:
    """`pointwise` plans an epilogue on products that are in memory."""
    if not problem.bound.epilogue.is_plain:
        return _each_by_itself(problem, lambda after: _finish(after, pointwise))
    count, (after, addends) = problem.products, _after_products(problem)
    # Each is compiled only if a call needs it: where the weights lie is no part of a signature.
    finish = functools.cache(lambda: _finish(after, pointwise))
    finish_packed = functools.cache(lambda: pointwise(_on_halves(after)))
    shape = (problem.height, problem.depth) if problem.batch == 1 else (problem.batch, -1, problem.depth)

    def run(a: torch.Tensor, *rest: torch.Tensor) -> Tensors:
        a, weights, sides = a if a.dim() == len(shape) else a.reshape(shape), rest[:count], rest[count:]
        biases = [None if at is None else sides[at] for at in addends]
        if count == 2 and (packed := _packed(weights, biases)):
            return finish_packed()(*_multiply(a, *packed).chunk(2, -1), *sides)
        return finish()(*[_multiply(a, b, biases[at]) for at, b in enumerate(weights)], *sides)

    return run


def in_aten(problem: Problem) -> Plan:
    """For an epilogue on products that are in memory."""
    count = len(problem.operands)

    def run(*tensors: torch.Tensor) -> Tensors:
        x, *second = (each.reshape(problem.shape) for each in tensors[:count])
        return evaluate(problem.bound, x, tensors[count : len(problem.inputs)], *second)

    return run


def products_alone(problem: Problem) -> Plan:
    if not problem.bound.epilogue.is_plain:
        return _each_by_itself(problem, lambda _: lambda *tensors: tensors)
    return lambda a, *rest: tuple(_multiply(a, b, None) for b in rest[: problem.products])


def unfused(problem: Problem) -> Plan:
    """The ATen ops that a fused node stands for, on matrices or on one batch of them."""
    if not problem.bound.epilogue.is_plain:
        return _each_by_itself(problem, in_aten)
    count, (after, addends) = problem.products, _after_products(problem)

    def run(a: torch.Tensor, *rest: torch.Tensor) -> Tensors:
        weights, sides = rest[:count], rest[count:]
        biases = [None if at is None else sides[at] for at in addends]
        return in_aten(after)(*map(functools.partial(_multiply, a), weights, biases), *sides)

    return run


def _each_by_itself(problem: Problem, finishing: Callable[[Problem], Plan]) -> Plan:
    """For gathered rows, groups and further products. The pointwise kernel reads those as whole tiles."""
    epilogue, count = problem.bound.epilogue, problem.products
    (rest, read), lefts = with_tiles(epilogue), epilogue.sides_of(LEFT)
    dtypes = tuple(problem.bound.side_dtypes[at] for at in read)
    bound = dataclasses.replace(problem.bound, epilogue=rest, side_dtypes=dtypes)
    dense = functools.partial(Matrix.dense, rows=problem.rows, columns=problem.columns)
    after = dataclasses.replace(
        problem,
        bound=bound,
        operands=(dense(bound.dtype),) * count,
        sides=tuple(dense(problem.sides[at].dtype) if at in lefts else problem.sides[at] for at in read),
        copied=tuple(count + new for new, at in enumerate(read) if 1 + count + at in problem.copied),
        is_pointwise=True,
    )
    finish = finishing(after)

    def run(a: torch.Tensor, *rest: torch.Tensor) -> Tensors:
        sides = rest[count : count + len(epilogue.sides)]
        a = gathered(epilogue, a, sides)
        products = [multiply(epilogue, a, b, sides).contiguous() for b in rest[:count]]
        return finish(
            *products,
            *((sides[at] @ sides[at + 1]).contiguous() if at in lefts else sides[at] for at in read),
        )

    return run


def _after_products(problem: Problem) -> tuple[Problem, list[int | None]]:
    """What is left for the pointwise kernel, and for each product the side input that `addmm` adds."""
    bound, count, addends = problem.bound, problem.products, []
    for acc in ACCS[:count]:
        # cuBLAS has no batched product with a bias: baddbmm first copies it into the result.
        bias = _leading_bias(bound, acc) if problem.batch == 1 else None
        addends.append(None if bias is None else list(bound.epilogue.side_kinds).index(bias.args[1]))
        bound = bound if bias is None else bound.substituted(bias, acc)
    products = (Matrix.dense(bound.dtype, problem.rows, problem.columns),) * count
    copied = tuple(index - 1 for index in problem.copied if index > count)
    return dataclasses.replace(
        problem, bound=bound, operands=products, copied=copied, is_pointwise=True
    ), addends


def _leading_bias(bound: Bound, acc: Expr) -> Expr | None:
    """The `bias(acc, row)` that is the product's only reader, if `addmm` can take it, as it does in eager."""
    biased = bound.epilogue.linear(acc)
    for (row, kind), dtype in zip(bound.epilogue.side_kinds.items(), bound.side_dtypes, strict=True):
        if biased.args == (acc, row) and kind is ROW and dtype == bound.dtype:
            return biased
    return None


def _multiply(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    b = b if b.dim() == a.dim() else b.reshape(*a.shape[:-2], *b.shape[-2:])
    if bias is None:
        return torch.mm(a, b) if a.dim() == 2 else torch.bmm(a, b)
    # cuBLASLt takes only a 1-D bias into its own epilogue.
    return torch.addmm(bias if bias.dim() == 1 else bias.reshape(-1), a, b)


def _packed(
    weights: Sequence[torch.Tensor], biases: Sequence[torch.Tensor | None]
) -> tuple[torch.Tensor, torch.Tensor | None] | None:
    """The one weight and bias of which a gated op's are the halves. Eager runs those as one product."""
    weight, bias = _whole(*weights), _whole(*biases)
    fits = bias is not None or all(each is None for each in biases)
    return (weight, bias) if weight is not None and fits else None


def _whole(left: torch.Tensor | None, right: torch.Tensor | None) -> torch.Tensor | None:
    if (
        left is None
        or right is None
        or not left.dim()
        or (left.shape, left.stride()) != (right.shape, right.stride())
    ):
        return None
    *leading, columns = left.shape
    follows = right.storage_offset() == left.storage_offset() + columns * left.stride(-1)
    if not follows or left.untyped_storage().data_ptr() != right.untyped_storage().data_ptr():
        return None
    return left.as_strided((*leading, 2 * columns), left.stride())


def _on_halves(problem: Problem) -> Problem:
    whole = Matrix.dense(problem.bound.dtype, problem.rows, 2 * problem.columns)
    left = problem.operands[0]._replace(row_stride=whole.row_stride)
    right = left._replace(aligned=problem.columns * left.dtype.itemsize % ALIGNMENT == 0)
    return dataclasses.replace(problem, operands=(left, right))


def _finish(problem: Problem, pointwise: Callable[[Problem], Plan]) -> Plan:
    """A result that is a product is not written again, and another may take the place of a product."""
    bound, shape = problem.bound, problem.shape
    if bound.epilogue.joined:
        return pointwise(problem)
    written = list(zip(bound.epilogue.outputs, bound.output_dtypes, strict=True))
    itself = [(Output(STORE, acc), bound.dtype) for acc in ACCS]
    # For each result that is a product, in their order: its position, and the product's.
    passed = sorted((written.index(each), product) for product, each in enumerate(itself) if each in written)
    for at, _ in reversed(passed):
        del written[at]
    if not written:
        return lambda *tensors: tuple(tensors[product].resize_(shape) for _, product in passed)
    left = bound.writing(*zip(*written, strict=True))
    rest = pointwise(dataclasses.replace(problem, bound=left))
    spare = _overwritten(left, kept=[product for _, product in passed])

    def run(*tensors: torch.Tensor) -> Tensors:
        # Resized, because autograd would forbid the caller to overwrite a view.
        results = list(rest(*tensors, *[tensors[product].resize_(shape) for product in spare]))
        for at, product in passed:
            results.insert(at, tensors[product].resize_(shape))
        return tuple(results)

    return run


def _overwritten(bound: Bound, kept: Sequence[int]) -> list[int]:
    """The product that the first result is written over, if there is one."""
    first = bound.epilogue.outputs[0]
    if first.kind is not STORE or bound.output_dtypes[0] != bound.dtype:
        return []
    # Only an element that the result is computed from is sure to be read before it is written.
    return [at for at, acc in enumerate(ACCS) if at not in kept and acc in inputs_of(first.value)][:1]
