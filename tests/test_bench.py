import json
import sys

import pytest
import torch
import torch.nn.functional as F

from bench import cases, contenders, pass_time, timing
from bench.__main__ import main
from bench.check import Check, WrongResult
from bench.measure import measure
from bench.results import load, save
from bench.targets import MEMORY, MET, MISSED, NOT_MEASURED, SPEEDUP, TARGETS, Target, judge
from fusepass import explain


def on_a_card(figures_by_case, failed=()):
    machine = {"device": "cuda", "card": "a made-up card"}
    return {"machine": machine, "cases": figures_by_case, "failed": dict.fromkeys(failed, "Traceback\n")}


def timed(fusepass, eager=100.0, inductor=120.0):
    times = {"eager": eager, "inductor": inductor, "fusepass": fusepass}
    return {name: {"graph_us": [us, us, 9 * us], "plain_us": [us] * 3} for name, us in times.items()}


def test_a_run_writes_its_files_and_outlives_a_failed_case(tmp_path, monkeypatch, capsys):
    broken = cases.LINEAR._replace(name="broken", dtype=torch.int8)
    monkeypatch.setitem(cases.CASES, broken.name, broken)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setenv("TRITON_INTERPRET", "0")  # timing the interpreter would take most of a minute
    options = ["--device", "cpu", "--out", str(tmp_path), "--contenders", "cublaslt", "fusepass-export"]

    assert main([cases.LINEAR.name, cases.RELU_MLP.name, "broken", *options]) == 1

    results = json.loads((tmp_path / "results.json").read_text())
    assert list(results["cases"]) == [cases.LINEAR.name, cases.RELU_MLP.name]
    assert "torch.int8" in results["failed"]["broken"]
    linear = results["cases"][cases.LINEAR.name]
    assert list(linear) == ["eager", "cublaslt", "fusepass-export"]
    assert linear["fusepass-export"]["fused"] == ["matmul+bias+gelu"]
    assert len(linear["fusepass-export"]["plain_us"]) == len(linear["eager"]["host_us"]) == timing.ROUNDS
    table = (tmp_path / "results.md").read_text()
    assert "no measure of the kernels" in table and "broken: FAILED" in table
    assert table.count(NOT_MEASURED) == len(TARGETS)
    assert "--redraw" in capsys.readouterr().out


def test_the_stub_card_gives_memory_and_launches_and_judges_no_speed(tmp_path):
    options = ["--device", "stub", "--out", str(tmp_path), "--contenders", "fusepass-export"]
    assert main([cases.LINEAR.name, *options]) == 0

    figures = json.loads((tmp_path / "results.json").read_text())["cases"][cases.LINEAR.name]
    tile = 8192 * 3072 * 2
    found = {name: (own["launches"], own["peak_bytes"]) for name, own in figures.items()}
    assert found == {"eager": (2, 2 * tile), "fusepass-export": (1, tile)}
    table = (tmp_path / "results.md").read_text()
    assert "No kernel ran" in table and table.count(NOT_MEASURED) == len(TARGETS)


def test_runs_are_joined_and_redrawn_from_json(tmp_path):
    pytest.importorskip("matplotlib")
    paths = [tmp_path / "first.json", tmp_path / "second.json"]
    save(on_a_card({cases.BERT.name: timed(80.0)}, failed=[cases.VIT.name]), paths[0])
    save(on_a_card({cases.VIT.name: timed(50.0)}), paths[1])

    assert main(["--redraw", *map(str, paths), "--out", str(tmp_path)]) == 0

    table = (tmp_path / "results.md").read_text()
    assert "1.250x" in table and "2.000x" in table
    assert (tmp_path / "speedup.png").read_bytes().startswith(b"\x89PNG")

    save(on_a_card({}) | {"machine": {"device": "cpu"}}, paths[1])
    with pytest.raises(ValueError, match="different machines"):
        load(paths)


def wrong_activation(module, inputs):
    return lambda x, up, up_bias, *down: F.linear(F.gelu(F.linear(x, up, up_bias)), *down)


def zeroed_gradient(module, inputs):
    return lambda *args: module(*args[:-1], args[-1].detach() + 0 * args[-1])


def not_a_number(module, inputs):
    return lambda *args: module(*args) * torch.nan


@pytest.mark.parametrize(
    ("contender", "message"),
    [(wrong_activation, "result 0 is off"), (zeroed_gradient, "result 5 is off"), (not_a_number, "NaN")],
)
def test_a_wrong_contender_is_refused_before_timing(contender, message, monkeypatch):
    monkeypatch.setitem(contenders.CONTENDERS, "wrong", contender)
    monkeypatch.setattr(timing, "race", lambda *args: pytest.fail("timed before the check"))
    with pytest.raises(WrongResult, match=f"wrong.*{message}"):
        measure(cases.RELU_MLP, ["wrong"], "cpu")


def test_the_check_refuses_tf32_accuracy_in_fp32():
    exact = torch.randn(1000, dtype=torch.float64)
    check = Check((exact,), (exact.float(),))
    assert check("rounded", (exact.float(),)) < 1e-7
    with pytest.raises(WrongResult):
        check("tf32", (exact.half().float(),))  # both have 10 bits of mantissa


@pytest.mark.parametrize(
    ("figures", "expected"),
    [
        (timed(80.0), ("1.250x", MET)),
        (timed(90.0), ("1.111x", MISSED)),
        (timed(80.0, inductor=88.0), ("1.100x", MISSED)),
        ({name: each for name, each in timed(10.0).items() if name != "inductor"}, ("", NOT_MEASURED)),
    ],
)
def test_a_speedup_is_judged_by_medians_against_the_faster_peer(figures, expected):
    verdict = judge(Target(cases.LINEAR, SPEEDUP, at_least=1.2), on_a_card({cases.LINEAR.name: figures}))
    assert (verdict.figure, verdict.status) == expected


@pytest.mark.parametrize(("extra", "status"), [(-(2**20), MET), (0, MET), (512, MISSED)])
def test_an_upper_bound_is_judged(extra, status):
    figures = {"inductor": {"peak_bytes": 2**30}, "fusepass": {"peak_bytes": 2**30 + extra}}
    results = on_a_card({cases.LINEAR.name: figures})
    assert judge(Target(cases.LINEAR, MEMORY, at_most=0), results).status == status


def test_a_target_for_every_case_needs_them_all_and_names_the_worst():
    target = Target(None, SPEEDUP, at_least=0.97)
    quick = {case.name: timed(100.0) for case in cases.QUICK}
    assert judge(target, on_a_card(quick)).status == MET
    assert judge(target, on_a_card(quick, failed=["another"])).status == NOT_MEASURED
    assert judge(target, on_a_card({cases.BERT.name: timed(100.0)})).status == NOT_MEASURED
    missed = judge(target, on_a_card({"slow": timed(125.0), "fast": timed(50.0)}))
    assert (missed.figure, missed.status) == ("0.800x at slow, the worst of 2", MISSED)


def test_a_head_is_checked_with_its_gradients_and_judged_by_its_extra_memory():
    case = cases.TRAINED_LOSSES[0]
    figures = measure(case, ["fusepass-export"], "cpu")
    assert figures["fusepass-export"]["fused"] == ["matmul+cross_entropy"]
    results = on_a_card({case.name: {"inductor": {"extra_bytes": 1000}, "fusepass": {"extra_bytes": 150}}})
    verdicts = [judge(target, results) for target in TARGETS if target.case == case]
    assert [(each.figure, each.status) for each in verdicts] == [("", NOT_MEASURED), ("0.150x", MET)]


def test_the_quick_set_holds_every_target():
    assert {target.case for target in TARGETS} - {None} <= set(cases.select([]))


def test_the_chained_training_graph_is_whole():
    chained = pass_time.training(3)
    chained.graph.lint()
    assert not chained.graph.eliminate_dead_code()
    labels = [row["fused"] for row in explain(chained)]
    assert len(labels) == 3 * 12
    assert labels.count("matmul+bias+gelu") == labels.count("matmul+gelu_grad+bias_grad") == 3
