"""Takes all the figures of one case."""

import gc
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import median
from typing import Any

import torch

import fusepass
from bench import contenders, cpu, cuda, timing
from bench.cases import LINEAR, Case
from bench.check import Check
from bench.contenders import BACKEND, BARE_PRODUCTS, EAGER, EXPORTED, ONNX_RUNTIME
from bench.results import Figures
from bench.trial import Step, Trial
from bench.workloads import Tensors


def measure(case: Case, wanted: Sequence[str], device: str, budget: float = timing.BUDGET_SECONDS) -> Figures:
    trial, figures = start(case, wanted, device)
    with torch.set_grad_enabled(case.train):
        steps, check = _checked_steps(trial, figures)
        if device == "cpu":
            _measure_on_cpu(figures, steps, trial, budget)
        else:
            _measure_on_card(figures, steps, trial, budget, check)
    return figures


def start(case: Case, wanted: Sequence[str], device: str) -> tuple[Trial, Figures]:
    forget_earlier_cases()
    trial = Trial(case, device)
    names = contenders.applicable(wanted, trial.module, case.dtype, case.train, device)
    return trial, {name: {} for name in names}


def _measure_on_card(
    figures: Figures, steps: Mapping[str, Step], trial: Trial, budget: float, check: Check
) -> None:
    runs = {name: partial(trial.rotate, step) for name, step in steps.items()}
    calls = 1 + len(trial.others)
    add(figures, "plain_us", timing.race(runs, calls, trial.device, budget))
    if trial.case.name == LINEAR.name and EXPORTED in steps:
        add(figures, "host_us", host_times(trial))
    add_memory(figures, steps, trial)
    replays = {name: _checked_replay(name, run, check) for name, run in runs.items()}
    add(figures, "graph_us", timing.race(replays, calls, trial.device, budget))


def _measure_on_cpu(figures: Figures, steps: Mapping[str, Step], trial: Trial, budget: float) -> None:
    """Without 16-bit instructions one of torch's steps can take minutes, so none is repeated needlessly."""
    runs = {name: partial(step, trial.inputs) for name, step in steps.items()}
    if (first := figures[EAGER]["first_call_s"]) > budget:  # it compiled nothing, so that call is a sample
        figures[EAGER]["plain_us"] = [first * 1e6]
        del runs[EAGER]
    add(figures, "plain_us", timing.race(runs, 1, "cpu", budget))
    for name, run in runs.items():
        # ONNX Runtime does not allocate through torch.
        if name != ONNX_RUNTIME and median(figures[name]["plain_us"]) < budget * 1e6:
            figures[name]["peak_bytes"] = cpu.peak_bytes(run)


def cold_start(case: Case, contender: str, device: str) -> dict[str, float]:
    """For a process with empty caches."""
    with torch.set_grad_enabled(case.train):
        figures = {"cold_s": Trial(case, device).first_call(contender)[2]}
    return figures | ({"kernels": cpu.compiled_kernels()} if (device, contender) == ("cpu", BACKEND) else {})


def forget_earlier_cases() -> None:
    torch.compiler.reset()  # the cases share their code, and with it Dynamo's recompile limit
    gc.collect()
    torch.cuda.empty_cache()


def _checked_steps(trial: Trial, figures: Figures) -> tuple[dict[str, Step], Check]:
    steps = {}
    for name, own in figures.items():
        steps[name], results = first_step(trial, name, own)
        if name == EAGER:
            check = Check(trial.exact(), results, trial.jittered())
        if name not in BARE_PRODUCTS:
            own["error"] = check(name, results)
    return steps, check


def first_step(trial: Trial, name: str, own: dict[str, Any]) -> tuple[Step, Tensors]:
    """The contender's step and its first results. Notes how long those took, and what was fused."""
    forward, results, own["first_call_s"] = trial.first_call(name)
    if name in (BACKEND, EXPORTED):
        report = fusepass.backend_report() if name == BACKEND else fusepass.explain(forward)
        own["fused"] = [row["fused"] for row in report if row["fused"]]
        own["not_fused"] = [row["reason"] for row in report if not row["fused"]]
    return trial.step(forward), results


def add_memory(figures: Figures, steps: Mapping[str, Step], trial: Trial) -> None:
    peaks = {name: cuda.peak_bytes(partial(step, trial.inputs)) for name, step in steps.items()}
    returned = sum(result.nbytes for result in steps[EAGER](trial.inputs))
    add(figures, "peak_bytes", peaks)
    add(figures, "extra_bytes", {name: peak - returned for name, peak in peaks.items()})


def _checked_replay(name: str, run: Callable[[], Tensors], check: Check) -> timing.Run:
    """A kernel that escaped the capture would make a fast graph with wrong results."""
    replay, results = cuda.capture(run)
    if name not in BARE_PRODUCTS:
        check(f"{name} as a CUDA graph", results)
    return replay


def host_times(trial: Trial) -> dict[str, list[float]]:
    eager = partial(trial.module.forward, *trial.inputs)
    fused = contenders.fused_call(trial.module, trial.inputs)
    return timing.host_race({EAGER: eager, EXPORTED: fused}, trial.device)


def add(figures: Figures, key: str, values: Mapping[str, object]) -> None:
    for name, value in values.items():
        figures[name][key] = value
