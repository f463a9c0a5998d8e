"""Recording, checking and storing. The clock is made up, so these run without a card."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fusepass.runtime import launch
from fusepass.triton_kernels import cards, choice, plans, routes, tuned, tuning
from tests.kernels.cases import A100, F16, H100, arguments, sketch


def record(device, *names, rows=24):
    with tuning.recording() as calls:
        for name in names:
            launch.gemm(*arguments(name, F16, rows, 32, 16, device))
    return calls


@pytest.fixture
def clock(monkeypatch):
    """The decode tile takes 1 microsecond, the medium one 2, and anything else 3."""
    times = {routes.DECODE: 1.0, routes.MEDIUM: 2.0}
    monkeypatch.setattr(tuning, "_card", cards.card_of)
    monkeypatch.setattr(
        tuning, "_race", lambda calls, device: {route: times.get(route, 3.0) for route in calls}
    )


def test_recording_collects_distinct_calls_from_any_thread(device):
    forward, backward = (arguments(name, F16, 4, 8, 8, device) for name in ("gelu", "times slope"))
    launch.gemm(*forward)
    with tuning.recording() as calls, ThreadPoolExecutor(1) as pool:
        launch.gemm(*forward)
        launch.gemm(*forward)
        pool.submit(launch.gemm, *backward).result()
    launch.gemm(*arguments("masked", F16, 4, 8, 8, device))
    assert [call.bound.epilogue.sides for call in calls] == [("row",), ("tile",)]


def test_measure_stores_the_fastest_route_of_each_case(clock, device):
    calls = record(device, "gelu", "gelu+slope", "masked") + record(device, "gelu", rows=30)
    generator_state = torch.get_rng_state()
    rows = tuning.measure(calls)
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert [(row["case"], row["route"], row["microseconds"]) for row in rows if row["chosen"]] == [
        ("float16 M<=32 N=32 K=16", str(routes.DECODE), 2.0),
        ("float16 M<=32 N=32 K=16 tile", str(routes.DECODE), 1.0),
    ]
    assert str(routes.CUBLAS) in {row["route"] for row in json.loads(json.dumps(rows))}
    assert set(tuned.load(cards.card_of(torch.device(device))).values()) == {routes.DECODE}


def test_gated_batch_is_a_case_of_its_own(clock, device):
    with tuning.recording() as calls:
        launch.gemm(*arguments("gated dropout", F16, 6, 8, 8, device, batch=(3, 1)))
    rows = tuning.measure(calls)
    assert {row["case"] for row in rows} == {"float16 M<=8 N=8 K=8 batch<=4 gated tile"}
    assert all(row["microseconds"] for row in rows)


def test_wrong_route_cannot_win(clock, device, monkeypatch):
    calls, right = record(device, "gelu"), plans.product_plan

    def broken(problem, route, card):
        plan = right(problem, route, card)
        return (lambda *inputs: (plan(*inputs)[0].roll(1),)) if route == routes.DECODE else plan

    monkeypatch.setattr(plans, "product_plan", broken)
    with pytest.warns(UserWarning, match="wrong result"):
        rows = {row["route"]: row for row in tuning.measure(calls)}
    assert rows[str(routes.DECODE)]["microseconds"] is None
    assert rows[str(routes.MEDIUM)]["chosen"]


def test_measure_needs_a_card():
    with pytest.raises(tuning.TuningError, match="NVIDIA card"):
        tuning.measure([sketch("gelu", F16, 8, 8, 8)])


def test_stored_route_overrides_the_rule_on_its_own_card(monkeypatch):
    problem, before = sketch("gelu", F16, 8192, 3072, 768), choice.fingerprint()
    assert choice.route(problem, H100) == routes.TURNS
    tuned.save(H100, {choice.case_of(problem).key: routes.CUBLAS})
    assert choice.route(sketch("gelu+slope", F16, 5000, 3072, 768), H100) == routes.CUBLAS
    assert choice.route(sketch("gelu", F16, 4096, 3072, 768), H100) == routes.TURNS
    assert choice.route(problem, A100) == routes.LARGE
    assert choice.fingerprint() != before
    assert "tuning" in choice.why_slower(problem.bound, problem.size, H100)


def test_stored_route_is_not_used_for_a_layout_that_it_cannot_serve():
    problem = sketch("gelu", F16, 8192, 3072, 771)
    tuned.save(H100, {choice.case_of(problem).key: routes.TURNS})
    assert choice.route(problem, H100) == routes.CUBLAS


def test_saving_keeps_earlier_routes_and_leaves_one_file():
    tuned.save(H100, {"first": routes.WIDE})
    tuned.save(H100, {"second": routes.MEDIUM})
    assert tuned.load(H100) == {"first": routes.WIDE, "second": routes.MEDIUM}
    assert list(tuned.directory().iterdir()) == [tuned.path_for(H100)]


@pytest.mark.parametrize("content", [b"", b'{"a": ', b"[]", b'{"a": "no such route"}', b'{"a": []}', b"\xff"])
def test_damaged_file_is_named(content):
    tuned.directory().mkdir(parents=True)
    tuned.path_for(H100).write_bytes(content)
    with pytest.raises(tuned.TuningError, match=r"NVIDIA-H100.*\.json is damaged.*delete it"):
        choice.route(sketch("gelu", F16, 8192, 3072, 768), H100)
