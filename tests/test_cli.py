import json
import os
import resource
import shutil
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import fusepass
from fusepass import cli
from fusepass.cli import console
from fusepass.runtime import launch
from fusepass.testing import assert_node_counts
from fusepass.timing import cpu_name
from tests.helpers import FUSED, export, mlp, python

EXTRA = {"notes/é.txt": "naïve"}
COMMANDS = ["explain", "fuse -o out.pt2", "unfuse -o out.pt2", "verify", "bench"]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    torch.manual_seed(0)
    program = export(mlp(), torch.randn(4, 16), dynamic_shapes=({0: torch.export.Dim("rows")},))
    torch.export.save(program, folder / "model.pt2", extra_files=EXTRA)
    torch.export.save(fusepass.fuse(program), folder / "fused.pt2")
    return folder


@pytest.fixture(autouse=True)
def folder(originals, tmp_path, monkeypatch):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(console, "FIRST_PROGRESS", 3600)


@pytest.fixture
def run(capfd):
    def run(command, code=0):
        capfd.readouterr()
        found = cli.main(command.split())
        printed = capfd.readouterr()
        assert found == code, printed
        return printed

    return run


@pytest.fixture
def data(run):
    return lambda command, code=0: json.loads(run(f"{command} --json", code).out, parse_constant=pytest.fail)


@pytest.fixture
def problem(run):
    """The one line that a command prints, having changed no file."""

    def problem(command):
        before = contents()
        out, err = run(command, code=2)
        assert out == "" and err.count("\n") == 1, err
        assert contents() == before
        return err

    return problem


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def save(model, *args, **options):
    torch.export.save(export(model, *args, **options), "other.pt2")


def edited(source, old, new):
    with zipfile.ZipFile(source) as before, zipfile.ZipFile("bad.pt2", "w") as after:
        for name in before.namelist():
            record = before.read(name)
            after.writestr(name, record.replace(old, new) if name.endswith(".json") else record)


def zipped(*names):
    with zipfile.ZipFile("bad.pt2", "w") as archive:
        for name in names:
            archive.writestr(name, "")


def flip_a_weight():
    whole = bytearray(Path("model.pt2").read_bytes())
    weight = zipfile.ZipFile("model.pt2").read("model/data/weights/weight_0")
    whole[whole.index(weight)] ^= 1
    Path("bad.pt2").write_bytes(whole)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_gives_the_exit_codes(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([*command.split()[:1], "--help"])
    assert "1 a check failed" in " ".join(capsys.readouterr().out.split())


def test_explain(run, data):
    pytest.importorskip("pygraphviz")
    assert "1 of 2 matrix products fused" in run("explain model.pt2 --draw graph.html").out
    assert "<svg" in Path("graph.html").read_text(encoding="utf-8")
    assert [row["fused"] for row in data("explain model.pt2")["products"]] == ["matmul+bias+gelu", None]


def test_too_few_fusions_fail_the_check(run, data):
    assert data("explain model.pt2 --min-fused 1")["ok"]
    assert not data("explain model.pt2 --min-fused 2", code=1)["ok"]
    assert "--min-fused is 2; wrote nothing" in run("fuse model.pt2 -o out.pt2 --min-fused 2", code=1).err
    assert not Path("out.pt2").exists()


def test_fuse_and_unfuse_in_place_keep_values_extra_files_and_permissions(run, data):
    x = torch.randn(7, 16)
    expected = torch.export.load("model.pt2").module()(x)
    os.chmod("model.pt2", 0o600)
    for command, count in (("fuse", 1), ("unfuse", 0)):
        assert run(f"{command} model.pt2 -o model.pt2").err == ""
        extra = dict.fromkeys(EXTRA, "")
        program = torch.export.load("model.pt2", extra_files=extra)
        assert_node_counts(program, {FUSED: count})
        torch.testing.assert_close(program.module()(x), expected)
        assert extra == EXTRA
    assert Path("model.pt2").stat().st_mode & 0o777 == 0o600
    assert sorted(os.listdir()) == ["fused.pt2", "model.pt2"]
    assert data("unfuse fused.pt2 -o out.bin") == {"ok": True, "output": "out.bin", "unfused": 1}


def test_a_write_that_fails_halfway_leaves_the_old_file(problem, monkeypatch):
    limits, main = resource.getrlimit(resource.RLIMIT_FSIZE), cli.main

    def with_little_room(argv):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        try:
            return main(argv)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(cli, "main", with_little_room)
    assert "cannot write model.pt2: File too large" in problem("fuse model.pt2 -o model.pt2")


@pytest.mark.parametrize(
    ("make", "output", "cause"),
    [
        (str, "no/out.pt2", "No such file"),
        (os.mkdir, "out", "Is a directory"),
        (os.mkfifo, "out", "regular file"),
    ],
)
def test_an_output_that_cannot_be_written(problem, make, output, cause):
    make(output)
    assert cause in problem(f"fuse model.pt2 -o {output}")


BAD = Path("bad.pt2")
BAD_FILES = {
    "No such file": lambda: None,
    "Is a directory": BAD.mkdir,
    "the file is empty": BAD.touch,
    "not a .pt2 archive": lambda: BAD.write_text("version https://git-lfs.github.com/spec/v1"),
    "is truncated": lambda: BAD.write_bytes(Path("model.pt2").read_bytes()[:1000]),
    "archive is truncated": lambda: BAD.write_bytes(Path("model.pt2").read_bytes()[:-100]),
    "weight_0 fails its checksum": flip_a_weight,
    "state dict": lambda: torch.save(mlp().state_dict(), BAD),
    "TorchScript": lambda: zipped("m/data.pkl", "m/constants.pkl", "m/code/__torch__.py"),
    "AOTInductor package": lambda: zipped("m/archive_format", "m/data/aotinductor/model/a.wrapper.so"),
    "PyTorch 2.7": lambda: zipped("version", "serialized_exported_program.json"),
    "no exported program": lambda: zipped("photo.png"),
    "not one program": lambda: zipped("m/models/model.json", "m/models/decoder.json"),
    "for cuda:99, which": lambda: edited("model.pt2", b'"cpu", "index": null', b'"cuda", "index": 99'),
    "format v3, and this fusepass reads up to v2": lambda: edited("fused.pt2", b'"v1;', b'"v3;'),
    "gemm_epilogue.nine; upgrade fusepass": lambda: edited(
        "fused.pt2", b"epilogue.default", b"epilogue.nine"
    ),
    "mine.gelu.default; pass --import": lambda: edited("model.pt2", b"aten.gelu", b"mine.gelu"),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_gets_one_line(problem, cause):
    BAD_FILES[cause]()
    for command in COMMANDS:
        line = problem(f"{command} bad.pt2")
        assert line.startswith("fusepass: cannot read bad.pt2: ") and cause in line


def test_a_real_process_prints_nothing_but_the_line(tmp_path):
    edited("model.pt2", b"builtins.tuple", b"unknown.Output")
    done = python("-m", "fusepass", "explain", "bad.pt2", cwd=tmp_path, check=False)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    assert "unknown.Output" in done.stderr and "pass --import" in done.stderr


def test_import_defines_a_custom_op(data, problem, monkeypatch):
    schema = '(Tensor self, *, str approximate="none") -> Tensor'
    Path("my_ops.py").write_text(f"import torch; torch.library.define('cli_test::gelu', {schema!r})")
    monkeypatch.syspath_prepend(".")
    edited("model.pt2", b"aten.gelu", b"cli_test.gelu")
    assert "cli_test.gelu" in data("explain bad.pt2 --import my_ops")["products"][0]["reason"]
    assert "cannot import no_ops" in problem("explain bad.pt2 --import no_ops")


def test_an_unexpected_error_is_not_a_failed_check(run, monkeypatch):
    monkeypatch.setattr(fusepass.api, "explain", lambda program: 1 / 0)
    assert "ZeroDivisionError" in run("explain model.pt2", code=3).err


def test_long_work_shows_progress(capsys, monkeypatch):
    monkeypatch.setattr(console, "FIRST_PROGRESS", 0)
    with console.progress("fusing"):
        time.sleep(0.1)
    out, err = capsys.readouterr()
    assert out == "" and err.startswith("fusing... ")


@pytest.mark.parametrize("file", ["model.pt2", "fused.pt2"])
def test_verify_checks_outputs_and_gradients(data, file):
    errors = data(f"verify {file} --backward")["errors"]
    assert [row["tensor"] for row in errors][:2] == ["output", "grad of 0.weight"]
    assert all(row["fused_error"] <= row["allowed"] for row in errors)


def test_verify_fails_on_a_wrong_kernel(run, data, monkeypatch):
    monkeypatch.setattr(launch, "_plans", {})
    monkeypatch.setattr(launch, "_plan_gemm", lambda a, b, *_: (lambda a, b, *_: (a @ b,), None))
    out, err = run("verify model.pt2 --write-golden golden", code=1)
    assert "too far from float64" in out and err == "fusepass: fused and unfused results differ: output\n"
    assert not Path("golden").exists()
    assert not data("verify model.pt2", code=1)["ok"]
    assert data("verify model.pt2 --atol 100 --rtol 0")["ok"]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ([np.ones((4, 15))], "does not run on these inputs"),
        ([np.ones((4, 16))] * 2, "one .npy file for each of input, and got 2"),
        ([np.ones((4, 16), np.complex64)], "holds complex64, and the program has float32"),
        ([np.array([None])], "cannot read 0.npy as a .npy file"),
    ],
)
def test_inputs_that_do_not_fit(problem, arrays, cause):
    for number, array in enumerate(arrays):
        np.save(f"{number}.npy", array)
    assert cause in problem("verify model.pt2 --inputs " + " ".join(f"{n}.npy" for n in range(len(arrays))))


def test_given_inputs_stand_in_for_missing_ones(run, problem):
    program = torch.export.load("model.pt2")
    program.example_inputs = None
    torch.export.save(program, "other.pt2")
    assert "stores no example inputs; pass --inputs for input" in problem("verify other.pt2")
    np.save("x.npy", np.asfortranarray(np.random.default_rng(0).normal(size=(9, 16))))
    run("verify other.pt2 --inputs x.npy --write-golden golden")
    expected = program.module()(torch.from_numpy(np.load("x.npy")).float())
    torch.testing.assert_close(torch.from_numpy(np.load("golden/output_0.npy")), expected.detach())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--atol 1", "both --atol and --rtol"),
        ("--golden nowhere", "not a folder of golden files"),
        ("--golden .", "has 0 input files, and the program needs 1"),
        ("--write-golden .", "not an empty folder"),
    ],
)
def test_options_that_do_not_fit(problem, options, cause):
    assert cause in problem(f"verify model.pt2 {options}")


def test_programs_with_nothing_to_verify(problem):
    save(torch.mm, torch.ones(2, 2), torch.ones(2, 2))
    assert "no parameter or input requires a gradient" in problem("verify other.pt2 --backward")
    save(mlp(device="meta"), torch.ones(4, 16, device="meta"))
    assert "meta device" in problem("verify other.pt2")


class Structured(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = mlp(dtype=torch.bfloat16)

    def forward(self, x, scale, *, shift, rows):
        y = self.mlp(x[rows]) * scale + shift
        return {"y": y, "rows": rows + 1}


def test_golden_files_hold_bfloat16_exactly_and_keep_the_structure(run, data):
    model, x, shift = Structured(), torch.randn(4, 16).bfloat16(), torch.randn(16).bfloat16()
    kwargs = {"rows": torch.tensor([3, 0, 1]), "shift": shift}
    save(model, x, 2, kwargs=kwargs)
    run("verify other.pt2 --write-golden golden")
    manifest = json.loads(Path("golden/manifest.json").read_text())
    assert [each["name"] for each in manifest["inputs"]] == ["x", "rows", "shift"]
    assert manifest["outputs"][0] == {
        "name": "output['y']",
        "file": "output_0.npy",
        "dtype": "bfloat16",
        "shape": [3, 16],
    }
    assert np.load("golden/output_0.npy").tolist() == model(x, 2, **kwargs)["y"].tolist()
    assert [row["problem"] for row in data("verify other.pt2 --golden golden")["golden"]] == [None, None]


def test_golden_files_catch_other_weights(run, data):
    run("verify model.pt2 --write-golden golden")
    assert data("verify fused.pt2 --golden golden")["ok"]
    program = torch.export.load("model.pt2")
    program.state_dict["2.weight"].data *= 1.0001
    torch.export.save(program, "other.pt2")
    out, err = run("verify other.pt2 --golden golden", code=1)
    assert "too far from the golden file" in out and "differ from the golden files: output" in err
    assert data("verify other.pt2 --golden golden --atol 1e-2 --rtol 0")["ok"]
    np.save("golden/output_0.npy", np.ones(3, np.float32))
    (row,) = data("verify model.pt2 --golden golden", code=1)["golden"]
    assert (row["problem"], row["distance"]) == ("float32 [4, 16], not float32 [3]", None)


@pytest.mark.parametrize(("interpret", "kernels"), [("1", "interpreter"), ("0", "aten")])
def test_bench_says_what_it_timed(run, data, monkeypatch, interpret, kernels):
    if interpret == "1" and torch.cuda.is_available():
        pytest.skip("the kernels were defined for the card")
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    result = data("bench fused.pt2 --seconds 0")
    assert (result["kernels"], result["rounds"]) == (kernels, 5)
    assert result["speedup"] == pytest.approx(result["unfused"]["median_ms"] / result["fused"]["median_ms"])
    out = run("bench model.pt2 --seconds 0").out
    assert f"Measured on {cpu_name()}" in out
    assert ("say nothing about speed" in out) == (kernels == "interpreter")
