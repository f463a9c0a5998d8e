"""A product that ends in a softmax: its kernel stores the logits with their row reductions, and a second
step normalises them in place."""

import dataclasses
from collections.abc import Callable

import torch

from fusepass.epilogue.bind import bind_types
from fusepass.epilogue.dtypes import Type
from fusepass.epilogue.expr import ACC, call, side
from fusepass.epilogue.kinds import COLUMN, LOG_SOFTMAX, ROWMAX, ROWSUMEXP, SOFTMAX, SOFTMAXES, STORE
from fusepass.epilogue.primitives import CAST_TO, exp
from fusepass.epilogue.program import Epilogue, Output
from fusepass.runtime.problem import Matrix, Plan, Problem

_NORMALISED = {
    SOFTMAX: exp(ACC - side(0)) / side(1),
    # Adding the two column vectors first would round the logarithm away beside a large maximum.
    LOG_SOFTMAX: ACC - side(0) - call("log", side(1)),
}


def first_step(problem: Problem, by_library: bool) -> Problem:
    """After a library's product the reductions would take a pass, and PyTorch's softmax needs none."""
    return with_reductions(problem, [] if by_library else problem.bound.epilogue.positions(*SOFTMAXES))


def plan(problem: Problem, product: Plan, pointwise: Callable[[Problem], Plan] | None) -> Plan:
    """`product` runs the first step. Without `pointwise`, PyTorch's softmax is the second."""
    outputs = problem.bound.epilogue.outputs
    places = problem.bound.epilogue.positions(*SOFTMAXES)
    finishes = {index: pointwise(_second_step(problem, index)) for index in places} if pointwise else {}

    def run(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = list(product(*inputs))
        for index in reversed(places):
            if index in finishes:
                *results, maximum, total = results
                (results[index],) = finishes[index](results[index], maximum, total, results[index])
            else:
                results[index] = outputs[index].kind.compute(results[index], results[index])
        return tuple(results)

    return run


def with_reductions(problem: Problem, reduced: list[int]) -> Problem:
    """Each softmax's logits are stored in its place. The reductions of the `reduced` ones come last."""
    bound = problem.bound
    outputs = [Output(STORE if kind in SOFTMAXES else kind, x) for kind, x in bound.epilogue.outputs]
    for index in reduced:
        value, dtype = outputs[index].value, bound.output_dtypes[index]
        # The second step reads the logits as they were stored, and the maximum must be one of those.
        value = value if dtype == torch.float32 else call(CAST_TO[dtype], value)
        outputs += [Output(ROWMAX, value), Output(ROWSUMEXP, value)]
    dtypes = bound.output_dtypes + (torch.float32,) * 2 * len(reduced)
    return dataclasses.replace(problem, bound=bound.writing(outputs, dtypes))


def _second_step(problem: Problem, index: int) -> Problem:
    kind, dtype = problem.bound.epilogue.outputs[index].kind, problem.bound.output_dtypes[index]
    epilogue = Epilogue((COLUMN, COLUMN), (Output(STORE, call(CAST_TO[dtype], _NORMALISED[kind])),))
    bound = bind_types(epilogue, dtype, (Type(torch.float32),) * 2)
    logits = Matrix.dense(dtype, problem.rows, problem.columns)
    column = Matrix.dense(torch.float32, problem.rows, 1)
    return Problem(bound, problem.device, problem.shape, (logits,), (column, column), is_pointwise=True)
