"""Under autocast, a kernel reads the fp32 weight and gives the bits that it would for the 16-bit copy."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from fusepass.cpu_kernels import choice
from fusepass.epilogue.text import EpilogueError
from fusepass.runtime import launch
from fusepass.runtime.plans import plan_for
from tests.helpers import ops_run, randn
from tests.triton_kernels.cases import BF16, F16, grid, problem_of

SUMMED = "v4; no_autocast; s0: left; s1: right; t0 = mul(acc, acc2); t1 = add(t0, s0); store t1"


def check_kernel(algo, dtype, rows, columns, depth, flipped):
    """Half of the weights lie midway between two numbers of the dtype."""
    a = grid((rows, depth), dtype, 1, 1.0)
    steps = (grid((depth, columns), torch.float32, 9, torch.finfo(dtype).eps / 2) for _ in range(3))
    b, c, right = ((1 + x).mT.contiguous().mT if flipped else 1 + x for x in steps)
    (found,), (wanted,) = (
        plan_for(problem_of(a, b, [a, right], SUMMED, c), algo)(a, b, c, a, right)
        for b, c, right in [(b, c, right), (b.to(dtype), c.to(dtype), right.to(dtype))]
    )
    assert torch.equal(found, wanted)


@pytest.mark.parametrize("algo", [choice.TILES, choice.FEW_ROWS, choice.LIBRARY], ids=str)
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_weight_is_rounded_as_a_cast_rounds_it(dtype, algo, machine):
    for size in (1, 1, 1), (5, 67, 33), (49, 130, 801):
        check_kernel(algo, dtype, *size, flipped=False)
        check_kernel(algo, dtype, *size, flipped=True)


def test_only_a_compiled_graph_may_pass_a_wider_weight():
    a, b = torch.ones(3, 4, dtype=BF16), torch.ones(4, 5)
    with pytest.raises(EpilogueError, match="one floating-point dtype"):
        launch.gemm(a, b, [], "v1; store acc")
    with pytest.raises(EpilogueError, match="one floating-point dtype"):
        launch.gemm(a, b.bfloat16(), [a, b], "v4; no_autocast; s0: left; s1: right; store s0")


def language_model(tokens, table, gate, up, down):
    x = F.embedding(tokens, table)
    x = x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)
    return F.cross_entropy(F.linear(x, table).float(), tokens.flip(0))


def step(model, tokens, weights):
    with torch.autocast("cpu"):
        loss = model(tokens, *weights)
    return loss, *torch.autograd.grad(loss, weights)


def test_a_training_step_copies_no_weight_and_no_gradient():
    tokens, shapes = torch.randint(2100, (520,)), [(2100, 40), (72, 40), (72, 40), (40, 72)]
    weights = [(x.detach() / 4).requires_grad_() for x in randn(*shapes)]
    compiled = torch.compile(language_model, backend="fusepass")
    found, code = run_and_get_code(step, compiled, tokens, weights)
    for shape in shapes:
        made = [x for x in "".join(code).splitlines() if f"empty_strided_cpu({shape}" in x]
        assert not [x for x in made if "bfloat16" in x or shape == shapes[0]]
    exact = step(language_model, tokens, [x.detach().double().requires_grad_() for x in weights])
    for got, eager, want in zip(found, step(language_model, tokens, weights), exact, strict=True):
        assert got.dtype == eager.dtype and (got - want).norm() <= 2 * (eager - want).norm()
    assert all(torch.equal(x, x.bfloat16().float()) for x in found[2:])  # as eager rounds them
    with ops_run() as names:
        step(compiled, tokens, weights)
    assert not {"aten::mm", "aten::addmm_"} & set(names)


def test_a_weight_that_is_overwritten_before_the_backward_is_an_error_as_in_fp32():
    x, weight = randn((20, 16), (24, 16))
    with torch.autocast("cpu"):
        y = torch.compile(lambda x, weight: F.linear(x.sin(), weight), backend="fusepass")(x, weight)
    weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
