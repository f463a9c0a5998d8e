"""The routes by which a function reaches the pass, and the checks that most tests share."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fusepass
from fusepass.testing import assert_node_counts, verify

ROOT = Path(__file__).parent.parent
FUSED = "fusepass.gemm_epilogue"
ALWAYS = {"fusepass.always": True}
ROUTES = ("export", "decomposed", "make_fx", "compile")


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def export(model, *args, **options):
    module = model if isinstance(model, torch.nn.Module) else Function(model)
    return torch.export.export(module, args, **options)


def traced(route, model, args):
    """What `verify` takes to send the model down this route."""
    if route == "compile":
        return model
    if route == "make_fx":
        return make_fx(model)(*args)
    program = export(model, *args)
    return program.run_decompositions() if route == "decomposed" else program


def check(route, model, args, forward, backward=None):
    """Asserts node counts and, by the accuracy rule, every output and gradient."""
    trains = any(x.requires_grad for x in args if torch.is_tensor(x)) or isinstance(model, torch.nn.Module)
    result = verify(traced(route, model, args), args, backward=trains)
    assert_node_counts(result.forward, forward)
    if backward and route == "compile":
        assert_node_counts(result.backward, backward)
    return result


def reasons(model, *args):
    """Why each product of the exported model is left alone."""
    return [row["reason"] for row in fusepass.explain(export(model, *args))]


def randn(*shapes, device="cpu", dtype=torch.float32, grad=True):
    return tuple(torch.randn(shape).to(device, dtype).requires_grad_(grad) for shape in shapes)


def mlp(act=None, hidden=16, **to):
    layers = torch.nn.Linear(hidden, 2 * hidden), act or torch.nn.GELU(), torch.nn.Linear(2 * hidden, hidden)
    return torch.nn.Sequential(*layers).to(**to)


def epilogues(module):
    return [node.args[-1] for node in module.graph.nodes if str(node.target).startswith("fusepass.")]


@contextlib.contextmanager
def ops_run():
    """Collects the names of the ops that run inside."""
    names = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    names += [event.name for event in profile.events()]


@contextlib.contextmanager
def other_process(variables, start):
    """Gives `call(function, *args)`, for one process that has these variables and first ran `start`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        # The process takes its environment when the first job starts it.
        with mock.patch.dict(os.environ, variables):
            pool.submit(start).result()
        yield lambda function, *args, **kwargs: pool.submit(function, *args, **kwargs).result()


def python(*args, cwd=ROOT, check=True, **environment):
    """Runs a fresh interpreter that can import this checkout."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    done = subprocess.run(
        [sys.executable, *map(str, args)], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
