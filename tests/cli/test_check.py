"""`fusepass check`. The parts that hang, crash or are wrong are fakes. A slow test runs the real ones."""

import functools
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from fusepass.benchmark import cases, contenders
from fusepass.benchmark.check import WrongResult
from fusepass.cli import main
from fusepass.cli.check import headlines, kernels, parts
from fusepass.cli.check.parts import Case, Part
from fusepass.runtime.target import target_for
from fusepass.runtime.verdicts import fallback
from fusepass.targets.triton.target import Triton
from fusepass.triton_kernels.common import gpus
from tests.helpers import python
from tests.triton_kernels.cases import GPUS

CPU = torch.device("cpu")
RIGHT = Case("fake", "right", functools.partial(dict, problem=None))


def hang(folder):
    compiler = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    (folder / "draft").write_text(f"{os.getpid()} {compiler.pid}")
    (folder / "draft").rename(folder / "started")
    time.sleep(600)


def crash():
    print("a driver's last words", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def is_running(pid):
    status = Path(f"/proc/{pid}/status")
    return status.exists() and "zombie" not in status.read_text()


@pytest.fixture
def time_is_up_once_it_hangs(tmp_path, monkeypatch):
    """A real limit would race with the start of the process."""
    wait = subprocess.Popen.wait

    def impatient(process, timeout):
        while process.poll() is None and timeout == 150:
            if (tmp_path / "started").exists():
                (tmp_path / "started").rename(tmp_path / "pids")
                return wait(process, 0)
            time.sleep(0.05)
        return wait(process, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", impatient)


def test_a_hang_and_a_crash_lose_only_the_rest_of_their_parts(
    tmp_path, time_is_up_once_it_hangs, monkeypatch, capfd
):
    hangs = Part("hanging", [RIGHT, Case("fake", "hangs", functools.partial(hang, tmp_path)), RIGHT])
    raises = Case("other", "raises", functools.partial(int, "x"))
    crashes = Part("crashing", [raises, RIGHT._replace(subject="other"), Case("other", "crashes", crash)])
    times = {"eager": 6.0, "inductor": 3.0, "fusepass": 2.0}
    timed = Case("model", "small", functools.partial(dict, problem=None, fused=2, milliseconds=times))
    monkeypatch.setattr(kernels, "parts", lambda *_: [hangs, crashes])
    monkeypatch.setattr(headlines, "parts", lambda *_: [Part("timed", [timed])])
    assert main(["check"]) == 1
    out, err = capfd.readouterr()
    assert re.search(r"\| fake +\| 1 of 3 +\| timed out +\|\n\| other +\| 1 of 3 +\| failed +\|", out)
    assert re.search(r"\| model, small +\| ok +\| +2 \| +6 \| +3 \| +2 \| 3.00x +\| 1.50x +\|", out)
    assert out.splitlines()[-3:] == [
        "- fake, hangs: its part did not finish in 150 s; --timeout sets that",
        "- other, raises: invalid literal for int() with base 10: 'x'",
        "- other, crashes: its process was ended by a signal (Killed): a driver's last words",
    ]
    assert re.search(r"\[1 of 3\] hanging: timed out, \d+ s\n", err)
    assert err.endswith("fusepass: 3 of 7 checks failed\n")
    assert not any(map(is_running, (tmp_path / "pids").read_text().split()))


def test_json_has_a_row_for_a_part_that_never_starts(monkeypatch, capfd):
    monkeypatch.setattr(kernels, "parts", lambda *_: [])
    monkeypatch.setattr(headlines, "parts", lambda *_: [Part("timed", [RIGHT, RIGHT])])
    assert main(["check", "--json", "--timeout", "0"]) == 1
    found = json.loads(capfd.readouterr().out)
    assert list(found) == ["ok", "machine", "kernels", "checks", "cases"] and found["ok"] is False
    assert [row["status"] for row in found["cases"]] == [parts.TIMED_OUT, parts.NOT_RUN]
    assert main(["check", "--timeout", "0"]) == 1
    assert re.search(r"\| fake, right +\| timed out +\|", capfd.readouterr().out)


def test_a_device_without_kernels_has_nothing_to_fail(in_aten, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["check"]) == 0
    assert "there are no kernels for this CPU" in capsys.readouterr().out


def test_an_unknown_kernel_to_turn_off_is_named(monkeypatch, capsys):
    monkeypatch.setenv("FUSEPASS_DISABLE", "hoper")
    assert main(["check"]) == 2
    assert "'hoper'" in capsys.readouterr().err


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.arch)
def test_every_tile_of_a_gpu_is_checked_at_a_ragged_or_a_large_size(gpu, monkeypatch):
    monkeypatch.setattr(gpus, "gpu_of", lambda device: gpu)
    found = kernels.parts(Triton(gpu), CPU)
    cases = [case for part in found for case in part.cases]
    problems = [case.run.args[0] for case in cases if case.subject != "pointwise"]
    tiles = {str(algo) for problem in problems for algo in fallback.kernels_for(problem)}
    assert {case.subject for case in cases} == {*tiles, "pointwise"} and len(tiles) >= 6
    assert len(found) == 2 + (gpu.arch == gpus.HOPPER)


def test_a_kernel_that_is_turned_off_is_left_out(in_cpp, monkeypatch):
    monkeypatch.setenv("FUSEPASS_DISABLE", "tiles")
    names = [part.name for part in kernels.parts(target_for(CPU), CPU)]
    assert names == ["the few-rows kernel", "the pointwise kernel"]


@pytest.mark.parametrize(
    ("spoiled", "message"), [((), None), ((1,), "values"), ((4,), "1 of 3 repeats")], ids=str
)
def test_a_wrong_value_and_a_rare_race_both_show(spoiled, message, in_cpp, monkeypatch):
    target, calls = target_for(CPU), []
    right = type(target).product_plan

    def product_plan(*args):
        def plan(*inputs):
            calls.append(results := right(*args)(*inputs))
            results[0][-1, -1] += len(calls) in spoiled
            return results

        return plan

    monkeypatch.setattr(type(target), "product_plan", product_plan)
    problem, algo, _ = kernels.parts(target, CPU)[0].cases[0].run.args
    found = kernels.check(problem, algo, 3)["problem"]
    assert message in found if message else found is None


def test_each_epilogue_passes_on_each_kernel(device):
    device = torch.empty(0, device=device).device  # with its index
    found = kernels.parts(target_for(device), device)
    cases = {
        (part.name, case.name.split()[0]): case
        for part in found
        for case in part.cases
        if "M=3," in case.name
    }
    assert len(cases) >= 10 and [case.run() for case in cases.values()] == [{"problem": None}] * len(cases)


@pytest.mark.parametrize("case", cases.HEADLINES["gpu"], ids=lambda case: case.name)
def test_a_headline_case_is_held_to_float64(case, monkeypatch):
    def measured(factor):
        monkeypatch.setitem(contenders.CONTENDERS, "inductor", lambda model, _: model)
        monkeypatch.setitem(
            contenders.CONTENDERS, "fusepass", lambda model, _, **__: lambda *x: model(*x) * factor
        )
        return headlines.measure(case._replace(dtype=torch.float32, tiny=True), CPU)

    monkeypatch.setattr(headlines, "_SECONDS", 0)
    assert list(measured(1)["milliseconds"]) == ["eager", "inductor", "fusepass"]
    with pytest.raises(WrongResult, match="fusepass: result 0 is off"):
        measured(1.001)


@pytest.mark.slow
def test_this_machine_passes():
    arguments = "check", "--json", "--timeout", "900"  # other tests share the cores
    found = json.loads(python("-m", "fusepass", *arguments, TRITON_INTERPRET="0").stdout)
    assert found["ok"] and len(found["checks"]) > 40 and len(found["cases"]) == 4
    assert all(row["status"] == parts.OK for row in found["checks"] + found["cases"])
