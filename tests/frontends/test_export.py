"""`fuse` and `unfuse` on exported programs and ATen graph modules."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import fusepass
from fusepass.benchmark.reference_network import ReferenceNetwork, reference_inputs
from fusepass.testing import assert_node_counts, count_nodes, verify
from tests.helpers import FUSED, export, mlp, ops_run, randn
from tests.metadata import wrong_metadata

each_form = pytest.mark.parametrize("decompose", [False, True], ids=["as exported", "decomposed"])


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(file)


def dynamic_network(device, decompose):
    model = ReferenceNetwork(F.gelu, 16).to(device)
    inputs = reference_inputs(3, 5, 16, dtype=torch.float32, device=device)
    program = export(
        model, *inputs, dynamic_shapes=({0: Dim("batch", max=64), 1: Dim("sequence")}, None, None)
    )
    return model, program.run_decompositions() if decompose else program


@each_form
def test_dynamic_shapes_survive_fusing_saving_and_unfusing(decompose, device):
    model, program = dynamic_network(device, decompose)
    fused = fusepass.fuse(program)
    assert fused.range_constraints == program.range_constraints
    fused = reloaded(fused)
    plain = reloaded(fusepass.unfuse(fused))
    assert_node_counts(fused, {FUSED: 3, "gelu": 0})
    assert_node_counts(plain, {FUSED: 0, "aten.gelu": 3})
    for batch, sequence in [(1, 1), (7, 2), (2, 70)]:
        inputs = reference_inputs(batch, sequence, 16, dtype=torch.float32, device=device)
        torch.testing.assert_close(fused.module()(*inputs), model(*inputs))
        torch.testing.assert_close(plain.module()(*inputs), model(*inputs))


def test_a_loaded_program_trains_like_eager(device):
    model, (x, target) = mlp(device=device), randn((8, 16), (8, 16), device=device, grad=False)
    fused = reloaded(fusepass.fuse(export(model, x))).module()
    assert_node_counts(fused, {FUSED: 1})
    for module in (model, fused):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.5)
        for _ in range(5):
            optimizer.zero_grad()
            F.mse_loss(module(x), target).backward()
            optimizer.step()
    torch.testing.assert_close(dict(fused.named_parameters()), dict(model.named_parameters()))


def test_backward_does_not_repeat_the_product(device):
    x, w, b = randn((4, 8), (16, 8), (16,), device=device)
    out = fusepass.fuse(export(lambda *args: F.gelu(F.linear(*args)), x, w, b)).module()(x, w, b)
    with ops_run() as names:
        out.sum().backward()
    assert names.count("aten::mm") == 2
    assert "fusepass::gemm_epilogue" not in names


def test_sizes_read_from_the_product_need_no_stored_tile(device):
    def model(x, w):
        h = x @ w
        return h.view(h.shape[0] * h.shape[1], h.shape[2]).relu().view(h.shape)

    module = make_fx(model, tracing_mode="symbolic")(*randn((3, 4, 8), (8, 5), device=device, grad=False))
    result = verify(module, randn((6, 2, 8), (8, 7), device=device), backward=True)
    assert_node_counts(result.forward, {"fusepass.gemm_epilogue.default": 1, "relu": 0})


def test_rows_that_depend_on_data(device):
    x, w = randn((2, 6, 8), (8, 8), device=device)
    program = export(lambda x, w: torch.relu(x[x[..., 0] > 0] @ w), x, w)
    for form in (program, program.run_decompositions()):
        assert_node_counts(verify(form, backward=True).forward, {FUSED: 1})


def test_the_module_of_a_program_can_be_fused(device):
    model, x = mlp(device=device), torch.randn(4, 16, device=device)
    fused = fusepass.fuse(export(model, x).module())
    assert_node_counts(fused, {"matmul+bias+gelu": 1})
    torch.testing.assert_close(fused(x), model(x))
    assert fused.get_parameter("0.weight") is model[0].weight


def test_a_fused_module_follows_a_change_of_dtype(device):
    model, x = mlp(device=device), torch.randn(4, 16, device=device)
    fused = fusepass.fuse(export(model, x)).module().double()
    assert_node_counts(fused, {FUSED: 1})
    torch.testing.assert_close(fused(x.double()), model.double()(x.double()), atol=1e-12, rtol=1e-12)


def test_a_fused_module_compiles_and_its_backward_fuses(device):
    model, x = mlp(device=device), torch.randn(4, 16, device=device)
    fused = fusepass.fuse(export(model, x)).module()
    recorder = fusepass.testing.Recorder()
    found = torch.autograd.grad(torch.compile(fused, backend=recorder)(x).sum(), list(model.parameters()))
    assert_node_counts(recorder.forward, {"matmul+bias+gelu": 1})
    assert_node_counts(recorder.backward, {FUSED: 1})
    torch.testing.assert_close(found, torch.autograd.grad(model(x).sum(), list(model.parameters())))


def test_a_fused_program_can_be_decomposed_and_exported_again(device):
    model, x = mlp(device=device), torch.randn(4, 16, device=device)
    fused = fusepass.fuse(export(model, x))
    for program in (fused.run_decompositions(), export(fused.module(), x)):
        assert_node_counts(program, {"matmul+bias+gelu": 1})
        torch.testing.assert_close(program.module()(x), model(x))


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")  # unflatten's own
def test_preserved_module_signatures_still_unflatten():
    model, x = (
        torch.nn.Sequential(mlp(), torch.nn.ReLU(), torch.nn.Linear(16, 4), torch.nn.ReLU()),
        torch.randn(4, 16),
    )
    program = export(model, x, preserve_module_call_signature=("0",))
    assert "preserve" in fusepass.explain(program)[1]["reason"]
    fused = fusepass.fuse(program)
    assert count_nodes(fused)[FUSED] == 2
    torch.testing.assert_close(torch.export.unflatten(fused)(x), model(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_unfuse_of_a_training_step_gives_eagers_bits(dtype):
    def step(x, w, b, v, grad):
        out = F.linear(F.gelu(F.linear(x, w, b)), v).relu()
        return out, *torch.autograd.grad(out, [w, b, v], grad)

    args = randn((2, 3, 8), (16, 8), (16,), (8, 16), (2, 3, 8), dtype=dtype)
    fused = fusepass.fuse(make_fx(step)(*args))
    plain = fusepass.unfuse(fused)
    assert (count_nodes(fused)[FUSED], count_nodes(plain)[FUSED]) == (3, 0)
    torch.testing.assert_close(plain(*args), step(*args), atol=0, rtol=0)


@pytest.mark.parametrize(
    "act", [lambda h: F.relu(h) ** 2, lambda h: h * torch.sigmoid(h)], ids=["square", "silu"]
)
def test_unfuse_keeps_an_activation_in_fp32_that_was_written_so(act):
    def model(x, w):
        return act((x @ w).float())

    x = torch.tensor([[300.0], [-1.375]]).half()
    fused = fusepass.fuse(export(model, x, torch.ones(1, 2).half()))
    assert_node_counts(fused, {FUSED: 1})
    torch.testing.assert_close(
        fusepass.unfuse(fused).module()(x, torch.ones(1, 2).half()), model(x, torch.ones(1, 2).half())
    )


@pytest.mark.parametrize(
    "act", [F.leaky_relu, F.hardswish, F.mish, torch.tanh, lambda h: h * torch.sigmoid(1.702 * h)]
)
def test_unfuse_keeps_the_dtypes_of_a_16_bit_training_step(act):
    def step(x, w, v):
        return torch.autograd.grad((act(x @ w) @ v).square().sum(), w)

    args = randn((4, 8), (8, 8), (8, 8), dtype=torch.bfloat16)
    fused = fusepass.fuse(make_fx(step)(*args))
    assert count_nodes(fused)[FUSED] >= 2
    assert not wrong_metadata(fusepass.unfuse(fused), args)
    assert_node_counts(verify(fused, args).forward, {"aten.mm": count_nodes(fused)["aten.mm"]})


def test_a_program_that_was_unflattened_can_be_fused():
    program = export(mlp(), torch.randn(4, 16))
    torch.export.unflatten(program)
    assert_node_counts(fusepass.fuse(program), {FUSED: 1})


def test_a_tensor_constant_does_not_stop_a_match():
    result = verify(export(lambda x, w: F.gelu(x @ w * torch.tensor(4.0).sqrt()), *randn((4, 8), (8, 8))))
    assert_node_counts(result.forward, {"matmul+mul+gelu": 1})


def test_an_in_place_add_keeps_its_dtype_under_the_callers_autocast():
    def model(x, w):
        h = x @ w
        h += x
        return h.relu()

    args = torch.ones(4, 4), torch.ones(4, 4)
    fused = fusepass.fuse(export(model, *args))
    assert_node_counts(fused, {"matmul+residual+relu": 1})
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(fused.module()(*args), model(*args))
