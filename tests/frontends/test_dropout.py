"""The backend's dropout has Inductor's masks, bit for bit. Other routes keep their own random numbers."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import fusepass
from fusepass.cpu_kernels import choice
from fusepass.epilogue.philox import as_in_triton, uniform
from fusepass.runtime import launch
from fusepass.runtime.plans import plan_for
from tests.helpers import ALWAYS, epilogues, export
from tests.triton_kernels.cases import grid, problem_of

DRAW = "v1; no_autocast; s0: seed; t0 = add(acc, s0); store t0"


def block(x, w, b, embedded):
    """With these probabilities, a threshold or a number that is rounded to 16 bits changes some bits."""
    return F.dropout(F.linear(x, w, b), 0.1), F.dropout(embedded, 0.3)


def tensors(dtype=torch.float32, rows=130):
    shapes = (3, rows, 8), (171, 8), (171,), (rows, 301)
    return [grid(shape, dtype, 2, 1.0).requires_grad_() for shape in shapes]


def step(function, args, **options):
    torch.manual_seed(1)
    outputs = torch.compile(function, **options)(*args)
    return *outputs, *torch.autograd.grad([y.float().sum() for y in outputs], args)


def assert_as_inductor(function, args, options=None, **others):
    """Returns the generated code."""
    wanted = step(function, args, options=options, **others)
    torch.compiler.reset()
    found, code = run_and_get_code(
        step, function, args, backend="fusepass", options=ALWAYS | (options or {}), **others
    )
    for got, want in zip(found[:2], wanted, strict=False):
        assert torch.equal(got == 0, want == 0)
    eps = torch.finfo(args[0].dtype).eps
    for got, want in zip(found, wanted, strict=True):
        assert (got - want).norm() <= 4 * eps * want.norm()
    return "\n".join(code)


def labels():
    return {row["fused"] for row in fusepass.backend_report()}


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, True), (torch.bfloat16, False)], ids=str)
def test_masks_are_inductors_and_it_draws_none_itself(dtype, dynamic, in_cpp):
    assert "normalized_rand" not in assert_as_inductor(block, tensors(dtype), dynamic=dynamic)
    assert "matmul+bias+dropout" in labels()


def test_a_checkpoint_draws_the_same_masks_again(in_cpp):
    def layers(x, w, b, embedded):
        return [y * y for y in block(x, w, b, embedded)]

    code = assert_as_inductor(lambda *args: checkpoint(layers, *args, use_reentrant=False), tensors())
    assert "normalized_rand" not in code


def test_fallback_random_keeps_eagers_masks(in_cpp):
    args = tensors(rows=5)
    found = step(block, args, backend="fusepass", options=ALWAYS | {"fallback_random": True})
    torch.testing.assert_close(found, step(block, args, disable=True))
    assert "matmul+bias+dropout" not in labels()


def test_an_exported_program_holds_no_seed():
    program = export(lambda x, w, b, _: F.dropout(F.linear(x, w, b).relu(), 0.1), *tensors(rows=5))
    (text,) = epilogues(fusepass.fuse(program.run_decompositions()))
    assert "seed" not in text


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("seed", [0, -1, 2**63 - 1, 0x1234_5678_9ABC_DEF0])
def test_each_kernel_draws_by_the_place_in_the_whole_product(seed, batch, each_target):
    a, b = (torch.zeros(*batch, *shape, device=each_target) for shape in [(70, 5), (5, 133)])
    sides = [torch.tensor(seed, device=each_target)]
    wanted = uniform(sides[0], a.numel() // 5, 133).view(*batch, 70, 133)
    assert torch.equal(launch.gemm(a, b, sides, DRAW)[0], wanted)


@pytest.mark.parametrize("algo", [choice.TILES, choice.FEW_ROWS, choice.LIBRARY], ids=str)
def test_each_cpp_kernel_draws_alike(algo, in_cpp):
    a, b, seed = torch.zeros(37, 5), torch.zeros(5, 1033), torch.tensor(-7)
    (found,) = plan_for(problem_of(a, b, [seed], DRAW), algo)(a, b, seed)
    assert torch.equal(found, uniform(seed, 37, 1033))


@triton.jit
def _rand(seed, out):
    offsets = tl.arange(0, 1024)
    tl.store(out + offsets, tl.rand(tl.load(seed), offsets.to(tl.uint32)))


@pytest.mark.parametrize("seed", [1, -(2**62) - 12345])
def test_the_self_check_knows_tritons_numbers(seed, device):
    seed, found = torch.tensor(seed, device=device), torch.empty(1024, device=device)
    _rand[(1,)](seed, found)
    assert torch.equal(found, as_in_triton(seed, torch.arange(1024, device=device)))
