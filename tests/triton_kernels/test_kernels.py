"""Every algorithm against float64: in the interpreter, or on the GPU where there is one."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fusepass.epilogue.expr import ACC, side
from fusepass.epilogue.kinds import MATRIX, STORE
from fusepass.epilogue.program import Epilogue, Output
from fusepass.epilogue.text import parse
from fusepass.runtime import launch
from fusepass.runtime.plans import plan_for, pointwise
from fusepass.runtime.problem import Matrix, Problem
from fusepass.triton_kernels.common.arguments import epilogue_arguments
from tests.triton_kernels import algos
from tests.triton_kernels.cases import (
    BF16,
    CASES,
    F16,
    F32,
    arguments,
    assert_right,
    grid,
    inputs_of,
    problem_of,
    sketch,
    text_of,
)


def run(algo, *call):
    return plan_for(problem_of(*call), algo)(*inputs_of(*call))


@pytest.mark.parametrize("dtype", [F16, BF16, F32])
@pytest.mark.parametrize("name", CASES)
def test_epilogue(name, dtype, device):
    call = arguments(name, dtype, 70, 37, 67, device)
    assert_right(launch.gemm(*call), *call)


@pytest.mark.parametrize("name", CASES)
def test_cublas_algo(name, device):
    call = arguments(name, BF16, 70, 130, 24, device)
    assert_right(run(algos.LIBRARY, *call), *call)


@pytest.mark.parametrize("algo", algos.PORTABLE, ids=str)
@pytest.mark.parametrize("extra", [0, 3], ids=["whole", "ragged"])
def test_portable_tile(algo, extra, device):
    dtype = F32 if algo in algos.FP32 else F16
    call = arguments(
        "two tiles",
        dtype,
        2 * algo.tile.m + extra,
        algo.tile.n + extra,
        2 * algo.tile.k + extra,
        device,
    )
    assert_right(run(algo, *call), *call)


def test_tiles_cover_a_last_short_band(device):
    call = arguments("times slope", F16, 16 * 11 - 3, 70, 8, device)
    assert_right(run(algos.DECODE, *call), *call)


def test_column_sum_of_more_tile_rows_than_one_block(device):
    call = arguments("sum only", F32, 16 * 65, 3, 2, device)
    assert_right(run(algos.DECODE_FP32, *call), *call)


def padded(x):
    """The same values among NaNs, at an address that is not aligned."""
    if x.dim() == 0:
        return x
    room = x.new_full((x.shape[0] + 1, 2 * x.shape[1] + 3), torch.nan if x.is_floating_point() else 1)
    return room[1:, 2::2][:, : x.shape[1]].copy_(x)


LAYOUTS = {
    "padded": padded,
    "column-major": lambda x: x.t().contiguous().t(),
    "broadcast": lambda x: x[:1, :1].expand(x.shape) if x.dim() else x,
}


@pytest.mark.parametrize("algo", [algos.MEDIUM, algos.LIBRARY], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["everything", "dropout", "gated dropout"])
def test_strides(name, layout, algo, device):
    a, b, sides, text, *c = arguments(name, F16, 30, 20, 67, device)
    a, b, *sides = map(LAYOUTS[layout], (a, b, *sides))
    assert_right(run(algo, a, b, sides, text, *c), a, b, sides, text, *c)


@pytest.mark.parametrize("algo", [algos.DECODE, algos.LIBRARY], ids=str)
@pytest.mark.parametrize("batch", [(1,), (3,), (2, 2)], ids=str)
@pytest.mark.parametrize("name", ["everything", "groups", "gated+slopes", "gated backward"])
def test_batch(name, batch, algo, device):
    call = arguments(name, F16, 19, 21, 9, device, batch=batch)
    assert_right(run(algo, *call), *call)


BATCH_LAYOUTS = {
    "shared": lambda x: x[:1, :1].expand_as(x),
    "partly shared": lambda x: x[:1].expand_as(x),
    "interleaved": lambda x: x.movedim(2, 0).contiguous().movedim(0, 2),
}


@pytest.mark.parametrize("algo", [algos.DECODE, algos.LIBRARY], ids=str)
@pytest.mark.parametrize("operand", [0, 1, 4], ids=["a", "b", "c"])
@pytest.mark.parametrize("layout", BATCH_LAYOUTS)
def test_batch_strides(layout, operand, algo, device):
    call = list(arguments("gated dropout", F16, 5, 6, 7, device, batch=(2, 2)))
    call[operand] = BATCH_LAYOUTS[layout](call[operand])
    assert_right(run(algo, *call), *call)


@pytest.mark.parametrize("batch", [(0,), (2, 0)], ids=str)
def test_empty_batch(batch, device):
    call = arguments("gated+slopes", F16, 5, 6, 7, device, batch=batch)
    assert_right(launch.gemm(*call), *call)


@pytest.mark.parametrize(
    ("rows", "batch", "groups", "kind"),
    [
        (64, (), 2, "one group"),
        (48, (), 2, "groups"),
        (24, (4,), 2, "one group"),
        (32, (2,), 4, "one group"),
        (24, (2,), 3, "groups"),
        (5, (), 5, "groups"),
    ],
)
def test_group_is_read_as_a_row_where_no_tile_straddles_two(rows, batch, groups, kind, device):
    call = arguments("groups", F16, rows, 6, 7, device, batch=batch, groups=groups)
    assert epilogue_arguments(problem_of(*call), algos.DECODE.subtile)["WIRING"].sides == (kind,)
    assert_right(run(algos.DECODE, *call), *call)


@pytest.mark.parametrize("algo", [algos.MEDIUM, algos.LIBRARY], ids=str)
@pytest.mark.parametrize("leading", [(), (1, 1), (3, 5), (2, 1, 3)], ids=str)
def test_leading_dimensions_that_do_not_flatten_in_place(leading, algo, device):
    order = (*reversed(range(len(leading))), len(leading))
    a = grid((*reversed(leading), 9), F16, 1, 1.0, device).permute(order)
    b, bias = grid((9, 6), F16, 1, 0.25, device), grid((6,), F16, 8, 0.25, device)
    residual = grid((*leading[1:], 6), F16, 8, 0.25, device).expand(*leading, 6)
    call = a, b, [bias, residual], text_of("residual+slope", F16)
    assert_right(run(algo, *call), *call)


@pytest.mark.parametrize(
    "size", [(0, 4, 3), (2, 0, 3), (2, 4, 0), (1, 4, 3), (33, 1, 67), (2, 4, 1), (1, 1, 1)], ids=str
)
def test_sizes_of_zero_and_one(size, device):
    call = arguments("everything", F16, *size, device)
    assert_right(launch.gemm(*call), *call)


@pytest.mark.parametrize("algo", [algos.MEDIUM, algos.LIBRARY], ids=str)
def test_64_bit_offsets_give_the_same_result(algo, device, monkeypatch):
    monkeypatch.setattr(Problem, "overflows_int32", True)
    call = arguments("everything", F16, 70, 37, 67, device)
    assert_right(run(algo, *call), *call)


def test_rows_further_apart_than_int32(device):
    # Pages that are never touched take no memory on a CPU.
    rows = torch.empty(3, 2**30 + 16, dtype=torch.bool, device=device)[:, :5]
    a, b, (mask,), text = arguments("masked", F16, 3, 5, 4, device)
    call = a, b, [rows.copy_(mask)], text
    assert_right(launch.gemm(*call), *call)


def test_offsets_widen_only_where_they_have_to():
    assert Matrix.dense(F16, 2**19 + 1, 4096).overflows_int32
    assert not Matrix.dense(F16, 2**18, 4096).overflows_int32
    assert sketch("gated backward", F16, 2**18, 4096, 8).overflows_int32
    assert sketch("no sides", F16, 1, 4096, 4096, (129,)).overflows_int32


@pytest.mark.parametrize("dtype", [F16, BF16, F32])
def test_accuracy_rule_on_random_inputs(dtype, device):
    a, weight, bias = (torch.randn(shape, device=device).to(dtype) for shape in ((96, 256), (80, 256), (80,)))
    weight /= 16

    def eager(*inputs):
        return torch.nn.functional.gelu(torch.nn.functional.linear(*inputs))

    (got,) = launch.gemm(a, weight.T, [bias], text_of("gelu", dtype))
    want = eager(a.double(), weight.double(), bias.double())
    allowed = 2 * (eager(a, weight, bias) - want).norm() + torch.finfo(dtype).eps * want.norm()
    assert (got - want).norm() <= allowed


def test_stored_slope_does_not_change_the_value(device):
    a, b, bias = (torch.randn(shape, device=device).half() for shape in ((70, 64), (64, 48), (48,)))
    values = [launch.gemm(a, b, [bias], text_of(name, F16))[0] for name in ("gelu", "gelu+slope")]
    assert torch.equal(*values)


def test_relu_keeps_nan(device):
    a = torch.tensor([[torch.nan], [torch.inf], [-torch.inf]], dtype=F16, device=device)
    (got,) = launch.gemm(a, a.new_ones(1, 1), [], text_of("no sides", F16))
    torch.testing.assert_close(got, a.relu(), rtol=0, atol=0, equal_nan=True)


def test_fp32_keeps_the_bits_that_tf32_drops(device):
    eye = torch.eye(64, device=device)
    (got,) = launch.gemm(eye * 2049, eye, [], text_of("no sides", F32))
    assert torch.equal(got, eye * 2049)


@pytest.mark.parametrize(
    ("steps", "bias_dtype", "product"),
    [
        ("t0 = bias(acc, s0); t1 = relu(t0); store t1", F16, "addmm"),
        ("t0 = bias(acc, s0); t1 = relu(t0); store t1", F32, "mm"),
        ("t0 = add(acc, s0); t1 = relu(t0); store t1", F16, "mm"),
        ("t0 = bias(acc, s0); t1 = mul(t0, acc); store t1", F16, "mm"),
        ("t0 = bias(acc, s0); store t0; store acc", F16, "mm"),
        ("t0 = bias(acc, s0); t1 = mul(t0, s0); store t1", F16, "addmm"),
    ],
)
def test_cublas_takes_the_bias_only_where_it_can(steps, bias_dtype, product, device):
    a, b, (bias,), _ = arguments("gelu", F16, 5, 6, 7, device)
    assert products_in_cublas(a, b, [bias.to(bias_dtype)], f"v1; s0: row; {steps}")[0] == [product]


def products_in_cublas(*call):
    """Checks the results. Returns the products' names, and whether each result is one of those products."""
    seen = []

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append((op.overloadpacket.__name__, op(*args, **kwargs or {})))
            return seen[-1][1]

    with Products():
        outputs = run(algos.LIBRARY, *call)
    assert_right(outputs, *call)
    products = {x.data_ptr(): name for name, x in seen if name.endswith("mm")}
    return list(products.values()), [x.data_ptr() in products for x in outputs]


def test_cublas_returns_its_product_without_a_copy_and_only_once(device):
    a, b, sides, _ = arguments("gelu", F16, 6, 5, 7, device)
    text = "v1; s0: row; t0 = bias(acc, s0); t1 = relu(t0); store t1; store t0; store t0"
    assert products_in_cublas(a.view(2, 3, 7), b, sides, text) == (["addmm"], [False, True, False])


@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
@pytest.mark.parametrize(
    ("steps", "in_products"),
    [
        ("t0 = relu(acc); t1 = neg(acc); store t0; store t1; colsum acc", [True, False, False]),
        ("t0 = relu(acc); t1 = to_f32(t0); store t1", [False]),
        ("t0 = relu(acc); colsum t0; store t0", [False, False]),
        ("t0 = relu(acc); store t0, acc", [False]),
        ("t0 = mul(acc, acc2); store t0", [True]),
        ("t0 = mul(acc, acc2); store acc; store t0", [True, True]),
        ("t0 = mul(acc, acc2); store acc2; store t0; store acc", [True, False, True]),
        ("t0 = neg(acc); store t0; store acc; colsum acc2", [False, True, False]),
        ("store acc2; store acc", [True, True]),
    ],
)
def test_cublas_algo_keeps_results_where_its_products_are(steps, in_products, batch, device):
    a, b, _, _, c = arguments("gated", F16, 70, 133, 8, device, batch=batch)
    weights = [c.clone()] if "acc2" in steps else []
    assert products_in_cublas(a, b, [], f"v1; {steps}", *weights)[1] == in_products


@pytest.mark.parametrize("size", [(1, 16, 8), (5, 1, 8), (70, 133, 24)], ids=str)
@pytest.mark.parametrize(
    ("name", "apart", "products"),
    [
        ("gated", None, ["mm"]),
        ("gated", "weights", ["mm", "mm"]),
        ("gated", "swapped", ["mm", "mm"]),
        ("gated+slopes", None, ["addmm"]),
        ("gated+slopes", "biases", ["addmm", "addmm"]),
        ("gated dropout", None, ["mm"]),
    ],
    ids=str,
)
def test_cublas_runs_a_packed_weight_as_one_product(name, apart, products, size, device):
    a, b, sides, text, c = arguments(name, F16, *size, device)
    if apart == "weights":  # where the second half would be, but in other memory
        c = arguments(name, F16, *size, device)[-1]
    if name == "gated+slopes" and apart != "biases":
        sides = torch.cat(sides, -1).chunk(2, -1)
    b, c = (c, b) if apart == "swapped" else (b, c)
    assert products_in_cublas(a, b, sides, text, c)[0] == products


def test_cublas_runs_a_batch_of_packed_weights_as_one_product(device):
    assert products_in_cublas(*arguments("gated", F16, 5, 12, 8, device, batch=(2, 3)))[0] == ["bmm"]


@pytest.mark.parametrize("name", ["times slope of", "everything", "gated backward", "groups"])
def test_pointwise_reads_any_strides(name, device):
    a, b, sides, text = arguments(name, F16, 70, 130, 8, device)
    assert_right(pointwise(padded(a @ b), sides, parse(text)), a, b, sides, text)


def test_pointwise_takes_more_sides_and_outputs_than_a_text_may(device):
    x, *sides = (torch.randn(2, 3, 5, device=device) for _ in range(11))
    epilogue = Epilogue((MATRIX,) * 10, tuple(Output(STORE, ACC * side(index)) for index in range(10)))
    for got, factor in zip(pointwise(x, sides, epilogue), sides, strict=True):
        assert torch.equal(got, x * factor)
