"""Recording, checking and storing. The clock is made up, so these run without a card."""

import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fusepass
from fusepass.runtime import launch
from fusepass.targets.triton import tuned, tuning
from fusepass.targets.triton.target import Triton, fingerprint
from fusepass.triton_kernels.common import cards, plans
from tests.helpers import export, mlp
from tests.triton_kernels import routes
from tests.triton_kernels.cases import A100, BF16, F16, F32, H100, arguments, sketch


def record(device, *names, rows=24, dtype=F16):
    with tuning.recording() as calls:
        for name in names:
            launch.gemm(*arguments(name, dtype, rows, 32, 16, device))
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
    assert [str(*call.bound.epilogue.sides) for call in calls] == ["row", "tile"]


def test_measure_stores_the_fastest_route_of_each_case(clock, device):
    calls = record(device, "gelu", "gelu+slope", "masked") + record(device, "gelu", rows=30)
    generator_state = torch.get_rng_state()
    rows = tuning.measure(calls)
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert [(row["case"], row["route"], row["microseconds"]) for row in rows if row["chosen"]] == [
        ("float16 M<=32 N=32 K=16", str(routes.DECODE), 2.0),
        ("float16 M<=32 N=32 K=16 tile", str(routes.DECODE), 1.0),
    ]
    assert str(routes.LIBRARY) in {row["route"] for row in json.loads(json.dumps(rows))}
    assert set(tuned.load(cards.card_of(torch.device(device))).values()) == {str(routes.DECODE)}


def test_gated_batch_is_a_case_of_its_own(clock, device):
    with tuning.recording() as calls:
        launch.gemm(*arguments("gated dropout", F16, 6, 8, 8, device, batch=(3, 1)))
    rows = tuning.measure(calls)
    assert {row["case"] for row in rows} == {"float16 M<=8 N=8 K=8 batch<=4 gated tile"}
    assert all(row["microseconds"] for row in rows)


def spoil(monkeypatch, spoiled, value):
    """Makes these routes write `value` to one element of their first result."""
    right = plans.product_plan

    def broken(problem, route, card):
        def plan(*inputs):
            results = right(problem, route, card)(*inputs)
            results[0].view(-1)[results[0].argmax()] = value
            return results

        return plan if route in spoiled else right(problem, route, card)

    monkeypatch.setattr(plans, "product_plan", broken)


@pytest.mark.parametrize("value", [0, torch.nan])
@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
def test_wrong_route_cannot_win(clock, device, dtype, value, monkeypatch):
    calls = record(device, "gelu", dtype=dtype)
    winner = next(row["route"] for row in tuning.measure(calls) if row["chosen"])
    spoil(monkeypatch, [route for route in [routes.LIBRARY, *routes.PORTABLE] if str(route) == winner], value)
    with pytest.warns(UserWarning, match="wrong result.*1 of 768 values"):
        rows = tuning.measure(calls)
    assert [row["route"] for row in rows if row["microseconds"] is None] == [winner]
    assert [row["route"] != winner for row in rows if row["chosen"]] == [True]


def test_nothing_is_stored_if_no_route_is_right(clock, device, monkeypatch):
    calls = record(device, "gelu")
    spoil(monkeypatch, [routes.LIBRARY, *routes.PORTABLE], 0)
    with pytest.warns(UserWarning, match="wrong result"):
        assert not any(row["chosen"] or row["microseconds"] for row in tuning.measure(calls))
    assert not tuned.directory().exists()


@pytest.mark.filterwarnings("error:.*please report it")
@pytest.mark.parametrize("exported", [False, True], ids=["compiled", "exported"])
def test_tune_stores_a_checked_winner_for_each_product_of_a_training_step(clock, device, exported):
    def loss(x, w, head, labels):
        return F.cross_entropy(F.gelu(x @ w) @ head, labels)

    args = [torch.randn(size).to(device, F16).requires_grad_() for size in [(24, 16), (16, 32), (32, 40)]]
    args += [torch.arange(24, device=device)]
    rows = fusepass.tune(*([export(loss, *args)] if exported else [loss, *args]), backward=True)
    chosen = {row["case"]: row["route"] for row in rows if row["chosen"]}
    assert all(row["microseconds"] for row in rows)
    assert "float16 M<=32 N=32 K=16" in chosen and any("N=40 K=32" in case for case in chosen)
    stored = tuned.load(cards.card_of(torch.device(device)))
    assert {case: str(route) for case, route in stored.items()} == chosen


def test_tune_says_when_nothing_fuses(device):
    with pytest.raises(tuning.TuningError, match="no fused product ran"):
        fusepass.tune(export(mlp(torch.nn.Identity(), device=device), torch.ones(4, 16, device=device)))


def test_measure_needs_a_card():
    with pytest.raises(tuning.TuningError, match="on a card"):
        tuning.measure([sketch("gelu", F16, 8, 8, 8)])


def test_stored_route_overrides_the_rule_on_its_own_card(monkeypatch):
    problem, before = sketch("gelu", F16, 8192, 3072, 768), fingerprint()
    assert Triton(H100).route(problem) == routes.TURNS
    tuned.save(H100, {tuned.key(problem): routes.LIBRARY})
    assert Triton(H100).route(sketch("gelu+slope", F16, 5000, 3072, 768)) == routes.LIBRARY
    assert Triton(H100).route(sketch("gelu", F16, 4096, 3072, 768)) == routes.TURNS
    assert tuned.route(problem, A100) is None
    assert fingerprint() != before
    assert "tuning" in Triton(H100).why_slower(problem.bound, problem.size, False)


def test_stored_route_is_not_used_for_a_layout_that_it_cannot_serve():
    problem = sketch("gelu", F16, 8192, 3072, 771)
    tuned.save(H100, {tuned.key(problem): routes.TURNS})
    assert Triton(H100).route(problem) == routes.LIBRARY


def test_saving_keeps_earlier_routes_and_leaves_one_file():
    tuned.save(H100, {"first": routes.LARGE})
    tuned.save(H100, {"second": routes.MEDIUM})
    assert tuned.load(H100) == {"first": str(routes.LARGE), "second": str(routes.MEDIUM)}
    assert list(tuned.directory().iterdir()) == [tuned.path_for(H100)]


def as_another_users(path, monkeypatch):
    """Root may read any file, so no permissions would do."""
    path.write_text("{}")
    read = Path.read_bytes

    def refuse(self):
        if self == path:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return read(self)

    monkeypatch.setattr(Path, "read_bytes", refuse)


UNUSABLE = {
    "No such file": lambda path, _: path.symlink_to("nowhere"),
    "symbolic links": lambda path, _: path.symlink_to(path),
    "Permission denied": as_another_users,
    "not a regular file": lambda path, _: os.mkfifo(path),
    "damaged .Expecting value": lambda path, _: path.write_text('{"a": '),
    "damaged .*decode": lambda path, _: path.write_bytes(b"\xff"),
    "damaged .*a kernel's name": lambda path, _: path.write_text('{"a": []}'),
}


@pytest.mark.parametrize("cause", UNUSABLE)
def test_a_file_that_cannot_be_used_is_named_and_stops_only_saving(cause, monkeypatch):
    tuned.directory().mkdir(parents=True)
    UNUSABLE[cause](tuned.path_for(H100), monkeypatch)
    fingerprint()  # every compile takes it, on a CPU too
    with pytest.warns(UserWarning, match=rf"NVIDIA-H100.*\.json .*{cause}.*built-in rule"):
        assert Triton(H100).route(sketch("gelu", F16, 8192, 3072, 768)) == routes.TURNS
    with pytest.raises(tuned.TuningError, match=rf"{cause}.*delete it"):
        tuned.save(H100, {"case": routes.LARGE})
