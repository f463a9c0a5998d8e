"""`fusepass check`: whether the kernels are right on this machine, and what they gain."""

import importlib.metadata
import itertools
import os
import platform
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import torch
from tabulate import tabulate

from fusepass.benchmark import runner
from fusepass.cli.check import headlines, kernels
from fusepass.cli.check.parts import NOT_RUN, OK, Part, Row, run_alone
from fusepass.cli.console import Problem, Result, progress
from fusepass.runtime.target import Target, target_for
from fusepass.runtime.timing import hardware
from fusepass.triton_kernels.common.gpus import triton_version

_VARIABLES = "FUSEPASS_DISABLE", "FUSEPASS_TIMING", "FUSEPASS_SELF_CHECK", "TRITON_INTERPRET"


def run(options: Namespace) -> Result:
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    target = target_for(device)
    try:
        parts = kernels.parts(target, device)
    except ValueError as error:  # from FUSEPASS_DISABLE
        raise Problem(str(error)) from error
    count, parts = len(parts), parts + headlines.parts(target, device)
    found = [_run(part, f"[{at} of {len(parts)}]", options.timeout) for at, part in enumerate(parts, 1)]
    checks, cases = ([row for rows in each for row in rows] for each in (found[:count], found[count:]))
    failed = [row for row in checks + cases if row["status"] not in (OK, NOT_RUN)]
    machine = _machine(device)
    sections = [
        _heading(machine, target),
        _kernel_table(checks) if checks else "",
        _speed_table(cases) if cases else "There is no speed to measure.",
        "\n".join(f"- {row['subject']}, {row['case']}: {row['problem']}" for row in failed),
    ]
    data = {"machine": machine, "kernels": target.kind, "checks": checks, "cases": cases}
    failure = f"{len(failed)} of {len(checks + cases)} checks failed" if failed else None
    return Result("\n\n".join(filter(None, sections)), data, failure)


def _run(part: Part, number: str, seconds: float) -> list[Row]:
    start, work = time.monotonic(), f"{number} {part.name}"
    with progress(work):
        rows = run_alone(part, seconds)
    print(f"{work}: {_status(rows)}, {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
    return rows


def _status(rows: Sequence[Row]) -> str:
    return next((row["status"] for row in rows if row["status"] != OK), OK)


def _machine(device: torch.device) -> dict[str, Any]:
    def version(package: str) -> str:
        found = importlib.metadata.distributions(name=package)
        return next((each.version for each in found), "(checkout)")

    return {
        "hardware": hardware(device),
        "fusepass": version("fusepass"),
        "torch": str(torch.__version__),
        "triton": triton_version() or "(none)",
        "python": platform.python_version(),
        "variables": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }


def _heading(machine: dict[str, Any], target: Target) -> str:
    versions = ", ".join(f"{name} {machine[name]}" for name in ("fusepass", "torch", "triton", "python"))
    variables = "".join(f", {name}={value}" for name, value in machine["variables"].items())
    return f"{machine['hardware']}. Fused nodes run {target.name}.\n{versions}{variables}"


def _kernel_table(checks: Sequence[Row]) -> str:
    lines = []
    for kernel, group in itertools.groupby(checks, key=lambda row: row["subject"]):
        rows = list(group)
        lines.append([kernel, f"{sum(row['status'] == OK for row in rows)} of {len(rows)}", _status(rows)])
    return tabulate(lines, ["kernel", "cases right", "result"], "github")


def _speed_table(cases: Sequence[Row]) -> str:
    lines = [
        [f"{row['subject']}, {row['case']}", row["status"], row.get("fused")]
        + (runner.cells(row["milliseconds"]) if "milliseconds" in row else [])
        for row in cases
    ]
    return tabulate(lines, ["milliseconds", "result", "fused", *runner.HEADERS], "github", floatfmt=".3g")
