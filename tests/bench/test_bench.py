import json
import random
import sys
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from bench import cpu, pass_time
from bench.__main__ import main
from bench.measure import measure
from bench.results import load, save
from bench.targets import (
    CPU_TARGETS,
    DOES_NOT_APPLY,
    MEMORY,
    MET,
    MISSED,
    NOT_MEASURED,
    SPEEDUP,
    TARGETS,
    Target,
    judge,
)
from fusepass import explain
from fusepass.benchmark import cases, contenders, heads, models, runner, runtimes
from fusepass.benchmark.check import Check, WrongResult
from fusepass.benchmark.trial import Trial


def on_a_gpu(figures_by_case, failed=()):
    machine = {"device": "cuda", "card": "a made-up GPU"}
    return {"machine": machine, "cases": figures_by_case, "failed": dict.fromkeys(failed, "Traceback\n")}


def on_a_cpu(figures_by_case, instructions="none"):
    machine = {"device": "cpu", "16-bit instructions": instructions}
    return {"machine": machine, "cases": figures_by_case, "failed": {}}


def tiny(case):
    return case._replace(tiny=True)


def timed(fusepass, eager=100.0, inductor=120.0):
    times = {"eager": eager, "inductor": inductor, "fusepass": fusepass}
    return {name: {"graph_us": [us, us, 9 * us], "plain_us": [us] * 3} for name, us in times.items()}


@pytest.mark.slow
def test_a_run_writes_its_files_and_outlives_a_failed_case(tmp_path, monkeypatch, capsys):
    broken = cases.LINEAR._replace(name="broken", dtype=torch.int8)
    monkeypatch.setitem(cases.CASES, broken.name, broken)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    options = [
        "--tiny",
        "--isa",
        "avx2",
        "--out",
        str(tmp_path),
        "--contenders",
        "widened",
        "fusepass-export",
    ]

    assert main([cases.LINEAR.name, "broken", cases.CPU_LINEAR.name, *options]) == 1

    results = json.loads((tmp_path / "results.json").read_text())
    assert list(results["cases"]) == [cases.LINEAR.name, cases.CPU_LINEAR.name]
    assert "torch.int8" in results["failed"]["broken"]
    linear = results["cases"][cases.LINEAR.name]
    assert list(linear) == ["eager", "widened", "fusepass-export"]
    assert linear["fusepass-export"]["fused"] == ["matmul+bias+gelu"]
    assert len(linear["fusepass-export"]["plain_us"]) == runner.ROUNDS
    if torch.cpu.get_capabilities().get("avx2"):
        assert (results["machine"]["vectors"], results["machine"]["16-bit instructions"]) == ("AVX2", "none")
    table = (tmp_path / "results.md").read_text()
    assert "no measure of the kernels" in table and "broken: FAILED" in table
    assert table.count(NOT_MEASURED) == len(CPU_TARGETS)
    assert "--redraw" in capsys.readouterr().out


@pytest.mark.slow
def test_the_stub_gpu_gives_memory_and_launches_and_judges_no_speed(tmp_path):
    options = ["--device", "stub", "--out", str(tmp_path), "--contenders", "fusepass-export"]
    assert main([cases.LINEAR.name, *options]) == 0

    figures = json.loads((tmp_path / "results.json").read_text())["cases"][cases.LINEAR.name]
    tile = 8192 * 3072 * 2
    found = {name: (own["launches"], own["peak_bytes"]) for name, own in figures.items()}
    assert found == {"eager": (2, 2 * tile), "fusepass-export": (1, tile)}
    table = (tmp_path / "results.md").read_text()
    assert "No kernel ran" in table and table.count(NOT_MEASURED) == len(TARGETS) - len(CPU_TARGETS)


def test_a_resumed_run_measures_only_what_is_missing_or_failed(tmp_path, monkeypatch):
    earlier = on_a_gpu({cases.BERT.name: timed(80.0)}, failed=[cases.VIT.name])
    save(earlier, tmp_path / "results.json")
    worker = mock.Mock(**{"run.side_effect": [earlier["machine"], timed(50.0)]})
    monkeypatch.setattr("bench.run._worker", lambda *_: worker)
    monkeypatch.setitem(sys.modules, "matplotlib", None)

    assert main([cases.BERT.name, cases.VIT.name, "--resume", "--out", str(tmp_path)]) == 0

    measured = {cases.BERT.name: timed(80.0), cases.VIT.name: timed(50.0)}
    assert load([tmp_path / "results.json"]) == earlier | {"cases": measured, "failed": {}}


def test_runs_are_joined_and_redrawn_from_json(tmp_path):
    pytest.importorskip("matplotlib")
    paths = [tmp_path / "first.json", tmp_path / "second.json"]
    save(on_a_gpu({cases.BERT.name: timed(80.0)}, failed=[cases.VIT.name]), paths[0])
    save(on_a_gpu({cases.VIT.name: timed(50.0)}), paths[1])

    assert main(["--redraw", *map(str, paths), "--out", str(tmp_path)]) == 0

    table = (tmp_path / "results.md").read_text()
    assert "1.250x" in table and "2.000x" in table
    assert (tmp_path / "speedup.png").read_bytes().startswith(b"\x89PNG")

    save(on_a_gpu({}) | {"machine": {"device": "cpu"}}, paths[1])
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
    monkeypatch.setattr(runner, "race", lambda *args: pytest.fail("timed before the check"))
    with pytest.raises(WrongResult, match=f"wrong.*{message}"):
        measure(tiny(cases.RELU_MLP)._replace(contenders=["wrong"]), "cpu")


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
    verdict = judge(Target(cases.LINEAR, SPEEDUP, at_least=1.2), on_a_gpu({cases.LINEAR.name: figures}))
    assert (verdict.figure, verdict.status) == expected


@pytest.mark.parametrize(("extra", "status"), [(-(2**20), MET), (0, MET), (512, MISSED)])
def test_an_upper_bound_is_judged(extra, status):
    figures = {"inductor": {"peak_bytes": 2**30}, "fusepass": {"peak_bytes": 2**30 + extra}}
    results = on_a_gpu({cases.LINEAR.name: figures})
    assert judge(Target(cases.LINEAR, MEMORY, at_most=0), results).status == status


def test_a_target_for_every_case_needs_them_all_and_names_the_worst():
    target = Target(None, SPEEDUP, at_least=0.97)
    quick = {case.name: timed(100.0) for case in cases.QUICK["gpu"]}
    assert judge(target, on_a_gpu(quick)).status == MET
    assert judge(target, on_a_gpu(quick, failed=["another"])).status == NOT_MEASURED
    assert judge(target, on_a_gpu({cases.BERT.name: timed(100.0)})).status == NOT_MEASURED
    missed = judge(target, on_a_gpu({"slow": timed(125.0), "fast": timed(50.0)}))
    assert (missed.figure, missed.status) == ("0.800x at slow, the worst of 2", MISSED)


def test_a_head_is_checked_with_its_gradients():
    figures = measure(tiny(cases.TRAINED_LOSSES[0])._replace(contenders=["fusepass-export"]), "cpu")
    assert figures["fusepass-export"]["fused"] == ["matmul+cross_entropy"]


def test_a_head_is_judged_by_its_extra_memory():
    case = cases.LOSSES[0]
    results = on_a_gpu({case.name: {"inductor": {"extra_bytes": 1000}, "fusepass": {"extra_bytes": 50}}})
    verdicts = [judge(target, results) for target in TARGETS if target.case == case]
    assert [(each.figure, each.status) for each in verdicts] == [("", NOT_MEASURED), ("0.050x", MET)]


def test_the_quick_sets_and_the_int8_set_hold_every_target():
    for target in TARGETS:
        assert target.case in [None, *cases.INT8, *cases.QUICK["cpu" if target.on_cpu else "gpu"]]
    for target in CPU_TARGETS:
        needed = {target.figure.ours, *target.figure.peers} - {"eager"}
        for case in [target.case] if target.case else set(cases.QUICK["cpu"]) - set(target.apart_from):
            assert needed <= set(case.contenders)


def test_cases_are_listed_by_pattern(capsys):
    assert main(["--list", "smollm2-*"]) == 0
    assert capsys.readouterr().out.split() == ["smollm2-bf16-256"]
    assert cases.select(["serving", "training"]) == cases.SERVING + cases.TRAINING
    with pytest.raises(SystemExit):
        main(["--list", "smollm3-*"])
    assert "no case matches 'smollm3-*'" in capsys.readouterr().err


def test_every_command_takes_its_cases_from_the_one_table():
    for sets in cases.QUICK, cases.HEADLINES, cases.DEMO:
        assert {case.name for each in sets.values() for case in each} <= cases.CASES.keys()


def test_a_seed_draws_the_same_varied_cases():
    first, second = ([cases.drawn(own, "cpu") for _ in range(100)] for own in map(random.Random, (0, 0)))
    assert [case.name for case in first] == [case.name for case in second]
    assert len({(case.dtype, case.train, case.name.split("-")[0]) for case in first}) == 18


@pytest.mark.parametrize("kind", heads.LOSSES)
def test_each_head_trains_and_agrees_with_float64(kind):
    figures = measure(tiny(cases.head(kind, "fp32", 1, 1, 1, train=True, contenders=())), "cpu", budget=0.01)
    assert 0 < figures["eager"]["error"] < 1e-5


def verdicts_on_a_cpu(case, figures, **machine):
    results = on_a_cpu({case.name: figures}, **machine)
    return [judge(target, results)[2:] for target in CPU_TARGETS if target.case == case]


@pytest.mark.parametrize(("instructions", "status"), [("none", MET), ("fp16", MET), ("bf16", DOES_NOT_APPLY)])
def test_a_16_bit_target_is_for_a_cpu_without_such_instructions(instructions, status):
    verdicts = verdicts_on_a_cpu(cases.SMOLLM2[0], timed(25.0), instructions=instructions)
    assert verdicts == [("4.000x", status)]


@pytest.mark.parametrize(("seconds", "verdict"), [(23.0, ("1.150x", MET)), (25.0, ("1.250x", MISSED))])
def test_a_cold_start_is_judged_on_any_cpu(seconds, verdict):
    figures = {"inductor": {"cold_s": 20.0}, "fusepass": {"cold_s": seconds}}
    assert verdicts_on_a_cpu(cases.DECODING, figures, instructions="bf16") == [verdict]


@pytest.mark.parametrize(("instructions", "status"), [("avx512_vnni", MET), ("none", DOES_NOT_APPLY)])
def test_an_int8_target_is_for_a_cpu_with_such_instructions(instructions, status):
    results = on_a_cpu({cases.INT8_LORA.name: timed(40.0) | {"fusepass-unquantised": {"plain_us": [50.0]}}})
    results["machine"] |= {"16-bit instructions": "bf16", "int8 instructions": instructions}
    target = next(target for target in CPU_TARGETS if target.case == cases.INT8_LORA)
    assert judge(target, results)[2:] == ("1.250x", status)


@pytest.mark.parametrize("case", cases.INT8[-3:], ids=lambda case: case.name)
def test_a_quantised_case_is_checked_against_the_unquantised_model(case, monkeypatch):
    pytest.importorskip("torchao")
    monkeypatch.setitem(contenders.CONTENDERS, "fusepass-unquantised", lambda module, _: module)
    monkeypatch.setitem(contenders.CONTENDERS, "wrong", lambda module, _: lambda *x: 1.1 * module(*x))
    figures = runner.run(tiny(case)._replace(contenders=["fusepass-unquantised"]), "cpu", 0.01).figures
    assert figures["fusepass-unquantised"]["error"] < figures["eager"]["error"]
    assert case.train or 0.99 < figures["eager"]["cosine"][1] < 1
    with pytest.raises(WrongResult, match="wrong: result 0 is off"):
        runner.run(tiny(case)._replace(contenders=["wrong"]), "cpu", 0.01)


def test_a_run_judges_only_its_own_devices_targets():
    figures = {case.name: timed(10.0) for case in (*cases.QUICK["gpu"], *cases.QUICK["cpu"])}
    for results, on_cpu in [(on_a_cpu(figures), True), (on_a_gpu(figures), False)]:
        assert {target.on_cpu for target in TARGETS if judge(target, results).figure} == {on_cpu}


def test_a_slow_contender_gets_fewer_rounds(monkeypatch):
    clock, calls = [0.0], []

    def run(name, seconds):
        clock[0] += seconds
        calls.append(name)

    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    lengths = {"quick": 2**-6, "slow": 1, "endless": 64}
    samples = runner.race({name: partial(run, name, each) for name, each in lengths.items()}, "cpu", 3)

    assert samples == {"quick": [15625] * runner.ROUNDS, "slow": [1e6] * 3, "endless": [64e6]}
    assert (calls.count("slow"), calls.count("endless")) == (4, 1)
    assert calls[len(calls) // 2 :].count("slow") == 1  # its turns are spread over the whole race


def test_peak_memory_on_the_cpu_counts_what_is_held_at_once():
    def run():
        held = torch.empty(1000)
        for _ in range(3):
            torch.empty(500)
        return held

    assert cpu.peak_bytes(run) == 6000


def test_the_rivals_of_a_single_layer_pass_the_check():
    rivals = [
        "onednn",
        *["onnxruntime"] * runtimes.installed("onnxruntime"),
        "product",
        "fusepass-product",
        "export",
    ]
    figures = measure(tiny(cases.CPU_LINEAR)._replace(contenders=rivals), "cpu", budget=0.01)
    assert list(figures) == ["eager", *rivals]
    assert [name for name, own in figures.items() if "error" not in own] == ["product", "fusepass-product"]


def test_widening_by_hand_multiplies_in_fp32_and_leaves_torch_as_it_was():
    x, weight = torch.ones(1, 4, dtype=torch.bfloat16), torch.ones(2, 4, dtype=torch.bfloat16)
    linear, widened = F.linear, contenders.CONTENDERS["widened"](lambda *args: F.linear(*args), ())
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        assert widened(x, weight).dtype == torch.bfloat16
    (product,) = (event for event in profile.kineto_results.events() if event.name() == "aten::mm")
    assert product.dtypes() == ["float", "float"] and F.linear is linear


@pytest.mark.parametrize("case", [*cases.CPU_MODELS, *cases.SMOLLM2[:2]], ids=lambda case: case.name)
def test_a_model_for_the_cpu_runs_and_fuses(case):
    trial = Trial(tiny(case), "cpu")
    results = trial.step(trial.module)(trial.inputs)
    assert len(results) == 1 + case.train * len(list(trial.module.parameters()))
    assert any(row["fused"] for row in explain(torch.export.export(trial.module, trial.inputs)))


@pytest.mark.parametrize("case", [*cases.SERVING[2::2], *cases.TRAINING[1:]], ids=lambda case: case.name)
def test_a_case_of_the_named_sets_agrees_with_float64(case):
    trial = Trial(tiny(case), "cpu")
    assert 0 < Check(trial.exact(), trial.steady())("eager", trial.steady()) < 0.5


def test_a_batch_of_texts_is_padded():
    tokens, mask = Trial(tiny(cases.CASES["minilm-fp32-32x128"]), "cpu").inputs
    assert mask.sum(1).tolist() == [8, 4] and not tokens[mask == 0].any()


def test_the_decoding_step_gives_the_logits_of_the_whole_text():
    model, text = models.smollm2(8, tiny=True).module.model.eval(), torch.randint(101, (1, 9))
    step, mask = models.DecodingStep(model, text[:, :8]), (torch.arange(16) < 9).long()[None]
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(
                step(text[:, 8:], mask, torch.tensor([[8]])), model(text).logits[:, 8:]
            )


def test_with_dropout_a_contender_must_draw_inductors_masks(monkeypatch):
    monkeypatch.setitem(contenders.CONTENDERS, "inductor", lambda module, inputs: module)
    monkeypatch.setitem(contenders.CONTENDERS, "same", lambda module, inputs: module)
    monkeypatch.setitem(
        contenders.CONTENDERS, "other", lambda module, _: lambda *x: (torch.rand(1), module(*x))[1]
    )
    case = tiny(cases.TRAINING[0])
    assert list(runner.run(case._replace(contenders=["same"]), "cpu", 0.01).figures) == [
        "eager",
        "inductor",
        "same",
    ]
    with pytest.raises(WrongResult, match="other, against Inductor from the same seed"):
        runner.run(case._replace(contenders=["other"]), "cpu", 0.01)


@pytest.mark.slow
@pytest.mark.skipif(
    not all(map(runtimes.installed, ["openvino", "onnxruntime"])), reason="needs the bench group"
)
def test_the_runtimes_take_a_whole_model_with_its_mask_and_load_no_telemetry():
    case = tiny(cases.CASES["minilm-fp32-32x128"])._replace(contenders=["openvino", "onnxruntime"])
    assert list(measure(case, "cpu", budget=0.01)) == ["eager", "onnxruntime", "openvino"]
    assert "openvino_telemetry" not in sys.modules


def test_serving_is_summed_up_against_the_faster_runtime_and_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    runtimes = {"openvino": {"plain_us": [60.0]}, "onnxruntime": {"plain_us": [50.0]}}
    figures = {cases.SERVING[0].name: timed(40.0) | runtimes, cases.DECODING.name: timed(25.0, inductor=75.0)}
    results = on_a_cpu(figures | {cases.TRAINING[0].name: timed(50.0)})
    results["machine"] |= {"CPU": "a made-up CPU", "vectors": "AVX2", "threads": "2", "torch": "2"}
    save(results, tmp_path / "run.json")

    assert main(["--redraw", str(tmp_path / "run.json"), "--out", str(tmp_path)]) == 0

    summary = " ".join((tmp_path / "summary.md").read_text().split())
    assert (
        "| 1.25x | ONNX Runtime |" in summary and "| 3.00x | Inductor |" in summary and "| 2.00x |" in summary
    )
    assert "a made-up CPU" in summary and "target" not in summary.lower()
    assert (tmp_path / "serving.png").read_bytes().startswith(b"\x89PNG")


def test_the_chained_training_graph_is_whole():
    chained = pass_time.training(3)
    chained.graph.lint()
    assert not chained.graph.eliminate_dead_code()
    labels = [row["fused"] for row in explain(chained)]
    assert len(labels) == 3 * 12
    assert labels.count("matmul+bias+gelu") == labels.count("matmul+gelu_grad+bias_grad") == 3
