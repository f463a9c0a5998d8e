"""Sparse, nested, complex, integer and lazy tensors never reach a kernel; dense products beside them fuse."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import fusepass
from fusepass.ops.loss.forward_gradients import LOSS
from fusepass.testing import Recorder, assert_node_counts
from tests.helpers import FUSED, export, randn

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc]
BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)


def sparse(dense, layout, index_dtype=torch.int64):
    x = dense.to_sparse(layout=layout, blocksize=(2, 2) if layout in BLOCKED else None)
    if layout == torch.sparse_coo:
        return x
    by_rows = layout in (torch.sparse_csr, torch.sparse_bsr)
    indices = (x.crow_indices(), x.col_indices()) if by_rows else (x.ccol_indices(), x.row_indices())
    return torch.sparse_compressed_tensor(
        *(i.to(index_dtype) for i in indices), x.values(), x.shape, layout=layout
    )


def layouts(program):
    vals = (node.meta.get("val") for node in program.graph.nodes)
    return [val.layout for val in vals if torch.is_tensor(val) and val.layout != torch.strided]


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_sparse_inputs_and_activations(layout, index_dtype):
    def model(s, x, w):
        active = torch.relu(s)
        # PyTorch has no product of a BSC matrix on a CPU.
        left = active.to_dense() if layout == torch.sparse_bsc else active
        return active, F.gelu(torch.relu(torch.mm(left, x)) @ w)

    dense, x, w = randn((8, 8), (8, 8), (8, 8), grad=False)
    args = sparse(dense, layout, index_dtype), x, w
    program = export(model, *args)
    fused = fusepass.fuse(program)
    assert_node_counts(fused, {"matmul+gelu": 1, "matmul+relu": int(layout == torch.sparse_bsc)})
    assert layouts(fused) == layouts(program) == [layout, layout]
    assert layout == torch.sparse_bsc or f"is sparse ({layout})" in fusepass.explain(program)[0]["reason"]
    torch.testing.assert_close(fused.module()(*args), model(*args))


@pytest.mark.parametrize("layout", LAYOUTS[:2], ids=str)
def test_a_sparse_side_input(layout):
    def model(x, w, s):
        return torch.relu(x @ w) + s

    x, w, dense = randn((8, 8), (8, 8), (8, 8), grad=False)
    args = x, w, sparse(dense, layout)
    fused = fusepass.fuse(export(model, *args)).module()
    assert_node_counts(fused, {"matmul+relu": 1, "aten.add": 1})
    torch.testing.assert_close(fused(*args), model(*args))


def test_sparse_under_torch_compile():
    def model(s, x, w):
        return dense_part(torch.relu(s @ x), w)

    def dense_part(h, w):
        return F.gelu(h @ w)

    dense, x, w = randn((8, 8), (8, 8), (8, 8), grad=False)
    args, recorder = (dense.to_sparse(), x, w), Recorder()
    torch.testing.assert_close(torch.compile(model, backend=recorder)(*args), model(*args))
    assert_node_counts(recorder.forward, {FUSED: 1, "matmul+gelu": 1})


def test_the_op_refuses_a_sparse_tensor_given_at_run_time():
    x, w = randn((8, 8), (8, 8), grad=False)
    with pytest.raises(ValueError, match=r"takes dense tensors, not torch.sparse_csr"):
        torch.ops.fusepass.gemm_epilogue(x.to_sparse_csr(), w, [], "v1; t0 = relu(acc); store t0")


@pytest.mark.parametrize("dtype", [torch.float64, torch.int32, torch.complex64], ids=str)
def test_other_dtypes(dtype):
    def model(other, x):
        return other @ other * 2 + other, torch.relu(x @ x)

    args = (torch.randn(4, 4) * 4).to(dtype), torch.randn(4, 4)
    program = export(model, *args)
    other, dense = fusepass.explain(program)
    assert f"is {str(dtype).removeprefix('torch.')}" in other["reason"]
    assert dense["fused"] == "matmul+relu"
    assert torch.equal(fusepass.fuse(program).module()(*args)[0], model(*args)[0])


def test_a_nested_tensor_is_never_an_operand():
    def model(nested, x, w):
        return torch.relu(F.linear(nested, w)), F.gelu(x @ w)

    *rows, x, w = randn((3, 8), (5, 8), (4, 8), (8, 8), grad=False)
    args = torch.nested.nested_tensor(rows, layout=torch.jagged), x, w
    # No tracer takes a nested tensor at this level, so the graph is traced dense and then told.
    module = make_fx(model, pre_dispatch=True)(x, x.clone(), w)
    module.graph.find_nodes(op="placeholder")[0].meta["val"] = args[0]
    fused = fusepass.fuse(module)
    assert_node_counts(fused, {FUSED: 1, "matmul+gelu": 1})
    assert "the left operand is a nested tensor" in fusepass.explain(module)[0]["reason"]
    assert torch.equal(fused(*args)[0].values(), model(*args)[0].values())


def test_under_torch_compile_a_nested_tensors_dense_values_fuse():
    def model(nested, w):
        return torch.relu(F.linear(nested, w))

    *rows, w = randn((3, 8), (5, 8), (8, 8), grad=False)
    args, recorder = (torch.nested.nested_tensor(rows, layout=torch.jagged), w), Recorder()
    torch.testing.assert_close(torch.compile(model, backend=recorder)(*args).values(), model(*args).values())
    assert_node_counts(recorder.forward, {"matmul+relu": 1})


# Autograd gives `y` a gradient that is only flagged as negated, or as zero.
LAZY_GRADIENTS = {
    "negated": lambda y: (torch.complex(y.detach(), y).conj() * (1 + 2j)).real.sum(),
    "zero": lambda y: y.sgn().sum(),
}


@pytest.mark.parametrize("loss", LAZY_GRADIENTS.values(), ids=LAZY_GRADIENTS)
@pytest.mark.parametrize(
    ("text", "eager"),
    [
        ("v1; t0 = gelu(acc); store t0", F.gelu),
        ("v2; t0 = tanh(acc); rowsum t0", lambda y: y.tanh().sum(-1, keepdim=True)),
    ],
    ids=["slope", "repeated product"],
)
def test_a_lazy_gradient(text, eager, loss, device):
    a, b = randn((4, 8), (8, 8), device=device)
    results = torch.ops.fusepass.gemm_epilogue(a, b, [], text), eager(a @ b)
    torch.testing.assert_close(*(torch.autograd.grad(loss(y), (a, b)) for y in results))


def test_a_lazy_gradient_into_a_compiled_backward(device):
    def model(a, b):
        return (a @ b).sin()

    args, upstream = randn((4, 8), (8, 8), device=device), torch._neg_view(torch.randn(4, 8, device=device))
    runs = torch.compile(model, backend="fusepass"), model
    torch.testing.assert_close(*(torch.autograd.grad(run(*args), args, upstream) for run in runs))
    torch.testing.assert_close(*(torch.autograd.grad(run(*args).sgn().sum(), args) for run in runs))


def test_lazily_negated_operands_and_factors(device):
    a, b, factors = randn((4, 8), (8, 8), (4, 1), device=device)
    negated = [torch.complex(x, x).conj().imag for x in (a, factors.detach())]
    assert all(x.is_neg() for x in negated)
    fused = LOSS(negated[0], b, [], negated[1:], factors != 0, "v2; t0 = tanh(acc); rowsum t0")[-1]
    losses = fused, ((-a @ b).tanh() * -factors).sum()
    torch.testing.assert_close(*(torch.autograd.grad(loss, (a, b)) for loss in losses))
