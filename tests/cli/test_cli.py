import collections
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
from fusepass.benchmark.models import quantised
from fusepass.cli import console
from fusepass.runtime import launch
from fusepass.runtime.timing import cpu_name
from fusepass.testing import assert_node_counts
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
    assert "32x16" not in run("explain model.pt2").out and "32x16" in run("explain model.pt2 --full").out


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
        (lambda name: os.symlink(name, name), "out", "Too many levels of symbolic links"),
        (lambda name: os.chmod(name, 0o444), "fused.pt2", "it is read-only"),
        (str, "model.pt2/out", "Not a directory"),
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
    "format v6, and this fusepass reads up to v5": lambda: edited("fused.pt2", b'"v1;', b'"v6;'),
    "gemm_epilogue.nine; upgrade fusepass": lambda: edited(
        "fused.pt2", b"epilogue.default", b"epilogue.nine"
    ),
    "is a column, and must flatten to": lambda: edited("fused.pt2", b"s0: row", b"s0: column"),
    "reads 2 side inputs, but got 1": lambda: edited("fused.pt2", b"s0: row", b"s0: row; s1: row"),
    "needs gated_epilogue": lambda: edited("fused.pt2", b"gelu(t0)", b"mul(t0, acc2)"),
    "where needs a bool": lambda: edited("fused.pt2", b"gelu(t0)", b"where(t0, t0, t0)"),
    "does not fit its results": lambda: edited("fused.pt2", b"store t1", b"store t0; store t1"),
    "fit its results": lambda: edited("fused.pt2", b"store t1", b"colsum t1"),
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
    assert "unknown.Output" in done.stderr and "pass --import unknown" in done.stderr


def test_import_defines_a_custom_op(data, problem, monkeypatch):
    schema = '(Tensor self, *, str approximate="none") -> Tensor'
    Path("my_ops.py").write_text(f"import torch; torch.library.define('cli_test::gelu', {schema!r})")
    monkeypatch.syspath_prepend(".")
    edited("model.pt2", b"aten.gelu", b"cli_test.gelu")
    assert "cli_test.gelu" in data("explain bad.pt2 --import my_ops")["products"][0]["reason"]
    assert "cannot import no_ops" in problem("explain bad.pt2 --import no_ops")


@pytest.mark.parametrize(
    ("code", "cause"),
    [("1 +", "invalid syntax"), ("1 / 0", "division by zero"), ("exit('no GPU')", "no GPU")],
)
def test_a_module_that_fails_when_it_is_imported(problem, monkeypatch, code, cause):
    Path("failing.py").write_text(code.replace("exit", "raise SystemExit"))
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    assert f"cannot import failing: {cause}" in problem("explain model.pt2 --import failing")


def test_a_long_cause_ends_with_a_whole_word():
    assert console.first_line(ValueError("several-words " * 99)).endswith(" several-words ...")


def test_control_characters_are_printed_as_escapes(run, problem):
    save(torch.nn.Sequential(collections.OrderedDict({"a\x1bc": mlp()})), torch.ones(4, 16))
    out = run("explain other.pt2").out + run("verify other.pt2 --backward").out
    assert "\x1b" not in out and r"a\x1bc.0 " in out and r"grad of a\x1bc.0.weight" in out
    assert r"cannot read a\x1b.pt2" in problem("explain a\x1b.pt2")
    assert r"cannot import a\x1b" in problem("explain model.pt2 --import a\x1b")


def test_an_unexpected_error_is_not_a_failed_check(run, monkeypatch):
    monkeypatch.setattr(fusepass.frontends.api, "explain", lambda program: 1 / 0)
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


def test_verify_checks_the_rewrite_of_a_fused_file_only_given_the_original(run, data, problem):
    edited("fused.pt2", b"gelu(", b"gelu_tanh(")
    assert "checks only the kernels" in run("verify bad.pt2").out
    assert data("verify bad.pt2 --original bad.pt2")["only_kernels"]
    assert "results differ: output" in run("verify bad.pt2 --original model.pt2", code=1).err
    for command in ("verify model.pt2", "verify fused.pt2 --original model.pt2 --backward"):
        assert not data(command)["only_kernels"]
    save(mlp(hidden=8), torch.ones(4, 8))
    assert "other.pt2 does not run on these inputs" in problem("verify fused.pt2 --original other.pt2")


def test_verify_fails_on_a_wrong_kernel(run, data, monkeypatch):
    monkeypatch.setattr(launch, "_plan_gemm", lambda *_: lambda a, b, *_: (a @ b,))
    out, err = run("verify model.pt2 --write-golden golden", code=1)
    assert (
        "too far from float64" in out
        and err == "fusepass: fused and unfused results differ: output, node 0\n"
    )
    assert not Path("golden").exists()
    assert not data("verify model.pt2", code=1)["ok"]
    assert data("verify model.pt2 --atol 100 --rtol 0")["ok"]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ([np.ones((4, 15))], "does not run on these inputs"),
        ([np.ones((4, 16))] * 2, "one .npy file for each of input, and got 2"),
        ([np.ones((4, 16), np.complex64)], "holds complex64, and the program has float32"),
        ([np.full((4, 16), -1e40)], "holds -1e+40, too large for the program's float32"),
        ([np.array([None])], "cannot read 0.npy as a .npy file"),
    ],
)
def test_inputs_that_do_not_fit(problem, arrays, cause):
    for number, array in enumerate(arrays):
        np.save(f"{number}.npy", array)
    assert cause in problem("verify model.pt2 --inputs " + " ".join(f"{n}.npy" for n in range(len(arrays))))


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"}", b" "), (b"'<f8'", b"'<,8'"), (b"(4, 16), }" + b" " * 12, b"(4, 16" + b"0" * 12 + b"), }")],
)
def test_a_damaged_header(problem, old, new):
    np.save("x.npy", np.ones((4, 16)))
    Path("x.npy").write_bytes(Path("x.npy").read_bytes().replace(old, new))
    assert "cannot read x.npy as a .npy file" in problem("verify model.pt2 --inputs x.npy")


def test_inputs_that_leave_nothing_to_compare(run, problem):
    np.save("x.npy", np.full((4, 16), np.nan))
    assert "nothing can be compared" in run("verify model.pt2 --inputs x.npy", code=1).err
    np.save("x.npy", np.ones((0, 16)))
    assert "nothing can be compared" in problem("verify model.pt2 --inputs x.npy")


@pytest.mark.parametrize("transposed", [False, True], ids=["contiguous example", "transposed example"])
def test_the_order_of_dimensions_and_bytes_in_a_file_changes_nothing(run, transposed):
    def model(x):
        return torch.relu((x.T if transposed else x).view(8, 8) @ torch.eye(8))

    x = torch.randn(16, 4).T if transposed else torch.randn(4, 16)
    save(model, x)
    for index, (dtype, order) in enumerate([("<f4", "C"), ("<f4", "F"), (">f4", "C"), (">f8", "F")]):
        np.save("x.npy", x.numpy().astype(dtype, order))
        run(f"verify other.pt2 --inputs x.npy --write-golden {index}")
        assert np.load(f"{index}/output_0.npy").tolist() == model(x).tolist()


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
        (f"--write-golden {'x' * 300}", "File name too long"),
        (f"--golden {'x' * 300}", "not a folder of golden files"),
        ("--original nowhere.pt2", "cannot read nowhere.pt2: No such file"),
        ("--atol=-1 --rtol 0", "--atol: expected a number of at least 0"),
        ("--import ./ops.py", "expected the name of a module on PYTHONPATH"),
        ("--import .ops", "expected the name of a module on PYTHONPATH"),
        ("--fast", "unrecognized arguments: --fast; see fusepass --help"),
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


def test_a_torchao_model_is_fused_and_held_to_its_golden_files(run, in_aten):
    pytest.importorskip("torchao")
    save(quantised(mlp(), weights_only=False), torch.randn(20, 16))
    run("verify other.pt2 --write-golden golden")
    run("fuse other.pt2 -o out.pt2 --min-fused 2")
    run("verify out.pt2 --golden golden --original other.pt2")


def test_golden_files_catch_one_wrong_row(run):
    save(mlp(dtype=torch.bfloat16), torch.randn(8192, 16).bfloat16())
    run("verify other.pt2 --write-golden golden")
    stored = np.load("golden/output_0.npy")
    stored[-1] = 0
    np.save("golden/output_0.npy", stored)
    assert "differ from the golden files: output" in run("verify other.pt2 --golden golden", code=1).err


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


@pytest.mark.parametrize(("interpret", "kernels"), [("1", "interpreter"), ("0", "cpu")])
def test_bench_says_what_it_timed(run, data, monkeypatch, interpret, kernels):
    if interpret == "1" and torch.cuda.is_available():
        pytest.skip("the kernels were defined for the GPU")
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    result = data("bench fused.pt2 --seconds 0")
    assert (result["kernels"], result["rounds"]) == (kernels, 5)
    assert result["speedup"] == pytest.approx(result["unfused"]["median_ms"] / result["fused"]["median_ms"])
    out = run("bench model.pt2 --seconds 0").out
    assert f"Measured on {cpu_name()}" in out
    assert ("say nothing about speed" in out) == (kernels == "interpreter")
