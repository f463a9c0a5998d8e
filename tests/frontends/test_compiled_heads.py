"""Heads under torch.compile, where they fuse in Dynamo's graph, before it is split."""

import functools
import json
import logging

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fusepass
from fusepass._compat import _dynamo
from fusepass.testing import Recorder, assert_node_counts, verify
from fusepass.triton_kernels.common import gpus
from tests.heads import CLASSES, LOSSES, assert_same_step, head_inputs, plain_loss, saved_tensors
from tests.helpers import ALWAYS, FUSED, check, epilogues
from tests.triton_kernels.cases import H100

BOTH_WAYS = ["matmul+bias+cross_entropy", "matmul+cross_entropy_grad"]


def labels(report):
    return [row["fused"] for row in report]


def test_backend_saves_no_logits(device):
    args = head_inputs(device, classes=600, rows=(4, 16))
    compiled = torch.compile(LOSSES["upcast"], backend="fusepass", options=ALWAYS)
    with saved_tensors() as saved:
        compiled(*args)
    assert max(x.numel() for x in saved) == args[1].numel() < 4 * 16 * 600
    assert_same_step(compiled, LOSSES["upcast"], args)
    assert labels(fusepass.backend_report()) == BOTH_WAYS
    assert "F.linear" in fusepass.backend_report()[0]["code"]


def test_backend_raises_for_a_label_out_of_range(in_cpp):
    *floats, y = head_inputs("cpu")
    with pytest.raises(IndexError, match=f"Target {CLASSES} is out of bounds"):
        torch.compile(plain_loss, backend="fusepass", options=ALWAYS)(*floats, y.fill_(CLASSES))


@pytest.mark.parametrize("name", ["upcast", "shifted logits", "gathered", "classes in the middle"])
def test_dynamic_sizes_compile_once(name, device):
    recorder = Recorder()
    compiled = torch.compile(LOSSES[name], backend=recorder)
    for rows in [(3, 5), (4, 9), (7, 6)]:
        args = head_inputs(device, rows=rows)
        for x in (args[0], args[3]):
            torch._dynamo.maybe_mark_dynamic(x, (0, 1))
        assert_same_step(compiled, LOSSES[name], args)
    assert_node_counts(recorder, {FUSED: 1, "matmul+cross_entropy_grad": 1})
    assert "store" not in epilogues(recorder.forward[0])[0]


@pytest.mark.parametrize("name", ["upcast", "shifted logits"])
def test_everything_dynamic_through_inductor(name, device):
    compiled = torch.compile(LOSSES[name], backend="fusepass", options=ALWAYS, dynamic=True)
    for rows, classes in [((3, 5), 37), ((4, 9), 50)]:
        assert_same_step(compiled, LOSSES[name], head_inputs(device, classes=classes, rows=rows))
    assert labels(fusepass.backend_report()) == BOTH_WAYS


@pytest.mark.parametrize("region", ["around the call", "around the product", "around both", "switched off"])
def test_autocast(region, device):
    def autocast(*regions):
        return torch.autocast(device, torch.bfloat16, enabled=region in regions)

    def model(x, w, b, y, weight):
        with autocast("around the call", "around the product", "around both"):
            logits = F.linear(x, w, b)
        with autocast("around the call", "around both"):
            logits = logits.float() if region == "around the product" else logits
            return F.cross_entropy(logits.flatten(0, 1), y.flatten(), weight)

    args = *head_inputs(device), torch.rand(CLASSES, device=device)
    recorder = Recorder()
    around = autocast("around the call", "switched off")
    tolerance = {} if region == "switched off" else {"atol": 2e-2, "rtol": 2e-2}
    assert_same_step(around(torch.compile(model, backend=recorder)), around(model), args, **tolerance)
    assert labels(recorder.report) == BOTH_WAYS
    assert recorder.report[0]["dtype"] == ("float32" if region == "switched off" else "bfloat16")


def test_inside_a_checkpoint(device):
    def model(*args):
        return checkpoint(plain_loss, *args, use_reentrant=False)

    check("compile", model, head_inputs(device), {BOTH_WAYS[0]: 1}, {BOTH_WAYS[1]: 1})


def test_two_heads_after_a_fused_layer(device):
    def model(x, w, b, y):
        hidden = F.gelu(x @ w[:16])
        return plain_loss(hidden, w, b, y) + plain_loss(hidden, w[:9], b[:9], y % 9)

    check("compile", model, head_inputs(device), {BOTH_WAYS[0]: 2, "matmul+gelu": 1}, {BOTH_WAYS[1]: 2})


def test_labels_written_in_between_and_metrics_afterwards(device):
    def model(x, w, b, y):
        logits = F.linear(x, w, b).flatten(0, 1)
        y = y.flatten().clone()
        y[y < 9] = -100
        loss = F.cross_entropy(logits, y)
        with torch.no_grad():
            return loss, logits.max(-1).values, logits.sum(-1)

    check("compile", model, head_inputs(device), {BOTH_WAYS[0]: 1}, {BOTH_WAYS[1]: 1})


def test_inference_with_the_pass_alone(device):
    """`inductor_pass` sees only Inductor's decomposition of the loss."""
    args = [x.detach() for x in head_inputs(device)]
    options = {"post_grad_custom_pre_pass": fusepass.inductor_pass(always=True)}
    model = LOSSES["shifted logits"]
    torch.testing.assert_close(torch.compile(model, options=options)(*args), model(*args))
    assert labels(fusepass.backend_report()) == BOTH_WAYS[:1]


def test_two_products_before_their_losses_with_a_norm_between(device):
    def model(x, w, b, y):
        first, second = F.linear(x, w, b), F.linear(F.layer_norm(x, (16,)), F.normalize(w))
        return F.cross_entropy(first.mT, y) + F.cross_entropy(second.mT, y)

    check("compile", model, head_inputs(device), {FUSED: 2}, {BOTH_WAYS[1]: 2})


def test_a_temperature_that_changes(device):
    def model(x, w, b, y, temperature):
        return F.cross_entropy((F.linear(x, w, b) / temperature).mT, y)

    args, recorder = head_inputs(device), Recorder()
    compiled = torch.compile(model, backend=recorder, dynamic=True)
    for temperature in (0.5, 0.7, 0.9):
        bound = (functools.partial(each, temperature=temperature) for each in (compiled, model))
        assert_same_step(*bound, args)
    assert_node_counts(recorder, {"matmul+bias+div+cross_entropy": 1, BOTH_WAYS[1]: 1})


def test_sizes_of_the_logits_that_are_read_afterwards(device):
    def model(x, w, b, y):
        logits = F.linear(x, w, b)
        sizes = logits.shape
        return F.cross_entropy(logits.view(-1, sizes[-1]), y.view(-1), reduction="none").view(
            sizes[:-1]
        ), sizes

    args, recorder = head_inputs(device), Recorder()
    torch.testing.assert_close(torch.compile(model, backend=recorder, dynamic=True)(*args), model(*args))
    assert labels(recorder.report) == BOTH_WAYS


def test_inside_a_nested_region(device):
    region = torch.compiler.nested_compile_region(plain_loss)

    def model(x, w, b, y):
        return region(x, w, b, y) + region(x * 2, w, b, y)

    assert_same_step(torch.compile(model, backend="fusepass", options=ALWAYS), model, head_inputs(device))


@pytest.mark.skipif(torch.__version__ < "2.14", reason="Inductor itself fails on this in torch 2.11")
def test_inference_mode_inside(device):
    model, args = torch.inference_mode()(plain_loss), head_inputs(device)
    torch.testing.assert_close(torch.compile(model, backend=Recorder())(*args), model(*args))


def test_forward_mode_inside(device):
    def model(x, w, b, y):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(plain_loss(forward_ad.make_dual(x, x * 2), w, b, y)).tangent

    args = [x.detach() for x in head_inputs(device)]
    torch.testing.assert_close(torch.compile(model, backend=Recorder())(*args), model(*args))


def test_a_hook_on_the_logits_sees_the_losss_gradient(device):
    def model(x, w, b, y):
        logits = F.linear(x, w, b)
        loss = F.cross_entropy(logits.mT, y)
        logits.register_hook(lambda grad: grad * 2)
        return loss + logits.mean()

    assert_same_step(torch.compile(model, backend=Recorder()), model, head_inputs(device))


def test_calls_that_only_autocast_makes_valid(device):
    def model(x, w, b, y):
        logits = F.linear(x, w, b).flatten(0, 1)
        return F.cross_entropy(F.prelu(logits, b[:1]), y.flatten())

    autocast = torch.autocast(device, torch.bfloat16)
    compiled = torch.compile(model, backend=Recorder())
    assert_same_step(autocast(compiled), autocast(model), head_inputs(device), atol=2e-2, rtol=2e-2)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


def weight_overwritten(x, w, y):
    w = w * 1
    logits = F.linear(x.detach(), w)
    w.zero_()
    return F.cross_entropy(logits, y)


def written_without_gradients(x, w, y):
    logits = F.linear(x, w)
    with torch.no_grad():
        logits /= 2
    return F.cross_entropy(logits, y)


def renormalised(x, w, y):
    w = w * 1
    logits = F.linear(x.detach(), w)
    rows = F.embedding(y, w, max_norm=0.5)
    return F.cross_entropy(logits, y) + rows.sum()


def reshaped_afterwards(x, w, y):
    y = y.clone()
    return F.cross_entropy(F.linear(x, w), y, reduction="none").detach() * y.unsqueeze_(1) + x.sum()


def mask_overwritten_afterwards(x, w, y):
    mask = w[:, 0].detach().repeat(6, 1)
    return F.cross_entropy(F.linear(x, w) + mask, y), mask.zero_()


LEFT_WHOLE = {
    "renormalised": (renormalised, "embedding may change a tensor"),
    "reshaped afterwards": (reshaped_afterwards, "unsqueeze_ may later change"),
    "mask overwritten afterwards": (mask_overwritten_afterwards, "zero_ may later change"),
    "own backward": (lambda x, w, y: F.cross_entropy(Reversed.apply(F.linear(x, w)), y), None),
    "dropout": (lambda x, w, y: F.cross_entropy(F.dropout(F.linear(x, w)), y), "aten.dropout is random"),
    "weight overwritten": (weight_overwritten, "zero_ may change a tensor or a mode"),
    "written without gradients": (written_without_gradients, "may have a side effect"),
}


@pytest.mark.parametrize("name", LEFT_WHOLE)
def test_what_cannot_be_brought_together(name, device):
    model, reason = LEFT_WHOLE[name]
    x, w, _, y = head_inputs(device, rows=(6,))
    result = verify(model, (x, w, y), backward=True)
    assert_node_counts(result.backward, {BOTH_WAYS[1]: 0})
    assert result.report[0]["fused"] is None
    assert (reason or "") in result.report[0]["reason"]


@pytest.mark.parametrize(
    ("name", "size", "outcome"),
    [
        ("upcast", (8192, 768, 50_257), "gemm_epilogue.loss"),
        ("upcast", (8192, 2048, 128_256), "gemm_epilogue.loss"),
        ("soft-capped", (8192, 2048, 128_256), "gemm_epilogue.loss"),
        ("upcast", (8192, 4096, 128_256), "gemm_epilogue.loss"),
        ("upcast", (16_384, 8192, 32_000), "gemm_epilogue.loss"),
        ("upcast", (1024, 768, 50_257), "gemm_epilogue.loss"),
        ("with z-loss", (8192, 768, 50_257), "gemm_epilogue.three"),
        ("upcast", (1024, 2048, 128_256), "gemm_epilogue.loss"),
        ("with z-loss", (8192, 2048, 128_256), "it has 2,004 MiB of logits"),
        ("logits returned", (8192, 768, 50_304), "gemm_epilogue.loss"),
        ("upcast", (256, 768, 1000), "stay in the cache"),
    ],
    ids=str,
)
def test_what_the_backend_trains_on_an_h100(name, size, outcome, monkeypatch):
    monkeypatch.setattr(gpus, "gpu_of", lambda device: H100)
    monkeypatch.setenv("FUSEPASS_SELF_CHECK", "0")
    rows, depth, classes = size
    shapes = (2, rows // 2, depth), (classes, depth), (classes,)
    floats = [torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    graphs = []

    def backend(module, inputs):
        fusepass.frontends.compile.fusion.Fusion(fusepass.DEFAULT_PATTERNS, always=False).run_early(module)
        graphs.append(module)
        return lambda *_: (None, None)

    torch.compile(LOSSES[name], backend=backend)(*floats, torch.empty(2, rows // 2, dtype=torch.int64))
    reasons = [text for node in graphs[0].graph.nodes for text in node.meta.get("custom", {}).values()]
    (found,) = [*reasons, *(str(n.target) for n in graphs[0].graph.nodes if "fusepass" in str(n.target))]
    assert outcome in found


def test_the_reason_reaches_the_report(in_aten):
    args = head_inputs("cpu")
    assert_same_step(torch.compile(plain_loss, backend="fusepass"), plain_loss, args)
    assert "no kernels for this CPU" in fusepass.backend_report()[0]["reason"]


@torch._dynamo.config.patch(ignore_logging_functions=set())
def test_a_skipped_log_call_breaks_no_graph_and_leaves_dynamos_settings_writable():
    logger = logging.getLogger("a library")
    _dynamo.skip_when_compiling(logger.warning)

    def model(x):
        logger.warning("in between")
        return x + 1

    assert torch.compile(model, backend="eager", fullgraph=True)(torch.ones(())) == 2
    assert json.loads(torch._dynamo.utils._get_dynamo_config_for_logging())


def test_explain_shows_both_directions(device):
    report = fusepass.explain(plain_loss, *head_inputs(device), backward=True)
    assert labels(report) == BOTH_WAYS
    assert report[0]["shapes"] == report[1]["shapes"] == [[3, 5, 16], [16, CLASSES]]
