"""Runs cases one after another, and keeps going when one fails."""

import tempfile
import traceback
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from bench.measure import compile_seconds, measure
from bench.results import Results, join, machine
from bench.worker import Worker, start_compiler
from fusepass.benchmark.cases import Case
from fusepass.benchmark.contenders import BACKEND, INDUCTOR
from fusepass.benchmark.runner import Figures


class Settings(NamedTuple):
    device: str
    tiny: bool
    budget: float  # seconds of timing for each contender
    timeout: float
    caches: Path | None

    @property
    def in_torch(self) -> str:
        return "cuda" if self.device == "stub" else self.device


def run(
    cases: Sequence[Case], settings: Settings, earlier: Sequence[Results], keep: Callable[[Results], None]
) -> Results:
    """Calls `keep` with the results so far after each case. What `earlier` runs measured is not repeated."""
    worker = _worker(settings, settings.caches)
    here = worker.run(machine, settings.device, settings.tiny)
    results = join(Results(machine=here, cases={}, failed={}), *earlier)
    for case in (progress := tqdm([x for x in cases if x.name not in results["cases"]], unit="case")):
        progress.set_description(case.name)
        results["failed"].pop(case.name, None)
        try:
            figures = worker.run(measure, case, settings.device, settings.budget)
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
    """Compiled kernels also stay in memory, so each start is a process. The warm one has the cold one's
    caches."""
    for name in figures.keys() & {INDUCTOR, BACKEND}:
        with tempfile.TemporaryDirectory() as caches:
            for start in "cold_s", "warm_s":
                with closing(_worker(settings, Path(caches))) as worker:
                    figures[name][start] = worker.run(compile_seconds, case, name, settings.in_torch)
