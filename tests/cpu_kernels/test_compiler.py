"""Compiling, the cache on disk, and what happens without either."""

import platform
import subprocess

import pytest

from fusepass.cpu_kernels import choice, codegen, compiler
from fusepass.cpu_kernels.machine import AVX512, this_machine
from fusepass.runtime.dispatch.decisions import decide
from fusepass.runtime.plans import working_plan
from tests.helpers import python
from tests.triton_kernels.cases import BF16, F16, sketch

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
    assert len(list(tmp_path.glob("a folder/cpu/*.so"))) == 3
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
    code = codegen.gemm_source(BF16) if part == "product" else codegen.epilogue_source(problem)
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


ONE = 'extern "C" __attribute__((visibility("default"))) int one() { return 1; }  // '


def test_the_first_writer_of_a_library_wins(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEPASS_CACHE_DIR", str(tmp_path))
    compiler._library(ONE, this_machine().vectors)
    (path,) = tmp_path.glob("cpu/*.so")
    first = path.stat().st_ino
    compiler._build(ONE, tuple(compiler.FLAGS), path)
    assert path.stat().st_ino == first


def test_a_compiler_that_was_killed_in_the_background_costs_nothing(tmp_path, monkeypatch):
    code, vectors = ONE + str(tmp_path), this_machine().vectors
    monkeypatch.setenv("FUSEPASS_CACHE_DIR", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "false")
        compiler.compile_later(code, vectors)
        compiler.finish_compiling()
    assert compiler.load(code, vectors).one() == 1


@pytest.mark.parametrize("error", [KeyboardInterrupt, compiler.CompileError("no AMX")], ids=repr)
def test_an_interrupt_costs_nothing_and_an_error_only_its_kernel(error, monkeypatch):
    monkeypatch.delenv("FUSEPASS_STRICT")
    narrow, wide = (sketch("gelu", dtype, 200, 200, 200) for dtype in (BF16, F16))
    load = compiler.load

    def failing(code, vectors):
        if "ELEMENT bfloat16" in code:
            raise error
        return load(code, vectors)

    with monkeypatch.context() as patch:
        patch.setattr(compiler, "load", failing)
        with (
            pytest.raises(error) if error is KeyboardInterrupt else pytest.warns(UserWarning, match="no AMX")
        ):
            working_plan(narrow, choice.EITHER)
        assert not decide(wide).algo.is_library
    assert decide(narrow).algo.is_library == (error is not KeyboardInterrupt)


def test_a_thread_that_outlives_the_main_one_compiles_and_runs_kernels(tmp_path):
    script = """
import os, threading, torch, fusepass
x = torch.randn(256, 256).half()
def serve():
    threading.main_thread().join()
    torch.ops.fusepass.gemm_epilogue(x, x, [], "v1; t0 = gelu(acc); store t0")
    print("served")
threading.Thread(target=serve).start()
"""
    assert python("-c", script, TRITON_INTERPRET="0", FUSEPASS_CACHE_DIR=str(tmp_path)).stdout == "served\n"
    assert len(list(tmp_path.glob("cpu/*.so"))) == 3


def test_the_cpu_needs_no_triton():
    script = """
import sys
sys.modules["triton"] = None
import torch, fusepass
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU())
x = torch.randn(32, 64)
compiled = torch.compile(model, backend="fusepass", options={"fusepass.always": True})
torch.testing.assert_close(compiled(x), model(x))
print(fusepass.backend_report()[0]["fused"])
"""
    done = python("-c", script, TRITON_INTERPRET="0", FUSEPASS_DISABLE="few-rows")
    assert done.stdout == "matmul+bias+gelu\n" and "fusepass" not in done.stderr.replace("/fusepass", "")
