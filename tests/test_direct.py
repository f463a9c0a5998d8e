"""A fused op skips torch's dispatcher only where that has nothing to do."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import fusepass
from fusepass import _torch
from fusepass.ops.gemm import DIRECT
from tests.helpers import ALWAYS, export, mlp, ops_run, randn

GEMM = torch.ops.fusepass.gemm_epilogue.default
GELU = "v1; t0 = gelu(acc); store t0"


@contextlib.contextmanager
def dispatched():
    """Collects the fused ops that Python hands to the dispatcher. Unlike a mode, it changes no call."""
    ops, call = [], _torch.OpOverload.__call__

    def noting(op, /, *args, **kwargs):
        ops.extend([op] * (op.namespace == "fusepass"))
        return call(op, *args, **kwargs)

    with mock.patch.object(_torch.OpOverload, "__call__", noting):
        yield ops


def step(model, x):
    y = model(x)
    return y, *torch.autograd.grad(y.square().sum(), x)


@pytest.fixture
def compiled(device):
    model, x = mlp(device=device), torch.randn(8, 16, device=device, requires_grad=True)
    fused = torch.compile(model, backend="fusepass", options=ALWAYS)
    step(fused, x)  # torch watches the first call through a mode
    return model, fused, x


def test_generated_code_skips_the_dispatcher(compiled):
    model, fused, x = compiled
    with dispatched() as ops:
        found = step(fused, x)
    assert ops == []
    assert sum(row["fused"] is not None for row in fusepass.backend_report()) == 2
    torch.testing.assert_close(found, step(model, x))


def test_the_profiler_still_sees_each_op(compiled):
    with ops_run() as names:
        step(*compiled[1:])
    assert sum(name.startswith("fusepass::") for name in names) == 2


def test_a_profiler_of_all_threads_sees_each_op(compiled):
    everywhere = torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(step, *compiled[1:]).result()
        with torch.profiler.profile(experimental_config=everywhere) as profile:
            pool.submit(step, *compiled[1:]).result()
    assert sum(event.name.startswith("fusepass::") for event in profile.events()) == 2


def test_an_exported_program_trains_with_one_trip(device):
    model, x = mlp(device=device), torch.randn(8, 16, device=device, requires_grad=True)
    fused = fusepass.fuse(export(model, x)).module()
    with dispatched() as ops:
        found = step(fused, x)
    assert ops == [GEMM]
    torch.testing.assert_close(found, step(model, x))


def test_inference_takes_no_second_trip(device):
    a, b = randn((4, 8), (8, 8), device=device, grad=False)
    with mock.patch.object(_torch, "redispatch", side_effect=AssertionError("went back through C++")):
        torch.testing.assert_close(GEMM(a, b, [], GELU), F.gelu(a @ b))


def test_plain_inductor_is_left_as_it_was(compiled):
    """Its cache key says nothing of fusepass's version, so its code may call only the op itself."""
    model, _, x = compiled
    fused = torch.compile(fusepass.fuse(export(model, x)).module())
    step(fused, x)
    with dispatched() as ops:
        found = step(fused, x)
    assert ops == [torch.ops.fusepass.gemm_epilogue.two]  # the activation and its slope
    torch.testing.assert_close(found, step(model, x))


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("context", "changed", "trips"),
    [
        (lambda device: torch.no_grad(), lambda a: a, False),
        (lambda device: torch.inference_mode(), torch.clone, False),
        (lambda device: torch.enable_grad(), lambda a: a.requires_grad_(), True),
        (lambda device: torch.autocast(device), lambda a: a, True),
        (lambda device: Passing(), lambda a: a, True),
        (lambda device: torch.no_grad(), torch._neg_view, True),
        (lambda device: torch.no_grad(), lambda a: torch._efficientzerotensor(4, 8, device=a.device), True),
    ],
    ids=["plain", "inference", "gradient", "autocast", "mode", "negated", "zero"],
)
def test_a_direct_call_is_the_op(context, changed, trips, device):
    a, b = randn((4, 8), (8, 8), device=device, grad=False)
    with torch.no_grad(), context(device):
        args = changed(a), b, [], GELU
        with dispatched() as ops:
            found = getattr(GEMM, DIRECT)(*args)
        wanted = GEMM(*args)
    assert bool(ops) == trips
    assert found.requires_grad == wanted.requires_grad
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
