"""Product + cross-entropy in exported programs: what fuses, its numbers, and what is refused."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

import fusepass
from fusepass.epilogue.kinds import COLUMN
from fusepass.epilogue.text import parse
from fusepass.testing import assert_node_counts, verify
from tests.heads import (
    CLASSES,
    LOSSES,
    NO_LOSS_LEFT,
    assert_same_step,
    head_inputs,
    plain_loss,
    saved_tensors,
)
from tests.helpers import FUSED, ROUTES, check, epilogues, export, randn


def labels_of(result):
    return [row["fused"] for row in result.report]


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(
    ("route", "dtype"),
    [("export", torch.float16), ("decomposed", torch.float32), ("compile", torch.bfloat16)],
)
def test_spelling(route, dtype, name, device):
    result = check(route, LOSSES[name], head_inputs(device, dtype), {FUSED: 1, **NO_LOSS_LEFT})
    assert labels_of(result)[0].endswith("+cross_entropy")
    assert ("store" in epilogues(result.forward[0])[0]) == (name == "logits returned")


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("route", ROUTES)
def test_options(route, reduction, weighted, smoothing, device):
    def model(x, w, b, y, weight):
        options = {"reduction": reduction, "label_smoothing": smoothing, "ignore_index": 7}
        return F.cross_entropy(F.linear(x, w, b), y, weight if weighted else None, **options)

    x, w, b, y = head_inputs(device, rows=(12,))
    y[::3] = 7
    args = x, w, b, y, torch.rand(CLASSES, device=device)
    check(route, model, args, {"matmul+bias+cross_entropy": 1, **NO_LOSS_LEFT})


@pytest.mark.parametrize("route", ["export", "compile"])
def test_every_kind_of_side_input_gets_its_gradient(route, device):
    def model(x, w, b, y, scale, per_row, per_batch, tile):
        logits = (F.linear(x, w, b) + per_batch) * scale * per_row + tile
        return F.cross_entropy(logits.flatten(0, 1), y.flatten())

    args = *head_inputs(device, classes=600), *randn((), (3, 5, 1), (3, 1, 600), (3, 5, 600), device=device)
    assert labels_of(check(route, model, args, {FUSED: 1, **NO_LOSS_LEFT}))[0].endswith("cross_entropy")


@pytest.mark.parametrize("trained", range(3))
def test_only_some_gradients(trained, device):
    args = [x.requires_grad_(index == trained) for index, x in enumerate(head_inputs(device))]
    check("export", plain_loss, args, {"matmul+bias+cross_entropy": 1})


@pytest.mark.parametrize(
    ("classes", "rows"),
    [(1, (3,)), (2, ()), (5, (0,)), pytest.param(50_257, (2, 2), marks=pytest.mark.slow)],
    ids=str,
)
def test_any_size(classes, rows, each_target):
    device = each_target

    def model(x, w, b, y):
        logits = F.linear(x, w, b)
        return F.cross_entropy(
            logits.flatten(0, -2) if rows else logits, y.flatten() if rows else y, reduction="sum"
        )

    check("export", model, head_inputs(device, classes=classes, rows=rows), {"matmul+bias+cross_entropy": 1})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("offset", [40, -40, 10_000, -10_000])
def test_large_logits_lose_nothing(offset, dtype, device):
    """In fp32 the logits are exact, so any error is the loss's own."""
    x, w = torch.eye(4), torch.randint(-16, 16, (600, 4)) / 4
    floats = [each.to(device, dtype).requires_grad_() for each in (x, w, torch.full((600,), float(offset)))]
    y = torch.randint(600, (4,), device=device)
    result = check("export", plain_loss, (*floats, y), {"matmul+bias+cross_entropy": 1})
    # Eager rounds 16-bit logits, which at this size leaves so little that the rule alone would pass anything.
    assert dtype == torch.float32 or all(row["fused_error"] < torch.finfo(dtype).eps for row in result.errors)


def test_masked_classes_and_broken_rows_are_eagers(each_target):
    device = each_target

    def model(x, w, mask, y):
        return F.cross_entropy(F.linear(x, w) + mask, y, reduction="none")

    x, w, _, y = head_inputs(device, classes=2000, rows=(80,))
    mask = torch.zeros(80, 2000, device=device)
    mask[:40, :1500] = -torch.inf  # whole tiles and chunks, and with them most of those rows' labels
    y[:10], y[10] = 1999, -100
    fused = fusepass.fuse(export(model, x, w, mask, y))
    assert_node_counts(fused, {"matmul+residual+cross_entropy": 1})
    for _ in ("finite gradients", "NaN"):
        got, wanted = fused.module()(x, w, mask, y), model(x, w, mask, y)
        torch.testing.assert_close(got, wanted, equal_nan=True)
        grads = [torch.autograd.grad(each, x, torch.ones_like(each)) for each in (got, wanted)]
        torch.testing.assert_close(*grads, equal_nan=True, atol=1e-4, rtol=1e-4)
        mask[50], mask[51, 3], mask[52, 1900] = -torch.inf, torch.inf, torch.nan


def test_a_row_that_the_shift_drops_does_not_reach_the_gradients(device):
    def model(x, w, mask, y):
        return F.cross_entropy((F.linear(x, w) + mask)[:, :-1].flatten(0, 1), y[:, 1:].flatten())

    x, w, _, y = head_inputs(device)
    mask = torch.zeros(3, 5, CLASSES, device=device)
    mask[0, -1], mask[1, -1] = -torch.inf, torch.nan
    check("export", model, (x, w, mask, y), {"matmul+residual+cross_entropy": 1})


def capped_between_slices(x, w, b, y):
    logits = F.linear(x, w, b)[:, :-1].tanh()[:, 1:].transpose(0, 1).sigmoid()
    return F.cross_entropy(logits.flatten(0, 1), y[:, 2:].flatten(), label_smoothing=0.1)


@pytest.mark.parametrize(
    ("model", "masks"),
    [(LOSSES["shifted logits"], 1), (LOSSES["capped after the shift"], 1), (capped_between_slices, 2)],
)
def test_nan_reaches_the_gradients_from_the_same_rows_as_in_eager(model, masks, each_target):
    x, w, b, y = head_inputs(each_target)
    fused = fusepass.fuse(export(model, x, w, b, y))
    assert_node_counts(fused, {FUSED: 1, **NO_LOSS_LEFT})
    assert parse(epilogues(fused.graph_module)[0]).sides.count(COLUMN) == masks
    x, y[2, 2:4] = x.detach(), -100
    for place, value in [
        ((0, -1), torch.nan),
        ((1, -1, 3), torch.inf),
        ((1, 0), torch.nan),
        ((2, 2), torch.nan),
    ]:
        x[place] = value
        wanted = torch.func.grad(model, (0, 1, 2))(x, w, b, y)
        for module in (fused.module(), fusepass.unfuse(fused).module()):
            leaves = x.clone().requires_grad_(), w, b
            got = (
                torch.autograd.grad(module(*leaves, y), leaves),
                torch.func.grad(module, (0, 1, 2))(x, w, b, y),
            )
            torch.testing.assert_close(got, (wanted, wanted), equal_nan=True)


@pytest.mark.parametrize("weighted", [False, True])
def test_smoothing_of_rows_that_are_masked_throughout(weighted, each_target):
    device = each_target

    def model(x, w, mask, y, weight):
        logits = F.linear(x, w) + mask
        return F.cross_entropy(logits, y, weight if weighted else None, reduction="none", label_smoothing=0.1)

    x, w, _, y = head_inputs(device, classes=1000, rows=(80,))
    mask, y[3] = torch.zeros(80, 1000, device=device), 999
    mask[0], mask[1], mask[2], mask[3, :600] = -1e9, torch.finfo(torch.float32).min, 1e4, -torch.inf
    args = x, w, mask, y, torch.rand(1000, device=device)
    fused = fusepass.fuse(export(model, *args))
    assert_node_counts(fused, {"matmul+residual+cross_entropy": 1})
    for program in (fused, fusepass.unfuse(fused)):
        torch.testing.assert_close(program.module()(*args), model(*args), rtol=2e-4, atol=0)


@pytest.mark.parametrize("route", ROUTES)
def test_class_weights_that_are_cast(route, device):
    def model(x, w, b, y, weight):
        return F.cross_entropy(F.linear(x, w, b).float(), y, weight.float(), label_smoothing=0.1)

    args = *head_inputs(device, torch.bfloat16, rows=(12,)), torch.rand(CLASSES, device=device).bfloat16()
    check(route, model, args, {"matmul+bias+cross_entropy": 1})


def test_a_loss_whose_recorded_shape_is_wrong_still_runs(device):
    def model(x, w, b, y):
        return F.cross_entropy(F.linear(x, w, b), y, reduction="none")

    args, rows = head_inputs(device, rows=(6,)), {0: torch.export.Dim("rows")}
    program = export(model, *args, dynamic_shapes=((rows, None, None, rows),)).run_decompositions({})
    torch.testing.assert_close(fusepass.fuse(program).module()(*args), model(*args))


def test_every_label_ignored(device):
    *floats, y = head_inputs(device)
    y.fill_(-100)
    loss = fusepass.fuse(export(plain_loss, *floats, y)).module()(*floats, y)
    assert loss.isnan()
    assert not any(grad.any() for grad in torch.autograd.grad(loss, floats))


@pytest.mark.parametrize("label", [CLASSES, -1, 2**32 + 1])
def test_label_out_of_range_is_an_error(label):
    """On the CPU: on a GPU it is an assertion, as in eager, which ends the process's use of that GPU."""
    *floats, y = head_inputs("cpu")
    fused = fusepass.fuse(export(plain_loss, *floats, y))
    y[1, 2] = label
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        fused.module()(*floats, y)
    with pytest.raises(RuntimeError, match="out of bounds"):
        fusepass.unfuse(fused).module()(*floats, y)
    with pytest.raises(RuntimeError, match="out of bounds"):
        torch.func.grad(fused.module())(*floats, y)


def test_no_tensor_of_the_logits_size_is_saved_or_made(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    args = head_inputs("cpu", classes=20_000, rows=(4, 64))
    logits = 4 * 64 * 20_000
    fused = fusepass.fuse(export(LOSSES["shifted logits"], *args)).module()
    with torch.profiler.profile(profile_memory=True) as profile, saved_tensors() as saved:
        fused(*args).backward()
    assert max(x.numel() for x in saved) == args[1].numel() < logits / 10
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 4 * logits / 7


def test_tied_embeddings(device):
    def model(tokens, table):
        hidden = F.embedding(tokens, table).tanh()
        return F.cross_entropy(F.linear(hidden, table)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())

    _, table, _, tokens = head_inputs(device)
    for route in ("export", "compile"):
        check(route, model, (tokens, table), {"matmul+cross_entropy": 1})


@pytest.mark.parametrize("name", ["upcast", "shifted logits", "classes in the middle", "gathered"])
@pytest.mark.parametrize("decomposed", [False, True])
def test_dynamic_sizes_saved_and_loaded(name, decomposed, device):
    rows = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}

    def model(x, w, b, y):
        torch._check(x.shape[0] == y.shape[0]), torch._check(x.shape[1] == y.shape[1])
        return LOSSES[name](x, w, b, y)

    program = export(model, *head_inputs(device), dynamic_shapes=((rows, None, None, rows),))
    program = program.run_decompositions() if decomposed else program
    fused, file = fusepass.fuse(program), io.BytesIO()
    assert fused.range_constraints == program.range_constraints
    torch.export.save(fused, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    assert_node_counts(loaded, {FUSED: 1, **NO_LOSS_LEFT})
    assert "store" not in epilogues(loaded.graph_module)[0]
    args = head_inputs(device, rows=(4, 9))
    for each in (loaded, fusepass.unfuse(loaded), loaded.run_decompositions()):
        torch.testing.assert_close(each.module()(*args), LOSSES[name](*args))
    verify(loaded, args, backward=True)


@pytest.mark.parametrize("name", ["plain", "upcast"])
def test_dtype_follows_half_and_autocast(name, device):
    *floats, y = head_inputs(device)
    fused = fusepass.fuse(export(LOSSES[name], *floats, y)).graph_module
    halves = [x.bfloat16() for x in floats]
    for node in list(
        fused.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default)
    ):
        fused.graph.erase_node(node)
    fused.recompile()
    torch.testing.assert_close(fused(*halves, y)[0], LOSSES[name](*halves, y), rtol=2e-2, atol=0)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(fused(*floats, y)[0], LOSSES[name](*floats, y), rtol=2e-2, atol=0)
        torch.testing.assert_close(fused(*halves, y)[0], LOSSES[name](*halves, y), rtol=2e-2, atol=0)


@pytest.mark.parametrize(
    "before",
    [lambda z, side: z, lambda z, side: z + side, lambda z, side: z * side[0], lambda z, side: z.pow(3)],
    ids=["plain", "fp32 side input", "0-d side input", "power"],
)
def test_each_loss_has_eagers_dtype_under_autocast(before, device):
    def model(x, w, b, y, side):
        z, at = before(F.linear(x, w, b), side), y[:, None]
        return (
            F.cross_entropy(z, y),
            z.logsumexp(-1),
            z.log_softmax(-1).gather(1, at),
            z.gather(1, at),
            z.sum(-1),
        )

    args = *head_inputs(device, rows=(6,)), torch.randn(CLASSES, device=device)
    fused = fusepass.fuse(export(model, *args))
    assert_node_counts(fused, {FUSED: 1, **NO_LOSS_LEFT})
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(fused.module()(*args), model(*args), rtol=5e-2, atol=2)


@pytest.mark.parametrize("name", ["plain", "logits returned", "transposed", "transposed and shifted"])
def test_an_empty_batch(name, device):
    model = {
        **LOSSES,
        "transposed": lambda x, w, b, y: F.cross_entropy(F.linear(x, w, b).transpose(1, 2), y),
        "transposed and shifted": lambda x, w, b, y: F.cross_entropy(
            F.linear(x, w, b)[:, :-1].transpose(1, 2), y[:, 1:], reduction="sum"
        ),
    }[name]
    rows = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    program = export(model, *head_inputs(device), dynamic_shapes=((rows, None, None, rows),))
    fused, args = fusepass.fuse(program), head_inputs(device, rows=(0, 5))
    assert_node_counts(fused, {FUSED: 1, **NO_LOSS_LEFT})
    for each in (fused, fusepass.unfuse(fused)):
        losses = [pytree.tree_leaves(run(*args))[0] for run in (each.module(), model)]
        torch.testing.assert_close(*losses, equal_nan=True)
        torch.testing.assert_close(*(torch.autograd.grad(loss, args[:3]) for loss in losses))


def test_a_side_input_that_was_made_in_inference_mode(device):
    def model(x, w, b, y, offset):
        return F.cross_entropy(F.linear(x, w, b) + offset, y)

    args, offset = head_inputs(device, rows=(6,)), torch.randn(6, CLASSES, device=device)
    fused = fusepass.fuse(export(model, *args, offset))
    assert_node_counts(fused, {"matmul+bias+residual+cross_entropy": 1})
    with torch.inference_mode():
        x, w, b, offset = (each.clone() for each in (*args[:3], offset))
    assert_same_step(fused.module(), model, (*args[:2], b, args[3], offset))
    assert_same_step(fused.module(), model, (x, w, *args[2:], offset))


def test_derivatives(device):
    x, w, b, y = head_inputs(device)
    fused = fusepass.fuse(export(plain_loss, x, w, b, y)).module()
    hessians = [torch.func.hessian(each, 2)(x, w, b, y) for each in (fused, plain_loss)]
    torch.testing.assert_close(*hessians)
    loss = fused(x, w, b, y)
    first, second = (torch.autograd.grad(loss, (x, w, b), retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_inputs_that_eager_does_not_keep_may_be_overwritten(device):
    x, w, b, y = head_inputs(device)
    w, b = w.detach(), b.detach()
    fused = fusepass.fuse(export(plain_loss, x, w, b, y)).module()
    grads = []
    for model in (fused, plain_loss):
        hidden, bias = x * 1, b.clone()
        loss = model(hidden, w, bias, y)
        hidden.zero_(), bias.zero_()
        grads.append(torch.autograd.grad(loss, x))
    torch.testing.assert_close(*grads)


def test_logits_may_be_overwritten_after_the_loss_once_unfused(device):
    def model(x, w, b, y):
        logits = F.linear(x, w, b)
        return F.cross_entropy(logits.mT, y), logits.mul_(2)

    fused = fusepass.fuse(export(model, *head_inputs(device)))
    assert_node_counts(verify(fused, backward=True).forward, {"matmul+bias+cross_entropy": 1})


@pytest.mark.parametrize("trained", [slice(3), slice(1)], ids=["all", "one"])
def test_a_traced_training_step_unfuses_whole(trained, device):
    args = head_inputs(device)
    args = [x if index < trained.stop else x.detach() for index, x in enumerate(args)]
    module = fusepass.fuse(export(LOSSES["soft-capped"], *args)).module()
    step = make_fx(lambda *args: torch.autograd.grad(module(*args), args[trained]))(*args)
    assert_node_counts(step, {FUSED: 1, "fusepass.gemm_epilogue_backward": 1})
    plain = fusepass.unfuse(step)
    assert not epilogues(plain)
    wanted = torch.autograd.grad(LOSSES["soft-capped"](*args), args[trained])
    torch.testing.assert_close(plain(*args), wanted)


def flat(z, y, **options):
    return F.cross_entropy(z.flatten(0, 1), y.flatten(), **options)


REFUSED = {
    "probabilities for a slice": (
        lambda z, y: F.cross_entropy(z[0], F.one_hot(y[0], 8).float()),
        "are sliced",
    ),
    "classes are the rows": (lambda z, y: F.cross_entropy(z, y), "not over the product's last"),
    "some columns": (lambda z, y: flat(z[..., ::2], y % 4), "rearranges the classes"),
    "labels from the logits": (lambda z, y: flat(z, z.argmax(-1)), "computed from one of its results"),
    "several classes of each row": (
        lambda z, y: z[0].log_softmax(-1).gather(1, y[:, :2].repeat(3, 1)[:8]),
        "exactly one",
    ),
    "a running sum": (lambda z, y: flat(z.cumsum(-1), y), "aten.cumsum"),
}


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.parametrize("route", ["export", "compile"])
def test_refusal(route, name, device):
    ending, reason = REFUSED[name]
    args = head_inputs(device, classes=8, rows=(3, 8))
    result = check(route, lambda x, w, b, y: ending(F.linear(x, w, b), y), args, {FUSED: 0})
    assert reason in result.report[0]["reason"]


@pytest.mark.parametrize("route", ["export", "compile"])
def test_log_probabilities_that_are_returned_fuse_as_a_softmax(route, device):
    def model(x, w, b, y):
        log_p = F.linear(x, w, b).log_softmax(-1)
        return F.nll_loss(log_p.flatten(0, 1), y.flatten()), log_p

    check(route, model, head_inputs(device), {"matmul+bias+log_softmax": 1})


def test_a_result_beside_the_loss_needs_a_gradient_only_if_it_did(in_aten):
    def model(x, w, b, y):
        h = x @ w
        return F.cross_entropy(h + b, y), h

    args = torch.randn(4, 8), torch.randn(8, 12), torch.randn(12, requires_grad=True), torch.arange(4)
    fused = fusepass.fuse(export(model, *args))
    assert_node_counts(fused, {FUSED: 1})
    assert [y.requires_grad for y in fused.module()(*args)] == [True, False]
