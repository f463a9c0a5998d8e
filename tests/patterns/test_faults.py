"""Faults that other fusion tools have had. Each test asserts the right value, and whether the product fused.

The kinds that need a GPU are in tests/triton_kernels.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import ones, tensor, zeros
from torch.nn.functional import linear, relu

import fusepass
from fusepass.testing import Recorder, assert_node_counts
from tests.helpers import FUSED, epilogues, export

nan, inf = math.nan, math.inf


@pytest.fixture
def device(each_target):
    return each_target


@pytest.fixture
def fused(device):
    """Exports and fuses a function, checks how many products fused, and calls it on `device`."""

    def call(function, *args, count=1):
        args = [x.to(device) for x in args]
        program = fusepass.fuse(export(function, *(x.detach().clone() for x in args)))
        assert_node_counts(program, {FUSED: count})
        program.graph.lint()
        return torch.utils._pytree.tree_map(torch.Tensor.cpu, program.module()(*args))

    return call


def linear_relu(x, w, b):
    return relu(linear(x, w, b))


def assert_all(x, value, dtype=torch.float32):
    assert x.dtype == dtype
    assert x.numel() and (x == value).all(), x


def test_an_addend_with_beta_0_gets_a_gradient_of_zeros(fused):
    x, w, b = torch.ones(2, 3), torch.ones(3, 4), torch.tensor([nan, inf, -inf, 1], requires_grad=True)
    y = fused(lambda x, w, b: relu(torch.addmm(b, x, w, beta=0)), x, w, b)
    assert_all(y, 3)
    assert_all(*torch.autograd.grad(y.sum(), b), 0)


def test_alpha_and_beta_are_kept(fused):
    args = ones(2, 3), ones(3, 4), ones(4)
    assert_all(fused(lambda x, w, b: relu(torch.addmm(b, x, w, beta=0.5, alpha=2)), *args), 6.5)
    assert_all(fused(lambda x, w, b: relu(torch.add(x @ w, b, alpha=-2)), *args), 1)
    assert_all(fused(lambda x, w, b: relu(torch.addmm(b * nan, x, w, beta=0)), *args), 3)


def test_a_bias_down_the_rows_of_a_square_result(fused):
    column = torch.arange(4.0)[:, None]
    assert torch.equal(
        fused(lambda x, w, b: relu(x @ w + b), zeros(4, 3), ones(3, 4), column), column.expand(4, 4)
    )


def test_dtype_promotion(fused):
    x, w = ones(2, 4).bfloat16(), ones(4, 4).bfloat16()
    assert_all(fused(lambda x, w, b: relu(x @ w + b), x, w, ones(4) / 1024), 4.0009765625)


@pytest.mark.parametrize(("dtype", "added"), [(torch.float64, 2**-40), (torch.int64, 2**40)], ids=str)
def test_dtypes_without_a_kernel(dtype, added):
    x = ones(2, 2, dtype=dtype)
    program = fusepass.fuse(export(lambda x: relu(x @ x + added), x))
    assert str(dtype).removeprefix("torch.") in fusepass.explain(program)[0]["reason"]
    assert_all(program.module()(x), 2 + added, dtype)


@pytest.mark.parametrize(("form", "expected"), [("none", -0.009361), ("tanh", -0.008888)])
def test_the_two_gelus(fused, form, expected):
    y = fused(lambda *args: F.gelu(linear(*args), approximate=form), tensor([[-2.7]]), ones(1, 1), zeros(1))
    assert y.item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("act", "expected"),
    [
        (lambda h: 0.5 * h * (1 + torch.tanh(0.7978845608 * (h + 0.0455 * h**3))), 0.841359),
        (lambda h: h * torch.sigmoid(1.702 * h), 0.845796),
        (lambda h: 0.5 * h * (1.00001 + torch.erf(h / math.sqrt(2))), 0.841350),
    ],
)
def test_near_miss_constants(fused, act, expected):
    assert fused(lambda *args: act(linear(*args)), ones(1, 1), ones(1, 1), zeros(1)).item() == pytest.approx(
        expected, abs=1e-6
    )


def test_an_intermediate_that_is_read_before_the_bias_exists(fused):
    def model(x, w, b):
        p = x @ w
        total = p.sum()
        h = p + -5 * b
        return relu(h), h, total

    for found, expected in zip(fused(model, ones(2, 3), ones(3, 4), ones(4)), (0, -2, 24), strict=True):
        assert_all(found, expected)


def test_no_match_across_a_mutation(fused):
    def operand_changes(x, w):
        p = x @ w
        x.zero_()
        return relu(p + 1)

    def result_changes(x, w, b):
        h = linear(x, w, b)
        h[0].neg_()
        return relu(h)

    assert_all(fused(operand_changes, ones(2, 3), ones(3, 4), count=0), 4)
    assert fused(result_changes, ones(2, 3), ones(4, 3), ones(4), count=0).tolist() == [[0] * 4, [4] * 4]
    assert (
        "aten.zero_ may change"
        in fusepass.explain(export(operand_changes, ones(2, 3), ones(3, 4)))[0]["reason"]
    )


@torch.library.custom_op("fusepass_tests::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


def test_a_custom_op_that_mutates_is_known_by_its_schema(fused):
    def model(x, w, b):
        p = x @ w
        bump(b)
        return relu(p + b)

    assert_all(fused(model, ones(2, 3), ones(3, 4), ones(4), count=0), 5)


def test_a_program_that_eager_rejects_still_raises():
    def model(b, x, w):
        return relu(torch.addmm(b, x, w))

    args = ones(5, 32), ones(1, 32), ones(32, 32)
    for run in (
        lambda: fusepass.fuse(export(model, *args)).module(),
        lambda: torch.compile(model, backend=Recorder()),
    ):
        with pytest.raises(RuntimeError, match=r"(?i)size|shape|expand|broadcast"):
            run()(*args)


def test_fp32_keeps_its_bits_under_either_precision_setting(fused):
    args = torch.eye(64) * 2049, torch.eye(64), zeros(64)
    assert_all(fused(linear_relu, *args).diagonal(), 2049)
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        torch.testing.assert_close(fused(linear_relu, *args), args[0], atol=0, rtol=2**-10)
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def test_forward_and_backward_agree_on_a_mask_that_rounding_would_flip(fused):
    x, b = tensor([[256.0, 1]]).bfloat16(), tensor([-256.0]).bfloat16().requires_grad_()
    y = fused(lambda x, w, b: relu(x @ w + b), x, ones(2, 1).bfloat16(), b)
    assert y.item() == torch.autograd.grad(y.sum(), b)[0].item() == 1


def test_relu_keeps_nan(fused):
    y = fused(linear_relu, tensor([[nan], [inf], [-inf]]), ones(1, 1), zeros(1))
    torch.testing.assert_close(y, tensor([[nan], [inf], [0]]), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("act", [F.gelu, lambda h: F.gelu(h, approximate="tanh"), F.silu, F.mish])
def test_activations_do_not_overflow(fused, act, dtype):
    x = tensor([[-200.0], [-14], [12], [200]], dtype=dtype, requires_grad=True)
    y = fused(lambda *args: act(linear(*args)), x, ones(1, 1, dtype=dtype), zeros(1, dtype=dtype))
    found = y.flatten().tolist() + torch.autograd.grad(y.sum(), x)[0].flatten().tolist()
    assert found == pytest.approx([0, 0, 12, 200, 0, 0, 1, 1], abs=1e-4)


def test_padded_and_misaligned_operands(device):
    w, b = ones(64, 64, device=device).half(), ones(64, device=device).half()
    program = export(
        linear_relu, w.clone(), w, b, dynamic_shapes=(({0: torch.export.Dim.DYNAMIC}, None, None),)
    )
    module = fusepass.fuse(program).module()
    assert_node_counts(module, {FUSED: 1})
    for x in (
        w,
        w.new_ones(64, 65)[:, :64],
        w.new_ones(4097)[1:].view(64, 64),
        w.new_ones(64, 320)[:, :257].t(),
    ):
        assert_all(module(x, w, b), 65, torch.float16)


def test_tile_tails_and_one_column(fused):
    padded, b = torch.full((33, 80), nan), ones(1, requires_grad=True)
    padded[:, :67] = 1
    y = fused(lambda s, w, b: linear_relu(s[:, :67], w, b), padded, ones(1, 67), b)
    assert_all(y, 68)
    assert_all(torch.autograd.grad(y.sum(), b)[0], 33)


def test_empty_tensors(fused):
    w, b = ones(4, 3, requires_grad=True), ones(4, requires_grad=True)
    y = fused(linear_relu, ones(0, 3), w, b)
    assert y.shape == (0, 4)
    for grad in torch.autograd.grad(y.sum(), [w, b]):
        assert_all(grad, 0)
    assert_all(fused(linear_relu, ones(2, 0), ones(4, 0), ones(4)), 1)


def test_the_first_call_is_as_right_as_the_second(fused):
    b = ones(64, requires_grad=True)
    for _ in range(2):
        assert_all(torch.autograd.grad(fused(linear_relu, ones(300, 64), ones(64, 64), b).sum(), b)[0], 300)


def test_bf16_is_multiplied_as_numbers(fused):
    assert_all(
        fused(linear_relu, *(ones(shape).bfloat16() for shape in [(16, 16), (16, 16), 16])),
        17,
        torch.bfloat16,
    )


@pytest.mark.parametrize("when", ["called under", "inside the program", "exported under"])
def test_autocast(fused, device, when):
    def model(x, w, b):
        with torch.autocast(device, torch.bfloat16) if when == "inside the program" else torch.enable_grad():
            return relu(linear(x, w, b)), relu(x @ w.T + b)

    args = [ones(shape, device=device) for shape in [(2, 3), (4, 3), 4]]
    with torch.autocast(device, torch.bfloat16, enabled=when == "exported under"):
        program = export(model, *args)
    assert_node_counts(fusepass.fuse(program), {FUSED: 2})
    with torch.autocast(device, torch.bfloat16, enabled=when == "called under"):
        with_linear, with_add = fusepass.fuse(program).module()(*args)
        assert with_linear.dtype == program.module()(*args)[0].dtype
    assert_all(with_linear, 4, torch.float32 if when == "exported under" else torch.bfloat16)
    assert_all(with_add, 4)


def test_a_compiled_graphs_op_ignores_the_callers_autocast(device):
    recorder = Recorder()
    x, w, b = (ones(shape, device=device) for shape in [(20, 20), (20, 20), 20])
    torch.compile(linear_relu, backend=recorder)(x, w, b)
    with torch.autocast(device, torch.bfloat16):  # as when backward() is called inside such a block
        assert_all(torch.ops.fusepass.gemm_epilogue(x, w, [b], *epilogues(recorder.forward[0])), 21)


def test_backward_writes_to_nothing_that_it_was_given(fused):
    x, upstream = ones(2, 3, requires_grad=True), ones(2, 4)
    args = ones(4, 3) / 9, zeros(4)
    y = fused(lambda x, *args: F.gelu(linear(x.exp(), *args)), x, *args)
    expected = torch.autograd.grad(F.gelu(linear(x.exp(), *args)), x, upstream)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(y, x, upstream, retain_graph=True), expected)
    assert_all(upstream, 1)


def test_double_backward(fused):
    x = zeros(1, 1, requires_grad=True)
    y = fused(lambda *args: F.gelu(linear(*args)), x, ones(1, 1), zeros(1))
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert torch.autograd.grad(slope.sum(), x)[0].item() == pytest.approx(0.797885)


def test_torch_func_and_forward_mode(device):
    x, w, b = (ones(shape, device=device) for shape in [(2, 3), (1, 3), 1])
    module = fusepass.fuse(export(lambda *args: linear_relu(*args).sum(), x, w, b)).module()
    assert_node_counts(module, {FUSED: 1})

    def f(x):
        return module(x, w, b)

    assert_all(torch.func.grad(f)(x), 1)
    assert_all(torch.func.jacrev(f)(x), 1)
    assert_all(torch.func.jvp(f, (x,), (x,))[1], 6)
    assert_all(torch.func.vmap(f)(x.expand(5, 2, 3)), 8)
    assert_all(torch.func.vmap(torch.func.grad(f))(x.expand(5, 2, 3)), 1)
    with torch.autograd.forward_ad.dual_level():
        assert_all(
            torch.autograd.forward_ad.unpack_dual(f(torch.autograd.forward_ad.make_dual(x, x))).tangent, 6
        )


def test_second_derivative_through_torch_func(device):
    x, w = zeros(1, 1, device=device), ones(1, 1, device=device)
    module = fusepass.fuse(export(lambda x, w: F.gelu(linear(x, w)).sum(), x, w)).module()
    assert_node_counts(module, {FUSED: 1})
    assert torch.func.hessian(module)(x, w).item() == pytest.approx(0.797885)


def test_an_in_place_op_on_a_side_input_is_applied_once(fused):
    def model(x, w):
        residual = x.softmax(-1).add_(1)
        return relu(x @ w) + residual, residual.amax()

    y, top = fused(model, ones(4, 4), ones(4, 4))
    assert_all(y, 5.25)
    assert_all(top, 1.25)


def test_a_cast_made_before_a_mutation_is_another_operand(fused):
    def model(x, w):
        x = x.clone()
        before = x.half()
        x.mul_(2)
        return relu(before.view(4, 4) @ w) * (x.half().view(4, 4) @ w)

    assert_all(fused(model, ones(4, 4), ones(4, 4).half()), 32, torch.float16)


@pytest.mark.parametrize(
    "model",
    [lambda x, w, s: relu(x @ w) * (s + 1), lambda x, w, s: relu(relu(relu(relu(x @ w + s)))) * 2],
    ids=["a step on the side", "a long chain"],
)
def test_a_side_input_that_eager_does_not_save_may_change_before_the_backward(fused, model):
    w = ones(4, 4, requires_grad=True)
    y = fused(lambda x, w, s: (model(x, w, s), s.add_(-100))[0], ones(4, 4), w, ones(4, 4))
    assert_all(torch.autograd.grad(y.sum(), w)[0], 8)


def test_a_node_that_is_both_pulled_in_and_read_stays_in_the_graph(in_aten):
    def model(x, w, v, b):
        h = x @ w
        h[..., :1].neg_()
        h = torch.nn.functional.elu(h)
        h = 0.5 * h * (1 + torch.tanh(0.7978845608 * (h + 0.0455 * h**3)))
        return 0.5 * h * (1 + torch.tanh(0.7978845608 * (h + 0.044715 * h**3))) + x @ v + b

    args, recorder = [torch.randn(shape) for shape in ((17, 17), (17, 9), (17, 9), (9,))], Recorder()
    torch.testing.assert_close(torch.compile(model, backend=recorder)(*args), model(*args))
    assert_node_counts(recorder.forward, {FUSED: 1})
