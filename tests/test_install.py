"""The demo runs from a checkout, and installed elsewhere from a wheel or a git URL."""

import re
import subprocess

import pytest

from tests.helpers import ROOT, python


def assert_is_the_demo(output):
    assert re.search(r"Kernels run (on .*|in Triton's interpreter)", output)
    assert re.search(r"fusepass.gemm_epilogue +0 +3 +0 +3\n", output)
    assert "matmul+gelu_grad+bias_grad" in output
    assert len(re.findall(r"float(32|16) .* ok\n", output)) == 14


def test_demo():
    assert_is_the_demo(python("-m", "fusepass", "demo", TRITON_INTERPRET="0").stdout)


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

    environment = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    assert_is_the_demo(python(site / "bin" / "fusepass", "demo", **environment).stdout)
    found = "import sys, torch; torch.compile(torch.relu, backend='fusepass'); "
    found += "print(sys.modules['fusepass'].__file__)"
    assert python("-c", found, **environment).stdout.startswith(str(site))
