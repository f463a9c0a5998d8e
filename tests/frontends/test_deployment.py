"""AOTInductor packages, built here and run in a fresh process."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusepass
from fusepass.testing import assert_node_counts
from tests.helpers import FUSED, ROOT, export

pytestmark = pytest.mark.slow

RUN = """
import sys, torch
package, examples, *modules = sys.argv[1:]
for module in modules:
    __import__(module)
model = torch._inductor.aoti_load_package(package)
for x, expected in torch.load(examples):
    torch.testing.assert_close(tuple(model(x)), expected)
print("fusepass" in sys.modules)
"""


class Model(nn.Module):
    """Needs both ops, an overload with two results, and a side input whose size is dynamic."""

    def __init__(self):
        super().__init__()
        self.first, self.gate, self.up, self.down = (nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        before = self.first(x)
        h = before.relu()
        return self.down(F.silu(self.gate(h)) * self.up(h)).tanh() + x, before


@pytest.fixture
def program(tmp_path):
    model, batch = Model(), torch.export.Dim("batch")
    with torch.no_grad():
        inputs = (torch.randn(size, 3, 16) for size in (1, 4, 37))
        torch.save([(x, model(x)) for x in inputs], tmp_path / "examples.pt")
    fused = fusepass.fuse(export(model, torch.randn(4, 3, 16), dynamic_shapes=({0: batch},)))
    assert_node_counts(fused, {FUSED: 2, "fusepass.gated_epilogue": 1})
    return fused


def package(program, folder):
    torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))


def run_package(folder, *modules):
    command = [sys.executable, "-c", RUN, folder / "model.pt2", folder / "examples.pt", *modules]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)


def test_a_fused_package_runs_any_batch_once_fusepass_is_imported(program, tmp_path):
    package(program, tmp_path)
    done = run_package(tmp_path, "fusepass")
    assert done.returncode == 0, done.stderr
    assert "Could not find schema for fusepass::" in run_package(tmp_path).stderr


def test_an_unfused_package_needs_no_fusepass(program, tmp_path):
    package(fusepass.unfuse(program), tmp_path)
    done = run_package(tmp_path)
    assert (done.returncode, done.stdout) == (0, "False\n"), done.stderr
