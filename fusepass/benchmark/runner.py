"""Runs a case: each contender takes a first step, that is compared with float64, and then they race."""

import functools
import gc
from collections.abc import Mapping
from statistics import median
from typing import Any, NamedTuple

import torch

from fusepass.benchmark import contenders
from fusepass.benchmark.cases import Case
from fusepass.benchmark.check import SLACK, Check
from fusepass.benchmark.contenders import (
    BACKEND,
    BARE_PRODUCTS,
    EAGER,
    EXPORTED,
    INDUCTOR,
    ONNX_RUNTIME,
    OPENVINO,
    PACKAGE,
)
from fusepass.benchmark.trial import Step, Trial
from fusepass.benchmark.workloads import Tensors
from fusepass.frontends.api import backend_report, explain
from fusepass.runtime import timing

Figures = dict[str, dict[str, Any]]  # by contender, then by figure; a time in microseconds has every round

ROUNDS = 21
BUDGET_SECONDS = 5.0  # for all the samples of one contender
HEADERS = "eager", "Inductor", "fusepass", "speed-up over eager", "over Inductor"


class Run(NamedTuple):
    trial: Trial
    steps: dict[str, Step]
    check: Check | None
    figures: Figures

    def add(self, key: str, values: Mapping[str, object]) -> None:
        for name, value in values.items():
            self.figures[name][key] = value

    def milliseconds(self) -> dict[str, float]:
        return {name: median(self.figures[name]["plain_us"]) / 1000 for name in (EAGER, INDUCTOR, BACKEND)}


def run(case: Case, device: str, budget: float = BUDGET_SECONDS, computes: bool = True) -> Run:
    """It raises `WrongResult` before anything is timed. On the stub no kernel `computes`, so none is
    checked."""
    torch.compiler.reset()  # the cases share their code, and with it Dynamo's recompile limit
    gc.collect()
    torch.cuda.empty_cache()
    trial, steps, check, figures = Trial(case, device), {}, None, Figures()
    with torch.set_grad_enabled(case.train):
        drawn: Tensors = ()
        wanted = (*case.contenders, *[INDUCTOR] * case.dropout)
        for name in contenders.applicable(wanted, trial.module, case.dtype, case.train, device):
            known = len(backend_report())
            forward, results, seconds = trial.first_call(name)
            steps[name], figures[name] = trial.step(forward), {"first_call_s": seconds}
            if name in (BACKEND, PACKAGE, EXPORTED):
                rows = explain(forward) if name == EXPORTED else backend_report()[known:]
                figures[name]["fused"] = [row["fused"] for row in rows if row["fused"]]
                figures[name]["not_fused"] = [row["reason"] for row in rows if not row["fused"]]
            if not computes or name in BARE_PRODUCTS:
                continue
            check = check or Check(
                trial.exact(), trial.steady() if case.dropout else results, trial.jittered()
            )
            if not case.dropout:
                narrowed = (results[0].to(case.dtype),) if name == OPENVINO else results
                # Quantising dwarfs the order of sums, and only ONNX Runtime quantises in its own way.
                slack = 1 if case.quantised and name != ONNX_RUNTIME else SLACK
                figures[name]["error"] = check(name, narrowed, slack)
                if case.quantised and not case.train:
                    cosines = torch.cosine_similarity(results[0].double(), check.exact[0], -1)
                    figures[name]["cosine"] = float(cosines.mean()), float(cosines.min())
            elif name == INDUCTOR:  # eager draws other masks from the same seed
                drawn = results
            elif name != EAGER:
                check.agrees(f"{name}, against Inductor from the same seed", results, drawn)
        found, runs = Run(trial, steps, check, figures), trial.rotations(steps)
        # Without 16-bit instructions, eager's step can take minutes. It compiles nothing, so one will do.
        if device == "cpu" and (first := figures[EAGER]["first_call_s"]) > max(budget, 1):
            figures[EAGER]["plain_us"] = [first * 1e6]
            del runs[EAGER]
        found.add("plain_us", race(runs, device, budget, 1 + len(trial.others)))
    return found


def race(
    runs: Mapping[str, timing.Call],
    device: str,
    budget: float,
    calls: int = 1,
    rounds: int = ROUNDS,
    fewest: int = 0,
) -> timing.Samples:
    """Microseconds per call in each round, for runs that make `calls` calls each and have run before."""
    clock = functools.partial(timing.waited_for, torch.device(device))
    samples = timing.race(runs, clock, rounds, budget, fewest)
    return {name: [seconds * 1e6 / calls for seconds in each] for name, each in samples.items()}


def cells(milliseconds: Mapping[str, float]) -> list[object]:
    """Under HEADERS."""
    eager, inductor, fused = milliseconds.values()
    return [eager, inductor, fused, f"{eager / fused:.2f}x", f"{inductor / fused:.2f}x"]
