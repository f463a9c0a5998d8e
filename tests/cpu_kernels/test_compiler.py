"""Compiling, the cache on disk, and what happens without either."""

import platform
import subprocess

import pytest

from fusepass.cpu_kernels import codegen, compiler
from fusepass.cpu_kernels.machine import AVX512, this_machine
from tests.helpers import python
from tests.triton_kernels.cases import BF16, sketch

SCRIPT = """
import warnings, torch, fusepass
from fusepass.runtime.target import target_for
warnings.simplefilter("always")
a, b = torch.randn(70, 33), torch.randn(33, 50)
cases = [("t0 = relu(acc); store t0", (a @ b).relu()), ("softmax acc", (a @ b).softmax(-1))]
for steps, want in cases[:{count}]:
    torch.testing.assert_close(torch.ops.fusepass.gemm_epilogue(a, b, [], "v2; " + steps), want)
print(target_for(a.device).name)
"""


def run(folder, count=2, **variables):
    done = python(
        "-c",
        SCRIPT.format(count=count),
        TRITON_INTERPRET="0",
        FUSEPASS_STRICT="0",
        FUSEPASS_CACHE_DIR=str(folder),
        **variables,
    )
    return done.stdout, [line for line in done.stderr.splitlines() if "Warning: fusepass" in line]


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [("no-such-c++", "'no-such-c++' cannot be run"), ("false", "false failed: exit status 1")],
)
def test_without_a_compiler_aten_runs_and_one_warning_names_the_cause(compiler, cause, tmp_path):
    _, warnings = run(tmp_path, CXX=compiler)
    assert len(warnings) == 1 and cause in warnings[0]


def test_a_cache_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    _, (warning,) = run(tmp_path / "file")
    assert f"{tmp_path}/file/cpu cannot hold compiled kernels" in warning


def test_a_warm_cache_needs_no_compiler(tmp_path):
    assert run(tmp_path / "a folder", 1)[1] == []
    assert len(list(tmp_path.glob("a folder/cpu/*.so"))) == 2
    where, warnings = run(tmp_path / "a folder", 1, CXX="false")
    assert "in C++ kernels" in where and warnings == []


def test_a_library_that_was_cut_short_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEPASS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler.ctypes, "CDLL", str)  # a loaded file must not be cut
    arguments = 'extern "C" int one() { return 1; }', this_machine().vectors
    compiler._library(*arguments)
    (path,) = tmp_path.glob("cpu/*.so")
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    compiler._library(*arguments)
    assert len(path.read_bytes()) == len(whole)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.parametrize("part", ["product", "epilogue"])
def test_avx512_compiles_to_whole_vectors(part):
    problem = sketch("gelu+slope", BF16, 100, 100, 100)
    code = codegen.product_source(BF16) if part == "product" else codegen.epilogue_source(problem, False)
    flags = [
        *compiler.FLAGS,
        *compiler.flags_for(AVX512),
        f"-I{compiler.SOURCE}",
        "-S",
        "-x",
        "c++",
        "-",
        "-o",
        "-",
    ]
    lines = subprocess.run(
        ["g++", *flags], input=code, capture_output=True, text=True, check=True
    ).stdout.splitlines()
    arithmetic = [line for line in lines if line.lstrip().startswith("vfmadd")]
    assert arithmetic and all("zmm" in line for line in arithmetic)
