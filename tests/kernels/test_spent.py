"""Which results take the memory of a spent side input, and what that saves on the stub card."""

import dataclasses
from functools import partial

import pytest
import torch

from bench import cases, cuda
from bench.trial import Trial
from fusepass.triton_kernels import cards, launch, routes
from tests.kernels.cases import (
    F16,
    OVERWRITTEN,
    arguments,
    assert_right,
    inputs_of,
    overwritten,
    problem_of,
    with_spent_sides,
)


def run(route, call, spent):
    problem, card = dataclasses.replace(problem_of(*call), spent=spent), cards.card_of(call[0].device)
    if card.capability != cards.HOPPER and call[0].is_cuda and route == routes.WIDE:
        pytest.skip("needs a Hopper card")
    return launch.plan_for(problem, route, card)(*inputs_of(*call))


@pytest.mark.parametrize("route", [routes.MEDIUM, routes.WIDE], ids=str)
@pytest.mark.parametrize("name", OVERWRITTEN)
def test_results_take_the_tiles_that_they_are_computed_from(name, route, device):
    call = arguments(name, F16, 200, 136, 72, device)
    mine, spent = with_spent_sides(*call)
    results = run(route, mine, spent)
    assert overwritten(results, mine[2]) == OVERWRITTEN[name]
    assert_right(results, *call)


@pytest.mark.parametrize(
    ("name", "taken"), [("times slope", [None] * 2), ("two results", [None, 1, 0, None])]
)
def test_after_cublas_the_product_is_overwritten_first(name, taken, device):
    call = arguments(name, F16, 70, 130, 24, device)
    mine, spent = with_spent_sides(*call)
    results = run(routes.CUBLAS, mine, spent)
    assert overwritten(results, mine[2]) == taken
    assert_right(results, *call)


def test_a_softmax_is_normalised_in_its_mask(device):
    call = (
        *arguments("times slope", F16, 70, 130, 24, device)[:3],
        "v2; s0: tile; t0 = add(acc, s0); softmax t0",
    )
    mine, spent = with_spent_sides(*call)
    results = run(routes.MEDIUM, mine, spent)
    assert overwritten(results, mine[2]) == [0]
    assert torch.equal(results[0], run(routes.MEDIUM, call, ())[0])


@pytest.mark.parametrize(
    "laid_out",
    [
        lambda x: x.T.contiguous().T,
        lambda x: torch.cat([x, x], 1)[:, :40],
        lambda x: torch.cat([x.flatten(), x.flatten()])[1 : 1 + x.numel()].view_as(x),
        lambda x: x[:1].expand_as(x),
    ],
    ids=["transposed", "with gaps", "not aligned", "expanded"],
)
def test_a_tile_that_is_not_laid_out_as_a_result_is_left(laid_out, device):
    a, b, (tile,), text = arguments("times slope", F16, 70, 40, 24, device)
    tile = laid_out(tile)
    before = tile.clone()
    assert_right(launch.gemm(a, b, [tile], text, spent=(0,)), a, b, [before], text)
    assert torch.equal(tile, before)


def test_only_the_call_that_spends_a_tile_loses_it(device, monkeypatch):
    call, seen = arguments("times slope", F16, 70, 40, 24, device), []
    monkeypatch.setattr(launch, "observers", [seen.append])
    for spent, taken in ((0,), 0), ((), None):
        assert overwritten(launch.gemm(*call, spent=spent), call[2]) == [taken, None]
    assert [problem.spent for problem in seen] == [(), ()]  # tuning runs these many times on one input


def peak(name, **options):
    torch.compiler.reset()
    trial = Trial(cases.CASES[name], "cuda")
    step = partial(trial.step(torch.compile(trial.module, dynamic=False, **options)), trial.inputs)
    step()
    return cuda.peak_bytes(step)


def test_the_reference_network_trains_in_no_more_memory_than_with_inductor(on_stub):
    ours, inductor = (
        on_stub(peak, "reference-fp16-train", backend=each) for each in ("fusepass", "inductor")
    )
    assert ours <= inductor
