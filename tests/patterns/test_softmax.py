"""Product + bias + softmax or log_softmax."""

import pytest
import torch
import torch.nn.functional as F

import fusepass
from fusepass.testing import Recorder, assert_node_counts, count_nodes, verify
from tests.helpers import ALWAYS, FUSED, ROUTES, check, export, randn, reasons, traced

NONE_LEFT = {"softmax": 0, "log_softmax": 0, "aten.amax": 0}


def layer(device, dtype=torch.float32, classes=37, rows=(3, 5)):
    return randn((*rows, 16), (classes, 16), (classes,), device=device, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["softmax", "log_softmax"])
@pytest.mark.parametrize("route", ROUTES)
def test_whole(route, kind, dtype, device):
    def model(x, w, b):
        return getattr(F, kind)(F.linear(x, w, b) / 4, dim=-1)

    check(route, model, layer(device, dtype), {f"matmul+bias+div+{kind}": 1, FUSED: 1, **NONE_LEFT})


def shifted(z):
    return z - z.amax(-1, keepdim=True).detach()


SPELLINGS = {
    "minus logsumexp": ("log_softmax", lambda z: z - z.logsumexp(-1, keepdim=True)),
    "shifted": ("log_softmax", lambda z: (s := shifted(z)) - s.exp().sum(-1, keepdim=True).log()),
    "quotient": ("softmax", lambda z: (e := (z - z.max(-1, True).values).exp()) / e.sum(2, keepdim=True)),
    "dtype": ("softmax", lambda z: z.softmax(-1, dtype=torch.float32)),
    "upcast and back": ("log_softmax", lambda z: z.float().log_softmax(-1).type_as(z)),
    "flattened": ("log_softmax", lambda z: z.view(-1, 37).log_softmax(1)),
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("route", ["export", "compile"])
def test_spelling(route, name, device):
    kind, spelling = SPELLINGS[name]

    def model(x, w, b):
        return spelling(F.linear(x, w, b))

    args = layer(device, torch.bfloat16)
    assert count_nodes(export(model, *args))[kind] == 1
    check(route, model, args, {f"matmul+bias+{kind}": 1, **NONE_LEFT})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["softmax", "log_softmax"])
def test_as_inductor_decomposes_it(kind, dtype, device):
    def model(x, w, b):
        return getattr(F, kind)(F.linear(x, w, b), dim=-1)

    args = [x.detach() for x in layer(device, dtype)]
    program = export(model, *args).run_decompositions(torch._inductor.decomposition.select_decomp_table())
    assert_node_counts(program, {"aten.amax": 1, kind: 1})
    assert_node_counts(verify(program).forward, {f"matmul+bias+{kind}": 1, **NONE_LEFT})


@pytest.mark.parametrize("offset", [40, -40, 10_000, -10_000])
@pytest.mark.parametrize("kind", ["softmax", "log_softmax"])
def test_large_logits_lose_nothing(kind, offset, device):
    """The logits are exact, so any error is the softmax's own."""
    x = torch.eye(4, device=device)
    w, b = (
        torch.randint(-16, 16, (300, 4), device=device) / 4,
        torch.full((300,), float(offset), device=device),
    )
    b[::2] *= -1 if offset > 0 else 1

    def model(x, w, b):
        return getattr(F, kind)(F.linear(x, w, b), dim=-1)

    fused = fusepass.fuse(export(model, x, w, b))
    assert_node_counts(fused, {FUSED: 1, **NONE_LEFT})
    wanted = model(x.double(), w.double(), b.double())
    torch.testing.assert_close(fused.module()(x, w, b).double(), wanted, rtol=2e-6, atol=1e-30)


@pytest.mark.parametrize("kind", ["softmax", "log_softmax"])
def test_infinities_and_nan_are_eagers(kind, device):
    x, w, _ = (each.detach() for each in layer(device, classes=300, rows=(5,)))
    mask = torch.zeros(5, 300, device=device)
    mask[0, :290] = mask[1, 1:] = mask[2] = -torch.inf  # whole tiles, all but one class, and a whole row
    mask[3, 7], mask[4, 200] = torch.inf, torch.nan

    def model(x, w, mask):
        return getattr(F, kind)(F.linear(x, w) + mask, dim=-1)

    fused = fusepass.fuse(export(model, x, w, mask))
    assert_node_counts(fused, {f"matmul+residual+{kind}": 1})
    torch.testing.assert_close(fused.module()(x, w, mask), model(x, w, mask), equal_nan=True)


@pytest.mark.parametrize(
    ("classes", "rows"), [(1, 3), (2, 3), (129, 0), pytest.param(50_257, 2, marks=pytest.mark.slow)]
)
def test_any_number_of_classes(classes, rows, device):
    def model(x, w, b):
        return F.linear(x, w, b).log_softmax(-1)

    check("export", model, layer(device, classes=classes, rows=(rows,)), {"matmul+bias+log_softmax": 1})


@pytest.mark.parametrize("route", ["export", "compile"])
def test_activation_before_and_logits_kept(route, device):
    def model(x, w, b):
        z = F.gelu(F.linear(x, w, b))
        return z, z.log_softmax(-1)

    check(route, model, layer(device), {"matmul+bias+gelu+log_softmax": 1, "gelu": 0})


@pytest.mark.parametrize("route", ["export", "compile"])
def test_soft_targets_after_a_cast_back_keep_fp32_gradients(route, device):
    def model(x, w, b, targets):
        logits = F.linear(x, w, b)
        return (targets * logits.float().log_softmax(-1).type_as(logits)).float().sum(-1)

    args = layer(device, torch.bfloat16, classes=300)
    check(route, model, (*args, F.linear(*args).detach().softmax(-1)), {"matmul+bias+softmax_sum": 1})


def test_a_dtype_argument_holds_under_autocast_and_so_does_a_cast_once_unfused(device):
    def model(x, w, b):
        return F.linear(x, w, b).softmax(-1, dtype=torch.float32)

    def region(x, w, b):
        with torch.autocast(device, torch.bfloat16):
            return F.linear(x, w, b).relu().float()

    args = layer(device)
    fused = fusepass.fuse(export(model, *args)).module()
    with torch.autocast(device, torch.bfloat16):
        assert fused(*args).dtype == torch.float32
    plain = fusepass.unfuse(fusepass.fuse(export(region, *args)))
    assert_node_counts(plain, {FUSED: 0})
    torch.testing.assert_close(plain.module()(*args), region(*args))


REFUSED = {
    "another dimension": (lambda z: z.log_softmax(1), "not over the product's last"),
    "square, transposed": (lambda z: z[0].t().softmax(-1), "rearranges the classes"),
    "regrouped": (lambda z: z.view(3, 8, 2, 4).softmax(-1), "rearranges the classes"),
    "some rows": (lambda z: z[:, -1].softmax(-1), "after they are sliced"),
    "some columns": (lambda z: z[..., :5].softmax(-1), "after they are sliced"),
    "float64": (lambda z: z.softmax(-1, dtype=torch.float64), "float64"),
    "overwritten": (lambda z: (z - z.logsumexp(-1, True)).mul_(2), "is overwritten"),
    "bool": (lambda z: (z > 0).logsumexp(-1) + z.sum(), "gives bool"),
    "no maximum": (lambda z: z.exp() / z.exp().sum(-1, keepdim=True), "itself computed from the product"),
    "its sum is kept": (
        lambda z: ((e := shifted(z).exp()) / (total := e.sum(-1, keepdim=True)), total),
        "also used outside",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusal(name, device):
    ending, reason = REFUSED[name]
    args = layer(device, classes=8, rows=(3, 8))
    result = check("export", lambda x, w, b: ending(F.linear(x, w, b)), args, {FUSED: 0})
    assert reason in result.report[0]["reason"]


@pytest.mark.parametrize("shape", [(8, 4), (1, 1, 8, 4), (2, 3, 8, 4)], ids=str)
@pytest.mark.parametrize("route", ["export", "compile"])
def test_attention_is_left_to_pytorch(route, shape, device):
    def attention(q, k, v):
        return F.dropout((q @ k.mT).softmax(-1), 0.1) @ v

    args = randn(shape, shape, shape, device=device)
    if route == "export":
        assert "scaled_dot_product_attention" in reasons(attention, *args)[0]
    result = verify(traced(route, attention, args), args, backward=True)
    assert not any("softmax" in (row["fused"] or "") for row in result.report)


def test_without_the_pattern(device):
    patterns = [each for each in fusepass.DEFAULT_PATTERNS if each.name != "softmax"]
    recorder = Recorder(patterns)
    torch.compile(lambda x, w, b: F.linear(x, w, b).softmax(-1), backend=recorder)(*layer(device))
    assert_node_counts(recorder, {FUSED: 0, "softmax": 1})


def test_backend_and_unfuse(device):
    def model(x, w, b):
        return F.linear(x, w, b).log_softmax(-1) * 2

    args, grad = layer(device), torch.randn(3, 5, 37, device=device)
    plain = fusepass.unfuse(fusepass.fuse(export(model, *args)))
    assert_node_counts(plain, {FUSED: 0, "log_softmax": 1})
    for run in (torch.compile(model, backend="fusepass", options=ALWAYS), plain.module()):
        got, wanted = run(*args), model(*args)
        torch.testing.assert_close(got, wanted)
        grads = [torch.autograd.grad(each, args, grad) for each in (got, wanted)]
        torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)
    assert fusepass.backend_report()[0]["fused"] == "matmul+bias+log_softmax"


@pytest.mark.parametrize(
    ("steps", "dtype"), [("softmax acc", torch.float32), ("t0 = to_f16(acc); log_softmax t0", torch.float16)]
)
def test_cudas_autocast_gives_fp32_unless_a_dtype_was_named(steps, dtype):
    with torch._subclasses.FakeTensorMode():
        a = torch.empty(8, 8, device="cuda")
        torch.set_autocast_enabled("cuda", True)  # `torch.autocast` would ask for a GPU
        try:
            assert torch.ops.fusepass.gemm_epilogue(a, a, [], f"v2; {steps}").dtype == dtype
        finally:
            torch.set_autocast_enabled("cuda", False)
