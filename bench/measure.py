"""Adds to the runner's figures those that only this benchmark takes: memory, CUDA graphs and compile
times."""

import ctypes
from collections.abc import Callable
from functools import partial
from statistics import median

import torch

from bench import cpu, cuda
from fusepass.benchmark import runner
from fusepass.benchmark.cases import Case
from fusepass.benchmark.contenders import BARE_PRODUCTS, EAGER, ONNX_RUNTIME, OPENVINO
from fusepass.benchmark.trial import Trial
from fusepass.runtime import timing

_SLOWEST_US = 60e6


def measure(case: Case, device: str, budget: float = runner.BUDGET_SECONDS) -> runner.Figures:
    run = runner.run(case, "cpu" if device == "cpu" else "cuda", budget, computes=device != "stub")
    calls = {name: partial(step, run.trial.inputs) for name, step in run.steps.items()}
    with torch.set_grad_enabled(case.train):
        if device == "cpu":  # the runtimes do not allocate through torch, and a slow step is not repeated
            quick = [name for name in calls if median(run.figures[name]["plain_us"]) < _SLOWEST_US]
            peaks = {
                name: cpu.peak_bytes(calls[name]) for name in quick if name not in (ONNX_RUNTIME, OPENVINO)
            }
        else:
            peaks = {name: cuda.peak_bytes(call) for name, call in calls.items()}
        returned = sum(x.nbytes for x in calls[next(reversed(peaks), EAGER)]()) if peaks else 0
        run.add("peak_bytes", peaks)
        run.add("extra_bytes", {name: peak - returned for name, peak in peaks.items()})
        if device == "stub":
            run.add("launches", {name: launches(call) for name, call in calls.items()})
        if device == "cuda":
            replays = {
                name: _replay(name, each, run) for name, each in run.trial.rotations(run.steps).items()
            }
            run.add("graph_us", runner.race(replays, device, budget, 1 + len(run.trial.others)))
    return run.figures


def _replay(name: str, call: Callable[[], tuple], run: runner.Run) -> timing.Call:
    """A kernel that escaped the capture would make a fast graph with wrong results."""
    replay, results = cuda.capture(call)
    if name not in BARE_PRODUCTS:
        run.check(f"{name} as a CUDA graph", results)
    return replay


def launches(call: Callable[[], object]) -> int:
    """On the stub: kernels, cuBLAS calls, copies and fills. A CUDA graph's replay counts as one."""
    counter = ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), "launches")
    before = counter.value
    call()
    return counter.value - before


def compile_seconds(case: Case, contender: str, device: str) -> float:
    """Those of the first step in this process, less those of the second."""
    trial = Trial(case, device)
    with torch.set_grad_enabled(case.train):
        forward, _, first = trial.first_call(contender)
        return first - timing.waited_for(torch.device(device), partial(trial.step(forward), trial.inputs))
