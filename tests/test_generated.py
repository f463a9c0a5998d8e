"""Random programs either fuse and agree with eager, or are left alone.

FUSEPASS_PROGRAMS sets how many the export route gets, and FUSEPASS_SEED picks other ones.
"""

import contextlib
import itertools
import math
import os

import pytest
import torch
from hypothesis import HealthCheck, assume, given, reject, seed, settings

import fusepass
from fusepass.testing import Recorder
from fusepass.testing.reference import Float64, Tape, widened_in_place
from tests.helpers import ALWAYS, export
from tests.metadata import layout, wrong_metadata
from tests.programs import programs

PROGRAMS = int(os.environ.get("FUSEPASS_PROGRAMS", 60))
# By what each route costs: Inductor's code generation takes seconds for each program.
SHARES = {"export": 1, "decomposed": 0.3, "recorder": 0.4, "backend": 0.05}


def run(function, program, device, mode=None):
    """The outputs, the inputs as the program left them, and the gradients."""
    args = program.arguments(device)
    with widened_in_place(args if isinstance(mode, Float64) else []), mode or contextlib.nullcontext():
        outputs = function(*args)
        roots, leaves = ([x for x in tensors if x.requires_grad] for tensors in (outputs, args))
        upstream = [(torch.arange(y.numel()) * 7 % 9 / 4 - 1).view(y.shape).to(y) for y in roots]
        grads = torch.autograd.grad(roots, leaves, upstream, materialize_grads=True) if roots else ()
        return list(outputs), [x.detach() for x in args], list(grads)


def aliasing(tensors):
    memory = [x.untyped_storage().data_ptr() if x.numel() else object() for x in tensors]
    return [first == second for first, second in itertools.combinations(memory, 2)]


def assert_agrees(function, program, device, eager, exact):
    outputs, args, grads = run(function, program, device)
    assert [(layout(y), y.requires_grad) for y in outputs] == [(layout(y), y.requires_grad) for y in eager[0]]
    assert aliasing(outputs + args) == aliasing(eager[0] + eager[1])
    # A 16-bit value anywhere in the program limits every result, and sums of terms near 1 may cancel.
    used = (dtype for dtype in (torch.bfloat16, torch.float16) if str(dtype) in repr(program))
    eps = torch.finfo(next(used, torch.float32)).eps
    for got, expected, wide in zip(
        *map(itertools.chain.from_iterable, ((outputs, args, grads), eager, exact)), strict=True
    ):
        assert got.dtype == expected.dtype
        got, expected, wide = (x.detach().double() for x in (got, expected, wide))
        allowed = 2 * (expected - wide).norm() + 4 * eps * (wide.norm() + math.sqrt(wide.numel()))
        assert min((got - wide).norm(), (got - expected).norm()) <= allowed


def prepare(route, program, device, patterns):
    """The program as this route runs it, and a function that gives the report once it has run."""
    function = program.function()
    if route == "recorder":
        recorder = Recorder(patterns)
        return torch.compile(function, backend=recorder, dynamic=False), lambda: recorder.report
    if route == "backend":
        options = ALWAYS | {"fallback_random": True, "fusepass.patterns": patterns}
        return torch.compile(
            function, backend="fusepass", options=options, dynamic=False
        ), fusepass.backend_report
    exported = export(function, *program.arguments(device))
    exported = exported.run_decompositions() if route == "decomposed" else exported
    before, fused = exported.graph_module.code, fusepass.fuse(exported, patterns)
    exported.graph_module.recompile()
    assert exported.graph_module.code == before
    assert fusepass.fuse(fused, patterns).graph_module.code == fused.graph_module.code
    assert not wrong_metadata(fused.graph_module, program.arguments(device))
    return fused.module(), lambda: fusepass.explain(fused, patterns=patterns)


def check(route, program, device, expected, patterns):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    function, report = prepare(route, program, device, patterns)
    assert_agrees(function, program, device, *expected)
    assert all(row["fused"] or row["reason"] for row in report())
    return any(row["fused"] for row in report())


def passes(attempt):
    try:
        return attempt(), True
    except Exception:
        return None, False


@pytest.mark.parametrize("route", SHARES)
def test_generated_programs(route, device):
    fused, unsupported = [], []

    @seed(f"{route} {os.environ.get('FUSEPASS_SEED', 0)}")
    @settings(
        max_examples=round(PROGRAMS * SHARES[route]),
        deadline=None,
        database=None,
        suppress_health_check=HealthCheck,
    )
    @given(programs())
    def each_program(program):
        tape = Tape()
        eager, valid = passes(lambda: run(program.function(), program, device, tape))
        assume(valid and all(x.isfinite().all() for x in itertools.chain(*eager)))
        expected = eager, run(program.function(), program, device, Float64(tape, Tape()))
        try:
            fused.append(check(route, program, device, expected, fusepass.DEFAULT_PATTERNS))
        except Exception:
            # Some programs fail on this route with nothing fused at all. Those are PyTorch's faults.
            if passes(lambda: check(route, program, device, expected, []))[1]:
                raise
            unsupported.append(program)
            reject()

    each_program()
    print(f"{route}: {sum(fused)} of {len(fused)} programs had a fused product; {len(unsupported)} skipped")
    assert len(unsupported) <= 2 + len(fused) // 5, unsupported[0]
    assert sum(fused) >= len(fused) // 3
