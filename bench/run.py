"""Runs cases one after another, and keeps going when one fails."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from contextlib import closing

from tqdm import tqdm

from bench.cases import GELU_MLP, Case
from bench.contenders import BACKEND, INDUCTOR
from bench.measure import first_call_seconds, measure
from bench.results import Figures, Results, machine
from bench.stub.measure import measure as measure_on_stub
from bench.worker import Worker


def run(
    cases: Sequence[Case], wanted: Sequence[str], device: str, timeout: float, keep: Callable[[Results], None]
) -> Results:
    """Calls `keep` with the results so far after each case."""
    worker, take = Worker(device, timeout), measure_on_stub if device == "stub" else measure
    results = Results(machine=worker.run(machine, device), cases={}, failed={})
    for case in (progress := tqdm(cases, unit="case")):
        progress.set_description(case.name)
        try:
            figures = worker.run(take, case, wanted, _in_torch(device))
            if case.name == GELU_MLP.name:
                _add_cold_starts(figures, case, device, timeout)
            results["cases"][case.name] = figures
        except Exception:
            results["failed"][case.name] = traceback.format_exc()
            progress.write(f"{case.name} failed:\n{results['failed'][case.name]}")
        keep(results)
        if case.name in results["failed"]:  # a CUDA error spoils every later call of its process
            worker.close()
            worker = Worker(device, timeout)
    worker.close()
    return results


def _in_torch(device: str) -> str:
    return "cuda" if device == "stub" else device


def _add_cold_starts(figures: Figures, case: Case, device: str, timeout: float) -> None:
    """Compiled kernels also stay in memory, so only a new process is cold."""
    for name in (INDUCTOR, BACKEND):
        if name in figures:
            with closing(Worker(device, timeout)) as worker:
                figures[name]["cold_s"] = worker.run(first_call_seconds, case, name, _in_torch(device))
