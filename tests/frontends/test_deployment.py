"""AOTInductor packages, built here and run in a fresh process."""

import re
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusepass
from fusepass.cli import main
from fusepass.testing import assert_node_counts
from tests.helpers import ALWAYS, FUSED, export, mlp, python
from tests.runtime.test_self_check import one_value, spoil

pytestmark = pytest.mark.slow

# Importing fusepass fails here, and so would compiling.
RUN = """
import sys, torch
sys.modules["fusepass"] = None
model = torch._inductor.aoti_load_package(sys.argv[1])
for x, expected in torch.load(sys.argv[2]):
    torch.testing.assert_close(tuple(model(x)), expected)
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


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, in_cpp):
    return request.param


@pytest.fixture
def program(tmp_path, device):
    model, batch = Model().to(device), torch.export.Dim("batch")
    with torch.no_grad():
        inputs = (torch.randn(size, 3, 16, device=device) for size in (1, 4, 37, 0))
        torch.save([(x, model(x)) for x in inputs], tmp_path / "examples.pt")
    return export(model, torch.randn(4, 3, 16, device=device), dynamic_shapes=({0: batch},))


def assert_serves(folder):
    python(
        "-c", RUN, folder / "model.pt2", folder / "examples.pt", CXX="false", FUSEPASS_CACHE_DIR="/nowhere"
    )


def kernels_in(path):
    with zipfile.ZipFile(path) as archive:
        code = "".join(
            archive.read(name).decode() for name in archive.namelist() if name.endswith("wrapper.cpp")
        )
    return len(re.findall(r"^ +(?:fusepass_kernel|call_fusepass_portable)_\d+\(", code, re.M))


def test_a_package_runs_any_batch_with_no_fusepass_and_no_compiler(program, device, tmp_path):
    path = fusepass.package(program, tmp_path / "model.pt2", inductor_configs=dict(ALWAYS))
    assert_serves(tmp_path)
    report = fusepass.backend_report()
    assert all(row["fused"] for row in report)
    # On a CPU the gated MLP is one call.
    assert [row["linked"] for row in report] == [None, *["chained" if device == "cpu" else None] * 3]
    assert kernels_in(path) == (2 if device == "cpu" else 3)


def test_aotinductor_embeds_the_kernels_of_a_fused_program(program, tmp_path):
    fused = fusepass.fuse(program)
    assert_node_counts(fused, {FUSED: 2, "fusepass.gated_epilogue": 1})
    path = torch._inductor.aoti_compile_and_package(fused, package_path=str(tmp_path / "model.pt2"))
    assert_serves(tmp_path)
    assert kernels_in(path) == 3


def test_a_package_runs_from_cpp(tmp_path, in_cpp):
    model, x = mlp(), torch.randn(50, 16)
    fusepass.package(
        export(model, x[:4], dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)), tmp_path / "model.pt2"
    )
    x.numpy().tofile(tmp_path / "x")
    folder = Path(torch.__file__).parent
    flags = f"-I{folder}/include", f"-L{folder}/lib", f"-Wl,-rpath,{folder}/lib"
    # The package needs libtorch.so, of which the program itself uses no name.
    flags += "-Wl,--no-as-needed", "-ltorch", "-ltorch_cpu", "-lc10"
    source = Path(__file__).with_name("serve.cpp")
    subprocess.run(["g++", "-std=c++20", source, *flags, "-o", tmp_path / "serve"], check=True)
    written = subprocess.check_output(
        [tmp_path / "serve", tmp_path / "model.pt2", tmp_path / "x", "50", "16"]
    )
    torch.testing.assert_close(torch.frombuffer(bytearray(written), dtype=x.dtype).view_as(x), model(x))
    assert kernels_in(tmp_path / "model.pt2") == 1  # both products, as a chain


def test_a_package_refuses_inputs_that_it_was_not_made_for(tmp_path, in_cpp, capfd):
    def model(x, y, w):
        return (x @ w).relu() * (2 if x.shape[0] % 2 == 0 else 3) + y

    rows, r = {0: torch.export.Dim.AUTO(max=100)}, torch.randn
    program = export(model, r(4, 8), r(4, 16), r(8, 16), dynamic_shapes=((rows, rows, None),))
    torch.export.save(program, tmp_path / "program.pt2")
    assert main(["package", str(tmp_path / "program.pt2"), "-o", str(tmp_path / "model.pt2")]) == 0
    assert "1 of 1 matrix products fused" in capfd.readouterr().out
    served, right = torch._inductor.aoti_load_package(tmp_path / "model.pt2"), [r(6, 8), r(6, 16), r(8, 16)]
    torch.testing.assert_close(served(*right), model(*right))
    for changes, cause in [
        ({0: r(6, 9)}, "input 0 must have the shape"),
        ({0: r(6, 8, 1)}, "input 0 must have the shape"),
        ({1: r(8, 16)}, "must have the shape"),
        ({2: r(16, 8).T}, "input 2 must have the strides [16, 1]"),
        ({2: r(8, 16).half()}, "input 2 must be float32"),
        ({0: r(102, 8), 1: r(102, 16)}, "dimension 0 of input 0 must be at most 100"),
        ({0: r(5, 8), 1: r(5, 16)}, "exported for sizes with Eq(Mod("),
    ]:
        with pytest.raises(RuntimeError):
            served(*(changes.get(at, x) for at, x in enumerate(right)))
        assert cause in capfd.readouterr().err


def test_a_head_in_stages_and_a_wrong_kernel_are_packaged_as_aten_ops(tmp_path, in_cpp, monkeypatch):
    def entropy(x, w, head):
        log_p = (F.gelu(x @ w) @ head).log_softmax(-1)
        return (log_p.exp() * log_p).sum(-1)

    monkeypatch.delenv("FUSEPASS_STRICT")
    monkeypatch.setattr("fusepass.runtime.verdicts.store.folder", lambda: tmp_path / "verdicts")
    for method in "product_plan", "pointwise_plan":
        spoil(monkeypatch, one_value, method=method)
    inputs = torch.randn(9, 8), torch.randn(8, 16), torch.randn(16, 40) / 8
    fused = fusepass.fuse(export(entropy, *inputs))
    assert_node_counts(fused, {FUSED: 2})
    with pytest.warns(UserWarning, match="did not pass its self-check"):
        path = fusepass.package(fused, tmp_path / "model.pt2")
    torch.testing.assert_close(torch._inductor.aoti_load_package(path)(*inputs), entropy(*inputs))
    assert kernels_in(path) == 0


def test_a_failed_run_leaves_an_existing_package_whole(tmp_path, in_cpp):
    def failing(graph):
        raise RuntimeError("a pass of the user's")

    path, program = tmp_path / "model.pt2", export(mlp(), torch.randn(4, 16))
    path.write_bytes(b"the last good one")
    with pytest.raises(Exception, match="a pass of the user's"):
        fusepass.package(program, path, inductor_configs={"post_grad_custom_post_pass": failing})
    assert path.read_bytes() == b"the last good one" and list(tmp_path.iterdir()) == [path]
    with pytest.raises(ValueError, match=r"must end in \.pt2"):
        fusepass.package(program, tmp_path / "model.so")
    with pytest.raises(TypeError, match="expected an ExportedProgram, not a Sequential"):
        fusepass.package(mlp(), path)
