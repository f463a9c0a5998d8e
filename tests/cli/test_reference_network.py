import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import fusepass
from fusepass.benchmark.reference_network import ReferenceNetwork, reference_inputs
from fusepass.testing import assert_node_counts, verify
from tests.helpers import ALWAYS, FUSED, check

TOLERANCES = {torch.float32: {"atol": 1e-4, "rtol": 1e-3}, torch.float16: {"atol": 1e-3, "rtol": 1e-2}}

each_act = pytest.mark.parametrize("act", ["relu", "gelu"])
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
each_loss = pytest.mark.parametrize("loss", [False, True], ids=["loss outside", "loss inside"])


def network(act, dtype, device, loss=False):
    """Whole on a GPU, and shrunk for the interpreter."""
    sizes = (64, 128, 768) if device == "cuda" else (2, 8, 16)
    model = ReferenceNetwork(getattr(F, act), sizes[2], loss).to(device, dtype)
    return model, reference_inputs(*sizes, dtype=dtype, device=device)


def loss_and_gradients(model, run, inputs):
    loss = run(*inputs).mean()
    return loss, torch.autograd.grad(loss, list(model.parameters()))


def backward_counts(act):
    return {
        f"matmul+{act}_grad+bias_grad": 2,
        "matmul+product+bias_grad": 1,
        f"{act}_grad": 1,
        "aten.sum": 0,
    }


@each_act
@each_dtype
@each_loss
def test_three_fused_nodes_each_way(act, dtype, loss, device):
    model, inputs = network(act, dtype, device, loss)
    result = check("compile", model, inputs, {FUSED: 3, act: 0}, {FUSED: 3} | backward_counts(act))
    assert len(result.errors) == 7
    down = next(row for row in result.report if row["module"] == "down" and row["graph"] == "forward")
    assert down["reason"].startswith(
        "no activation or arithmetic follows; it goes to a fused node, another product"
    )


@each_act
@each_dtype
@pytest.mark.parametrize("route", ["export", "decomposed"])
def test_exported_program_fuses_and_trains(route, act, dtype, device):
    model, inputs = network(act, dtype, device)
    check(route, model, inputs, {f"matmul+bias+{act}": 2, f"matmul+bias+{act}+residual": 1, FUSED: 3, act: 0})


@each_act
@each_dtype
@each_loss
def test_make_fx_training_step(act, dtype, loss, device):
    model, inputs = network(act, dtype, device, loss)
    parameters = dict(model.named_parameters())

    def step(parameters, upstream, *inputs):
        out = torch.func.functional_call(model, parameters, inputs)
        return out, torch.autograd.grad(out, list(parameters.values()), upstream)

    args = (parameters, torch.randn_like(model(*inputs)), *inputs)
    result = verify(make_fx(step)(*args), args)
    assert_node_counts(result.forward, {FUSED: 6, act: 0} | backward_counts(act))


@each_act
@each_dtype
@pytest.mark.parametrize("route", ["fuse", "backend"])
def test_loss_and_gradients_within_fixed_tolerances(route, act, dtype, device):
    model, inputs = network(act, dtype, device)
    expected = loss_and_gradients(model, model, inputs)
    if route == "fuse":
        fused = fusepass.fuse(torch.export.export(model, inputs)).module()
        found = loss_and_gradients(fused, fused, inputs)
    else:
        found = loss_and_gradients(model, torch.compile(model, backend="fusepass", options=ALWAYS), inputs)
        assert sum(row["fused"] is not None for row in fusepass.backend_report()) == 7
    torch.testing.assert_close(found, expected, **TOLERANCES[dtype])
