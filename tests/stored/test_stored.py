"""What users stored with a release must open in every later one."""

import contextlib
import json
import re
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusepass
from fusepass.epilogue.primitives import PRIMITIVES
from fusepass.epilogue.text import MAX_LENGTH, EpilogueError, parse, to_text
from fusepass.ops.gemm import OVERLOADS, run_fused
from fusepass.testing import assert_node_counts
from tests.helpers import FUSED, ROOT, python

STORED = ROOT / "tests" / "stored"

V1_STEPS = """
add sub mul div neg abs minimum maximum exp expm1 log log1p sin cos sqrt erf where not and or
lt le gt ge eq ne to_f16 to_bf16 to_f32 bias type_as activation slope grad relu relu_grad
""".split()  # noqa: SIM905
V1_ACTIVATIONS = "gelu gelu_tanh quick_gelu silu mish hardswish squared_relu leaky_relu sigmoid tanh".split()  # noqa: SIM905


@pytest.mark.parametrize("unfused", [False, True])
@pytest.mark.parametrize(
    ("version", "plain", "gated"), [("v1", 3, 1), ("v2", 3, 0), ("v3", 3, 0), ("v4", 4, 1), ("v5", 4, 2)]
)
def test_a_stored_program_gives_the_stored_outputs_and_gradient(version, plain, gated, unfused):
    program = torch.export.load(STORED / f"{version}.pt2")
    assert_node_counts(program, {FUSED: plain, "fusepass.gated_epilogue": gated})
    module = (fusepass.unfuse(program) if unfused else program).module()
    outputs = module(*program.example_inputs[0])
    found = [*outputs, *torch.autograd.grad(outputs[1].sum(), module.first.weight)]
    stored = np.load(STORED / f"{version}.npz").values()
    torch.testing.assert_close(found, [torch.from_numpy(x) for x in stored])


def test_text_is_written_in_the_oldest_version_that_can_say_it():
    assert to_text(parse("v2; store acc")) == "v1; store acc"
    assert to_text(parse("v2; softmax acc")) == "v2; softmax acc"


def test_no_schema_or_step_of_v1_has_changed():
    overloads = ["", ".two", ".three", ".four", ".five", ".six"]
    returns = ["Tensor", *(f"({', '.join(['Tensor'] * count)})" for count in range(2, 7))]
    schemas = {
        f"fusepass::{name}{overload}(Tensor a, Tensor b{more}, Tensor[] side, str epilogue) -> {result}"
        for name, more in [("gemm_epilogue", ""), ("gated_epilogue", ", Tensor c")]
        for overload, result in zip(overloads, returns, strict=True)
    }
    assert schemas <= {str(op._schema) for op in OVERLOADS}
    assert {*V1_STEPS, *(name + part for name in V1_ACTIVATIONS for part in ("", "_slope", "_grad"))} <= set(
        PRIMITIVES
    )


def test_loading_needs_fusepass_unless_the_program_is_unfused(tmp_path):
    torch.export.save(fusepass.unfuse(torch.export.load(STORED / "v1.pt2")), tmp_path / "plain.pt2")
    script = f"""
import sys, torch
program = torch.export.load("plain.pt2")
print(program.module()(*program.example_inputs[0])[2].tolist(), "fusepass" in sys.modules, flush=True)
torch.export.load({str(STORED / "v1.pt2")!r})
"""
    done = python("-c", script, cwd=tmp_path, check=False, PYTHONPATH="")
    sums, imported = done.stdout.rsplit(maxsplit=1)
    assert json.loads(sums) == pytest.approx(np.load(STORED / "v1.npz")["arr_2"], abs=1e-5)
    assert imported == "False"
    assert done.returncode and "torch.ops.fusepass.gemm_epilogue" in done.stderr


def test_a_program_from_a_newer_fusepass_says_to_upgrade(tmp_path):
    with zipfile.ZipFile(STORED / "v1.pt2") as old, zipfile.ZipFile(tmp_path / "new.pt2", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'"v1; ', b'"v6; '))
    program = torch.export.load(tmp_path / "new.pt2")
    with pytest.raises(EpilogueError, match="format v6, and this fusepass reads up to v5: upgrade"):
        program.module()(*program.example_inputs[0])


def chain(steps):
    return "; ".join(
        ["v1", "t0 = gelu(acc)", *(f"t{i + 1} = gelu(t{i})" for i in range(steps - 1)), f"store t{steps - 1}"]
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "starts with a version"),
        ("v0; store acc", "starts with a version"),
        ("v1", "has no output"),
        ("v1; store t0", "'t0' is not defined"),
        ("v1; store acc;", "expected `s0: row`"),
        ("v1; t1 = relu(acc); store t1", "the next name is t0"),
        ("v1; t0 = relu(t0); store t0", "'t0' is not defined"),
        ("v1; t0 = relu(relu(acc)); store t0", "no nested call"),
        ("v1; t0 = __import__(os); store t0", "unknown step"),
        ("v1; t0 = add(acc); store t0", "add takes 2 arguments, not 1"),
        ("v1; t0 = add(1, 2); store t0", "not a number"),
        ("v1; t0 = add(acc, 0x10); store t0", "'0x10' is not defined"),
        ("v1; t0 = leaky_relu(acc, acc); store t0", "must be a number"),
        ("v1; t0 = relu[mine](acc); store t0", "take a name in brackets"),
        ("v1; s0: cube; store acc", "expected `s0: row`"),
        ("v1; softmax acc", "need format v2"),
        ("v2; t0 = clamp_min(acc, 0); store t0", "need format v3"),
        ("v4; s0: seed; store s0", "a seed stands only in a compiled graph"),
        ("v4; no_autocast; s0: seed; t0 = mul(acc, s0); rowsum t0", "with no row reduction"),
        ("v3; s0: left; s1: right; store s0", "need format v4"),
        ("v4; s0: left; store s0", "a `left` and a `right` stand together"),
        ("v4; s0: left; s1: right; store s1", "which no step can read"),
        ("v4; s0: gather; s1: depth_ends; store acc", "only the first two can stand together"),
        ("v4; s0: row_ends; colsum acc", "every output is a store"),
        ("v2; rowmax acc", "stand together"),
        ("v2; t0 = relu(acc); rowmax acc; rowsumexp t0", "stand together"),
        ("v2; rowsum acc; rowshifted 1.0", "right after a `rowsumexp`"),
        ("v2; store 1.0", "'1.0' is not defined"),
        ("v2; softmax acc; rowsum acc", "either softmaxes or row reductions"),
        ("v2; rowsum acc, acc", "no result in halves"),
        ("v2; softmax acc2", "take one product"),
        ("v2; s0: labels; store s0", "labels need a row reduction"),
        ("v2; t0 = gt(acc, 0); softmax t0", "softmax needs floating-point values"),
        pytest.param("v1; " + "store acc; " * 6 + "store acc", "the limit is 6 outputs", id="outputs"),
        pytest.param(
            "v1; " + "; ".join(f"s{i}: row" for i in range(17)), "the limit is 16 side inputs", id="sides"
        ),
        pytest.param(chain(129), "the limit is 128 steps", id="steps"),
        pytest.param("v1; t0 = " + "relu(" * 10**6, f"the limit is {MAX_LENGTH}", id="length"),
    ],
)
def test_bad_text_is_refused(text, message):
    with pytest.raises(EpilogueError, match=message):
        torch.ops.fusepass.gemm_epilogue(torch.ones(2, 2), torch.ones(2, 2), [], text)


def test_the_longest_epilogue_runs(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    (y,) = run_fused([torch.full((1, 1), 9.0), torch.ones(1, 1)], [], chain(128))
    assert y.item() == 9


TEXTS = [
    "v1; s0: row; s1: tile; t0 = bias(acc, s0); t1 = gelu(t0); t2 = add(t1, s1); store t2; colsum t2",
    "v1; no_autocast; s0: row; t0 = le(acc, -0.5); t1 = where(t0, s0, 1e-05); t2 = to_f16(t1); store t2, t2",
    "v2; s0: row; t0 = bias(acc, s0); t1 = mul(t0, s0); rowmax t0; rowsumexp t0; rowsum t1; store t1",
    "v2; s0: row; s1: tile; t0 = mul(acc, s1); softmax t0; log_softmax s0; colsum t0",
    "v1; s0: row; t0 = sin(acc); t1 = activation[mine](t0, acc); t2 = leaky_relu(t1, 0.1); store t2",
]
WORDS = [
    *PRIMITIVES,
    "acc",
    "acc2",
    "s0",
    "s1",
    "t0",
    "t1",
    "nan",
    "-inf",
    "1e999",
    "store",
    "colsum",
    "rowsum",
    "softmax",
    "labels",
    "groups",
    "scalar",
]


@st.composite
def damaged_texts(draw):
    segments = re.findall(r"[\w.-]+|.", draw(st.sampled_from(TEXTS)))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(segments) - 1))
        segments[at] = draw(st.sampled_from(WORDS) if segments[at][:1].isalnum() else st.text(max_size=3))
    return "".join(segments)


@settings(max_examples=1500, deadline=None, derandomize=True, database=None)
@given(damaged_texts() | st.text(max_size=40))
def test_any_text_is_refused_clearly_or_runs_and_prints_back(text):
    with contextlib.suppress(EpilogueError):
        epilogue = parse(text)
        assert parse(to_text(epilogue)) == epilogue
        x = torch.ones(2, 2, dtype=torch.float64, requires_grad=True)
        results = run_fused([x, x, x][: 2 + epilogue.is_gated], [x[0], x][: len(epilogue.sides)], text)
        assert len(results) == len(epilogue.results)
        if roots := [y.sum() for y in results if y.requires_grad]:
            torch.autograd.grad(roots, x, allow_unused=True)
