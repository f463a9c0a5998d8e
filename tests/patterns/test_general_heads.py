"""Heads beyond cross-entropy: whatever makes one number of each row of the logits."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

import fusepass
from fusepass.frontends.compile.heads import choice
from fusepass.runtime.loss import row_chunks
from fusepass.runtime.loss.gradients import Totals
from fusepass.testing import Recorder, assert_node_counts
from tests.heads import (
    CLASSES,
    DIVERGENCES,
    HEADS,
    LOSSES,
    NO_LOSS_LEFT,
    assert_same_step,
    head_inputs,
    jensen_shannon,
    on_logits,
    plain_loss,
)
from tests.helpers import FUSED, check, epilogues, export, randn

NOTHING_LEFT = {FUSED: 1, **NO_LOSS_LEFT, "softmax": 0, "aten.argmax": 0}
NO_PRODUCT = {"aten.linear": 0, "aten.addmm": 0, "aten.mm": 0}
WAYS = [
    ("export", torch.float32, "in_aten"),
    ("compile", torch.bfloat16, "in_cpp"),
    pytest.param("export", torch.bfloat16, "device", marks=pytest.mark.slow),
    pytest.param("compile", torch.float32, "device", marks=pytest.mark.slow),
]


def on(target, request):
    found = request.getfixturevalue(target)
    return found if target == "device" else "cpu"


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(choice, "FEWEST_ROWS", 32)
    monkeypatch.setattr(row_chunks, "TILE_ROWS", 16)


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize(("route", "dtype", "target"), WAYS, ids=str)
def test_spelling(route, dtype, target, name, request):
    device = on(target, request)
    function, word, is_sum = HEADS[name]
    result = check(route, on_logits(function), head_inputs(device, dtype, rows=(4, 10)), NOTHING_LEFT)
    ending = f"+{word}+{word}_grad" if is_sum and route == "compile" else f"+{word}"
    assert result.report[0]["fused"].endswith(ending)
    assert "store" not in epilogues(result.forward[0])[0]


def two_heads(device, dtype=torch.float32, trained=False):
    """The teacher is the deeper."""
    x, w, b, _ = head_inputs(device, dtype, rows=(4, 10))
    return x, w, b, *randn((4, 10, 24), (CLASSES, 24), (CLASSES,), device=device, dtype=dtype, grad=trained)


@pytest.mark.parametrize("name", DIVERGENCES)
@pytest.mark.parametrize(("route", "dtype", "target"), WAYS, ids=str)
def test_a_student_and_its_teacher(route, dtype, target, name, request):
    device = on(target, request)

    def model(x, w, b, x2, w2, b2):
        teacher = F.linear(x2, w2 / 4, b2)
        return DIVERGENCES[name](F.linear(x, w, b), teacher)

    check(route, model, two_heads(device, dtype), NOTHING_LEFT | NO_PRODUCT)


@pytest.mark.parametrize("route", ["export", "compile"])
def test_two_heads_that_both_train(route, each_target):
    def model(x, w, b, x2, w2, b2):
        return jensen_shannon(F.linear(x, w, b), F.linear(x2, w2 / 4, b2))

    check(route, model, two_heads(each_target, trained=True), NOTHING_LEFT | NO_PRODUCT)


@pytest.mark.parametrize("route", ["export", "compile"])
@pytest.mark.parametrize("name", ["masked mean", "all four"])
def test_an_fp32_adapter_on_a_frozen_head(name, route, each_target):
    def model(x, w, y, down, up):
        logits = F.linear(x, w)
        logits = (logits + F.linear(F.linear(x.float(), down), up) * 0.1).to(logits.dtype)
        return HEADS[name][0](logits, y)

    x, w, _, y = head_inputs(each_target, torch.bfloat16, rows=(4, 10))
    result = check(
        route, model, (x, w.detach(), y, *randn((4, 16), (CLASSES, 4), device=each_target)), NO_LOSS_LEFT
    )
    (fused,) = (
        row["fused"]
        for row in result.report
        if "cross_entropy" in (row["fused"] or "") and row["graph"] == "forward" and "bf" in row["dtype"]
    )
    assert fused.startswith("matmul+product")


@pytest.mark.parametrize("count", [0, 1, 23])
def test_rows_that_a_mask_picks(count, in_aten):
    def model(x, w, b, y):
        mask = y[:, 1:] >= 0
        return F.cross_entropy(F.linear(x, w, b)[:, :-1][mask].float(), y[:, 1:][mask], reduction="sum")

    *floats, y = head_inputs("cpu", rows=(4, 10))
    y[:, 1:][torch.randperm(36).view(4, 9) >= count] = -1
    recorder = Recorder()
    assert_same_step(torch.compile(model, backend=recorder, fullgraph=True), model, (*floats, y))
    assert_node_counts(recorder, {"matmul+bias+cross_entropy+cross_entropy_grad": 1, **NO_PRODUCT})


def written_after(rows):
    rows[0] = 1
    return rows


ROWS = {
    "arange": (lambda n: torch.arange(0, n, dtype=torch.int32), True),
    "range": (range, True),
    "flipped": (lambda n: torch.arange(n).flip(0), False),
    "from -1": (lambda n: torch.arange(-1, n - 1), False),
    "written after": (lambda n: written_after(torch.arange(n)), False),
    "wrapped": (lambda n: (torch.arange(n).to(torch.bool)).to(torch.int64), False),
}


@pytest.mark.parametrize("route", ["export", "compile"])
@pytest.mark.parametrize("name", ROWS)
def test_an_index_fuses_only_if_it_takes_the_rows_in_order(name, route, in_aten):
    make, fuses = ROWS[name]
    fuses &= (name, route) != ("range", "export")  # which hides the numbers in a constant
    model = on_logits(lambda z, y: z.log_softmax(-1)[make(len(y)), y])
    (row, *_) = check(route, model, head_inputs("cpu", rows=(6,)), {FUSED: 1}).report
    assert row["fused"] == "matmul+bias+" + ("cross_entropy" if fuses else "log_softmax")
    assert fuses or "use gather" in row["why_not_more"] or "may change a tensor" in row["why_not_more"]


@pytest.mark.parametrize("label", [CLASSES, -CLASSES - 1])
def test_an_index_out_of_range_stays_an_error(label, in_aten):
    *floats, y = head_inputs("cpu", rows=(6,))
    fused = fusepass.fuse(export(on_logits(lambda z, y: z.log_softmax(-1)[torch.arange(6), y]), *floats, y))
    assert_node_counts(fused, {"matmul+bias+cross_entropy": 1})
    with pytest.raises(IndexError, match="out of bounds"):
        fused.module()(*floats, y.fill_(label))


STILL_WRITTEN = {
    "returned": (lambda z, y: (F.cross_entropy(z, y), z), "the logits are returned"),
    "top 5": (lambda z, y: (F.cross_entropy(z, y), z.topk(5).indices), "aten.topk reads all the logits"),
    "sorted": (lambda z, y: z.softmax(-1).sort().values, "aten.sort reads the whole softmax"),
    "one-hot": (lambda z, y: (z.log_softmax(-1) * F.one_hot(y, 1024)).sum(-1), "is int64; cast it"),
    "amax": (lambda z, y: F.cross_entropy(z, y) + z.amax(-1).sum(), "aten.amax shares its gradient"),
    "the result": (lambda z, y: z.log_softmax(-1), None),
}


@pytest.mark.parametrize("route", ["export", "compile"])
@pytest.mark.parametrize("name", STILL_WRITTEN)
def test_the_report_says_why_a_fused_head_still_writes_its_logits(name, route, in_aten):
    function, reason = STILL_WRITTEN[name]
    args = head_inputs("cpu", classes=1024, rows=(40,))
    first, *others = check(route, on_logits(function), args, {"aten.linear": 0, "aten.addmm": 0}).report
    assert reason in first["why_not_more"] if reason else first["why_not_more"] is None
    assert first["bytes"] == (2 * 4 * 40 * 1024 if reason else 0)
    assert [row["why_not_more"] for row in others] == [None] * len(others)


def banned(z, y):
    z[:, 0] = -30
    return F.cross_entropy(z, y)


IN_THE_WAY = {
    "a norm": (lambda z, y: F.cross_entropy(F.layer_norm(z, (1024,)), y), "aten.layer_norm stands between"),
    "more classes": (lambda z, y: F.cross_entropy(torch.cat([z, z[:, :3]], 1), y), "aten.cat stands between"),
    "an assignment": (banned, "use masked_fill"),
    "expand_as": (lambda z, y: F.cross_entropy(z, torch.ones(1024).expand_as(z)), "pass the sizes instead"),
}


@pytest.mark.parametrize("name", IN_THE_WAY)
def test_a_head_that_does_not_fuse_is_a_miss_with_its_cause(name, in_aten):
    function, reason = IN_THE_WAY[name]
    (row,) = fusepass.explain(on_logits(function), *head_inputs("cpu", classes=1024, rows=(6,)))
    assert reason in row["reason"] and row["bytes"] == 2 * 4 * 6 * 1024


def test_an_index_whose_size_comes_from_the_labels_fuses_at_every_size(in_aten):
    model, recorder = on_logits(lambda z, y: z.log_softmax(-1)[torch.arange(len(y)), y]), Recorder()
    compiled = torch.compile(model, backend=recorder)
    for rows in 6, 9, 4:
        assert_same_step(compiled, model, head_inputs("cpu", rows=(rows,)))
    assert_node_counts(recorder.forward, {"matmul+bias+cross_entropy": 2})


@pytest.mark.parametrize("overwritten", [False, True])
def test_a_mask_picks_from_one_result_before_the_next_is_computed(overwritten, in_aten):
    def model(x, w, b, y):
        log_p, mask = F.linear(x, w, b).log_softmax(-1), y > 9
        first = log_p.gather(1, y[:, None])[mask].mean()
        if overwritten:
            mask.logical_not_()
        return first + (log_p.exp() * log_p).sum(-1)[mask].mean()

    recorder, args = Recorder(), head_inputs("cpu", rows=(12,))
    compiled = torch.no_grad()(torch.compile(model, backend=recorder, fullgraph=True))
    torch.testing.assert_close(compiled(*args), model(*args))
    assert overwritten or "store" not in epilogues(recorder.forward[0])[0]


def test_a_sum_in_integers_is_not_taken_for_one_in_floats(in_aten):
    model = on_logits(lambda z, y: (F.cross_entropy(z, y), z.detach().sum(-1, dtype=torch.int32)))
    result = check("export", model, head_inputs("cpu", rows=(6,)), {FUSED: 1})
    assert "store" in epilogues(result.forward[0])[0]


def test_argmax_takes_the_first_of_ties_and_of_nans(each_target):
    def model(x, w, offset):
        z = F.linear(x, w) + offset
        return z.argmax(-1), z.logsumexp(-1)

    x, w, offset = (torch.zeros(shape, device=each_target) for shape in [(6, 8), (300, 8), (6, 300)])
    offset[1, [299, 70]], offset[2, [5, 200]], offset[3] = 2, torch.inf, -torch.inf
    offset[4, [150, 290]], offset[4, 3], offset[5, 100:] = torch.nan, torch.inf, 1e-30
    fused = fusepass.fuse(export(model, x, w, offset))
    assert_node_counts(fused, NOTHING_LEFT)
    torch.testing.assert_close(fused.module()(x, w, offset), model(x, w, offset), equal_nan=True)


def multiplied_rows(run):
    """For the gradient of a head's input, summed over its chunks of columns."""
    with mock.patch.object(Totals, "add", autospec=True, side_effect=Totals.add) as add:
        run()
    return sum(
        rows.stop - rows.start
        for _, rows, columns, _ in (each.args for each in add.call_args_list)
        if not columns.start
    )


@pytest.mark.parametrize("route", ["export", "compile"])
@pytest.mark.parametrize("logged", [False, True])
def test_rows_without_a_gradient_cost_no_product_unless_one_is_nan(logged, route, in_aten):
    def model(x, w, b, y):
        z = F.linear(x, w, b).flatten(0, 1)
        return F.cross_entropy(z, y.flatten()), *[z.detach().logsumexp(-1)] * logged

    *floats, y = head_inputs("cpu", rows=(4, 16))
    y[:, :11] = -100
    assert multiplied_rows(lambda: check(route, model, (*floats, y), {FUSED: 1})) == 32
    floats[0].detach()[0, 0] = torch.nan
    fused = (
        fusepass.fuse(export(model, *floats, y)).module()
        if route == "export"
        else torch.compile(model, backend=Recorder())
    )
    grads = [torch.autograd.grad(run(*floats, y)[0], floats) for run in (fused, model)]
    torch.testing.assert_close(*grads, equal_nan=True)


def test_losses_of_masked_rows_that_are_logged_are_computed(in_aten):
    def model(x, w, b, y):
        losses = F.cross_entropy(F.linear(x, w, b).mT, y, reduction="none")
        return (losses * (y < 9)).sum(), losses.detach()

    check(
        "compile",
        model,
        head_inputs("cpu", rows=(4, 16)),
        {"matmul+bias+cross_entropy+cross_entropy_grad": 1},
    )


def test_a_frozen_head_takes_two_products_under_any_later_function(in_aten):
    def model(x, w, b, y):
        log_p = F.linear(x, w, b)[:, :-1].log_softmax(-1).gather(2, y[:, 1:, None])
        return F.logsigmoid(log_p.sum((1, 2)).diff() / 8)

    x, w, b, y = head_inputs("cpu", rows=(4, 10))
    forward, backward = (
        {"matmul+bias+cross_entropy+cross_entropy_grad": 1},
        {"matmul+cross_entropy_grad": 0, **NO_PRODUCT},
    )
    check("compile", model, (x, w.detach(), b.detach(), y), forward, backward)


def test_logits_that_are_only_returned_get_no_gradient_in_the_graph(in_aten):
    args, recorder = head_inputs("cpu", torch.bfloat16, rows=(4, 10)), Recorder()
    loss, logits = torch.compile(LOSSES["logits returned"], backend=recorder)(*args)
    assert (logits.dtype, logits.requires_grad) == (torch.bfloat16, True)
    values = [
        node.meta.get("val")
        for graph in (*recorder.forward, *recorder.backward)
        for node in graph.graph.nodes
    ]
    assert (
        len(
            {
                x.untyped_storage()
                for x in values
                if torch.is_tensor(x) and x.shape[-1:] == (CLASSES,) and x.dim() == 3
            }
        )
        == 1
    )
    logits.mul_(2)
    wanted = LOSSES["logits returned"](*args)
    torch.testing.assert_close(
        torch.autograd.grad(loss + logits.mean(), args[:3]),
        torch.autograd.grad(wanted[0] + 2 * wanted[1].mean(), args[:3]),
        atol=4e-3,
        rtol=2e-2,
    )


@pytest.mark.parametrize("lengths", [(3, 2, 40), (40, 2, 3)], ids=str)
def test_memory_is_preferred_whichever_batch_comes_first(lengths, in_aten):
    compiled = torch.compile(
        plain_loss, backend="fusepass", options={"fusepass.prefer": "memory"}, dynamic=True
    )
    for length in lengths:
        args = head_inputs("cpu", torch.bfloat16, classes=300, rows=(5, length))
        assert_same_step(compiled, plain_loss, args, atol=2e-2, rtol=2e-2)
    assert [row["fused"] for row in fusepass.backend_report()] == [
        "matmul+bias+cross_entropy+cross_entropy_grad"
    ]


def test_second_derivatives_of_an_entropy(in_aten):
    model, (x, w, b, y) = on_logits(HEADS["entropy"][0]), head_inputs("cpu")
    fused = fusepass.fuse(export(model, x, w, b, y)).module()
    firsts = (torch.autograd.grad(run(x, w, b, y), x, create_graph=True)[0] for run in (fused, model))
    torch.testing.assert_close(*(torch.autograd.grad(first.square().sum(), (x, w, b)) for first in firsts))


@pytest.mark.parametrize("name", ["with metrics", "label smoother", "sliced vocabulary"])
def test_dynamic_sizes_and_autocast(name, in_aten):
    model, recorder = torch.autocast("cpu", torch.bfloat16)(on_logits(HEADS[name][0])), Recorder()
    compiled = torch.compile(model, backend=recorder)
    for rows in [(4, 10), (3, 7)]:
        args = head_inputs("cpu", rows=rows)
        for x in (args[0], args[3]):
            torch._dynamo.maybe_mark_dynamic(x, (0, 1))
        got, wanted = (pytree.tree_leaves(run(*args)) for run in (compiled, model))
        torch.testing.assert_close(got[:2], wanted[:2], atol=3e-2, rtol=3e-2)
        grads = (torch.autograd.grad(each[0], args[:3]) for each in (got, wanted))
        assert all((x - y).norm() < 0.03 * y.norm() for x, y in zip(*grads, strict=True))
    assert_node_counts(recorder.forward, NOTHING_LEFT)


def test_an_argmax_over_any_number_of_classes_is_left_until_they_have_a_maximum():
    def model(x, w):
        z = F.linear(x, w)
        return z.logsumexp(-1), z.argmax(-1)

    args = torch.randn(5, 8), torch.randn(30, 8)
    rows = [
        fusepass.explain(export(model, *args, dynamic_shapes=(({}, {0: torch.export.Dim("n", **limit)}),)))[0]
        for limit in ({}, {"max": 2**20})
    ]
    assert "give their number a maximum" in rows[0]["why_not_more"] and rows[1]["why_not_more"] is None
