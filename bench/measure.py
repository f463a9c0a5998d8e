"""Takes all the figures of one case."""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

import fusepass
from bench import contenders, cuda, timing
from bench.cases import LINEAR, Case
from bench.check import Check
from bench.contenders import BACKEND, EAGER, EXPORTED, PRODUCT
from bench.results import Figures
from bench.trial import Step, Trial
from bench.workloads import Tensors


def measure(case: Case, wanted: Sequence[str], device: str) -> Figures:
    forget_earlier_cases()
    trial = Trial(case, device)
    names = contenders.applicable(wanted, trial.module, case.dtype)
    figures: Figures = {name: {} for name in names}
    with torch.set_grad_enabled(case.train):
        steps, check = _checked_steps(trial, figures)
        runs = {name: partial(trial.rotate, step) for name, step in steps.items()}
        calls = 1 + len(trial.others)
        add(figures, "plain_us", timing.race(runs, calls, device))
        if case.name == LINEAR.name and EXPORTED in names:
            add(figures, "host_us", host_times(trial))
        if device == "cuda":
            add_memory(figures, steps, trial)
            replays = {name: _checked_replay(name, run, check) for name, run in runs.items()}
            add(figures, "graph_us", timing.race(replays, calls, device))
    return figures


def first_call_seconds(case: Case, contender: str, device: str) -> float:
    with torch.set_grad_enabled(case.train):
        return Trial(case, device).first_call(contender)[2]


def forget_earlier_cases() -> None:
    torch.compiler.reset()  # the cases share their code, and with it Dynamo's recompile limit
    gc.collect()
    torch.cuda.empty_cache()


def _checked_steps(trial: Trial, figures: Figures) -> tuple[dict[str, Step], Check]:
    steps = {}
    for name, own in figures.items():
        steps[name], results = first_step(trial, name, own)
        if name == EAGER:
            check = Check(trial.exact(), results)
        if name != PRODUCT:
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
    if name != PRODUCT:
        check(f"{name} as a CUDA graph", results)
    return replay


def host_times(trial: Trial) -> dict[str, list[float]]:
    eager = partial(trial.module.forward, *trial.inputs)
    fused = contenders.fused_call(trial.module, trial.inputs)
    return timing.host_race({EAGER: eager, EXPORTED: fused}, trial.device)


def add(figures: Figures, key: str, values: Mapping[str, object]) -> None:
    for name, value in values.items():
        figures[name][key] = value
