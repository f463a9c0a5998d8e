"""Runs cases one after another, and keeps going when one fails."""

import traceback
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from bench.cases import Case
from bench.contenders import BACKEND, INDUCTOR
from bench.measure import cold_start, measure
from bench.results import Figures, Results, machine
from bench.stub.measure import measure as measure_on_stub
from bench.worker import Worker, start_compiler


class Settings(NamedTuple):
    device: str
    tiny: bool
    budget: float  # seconds of timing for each contender
    timeout: float
    caches: Path | None

    @property
    def in_torch(self) -> str:
        return "cuda" if self.device == "stub" else self.device


def run(cases: Sequence[Case], settings: Settings, keep: Callable[[Results], None]) -> Results:
    """Calls `keep` with the results so far after each case."""
    worker = _worker(settings, settings.caches)
    take = measure_on_stub if settings.device == "stub" else measure
    results = Results(machine=worker.run(machine, settings.device, settings.tiny), cases={}, failed={})
    for case in (progress := tqdm(cases, unit="case")):
        progress.set_description(case.name)
        try:
            figures = worker.run(take, case, case.contenders, settings.in_torch, settings.budget)
            if case.cold:
                _add_cold_starts(figures, case, settings)
            results["cases"][case.name] = figures
        except Exception:
            results["failed"][case.name] = traceback.format_exc()
            progress.write(f"{case.name} failed:\n{results['failed'][case.name]}")
        keep(results)
        if case.name in results["failed"]:  # a crash or a CUDA error spoils every later call of its process
            worker.close()
            worker = _worker(settings, settings.caches)
    worker.close()
    return results


def _worker(settings: Settings, caches: Path | None) -> Worker:
    worker = Worker(settings.device, settings.timeout, caches)
    if not settings.tiny:
        worker.run(start_compiler, settings.in_torch)
    return worker


def _add_cold_starts(figures: Figures, case: Case, settings: Settings) -> None:
    """Compiled kernels also stay in memory, so only a new process is cold."""
    for name in (INDUCTOR, BACKEND):
        if name in figures:
            with closing(_worker(settings, caches=None)) as worker:
                figures[name] |= worker.run(cold_start, case, name, settings.in_torch)
