"""Products that run as one call give the bits that they give apart."""

import itertools

import pytest
import torch

from fusepass.cpu_kernels import choice
from fusepass.runtime.links import Link
from fusepass.runtime.plans import plan_for
from fusepass.runtime.target import target_of
from tests.triton_kernels.cases import BF16, F16, F32, arguments, inputs_of, problem_of

UNWRITTEN = 3


def check(link, calls):
    """Returns the results."""
    tensors, problems, results, expected = [], [], [], []
    for _, *rest in calls:
        is_chained = link is not Link.SIBLINGS and bool(results)
        a = expected[0] if is_chained else calls[0][0]
        problems.append(problem_of(a, *rest))
        expected += plan_for(problems[-1], choice.EITHER)(*inputs_of(a, *rest))
        results.append(torch.full_like(expected[-1], UNWRITTEN))
        tensors += *inputs_of(results[0] if is_chained else a, *rest), results[-1]
    target_of(problems[0]).linked(problems, choice.EITHER, link).run(tensors)
    first = link is not Link.SIBLINGS
    assert all(map(torch.equal, results[first:], expected[first:]))
    return results


def n_major(call):
    return call[0], call[1].contiguous(), *call[2:]


def check_sizes(dtype):
    sizes = [
        (1, 40, 70),
        (9, 1, 1),
        (16, 64, 64),
        (17, 65, 63),
        (49, 200, 385),
        (700, 97, 33),
        (50, 1600, 3100),
    ]
    for (m, n, k), layout in itertools.product(sizes, [tuple, n_major]):
        others = (layout(arguments("gelu", dtype, m, each, k)) for each in (n, 5 * n + 1, 3))
        check(Link.SIBLINGS, [arguments("gelu", dtype, m, n, k), *others])
        for link, first in itertools.product([Link.CHAIN, Link.FORCED_CHAIN], ["gelu", "gated"]):
            check(link, [arguments(first, dtype, m, k, n), layout(arguments("gelu", dtype, m, n, k))])


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_sizes_around_the_blocks(dtype, machine):
    check_sizes(dtype)


@pytest.mark.parametrize(("rows", "is_written"), [(100, True), (6000, False)])
def test_a_chain_of_many_rows_never_writes_its_inner_tensor(rows, is_written, machine):
    inner, _ = check(Link.CHAIN, [arguments("gelu", F32, rows, 96, 24), arguments("gelu", F32, rows, 24, 96)])
    assert bool((inner != UNWRITTEN).any()) == is_written
