"""Inductor's own code calls the kernels: with dynamic sizes, forward and backward, under both wrappers."""

import contextlib
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import fusepass
from fusepass.runtime.dispatch import decisions
from fusepass.runtime.target import target_for
from tests.helpers import ALWAYS, export, mlp, ops_run
from tests.runtime.test_self_check import one_value, spoil
from tests.triton_kernels.cases import grid

kernels = pytest.mark.parametrize("each_target", ["in_cpp", "in_triton"], indirect=True)


def gated(x, gate, up):
    return F.relu(x @ gate) * (x @ up)


def loss(x, w, labels):
    return F.cross_entropy(x @ w, labels, reduction="none")


# Each form's function, and the shapes of its inputs for M, N and K.
FORMS = {
    "bias and residual": (lambda x, w, b, r: F.linear(x, w, b).relu() + r, "mk nk n mn"),
    "stacked rows": (lambda x, w, r: (x @ w).relu() * r, "nmk kk nmk"),
    "rows that do not flatten": (lambda x, w: (x.transpose(0, 1) @ w).relu(), "nmk kn"),
    "slices": (lambda x, w, r: (x[:, 1:] @ w[1:]).relu() * r.t(), "mk kn nm"),
    "gate": (gated, "mk kn kn"),
    "batch": (lambda x, w, b: (x @ w + b[:, None]).relu(), "kmk kkn kn"),
    "adapter": (lambda x, w, a, b: (x @ w + x @ a @ b).relu(), "mk kn k4 4n"),
    "softmax": (lambda x, w: (x @ w).log_softmax(-1), "mk kn"),
}
# The first is the smallest, so no choice that suits only it would pass. The others end beside a tile's edge.
SIZES = [{"m": 3, "n": 5, "k": 7}, {"m": 64, "n": 16, "k": 32}, {"m": 67, "n": 33, "k": 17}]


def inputs(shapes, sizes, device, trains):
    drawn = ([int(sizes.get(each, each)) for each in shape] for shape in shapes.split())
    return [grid(shape, torch.float32, 2, 0.25, device).requires_grad_(trains) for shape in drawn]


def step(function, tensors):
    y = function(*tensors)
    trained = [x for x in tensors if x.requires_grad]
    upstream = torch.arange(y.numel(), device=y.device).view(y.shape) % 3 - 1.0
    return y, *(torch.autograd.grad(y, trained, upstream) if trained else ())


@contextlib.contextmanager
def our_functions():
    """Collects the files of the package whose Python runs inside."""
    files, package = set(), str(Path(fusepass.__file__).parent)

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            files.add(frame.f_code.co_filename.removeprefix(package))

    sys.setprofile(note)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield files
    finally:
        sys.setprofile(None)


@pytest.fixture(autouse=True)
def portable_kernel(monkeypatch):
    if torch.cuda.is_available():
        monkeypatch.setenv("FUSEPASS_DISABLE", "hopper")


@kernels
@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("form", FORMS)
def test_one_graph_serves_all_sizes_with_no_op_of_ours(form, trains, each_target):
    function, shapes = FORMS[form]
    compiled = torch.compile(function, backend="fusepass", options=ALWAYS, dynamic=True)
    # A GPU's kernel is compiled for the depth of a side product, which a gate's backward has too.
    has_side_gemm = form in ("adapter", "gate")
    for sizes in SIZES:
        tensors = inputs(shapes, sizes | {"n": 33, "k": 17} if has_side_gemm else sizes, each_target, trains)
        for weight in tensors[1:] * has_side_gemm:
            torch._dynamo.mark_static(weight)
        torch.testing.assert_close(step(compiled, tensors), step(function, tensors))
    with ops_run() as names:
        step(compiled, tensors)
    assert not [name for name in names if name.startswith("fusepass::")]
    assert any(row["fused"] and not row["reason"] for row in fusepass.backend_report())
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize(
    "wrapper", [{}, pytest.param({"cpp_wrapper": True}, marks=pytest.mark.slow)], ids=str
)
def test_a_warm_step_runs_no_python_for_its_products(wrapper, in_cpp):
    model = mlp()
    compiled = torch.compile(model, backend="fusepass", options=wrapper, dynamic=True)

    def run(forward, x):
        return torch.autograd.grad(forward(x).square().sum(), [x, *model.parameters()])

    run(compiled, torch.randn(3, 16, requires_grad=True))
    x = torch.randn(70, 16, requires_grad=True)
    with our_functions() as files:
        found = run(compiled, x)
    torch.testing.assert_close(found, run(model, x), atol=1e-4, rtol=1e-4)
    assert files <= {"/_compat/_inductor.py", "/_compat/_torch.py"}  # one hook for the whole backward
    assert [row["fused"] is not None for row in fusepass.backend_report()] == [True] * 6
    with torch.no_grad():
        compiled(x.detach())
        with our_functions() as files:
            compiled(x.detach())
    assert files <= {"/_compat/_inductor.py"}


def test_the_code_does_not_depend_on_the_first_sizes(in_cpp):
    def calls(rows):
        torch.compiler.reset()
        compiled = torch.compile(mlp(hidden=128), backend="fusepass")
        x = torch.randn(rows, 128)
        torch._dynamo.mark_dynamic(x, 0)
        with torch.no_grad(), torch._inductor.config.patch(fx_graph_cache=False):
            (code,) = run_and_get_code(compiled, x)[1]
        return re.findall(r"(?:fusepass_kernel_\d+|extern_kernels\.\w+)\(.*", code)

    assert calls(2) == calls(5000) and "fusepass_kernel" in calls(2)[0]


def test_a_dynamic_size_counts_as_typical_within_its_range(in_cpp, monkeypatch):
    seen, decide = [], decisions._choice
    monkeypatch.setattr(
        decisions, "_choice", lambda problem, *rest: seen.append(problem.rows) or decide(problem, *rest)
    )
    for limits, wanted in ({}, 1023), ({"max": 40}, 40), ({"min": 3000}, 3000):
        rows = torch.export.Dim("rows", **limits)
        seen.clear()
        fusepass.explain(export(mlp(), torch.randn(limits.get("min", 4), 16), dynamic_shapes=({0: rows},)))
        assert set(seen) == {wanted}


@kernels
def test_the_library_algo_is_written_into_the_code_too(each_target, monkeypatch):
    library = target_for(torch.device(each_target)).library
    monkeypatch.setattr(decisions, "decide", lambda problem: decisions.Decision(algo=library))
    for form in "bias and residual", "gate", "batch", "adapter", "softmax":
        function, shapes = FORMS[form]
        tensors = inputs(shapes, SIZES[2], each_target, trains=True)
        compiled = torch.compile(function, backend="fusepass", options=ALWAYS | {"fx_graph_cache": False})
        torch.testing.assert_close(step(compiled, tensors), step(function, tensors))
        with ops_run() as names:
            step(compiled, tensors)
        assert not [name for name in names if name.startswith("fusepass::")]


@pytest.mark.parametrize("spoiled", [["product_plan"], ["product_plan", "pointwise_plan"]], ids=str)
def test_a_kernel_that_fails_its_check_is_not_written_into_the_code(spoiled, in_cpp, monkeypatch, tmp_path):
    monkeypatch.delenv("FUSEPASS_STRICT")
    monkeypatch.setattr("fusepass.runtime.verdicts.store.folder", lambda: tmp_path)
    for method in spoiled:
        spoil(monkeypatch, one_value, method=method)
    function, shapes = FORMS["bias and residual"]
    tensors = inputs(shapes, SIZES[2], "cpu", trains=False)
    with pytest.warns(UserWarning, match="did not pass its self-check"):
        found, (code,) = run_and_get_code(
            torch.compile(function, backend="fusepass", options=ALWAYS), *tensors
        )
    assert torch.equal(found, function(*tensors))
    assert "gemm.cpp" not in code and ("pointwise.cpp" in code) == (len(spoiled) == 1)


def test_compiled_code_refuses_a_label_that_is_out_of_range(in_cpp):
    x, w = inputs("mk kn", SIZES[2], "cpu", trains=False)
    compiled, labels = torch.compile(loss, backend="fusepass", options=ALWAYS), torch.arange(67) % 33
    with ops_run() as names:
        torch.testing.assert_close(compiled(x, w, labels), loss(x, w, labels))
    with pytest.raises(IndexError, match="Target 33 is out of bounds"):
        compiled(x, w, labels + 1)
    assert [row["fused"] for row in fusepass.backend_report()] == ["matmul+cross_entropy"] and names


def test_other_backends_still_call_the_op(in_cpp):
    module, x = fusepass.fuse(export(mlp(), torch.randn(4, 16))).module(), torch.randn(4, 16)
    with torch.no_grad():
        found, (code,) = run_and_get_code(torch.compile(module), x)
        torch.testing.assert_close(found, module(x))
    assert "torch.ops.fusepass.gemm_epilogue" in code and "fusepass_kernel" not in code
