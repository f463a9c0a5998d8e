"""Wrong arguments to a public function say what to pass instead."""

import pytest
import torch

import fusepass
from fusepass.testing import Recorder, assert_node_counts, count_nodes, verify
from tests.helpers import export, mlp

MODEL, X = mlp(), torch.ones(4, 16)
PROGRAM = export(MODEL, X)
RELU = "v1; t0 = relu(acc); store t0"
BIAS = "v1; s0: row; t0 = bias(acc, s0); store t0"
op = torch.ops.fusepass.gemm_epilogue

MISTAKES = [
    (lambda: fusepass.fuse(MODEL), "not a Sequential; pass torch.export.export"),
    (lambda: fusepass.unfuse("model.pt2"), "not a path; pass torch.export.load"),
    (lambda: fusepass.prepare(MODEL, prefer="speed"), "but not 'prefer'; its own options go in as options="),
    (lambda: fusepass.fuse(torch.fx.symbolic_trace(MODEL)), "not an ATen graph with shape metadata"),
    (lambda: fusepass.fuse(PROGRAM, patterns="gelu"), "pass a list of patterns"),
    (lambda: fusepass.fuse(PROGRAM, patterns=[torch.relu]), "is not a pattern"),
    (lambda: fusepass.fuse(PROGRAM, fusepass.DEFAULT_PATTERNS[0]), "pass a list of patterns"),
    (lambda: fusepass.explain("model.pt2"), "expected a program, a module or a function, not a str"),
    (lambda: fusepass.explain(MODEL), "pass its arguments after it"),
    (lambda: fusepass.explain(torch.relu, X.to("meta")), "on the meta device: pass torch.export"),
    (lambda: fusepass.inductor_pass(always="yes"), "True or False"),
    (lambda: Recorder(patterns=None), "pass a list of patterns"),
    (lambda: count_nodes(MODEL), "pass torch.export.export"),
    (lambda: count_nodes(PROGRAM)[torch.relu], "count by a name such as"),
    (lambda: assert_node_counts(PROGRAM, {}), "expected counts such as"),
    (lambda: assert_node_counts(PROGRAM, {"gelu": "1"}), "expected counts such as"),
    (lambda: verify(MODEL, X), r"pass a tuple, as in verify\(model, \(x,\)\)"),
    (lambda: verify(MODEL, (X,), True), "write backward=True by name"),
    (lambda: verify(MODEL, (X,), atol=1e-3), "pass both atol and rtol"),
    (lambda: verify(torch.relu, (X,), backward=True), "no output requires a gradient"),
    (lambda: verify(lambda: None), "returns no tensor"),
    (lambda: op(X, X, [], RELU), r"cannot multiply \[4, 16\] by \[4, 16\]"),
    (lambda: op(X, X.T.half(), [], RELU), "one floating-point dtype"),
    (lambda: op(X, X.T, [], BIAS), "reads 1 side inputs, but got 0"),
    (lambda: op(X, X.T, [X[0]], BIAS), r"is a row, and must flatten to \[1, 4\]"),
    (lambda: op(X, X.T, [X[:, 0].long()], BIAS), "must be floating-point or bool"),
    (lambda: op.two(X, X.T, [], RELU), "needs fusepass.gemm_epilogue.default"),
    (lambda: torch.ops.fusepass.gated_epilogue(X, X.T, X.T, [], RELU), "any other gemm_epilogue"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_the_error_says_what_to_do(mistake, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        mistake()
