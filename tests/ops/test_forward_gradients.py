"""A trained loss with many rows takes its gradients in the forward, and so needs only three products."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fusepass
from fusepass.epilogue.text import EpilogueError
from fusepass.frontends.compile.heads import choice
from fusepass.ops.loss.forward_gradients import WITH_GRADS
from fusepass.runtime import chunks
from fusepass.runtime.loss import row_chunks
from fusepass.testing import Recorder, assert_node_counts, verify
from tests.heads import CLASSES, LOSSES, assert_same_step, head_inputs, plain_loss, saved_tensors
from tests.helpers import ALWAYS, FUSED, check, export
from tests.triton_kernels.test_heads import TEXTS

ROWS = (4, 10)
IN_FORWARD = {"fusepass.gemm_epilogue.with_grads": 1, FUSED: 1, "log_softmax": 0}
NO_PRODUCT = {"aten.mm": 0, "fusepass.gemm_epilogue_backward": 0}


@pytest.fixture(autouse=True)
def three_small_chunks(monkeypatch):
    monkeypatch.setattr(choice, "FEWEST_ROWS", 32)
    monkeypatch.setattr(row_chunks, "TILE_ROWS", 16)


def inputs(device, dtype=torch.float32, **sizes):
    return head_inputs(device, dtype, **{"rows": ROWS, **sizes})


def with_options(**options):
    return lambda x, w, b, y, weight=None: F.cross_entropy(
        F.linear(x, w, b).float().flatten(0, 1), y.flatten(), weight, **options
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "name",
    [
        "plain",
        "upcast",
        "shifted logits",
        "soft-capped",
        "capped after the shift",
        "in place",
        "nll_loss",
        "last token",
        "sequence first",
        "logits returned",
    ],
)
def test_spellings(name, dtype, device):
    check("compile", LOSSES[name], inputs(device, dtype), IN_FORWARD, NO_PRODUCT)


@pytest.mark.parametrize(
    ("reduction", "smoothing", "weighted"),
    list(itertools.product(["mean", "sum"], [0.0, 0.2], [False, True])),
)
def test_options(reduction, smoothing, weighted, device):
    x, w, b, y = inputs(device)
    y[:, ::3] = 5
    model = with_options(reduction=reduction, label_smoothing=smoothing, ignore_index=5)
    check(
        "compile",
        model,
        (x, w, b, y, *[torch.rand(CLASSES, device=device)] * weighted),
        IN_FORWARD,
        NO_PRODUCT,
    )


def test_every_label_ignored(device):
    x, w, b, y = inputs(device)
    recorder = Recorder()
    assert_same_step(
        torch.compile(plain_loss, backend=recorder), plain_loss, (x, w, b, y * 0 - 100), equal_nan=True
    )
    assert_node_counts(recorder, IN_FORWARD)


def masked_classes(x, w, b, y):
    logits = F.linear(x, w, b).masked_fill(torch.arange(CLASSES, device=x.device) > 30, -torch.inf)
    return F.cross_entropy(logits.flatten(0, 1), y.flatten())


def scaled_rows(x, w, b, y, scale, temperature):
    return F.cross_entropy((F.linear(x, w, b) * scale / temperature).flatten(0, 1), y.flatten())


UPSTREAM = {
    "summed": (with_options(reduction="sum"), []),
    "weighted and smoothed": (with_options(label_smoothing=0.1), [(CLASSES,)]),
    "a class of no weight": (with_options(reduction="sum"), [(CLASSES,)]),
    "shifted": (LOSSES["shifted logits"], []),
    "capped after the shift": (LOSSES["capped after the shift"], []),
    "masked classes": (masked_classes, []),
    "scaled rows": (scaled_rows, [(*ROWS, 1), ()]),
}


@pytest.mark.parametrize("in_forward", [True, False], ids=["in_forward", "repeated"])
@pytest.mark.parametrize("name", UPSTREAM)
def test_an_upstream_gradient_of_zero_inf_or_nan(name, in_forward, device, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # no kernel takes part in the scaling
    (model, shapes), (*floats, y) = UPSTREAM[name], inputs(device)
    extra = [
        torch.rand(shape, device=device).add(0.5).requires_grad_(name == "scaled rows") for shape in shapes
    ]
    y, leaves = y % 30, [x for x in (*floats, *extra) if x.requires_grad]
    hidden = floats[0].detach()  # infinities of one sign add up to no NaN
    hidden[..., 0].abs_(), hidden[..., 1].abs_().neg_(), hidden[..., 2].mul_(name == "masked classes")
    if name == "a class of no weight":
        extra[0][y[0, 0]] = 0
    recorder = Recorder()
    fused = (
        torch.compile(model, backend=recorder)
        if in_forward
        else fusepass.fuse(export(model, *floats, y, *extra)).module()
    )
    for ignored in (y >= 0, y % 3 == 1):
        losses = [run(*floats, y.masked_fill(ignored, -100), *extra) for run in (fused, model)]
        for upstream in torch.tensor([0, torch.inf, -torch.inf, torch.nan], device=device):
            got, wanted = (torch.autograd.grad(loss, leaves, upstream, retain_graph=True) for loss in losses)
            torch.testing.assert_close(got, wanted, atol=0, rtol=0, equal_nan=True)
    assert_node_counts(*((recorder, IN_FORWARD) if in_forward else (fused, {FUSED: 1})))


def test_a_summed_loss_over_a_count_of_zero_through_inductor(device):
    def model(x, w, b, y):
        count = (y >= 0).sum()
        return torch.where(count > 0, with_options(reduction="sum")(x, w, b, y) / count, 0.0)

    *floats, y = inputs(device)
    compiled = torch.compile(model, backend="fusepass", options=ALWAYS)
    assert_same_step(compiled, model, (*floats, torch.full_like(y, -100)), atol=0, rtol=0)
    assert fusepass.backend_report()[0]["fused"].endswith("cross_entropy+cross_entropy_grad")


@pytest.mark.parametrize("name", ["plain", "shifted logits"])
def test_nan_in_a_row_whose_label_is_ignored_spreads_as_in_eager(name, device):
    x, w, b, y = inputs(device)
    x.detach()[0, 0], x.detach()[1, -1], y[0], y[1, -1] = torch.nan, torch.nan, -100, -100
    recorder = Recorder()
    assert_same_step(
        torch.compile(LOSSES[name], backend=recorder), LOSSES[name], (x, w, b, y), equal_nan=True
    )
    assert_node_counts(recorder, IN_FORWARD)


@pytest.mark.parametrize("trained", ["x", "w", "b", "xb", "wb"])
def test_only_the_wanted_gradients_are_taken(trained, device):
    *floats, y = inputs(device)
    floats = [x.requires_grad_(name in trained) for name, x in zip("xwb", floats, strict=True)]
    result = check("compile", plain_loss, (*floats, y), IN_FORWARD, NO_PRODUCT)
    (node,) = result.forward[0].graph.find_nodes(op="call_function", target=WITH_GRADS)
    assert node.args[4] == [*(name in trained for name in "xwb"), False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("trained", "smoothing", "masked"),
    [
        ("xwb", 0.2, slice(0)),
        ("x", 0.0, slice(0)),
        ("w", 0.0, slice(0)),
        ("b", 0.0, slice(0)),
        ("xwb", 0.0, slice(256)),
        ("xwb", 0.0, slice(256, None)),
    ],
    ids=str,
)
def test_classes_past_the_last_aligned_one(trained, smoothing, masked, dtype, device):
    *floats, y = inputs(device, dtype, classes=256 + 37)
    floats[2].detach()[masked] = -torch.inf
    allowed = floats[2].isfinite().nonzero()[:, 0]
    floats = [x.requires_grad_(name in trained) for name, x in zip("xwb", floats, strict=True)]
    labels = allowed[y % len(allowed)].index_fill(1, y.new_zeros(1), -100)
    check("compile", with_options(label_smoothing=smoothing), (*floats, labels), IN_FORWARD, NO_PRODUCT)


@pytest.mark.parametrize("aligned", [64, 256], ids=["with each chunk", "once"])
def test_a_last_class_that_cancels_the_others_is_added_before_rounding(aligned, device):
    x, w, b, y = inputs(device, torch.bfloat16, classes=aligned + 1)
    with torch.no_grad():  # all classes lean one way, which moves no logit
        x[..., 0], w[:, 0] = 0, 64
    check("compile", LOSSES["upcast"], (x, w, b, torch.full_like(y, aligned)), IN_FORWARD, NO_PRODUCT)


def test_gradients_of_a_temperature_and_of_a_scale_for_each_row(device, monkeypatch):
    monkeypatch.setattr(chunks, "SMALLEST", 16 * 256)  # the last rows then have fewer chunks of columns

    def model(x, w, b, y, temperature, scale):
        return F.cross_entropy((F.linear(x, w, b) * scale / temperature).flatten(0, 1), y.flatten())

    extra = (torch.rand(shape, device=device).add(0.5).requires_grad_() for shape in [(), (*ROWS, 1)])
    check("compile", model, (*inputs(device, classes=600), *extra), IN_FORWARD, NO_PRODUCT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shift", [40.0, -40.0, 10_000.0, -10_000.0])
def test_large_logits_and_masked_classes(shift, dtype, device):
    x, w, b, y = inputs(device, dtype)
    b = (b.detach() + shift).index_fill(0, torch.tensor([0, 9], device=device), -torch.inf).requires_grad_()
    check("compile", LOSSES["upcast"], (x, w, b, y.clamp(min=10)), IN_FORWARD, NO_PRODUCT)


def test_a_bias_that_cancels_the_product_is_added_before_rounding(device):
    x, w, b, y = inputs(device, torch.bfloat16)
    with torch.no_grad():
        x[..., 0], w[:, 0], b[:] = 16, 16, -256
    check("compile", LOSSES["upcast"], (x, w, b, y), IN_FORWARD, NO_PRODUCT)


@pytest.mark.parametrize("name", ["shifted logits", "capped after the shift"])
def test_rows_that_the_loss_does_not_read_may_hold_anything(name, device):
    model, (x, w, b, y) = LOSSES[name], inputs(device)
    x.detach()[:, -1] = torch.nan
    recorder = Recorder()
    assert_same_step(torch.compile(model, backend=recorder), model, (x, w.detach(), b, y))
    assert_node_counts(recorder, IN_FORWARD)


def test_tied_weights_in_a_scaled_step_through_inductor(device):
    def model(w, y):
        hidden = F.embedding(y, w).tanh()
        return LOSSES["upcast"](hidden, w, None, y) / 3 + hidden.square().mean()

    _, w, _, y = inputs(device)
    assert_same_step(torch.compile(model, backend="fusepass", options=ALWAYS), model, (w, y))
    (row,) = fusepass.backend_report()
    assert row["fused"] == "matmul+cross_entropy+cross_entropy_grad"
    assert row["shapes"] == [[*ROWS, 16], [16, CLASSES]]
    assert "F.linear" in row["code"]


@pytest.mark.parametrize("name", ["upcast", "shifted logits"])
def test_dynamic_sizes_compile_once(name, device):
    compiled = torch.compile(LOSSES[name], backend="fusepass", options=ALWAYS, dynamic=True)
    for rows, classes in [(ROWS, 37), ((3, 5), 50), ((7, 9), 21)]:
        assert_same_step(compiled, LOSSES[name], inputs(device, classes=classes, rows=rows))
    assert [row["fused"] for row in fusepass.backend_report()] == [
        "matmul+bias+cross_entropy+cross_entropy_grad"
    ]


def test_autocast(device):
    result = verify(torch.autocast(device, torch.bfloat16)(plain_loss), inputs(device), backward=True)
    assert_node_counts(result.forward, IN_FORWARD)


def test_backward_twice_and_after_the_inputs_have_changed(device):
    *floats, y = inputs(device)
    wanted = torch.autograd.grad(plain_loss(*floats, y), floats)
    recorder = Recorder()
    loss = torch.compile(plain_loss, backend=recorder)(*floats, y)
    y.zero_()
    for scale in (2, -3):
        got = torch.autograd.grad(loss * scale, floats, retain_graph=True)
        torch.testing.assert_close(got, [each * scale for each in wanted])
    assert_node_counts(recorder, IN_FORWARD)


def test_only_the_gradients_are_saved_and_the_products_are_three(in_aten, monkeypatch):
    monkeypatch.setattr(chunks, "SMALLEST", 1)
    *floats, y = inputs("cpu", classes=600, rows=(4, 64))
    compiled = torch.compile(plain_loss, backend="fusepass", options=ALWAYS)
    assert_same_step(compiled, plain_loss, (*floats, y))
    with saved_tensors() as saved, torch.profiler.profile(with_flops=True, record_shapes=True) as profile:
        compiled(*floats, y).backward()
    assert sorted(x.numel() for x in saved if x.dtype != torch.bool and x.dim()) == sorted(
        x.numel() for x in floats
    )
    assert sum(x.numel() for x in saved if x.dtype == torch.bool) <= 256 + 16 + 600 + 2  # flags
    products = [each for each in profile.events() if each.name in ("aten::mm", "aten::addmm_")]
    shapes = [[shape for shape in each.input_shapes if shape][-2:] for each in products]
    assert sum(m * k * n for (m, k), (_, n) in shapes) == 3 * 256 * 16 * 600
    assert max(m * k for (m, k), _ in shapes) <= 256 * 600 / 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_inductor_scales_the_gradients_in_place(dtype, device):
    args = inputs(device, dtype)
    with saved_tensors() as saved:
        loss = torch.compile(plain_loss, backend="fusepass", options=ALWAYS)(*args)
    (weight_grad,) = torch.autograd.grad(loss * 2, args[1])
    assert weight_grad.is_contiguous()
    assert weight_grad.data_ptr() in [x.data_ptr() for x in saved]


def test_a_retained_graph_does_not_get_a_cached_backward_that_overwrites(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    *floats, y = inputs(device)
    first, second = (with_options(label_smoothing=each) for each in (0.1, 0.2))
    torch.autograd.grad(torch.compile(first, backend="fusepass", options=ALWAYS)(*floats, y), floats)
    torch.compiler.reset()
    loss = torch.compile(second, backend="fusepass", options=ALWAYS)(*floats, y)
    wanted = torch.autograd.grad(second(*floats, y) / 4, floats)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss / 4, floats, retain_graph=True), wanted)


@torch._functorch.config.patch(activation_memory_budget=0.3)
def test_a_memory_budget_does_not_repeat_it(device):
    def model(x, w, b, y):
        return plain_loss(F.gelu(x @ w[:16]) @ w[16:32], w, b, y)

    op = "fusepass.gemm_epilogue.with_grads"
    check("compile", model, inputs(device, classes=600), {op: 1}, {op: 0})


def test_a_loss_that_is_only_logged_takes_no_gradients(device):
    def model(x, w, b, y):
        return x.square().mean(), plain_loss(x, w, b, y).detach()

    check("compile", model, inputs(device), {"matmul+bias+cross_entropy": 1}, {FUSED: 0, **NO_PRODUCT})


@pytest.mark.gpu
def test_as_cuda_graphs():
    compiled = torch.compile(plain_loss, backend="fusepass", options={**ALWAYS, "triton.cudagraphs": True})
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_step(compiled, plain_loss, inputs("cuda"))
    assert fusepass.backend_report()[0]["fused"].endswith("cross_entropy+cross_entropy_grad")
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_a_label_out_of_range():
    *floats, y = inputs("cpu")
    with pytest.raises(IndexError, match=f"Target {CLASSES} is out of bounds"):
        torch.compile(plain_loss, backend=Recorder())(*floats, y.fill_(CLASSES))


@pytest.mark.parametrize("trained", [False, True])
def test_a_side_input_as_large_as_the_logits(trained, device):
    def model(x, w, b, y, offset):
        return F.cross_entropy((F.linear(x, w, b) + offset).flatten(0, 1), y.flatten())

    offset = torch.randn(*ROWS, CLASSES, device=device, requires_grad=trained)
    check("compile", model, (*inputs(device), offset), IN_FORWARD, NO_PRODUCT)


WAITS = {
    "fp16": (plain_loss, {"dtype": torch.float16}),
    "few rows": (plain_loss, {"rows": (3, 10)}),
    "a loss for each row": (with_options(reduction="none"), {}),
    "two losses": (LOSSES["with z-loss"], {}),
    "checkpointed": (lambda *args: checkpoint(plain_loss, *args, use_reentrant=False), {}),
}


@pytest.mark.parametrize("name", WAITS)
def test_what_waits_for_the_backward(name, device):
    model, options = WAITS[name]
    forward = {FUSED: 1, "fusepass.gemm_epilogue.with_grads": 0}
    check("compile", model, inputs(device, **options), forward, {"fusepass.gemm_epilogue_backward": 1})


def test_without_gradients_none_are_taken(device):
    result = verify(plain_loss, inputs(device))
    assert_node_counts(
        result.forward, {"matmul+bias+cross_entropy": 1, "fusepass.gemm_epilogue.with_grads": 0}
    )


def test_unfuse(device):
    args, recorder = inputs(device), Recorder()
    torch.compile(with_options(label_smoothing=0.1), backend=recorder)(*args)
    (fused,) = recorder.forward
    plain = fusepass.unfuse(fused)
    assert_node_counts(fused, IN_FORWARD)
    assert_node_counts(plain, {FUSED: 0})
    by_shape = {x.shape: x.detach() for x in args}
    args = [by_shape[node.meta["val"].shape] for node in fused.graph.find_nodes(op="placeholder")]
    torch.testing.assert_close(plain(*args), fused(*args))


def test_the_op_passes_opcheck_and_names_what_it_cannot_do(device):
    x, w, b, y = (each.detach() for each in inputs(device))
    text = TEXTS["loss"]
    args = (
        x,
        w.T,
        [b, y.view(-1, 1)],
        [None, *torch.randn(2, 40, 1, device=device)],
        [True, True, True, False],
    )
    assert set(torch.library.opcheck(WITH_GRADS, (*args, text)).values()) == {"SUCCESS"}
    with pytest.raises(EpilogueError, match="a factor or None for each"):
        WITH_GRADS(*args, f"{text}; store t0")


@pytest.mark.parametrize("classes", [64, 1100], ids=["one segment", "odd columns apart"])
def test_chunks_that_cancel_are_summed_before_they_are_rounded(classes, device):
    """The first rows push the weight's gradient up, and the last take nearly all of that back."""
    x = torch.ones(48, 8, device=device, dtype=torch.bfloat16)
    x[16:32], x[32:] = 2**-9, -1
    w = torch.zeros(classes, 8, device=device, dtype=torch.bfloat16, requires_grad=True)
    labels, recorder = torch.full((48,), classes - 1, device=device), Recorder()

    def loss(w):
        return F.cross_entropy(F.linear(x, w).float(), labels, reduction="sum")

    found = torch.autograd.grad(torch.compile(loss, backend=recorder)(w), w)
    assert_node_counts(recorder.forward, IN_FORWARD)
    wanted = torch.full_like(w, 1 / classes)
    wanted[-1] -= 1
    torch.testing.assert_close(found, (wanted * 2**-5,), atol=0, rtol=2**-7)
