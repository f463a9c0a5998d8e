"""Attention under the backend: what is taken, its numbers, and why the rest is left."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code
from torch.nn.functional import scaled_dot_product_attention as sdpa

import fusepass
from fusepass.runtime import attention
from fusepass.testing import Recorder, assert_node_counts
from tests.helpers import export, ops_run

pytestmark = pytest.mark.usefixtures("in_cpp")


def inputs(length=37, trains=False, dtype=torch.float32):
    """q, k and v as projections leave them, and a mask in which one row sees nothing."""
    drawn = (torch.randn(3, length, 4, 8).add(0.5).to(dtype).transpose(1, 2) for _ in range(3))
    mask = torch.rand(3, 1, length, length) < 0.7
    mask[0, 0, 1] = False
    return *(x.requires_grad_(trains) for x in drawn), mask


def repeated(x):
    batch, heads, length, depth = x.shape
    return x[:, :, None].expand(batch, heads, 2, length, depth).reshape(batch, 2 * heads, length, depth)


def additive(mask):
    return torch.zeros(mask.shape).masked_fill(~mask, -math.inf) + torch.arange(mask.shape[-1]) / 16


def relative_bias(q, mask):
    """As T5 makes it, from a table with a column for each head."""
    places, table = torch.arange(q.shape[2]), torch.arange(32.0).view(8, 4).sin()
    bias = F.embedding((places[:, None] - places).abs().clamp(max=7), table).permute(2, 0, 1)
    return (bias + additive(mask)).to(q.dtype)


NATIVE = {
    "relative bias": lambda q, k, v, mask: sdpa(q, k, v, relative_bias(q, mask)),
    "bool mask": lambda q, k, v, mask: sdpa(q, k, v, mask, scale=-0.3),
    "additive mask": lambda q, k, v, mask: sdpa(q, k, v, additive(mask).to(q.dtype)),
    "causal groups": lambda q, k, v, _: sdpa(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True),
    "repeated heads": lambda q, k, v, _: sdpa(q, repeated(k[:, :2]), repeated(v[:, 2:])),
    "tiled heads": lambda q, k, v, _: sdpa(q, k[:, :2].repeat(1, 2, 1, 1), v[:, :2].repeat(1, 2, 1, 1)),
    "one query": lambda q, k, v, mask: sdpa(q[:, :, -1:].contiguous(), k, v, mask[:, :, -1:]),
}
WRITTEN = {
    "masked_fill": lambda q, k, v, mask: (q @ k.mT / 3).masked_fill(~mask, -math.inf).softmax(-1) @ v,
    "soft cap": lambda q, k, v, mask: (
        (5 * torch.tanh(q @ repeated(k[:, :2]).mT / 5) + additive(mask).clamp(-1e9))
        .float()
        .softmax(-1)
        .to(v.dtype)
        @ repeated(v[:, :2])
    ),
    "einsum": lambda q, k, v, _: torch.einsum(
        "bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v
    ),
    "no heads": lambda q, k, v, mask: (
        torch.where(mask[:, 0], q[:, 0] @ k[:, 0].mT, -1e4).softmax(-1) @ v[:, 0]
    ),
    "narrow values": lambda q, k, v, mask: sdpa(q, k, v[..., :5], mask),
}


def labels():
    return [row["fused"] for row in fusepass.backend_report() if "attention" in (row["fused"] or "")]


def step(function, tensors):
    y = function(*tensors)
    trained = [x for x in tensors if x.requires_grad]
    upstream = torch.arange(y.numel()).view(y.shape).remainder(3).sub(1).to(y.dtype)
    return y, *(torch.autograd.grad(y, trained, upstream) if trained else ())


def exact(function, tensors):
    wide = [
        x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in tensors
    ]
    return [x.float() for x in step(function, wide)]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("form", NATIVE | WRITTEN)
def test_each_form_runs_in_one_kernel(form, dynamic):
    function = (NATIVE | WRITTEN)[form]
    compiled = torch.compile(function, backend="fusepass")
    for length in (37, 300) if dynamic else (37,):
        tensors = inputs(length)
        for x in tensors * dynamic:
            torch._dynamo.mark_dynamic(x, [2, 3] if x.dtype == torch.bool else 2)
        torch.testing.assert_close(step(compiled, tensors)[0], exact(function, tensors)[0], equal_nan=True)
    with ops_run() as names:
        compiled(*tensors)
    assert labels() == ["attention"] and not [x for x in names if "attention" in x or x.endswith("mm")]


@pytest.mark.parametrize("form", NATIVE)
def test_gradients_agree_with_float64(form):
    compiled, tensors = torch.compile(NATIVE[form], backend="fusepass"), inputs(trains=True)
    torch.testing.assert_close(list(step(compiled, tensors)), exact(NATIVE[form], tensors))
    assert labels() == ["attention", "attention_grad"]


def test_a_computed_bias_is_written_with_its_keys_innermost():
    def attend(q, k, v, bias):
        return sdpa(q, k, v, 2 * bias.permute(0, 3, 1, 2))

    tensors = *inputs()[:3], torch.randn(3, 37, 37, 4)
    result, (code,) = run_and_get_code(torch.compile(attend, backend="fusepass"), *tensors)
    torch.testing.assert_close(result, attend(*tensors))
    assert labels() == ["attention"] and "(3, 4, 37, 37), (5476, 1369, 37, 1)" in code


def dropping(q, k, v, mask):
    """Dropouts before and after it must keep their masks too."""
    first = sdpa(F.dropout(q, 0.2), k, v, mask, 0.3)
    return F.dropout(sdpa(first, k[:, :2], v[:, :2], dropout_p=0.1, is_causal=True, enable_gqa=True), 0.4)


def checkpointed(*tensors):
    return torch.utils.checkpoint.checkpoint(dropping, *tensors, use_reentrant=False)


@pytest.mark.parametrize("function", [dropping, checkpointed])
def test_dropout_has_inductors_mask(function):
    tensors, results = inputs(trains=True), []
    for backend in "inductor", "fusepass":
        torch.manual_seed(1)
        results.append(step(torch.compile(function, backend=backend), tensors))
    torch.testing.assert_close(*results)
    assert labels().count("attention+dropout_grad") == 2


def test_dropout_follows_autocast_and_saves_no_scores():
    def function(q, k, v, mask):
        with torch.autocast("cpu"):
            return sdpa(q, k, v, mask[:, :, None], 0.1)

    *tensors, mask = inputs(200, trains=True)
    tensors, saved, results = (*tensors, mask[:, :, 0].clone()), [], []
    for backend in "inductor", "fusepass":
        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
            saved.clear()
            results.append(step(torch.compile(function, backend=backend), tensors))
    for found, wanted in zip(*results, strict=True):
        assert found.dtype == wanted.dtype and (found - wanted).norm() < 2**-7 * wanted.norm()
    assert max(saved) == tensors[0].numel()


def test_fallback_random_keeps_eagers_numbers():
    tensors, results = inputs(trains=True), []
    for function in dropping, torch.compile(dropping, backend="fusepass", options={"fallback_random": True}):
        torch.manual_seed(1)
        results.append(step(function, tensors))
    torch.testing.assert_close(*results)
    assert not labels()


def test_probabilities_that_are_read_elsewhere_stay_written():
    def function(q, k, v, _):
        weights = (q @ k.mT).tanh().softmax(-1)
        return weights @ v + weights[..., :8]

    tensors = inputs()
    torch.testing.assert_close(torch.compile(function, backend="fusepass")(*tensors), function(*tensors))
    assert not labels()


def test_a_cache_that_is_written_in_place_is_read_afterwards():
    def function(q, k, v, cache, at):
        before = sdpa(q, cache, v)
        cache.index_copy_(2, at, k[:, :, :1])
        return before + sdpa(q, cache, v)

    q, k, v, _ = inputs()
    found, wanted, compiled = (
        torch.zeros(k.shape),
        torch.zeros(k.shape),
        torch.compile(function, backend="fusepass"),
    )
    for at in torch.arange(3)[:, None]:
        torch.testing.assert_close(compiled(q, k, v, found, at), function(q, k, v, wanted, at))
    assert torch.equal(found, wanted) and labels() == ["attention"] * 2


def test_the_report_says_why_it_is_left(monkeypatch):
    monkeypatch.setenv("FUSEPASS_DISABLE", "attention")
    tensors = inputs()
    found = torch.compile(NATIVE["bool mask"], backend="fusepass")(*tensors)
    torch.testing.assert_close(found, NATIVE["bool mask"](*tensors))
    assert [row["reason"] for row in fusepass.backend_report()] == ["FUSEPASS_DISABLE turns its kernel off"]


def test_a_wrong_kernel_is_not_used(monkeypatch, tmp_path):
    monkeypatch.delenv("FUSEPASS_STRICT")
    monkeypatch.setattr("fusepass.runtime.verdicts.store.folder", lambda: tmp_path)
    monkeypatch.setattr(
        "fusepass.cpu_kernels.arguments.mask_of", lambda bound: (attention.mask_of(bound)[0], True)
    )
    tensors = inputs()
    with pytest.warns(UserWarning, match="'attention' failed: it did not pass its self-check"):
        found = torch.compile(NATIVE["bool mask"], backend="fusepass")(*tensors)
    torch.testing.assert_close(found, NATIVE["bool mask"](*tensors))
    assert not labels()


def test_it_is_timed_where_no_one_has_measured_it(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEPASS_TIMING", "1")
    monkeypatch.setattr("fusepass.runtime.verdicts.store.folder", lambda: tmp_path)
    monkeypatch.setattr("fusepass.runtime.timing.Preemptions.are_frequent", lambda _: False)
    monkeypatch.setattr(
        "fusepass.runtime.timing.one_round", lambda calls, _: {x: 1 + (x == "attention") for x in calls}
    )
    torch.compile(NATIVE["bool mask"], backend="fusepass")(*inputs())
    (row,) = fusepass.backend_report()
    assert not row["fused"] and "PyTorch's attention 1e+03 ms" in row["reason"]


def test_node_counts_and_exported_programs_keep_pytorchs_op():
    recorder, tensors = Recorder(), inputs()
    torch.compile(NATIVE["bool mask"], backend=recorder)(*tensors)
    assert_node_counts(recorder, {"aten._scaled_dot_product_flash_attention_for_cpu": 1})
    assert_node_counts(
        fusepass.fuse(export(NATIVE["bool mask"], *tensors)), {"aten.scaled_dot_product_attention": 1}
    )


@pytest.mark.slow
def test_a_package_holds_attention_siblings_and_a_chain(tmp_path):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(5))

        def forward(self, x):
            q, k, v = (layer(x).unflatten(-1, (4, 8)).transpose(1, 2) for layer in self.layers[:3])
            return self.layers[4](F.gelu(self.layers[3](sdpa(q, k, v).transpose(1, 2).flatten(2))))

    model, sizes = Block(), dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    path = fusepass.package(
        export(model, torch.randn(2, 5, 32), dynamic_shapes=(sizes,)), tmp_path / "model.pt2"
    )
    served = torch._inductor.aoti_load_package(path)
    for x in torch.randn(1, 1, 32), torch.randn(30, 130, 32):
        torch.testing.assert_close(served(x), model(x))
    assert labels() == ["attention"] and sum(bool(row["linked"]) for row in fusepass.backend_report()) == 5
