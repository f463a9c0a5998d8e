"""The demo runs from a checkout, and installed elsewhere from a wheel or a git URL."""

import os
import re
import subprocess

import pytest
import torch

from fusepass.benchmark import cases, runner
from fusepass.cli import demo
from tests.helpers import ROOT, python


def assert_is_the_demo(output):
    assert re.search(r"nodes +gemm_epilogue .*\n.*\nforward +0 -> 3 .*\nbackward +0 -> 3 ", output)
    assert "matmul+gelu_grad+bias_grad" in output
    assert re.findall(r"In (\w+), the output and 6 gradients are within", output) == ["float32", "float16"]
    assert len(output.splitlines()) <= 24
    assert output.endswith("print(fusepass.backend_report())\n")


def test_demo_in_the_interpreter():
    if torch.cuda.is_available():
        pytest.skip("the demo would use the GPU")
    output = python("-m", "fusepass", "demo").stdout
    assert_is_the_demo(output)
    assert "Triton's interpreter. So there is no speed to measure." in output


def test_the_demo_divides_the_times_that_it_measured(monkeypatch):
    def made_up(calls, *_):
        assert len(calls["eager"]()) == 1 + 6  # the output, and a gradient for each parameter
        return {"eager": [6000, 6000, 1e6], "inductor": [3000], "fusepass": [2000]}

    monkeypatch.setattr(runner, "race", made_up)
    table = demo.timings([cases.DEMO["cpu"][1]._replace(tiny=True)], torch.device("cpu"))
    assert re.search(r"float32 training +6.00 +3.00 +2.00 +3.00x +1.50x", table)


@pytest.mark.slow
def test_demo_measures_a_speedup():
    output = python("-m", "fusepass", "demo", TRITON_INTERPRET="0").stdout
    assert_is_the_demo(output)
    assert output.splitlines()[2].startswith("milliseconds")
    assert re.search(r"training( +\d+\.\d\d){3}( +\d+\.\d\dx){2}", output)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed(source, tmp_path):
    clone, site = tmp_path / "clone", tmp_path / "site"
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    if source == "wheel":
        python("-m", "build", "--outdir", tmp_path, clone, PYTHONPATH="")  # the sdist, then a wheel from that
    requirement = next(tmp_path.glob("*.whl"), f"git+{clone.as_uri()}")
    python("-m", "pip", "install", "--quiet", "--no-deps", "--target", site, requirement, PYTHONPATH="")
    assert not (site / "triton_kernels").exists()
    assert not (site / "patterns").exists()
    installed, own = (root / "cpu_kernels" / "source" for root in (site / "fusepass", clone))
    assert sorted(os.listdir(installed)) == sorted(os.listdir(own))

    environment = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    assert_is_the_demo(python(site / "bin" / "fusepass", "demo", **environment).stdout)
    found = "import sys, torch; torch.compile(torch.relu, backend='fusepass'); "
    found += "print(sys.modules['fusepass'].__file__)"
    assert python("-c", found, **environment).stdout.startswith(str(site))
