"""Takes the figures of one case that do not depend on what its kernels compute."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial

import torch

from bench import contenders, timing
from bench.cases import LINEAR, Case
from bench.measure import add, add_memory, first_step, host_times, start
from bench.results import Figures


def measure(case: Case, wanted: Sequence[str], device: str, budget: float = timing.BUDGET_SECONDS) -> Figures:
    trial, figures = start(case, wanted, device)
    with torch.set_grad_enabled(case.train):
        steps = {name: first_step(trial, name, own)[0] for name, own in figures.items()}
        runs = {name: partial(step, trial.inputs) for name, step in steps.items()}
        add(figures, "step_host_us", timing.race(runs, 1, "cpu", budget))
        add(figures, "launches", {name: launches(run) for name, run in runs.items()})
        add_memory(figures, steps, trial)
        if case.name == LINEAR.name and contenders.EXPORTED in figures:
            add(figures, "op_host_us", host_times(trial))
    return figures


def launches(run: Callable[[], object]) -> int:
    """Kernels, cuBLAS calls, copies and fills. A CUDA graph's replay counts as one."""
    counter = ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), "launches")
    before = counter.value
    run()
    return counter.value - before
