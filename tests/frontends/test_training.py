"""Training as people do it, through the backend's graphs and through `fuse`."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fusepass
from fusepass.testing import Recorder, assert_node_counts, count_nodes, verify
from tests.helpers import FUSED, check, epilogues, export, mlp, randn

each_route = pytest.mark.parametrize("route", ["export", "compile"])


def fused_model(route, model, x):
    """The model fused, sharing its parameters, and a function that counts its fused forward nodes."""
    if route == "export":
        module = fusepass.fuse(export(model, x)).module()
        return module, lambda: count_nodes(module)[FUSED]
    recorder = Recorder()
    return torch.compile(model, backend=recorder), lambda: count_nodes(recorder.forward)[FUSED]


def saved_bytes(run, x, parameters=()):
    """Leaves out these parameters, which take their memory in any case."""
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        run(x)
    return sum(saved[at] for at in saved.keys() - {each.data_ptr() for each in parameters})


def save_products(ctx, op, *args, **kwargs):
    return (
        CheckpointPolicy.MUST_SAVE
        if op is torch.ops.aten.addmm.default
        else CheckpointPolicy.PREFER_RECOMPUTE
    )


@pytest.mark.parametrize("act", [torch.nn.GELU, torch.nn.ReLU])
@pytest.mark.parametrize("policy", ["none", "full", "selective"])
def test_checkpointing_saves_and_recomputes_what_it_did_unfused(policy, act, device):
    layers, x = mlp(act(), device=device), torch.randn(2, 32, 16, device=device, requires_grad=True)
    contexts = {"context_fn": functools.partial(create_selective_checkpoint_contexts, save_products)}

    def model(x):
        if policy == "none":
            return layers(x)
        return checkpoint(layers, x, use_reentrant=False, **(contexts if policy == "selective" else {}))

    fused, unfused = Recorder(), Recorder(patterns=[])
    assert saved_bytes(torch.compile(model, backend=fused), x) <= saved_bytes(
        torch.compile(model, backend=unfused), x
    )
    products = [count_nodes(each.backward) for each in (fused, unfused)]
    assert len({each[FUSED] + each["aten.mm"] + each["aten.addmm"] for each in products}) == 1
    assert products[0][FUSED] == (2 if policy == "full" else 1)
    leaves = [x, *layers.parameters()]
    found = torch.autograd.grad(torch.compile(model, backend=fused)(x).square().sum(), leaves)
    torch.testing.assert_close(found, torch.autograd.grad(layers(x).square().sum(), leaves))


@pytest.mark.parametrize("act", [torch.nn.GELU, torch.nn.ReLU])
def test_an_exported_module_saves_no_more_than_eager_and_can_be_checkpointed(act, device):
    model, x = mlp(act(), device=device), torch.randn(32, 16, device=device, requires_grad=True)
    fused, count = fused_model("export", model, x)
    assert count() == 1
    assert saved_bytes(fused, x, model.parameters()) <= saved_bytes(model, x, model.parameters())
    found = torch.autograd.grad(checkpoint(fused, x, use_reentrant=False).sum(), x)
    torch.testing.assert_close(found, torch.autograd.grad(model(x).sum(), x))


@pytest.mark.parametrize("retain", [False, True])
def test_an_exported_backward_frees_the_slope_before_its_products(retain, device, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # its frames hold tensors until they are collected
    x, weight = randn((32, 16), (24, 16), device=device)
    fused = fusepass.fuse(export(lambda x, weight: F.gelu(F.linear(x, weight)), x, weight)).module()
    y, freed = fused(x, weight), []
    slope = StorageWeakRef(y.grad_fn.saved_tensors[-1].untyped_storage())

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            freed.extend([slope.expired()] * (op is torch.ops.aten.mm.default))
            return op(*args, **kwargs or {})

    with Products():
        y.backward(torch.ones_like(y), retain_graph=retain)
    assert freed == [not retain] * 2


@each_route
def test_autocast_with_a_gradient_scaler(route, device):
    eager, x = mlp(device=device), torch.randn(32, 16, device=device)
    model = copy.deepcopy(eager)
    fused, count = fused_model(route, model, x)
    scales = []
    for module, run in ((eager, eager), (model, fused)):
        # The first steps overflow, and the scaler must see that in the fused gradients too.
        scaler, optimizer = (
            torch.amp.GradScaler(device, 2.0**22),
            torch.optim.SGD(module.parameters(), lr=0.1),
        )
        for _ in range(10):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = F.mse_loss(run(x), x)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        scales.append(scaler.get_scale())
    assert count() == 1
    assert 2**12 < scales[0] == scales[1] < 2**22
    torch.testing.assert_close(list(model.parameters()), list(eager.parameters()), atol=1e-4, rtol=1e-3)


SCALED = {
    "slopes saved": lambda x, w, v, q: (F.silu(x @ w) * q).half(),
    "products saved": lambda x, w, v, q: (F.silu(x @ w) * (x @ v) * q).half(),
    "fp32 product": lambda x, w, v, q: (x.float() @ w.float() + q).relu().half(),
}


@pytest.mark.parametrize("shape", [(8,), (32, 1), (32, 8), (1,)], ids=["row", "column", "tile", "scalar"])
@pytest.mark.parametrize("name", SCALED)
def test_an_fp32_input_gets_a_gradient_past_the_range_of_fp16(name, shape, device):
    x, w, v = (
        x.abs() for x in randn((32, 16), (16, 8), (16, 8), device=device, dtype=torch.float16, grad=False)
    )
    args = x, w, v, torch.full(shape, 0.01, device=device, requires_grad=True)
    fused = fusepass.fuse(export(SCALED[name], *args)).module()
    assert len(epilogues(fused)) == 1
    upstream = x.new_full((32, 8), 30_000)
    found, eager = (torch.autograd.grad(run(*args), args[-1], upstream) for run in (fused, SCALED[name]))
    torch.testing.assert_close(found, eager, atol=0, rtol=4 * torch.finfo(torch.float16).eps)


@pytest.mark.parametrize("with_loss", [False, True])
def test_a_scalars_gradient_may_cancel_between_columns_that_overflow(with_loss, device):
    def model(x, w, p):
        logits = (x @ w * p).relu()
        return logits, *[logits.logsumexp(-1)] * with_loss

    x, w = (torch.ones(shape, device=device, dtype=torch.float16) for shape in ((256, 4), (4, 2)))
    p = torch.ones((), device=device, requires_grad=True)
    fused = fusepass.fuse(export(model, x, w, p)).module()
    assert ["rowmax" in text for text in epilogues(fused)] == [with_loss]
    upstream = x.new_tensor([100, -99]).expand(256, 2)
    assert torch.autograd.grad(fused(x, w, p)[0], p, upstream)[0] == 256 * 4


@pytest.mark.parametrize("act", [F.silu, F.hardswish])
def test_a_returned_product_that_eager_does_not_keep_may_be_overwritten(act, device):
    def model(x, w, v):
        up = (x @ v).float()
        return act(x @ w) * (up + 1), up

    def gradients(run):
        y, up = run(*args)
        return torch.autograd.grad((y + up.mul_(2)).sum(), args)

    args = randn((8, 8), (8, 8), (8, 8), device=device)
    fused = fusepass.fuse(export(model, *args)).module()
    assert_node_counts(fused, {"fusepass.gated_epilogue": 1})
    torch.testing.assert_close(gradients(fused), gradients(model))


@each_route
@pytest.mark.parametrize("frozen", ["0.weight", "0.bias", "2.weight"])
def test_frozen_weights(frozen, route, device):
    model = mlp(device=device)
    model.get_parameter(frozen).requires_grad_(False)
    result = check(route, model, (torch.randn(8, 16, device=device),), {FUSED: 1}, {FUSED: 1})
    assert len(result.errors) == 4


@each_route
def test_tied_weights(route, device):
    layer = torch.nn.Linear(16, 16, device=device)
    model = torch.nn.Sequential(layer, torch.nn.GELU(), layer, torch.nn.ReLU())
    result = check(route, model, (torch.randn(8, 16, device=device),), {FUSED: 2})
    assert len(result.errors) == 3


@each_route
def test_gradient_accumulation_and_retain_graph(route, device):
    eager, batches = mlp(device=device), torch.randn(3, 8, 16, device=device)
    model = copy.deepcopy(eager)
    fused, count = fused_model(route, model, batches[0])
    for run in (eager, fused):
        for x in batches:
            loss = run(x).square().mean()
            loss.backward(retain_graph=True)
            loss.backward()
    assert count() == 1
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in eager.parameters()])


def test_verify_under_autocast(device):
    with torch.autocast(device, torch.bfloat16):
        result = verify(mlp(device=device), (torch.randn(8, 16, device=device),), backward=True)
    assert_node_counts(
        result.forward + result.backward, {"matmul+bias+gelu": 1, "matmul+gelu_grad+bias_grad": 1}
    )


@each_route
def test_a_small_transformer_follows_eagers_loss_curve(route, device, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # a CPU takes its 200 steps in C++
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu", batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    eager = torch.nn.Sequential(torch.nn.Embedding(20, 32), encoder, torch.nn.Linear(32, 20)).to(device)
    model, batches = copy.deepcopy(eager), torch.randint(20, (200, 4, 8), device=device)
    fused, count = fused_model(route, model, batches[0])

    def train(module, run):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.05)
        for tokens in batches:
            loss = F.cross_entropy(run(tokens).flatten(0, 1), (tokens.flatten() * 7 + 3) % 20)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    expected, found = list(train(eager, eager)), list(train(model, fused))
    assert count() >= 2
    assert expected[-1] < expected[0] / 10
    assert found == pytest.approx(expected, rel=1e-3)
