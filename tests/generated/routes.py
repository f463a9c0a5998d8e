"""The ways by which a generated program reaches the pass, and the targets on which it then runs."""

import contextlib
import importlib
import io
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fusepass
from fusepass._compat import _inductor
from fusepass.engine.nodes import describe
from fusepass.frontends.compile.heads import choice
from fusepass.frontends.compile.int8 import quantise_in_kernels
from fusepass.frontends.export.programs import module_of
from fusepass.runtime import chunks, launch, target
from fusepass.runtime.loss import row_chunks
from fusepass.testing import Recorder
from tests.helpers import ALWAYS, export
from tests.metadata import wrong_metadata

# Each target's kind, and its module in fusepass.targets.
TARGETS = {"aten": "aten", "cpu": "cpu", "interpreter": "triton.target", "gpu": "triton.target"}
# With these, a loss of a few rows and classes runs in chunks, and takes its gradients in the forward.
LOWERED = {
    chunks: {
        "SMALLEST": 1,
        "SMALLEST_ON_GPU": 1,
        "TILE_COLUMNS": 8,
        "ALIGNED_COLUMNS": 4,
        "PARTS_UNFUSED": 4,
    },
    row_chunks: {"TILE_ROWS": 2, "ROW_PARTS": 3},
    choice: {"FEWEST_ROWS": 2},
}
EAGER_DRAWS = {"fallback_random": True}
DROPOUT = "dropout"  # the backend with Inductor's own random numbers
NARROWED = "narrowed"  # the backend, with fp32 weights that the program casts
ATTENTION, LINKS = "attention", "links"  # the backend, with the programs of composites.py
DYNAMIC = "dynamic"  # the backend, with a symbol for every size


class Fused(NamedTuple):
    function: Callable
    report: Callable  # to be called once the function has run


def device_of(kind):
    return torch.device("cuda" if kind == "gpu" else "cpu")


@contextlib.contextmanager
def running_on(kind, lowered):
    finders = [importlib.import_module(f"fusepass.targets.{name}").find for name in (TARGETS[kind], "aten")]
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(target, "_finders", finders))
        for module, values in LOWERED.items() if lowered else ():
            stack.enter_context(mock.patch.multiple(module, **values))
        launch.forget_plans()
        stack.callback(launch.forget_plans)
        found = target.target_for(device_of(kind))
        assert found.kind == kind, f"fused nodes would run {found.name}"
        yield


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


# These run nothing of ours.
TRACERS = {
    "traced": lambda function, args: make_fx(function, pre_dispatch=True)(*args),
    "exported": lambda function, args: export(function, *args),
    "decomposed": lambda function, args: export(function, *args).run_decompositions(),
    "saved": lambda function, args: reloaded(export(function, *args)),
}


def callable_of(program):
    return program.module() if isinstance(program, torch.export.ExportedProgram) else program


def fused_program(route, traced, args):
    before, fused = module_of(traced).code, fusepass.fuse(traced)
    module_of(traced).recompile()
    assert module_of(traced).code == before, "fuse changed its argument"
    again = fusepass.fuse(fused)
    # Steps that end at an in-place op or a detach pay only once a later fusion makes them reach memory.
    stops = any(describe(node).endswith(("_", "detach")) for node in module_of(fused).graph.nodes)
    assert stops or module_of(again).code == module_of(fused).code, "a second pass found more"
    # PyTorch itself has wrong metadata for an empty dropout.
    wrong = set(wrong_metadata(module_of(fused), args))
    assert not wrong or wrong <= set(wrong_metadata(module_of(traced), args))
    stored = reloaded(fused) if route == "saved" else fused
    return Fused(callable_of(stored), lambda: fusepass.explain(stored))


class Quantising(Recorder):
    """Also gives kernels the quantising of rows, as the backend does just before it generates code."""

    def _record(self, module, is_backward, sketches):
        quantise_in_kernels(module.graph)
        module.recompile()
        return super()._record(module, is_backward, sketches)


def compiled(route, function):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    if route == "recorder":
        recorder = Quantising()
        return Fused(torch.compile(function, backend=recorder, dynamic=False), lambda: recorder.report)
    if route == DROPOUT:
        return Fused(torch.compile(function, backend="fusepass", options=ALWAYS), fusepass.backend_report)
    options, dynamic = ALWAYS | EAGER_DRAWS, route == DYNAMIC
    ours = torch.compile(function, backend="fusepass", options=options, dynamic=dynamic)
    return Fused(ours, fusepass.backend_report)


def by_inductor(function, dynamic=False):
    torch.compiler.reset()
    return torch.compile(function, options=dict(EAGER_DRAWS), dynamic=dynamic)


def without_code(function):
    """Runs Inductor's forward and backward graphs as they are."""

    def backend(module, inputs):
        return _inductor.trace_only(module, inputs, lambda graph, is_backward: graph.forward, {})

    torch.compiler.reset()
    return torch.compile(function, backend=backend, dynamic=False)
