"""Products with a real batch, einsum, and side inputs that are shared by groups of rows."""

import pytest
import torch
import torch.nn.functional as F

import fusepass
from fusepass.testing import Recorder, count_nodes
from tests.helpers import FUSED, ROUTES, check, export, randn, reasons

each_route = pytest.mark.parametrize("route", ROUTES)

PRODUCTS = {
    "bmm": (lambda x, w, b: torch.bmm(x, w) + b, [(3, 5, 8), (3, 8, 16), (16,)]),
    "baddbmm": (lambda x, w, b: torch.baddbmm(b, x, w.mT, alpha=0.5), [(3, 5, 8), (3, 16, 8), (3, 1, 16)]),
    "two batch dimensions": (lambda x, w, b: x @ w + b, [(2, 3, 5, 8), (2, 3, 8, 16), (2, 1, 1, 16)]),
    "one input for all experts": (lambda x, w, b: x @ w + b, [(5, 8), (3, 8, 16), (3, 1, 16)]),
    "einsum": (lambda x, w, b: torch.einsum("bsk,kn->bsn", x, w) + b, [(2, 5, 8), (8, 16), (16,)]),
    "einsum, weight first": (
        lambda x, w, b: torch.einsum("nk,...k->...n", w, x) + b,
        [(2, 5, 8), (16, 8), (16,)],
    ),
    "einsum of experts": (
        lambda x, w, b: torch.einsum("emk,enk->emn", x, w) + b,
        [(3, 5, 8), (3, 16, 8), (16,)],
    ),
    "a bias for each sample": (lambda x, w, b: x @ w + b, [(2, 5, 8), (8, 16), (2, 1, 16)]),
}


@pytest.mark.parametrize("route", ["export", "decomposed", "compile"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name, route, device):
    product, shapes = PRODUCTS[name]
    args = randn(*shapes, device=device)
    if name == "one input for all experts" and route != "export":
        # PyTorch decomposes this into the transposed product and a copy.
        assert "rearranges" in fusepass.explain(lambda *args: F.gelu(product(*args)), *args)[0]["reason"]
        return
    check(route, lambda *args: F.gelu(product(*args)), args, {FUSED: 1, "gelu": 0})


@each_route
def test_stacked_experts(route, device):
    def experts(x, gate, up, down):
        return torch.bmm(F.silu(torch.bmm(x, gate)) * torch.bmm(x, up), down)

    args = randn((3, 5, 8), (3, 8, 16), (3, 8, 16), (3, 16, 8), device=device, dtype=torch.bfloat16)
    check(route, experts, args, {"matmul+silu+gate": 1}, {"matmul+mul+silu_grad": 1, "silu_grad": 0})


def test_a_dynamic_number_of_experts_and_unfuse(device):
    product, shapes = PRODUCTS["baddbmm"]
    experts = {0: torch.export.Dim("experts")}
    program = export(
        lambda *args: product(*args).relu(), *randn(*shapes, device=device), dynamic_shapes=((experts,) * 3,)
    )
    fused, args = fusepass.fuse(program), randn((4, 5, 8), (4, 16, 8), (4, 1, 16), device=device)
    assert count_nodes(fused)[FUSED] == 1
    for each in (fused, fusepass.unfuse(fused)):
        torch.testing.assert_close(each.module()(*args), product(*args).relu())


def test_attention_is_left_alone():
    def attention(q, k, v):
        return ((q @ k.mT / 4 + 1).softmax(-1) @ v).transpose(1, 2).flatten(2)

    recorder = Recorder()
    torch.compile(attention, backend=recorder)(*randn(*[(2, 3, 5, 16)] * 3))
    assert count_nodes(recorder.forward)[FUSED] == 0


@pytest.mark.parametrize(
    ("model", "shapes", "reason"),
    [
        (lambda x, w: (x @ w).relu(), [(2, 1, 5, 8), (3, 8, 4)], "batches are broadcast against each other"),
        (lambda x, w: torch.einsum("km,kn->mn", x, w).relu(), [(8, 5), (8, 4)], "call run_decompositions()"),
        (
            lambda x, w: torch.einsum("mk,kn->mn", x, w).relu(),
            [(5, 8), (1, 4)],
            "summed dimension is broadcast",
        ),
    ],
)
def test_refusals(model, shapes, reason):
    assert reason in reasons(model, *randn(*shapes))[0]
