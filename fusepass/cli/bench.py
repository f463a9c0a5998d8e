"""`fusepass bench`."""

from __future__ import annotations

import functools
import time
from argparse import Namespace
from collections.abc import Callable

import numpy as np
import torch
from tabulate import tabulate

from fusepass.api import explain, fuse, unfuse
from fusepass.cli.commands import load
from fusepass.cli.console import Result, kernels_on, progress
from fusepass.cli.inputs import device_of, eager_outputs, read_inputs
from fusepass.report import summary

_LEAST_ROUNDS = 5
# A sample is this long, so that waiting for the device is a small part of it.
_SAMPLE_SECONDS = 0.01
_QUARTILES = {"median_ms": 50, "lower_quartile_ms": 25, "upper_quartile_ms": 75}


def run(options: Namespace) -> Result:
    program = load(options).program
    inputs, device = read_inputs(program, options.inputs), device_of(program)
    programs = {"unfused": unfuse(program), "fused": fuse(program)}
    eager_outputs(programs["unfused"], inputs)
    calls = {
        name: functools.partial(each.module(), *inputs.args, **inputs.kwargs)
        for name, each in programs.items()
    }
    with progress("timing"), torch.no_grad():
        samples = _interleaved(list(calls.values()), device, options.seconds)
    times = {
        name: {key: 1000 * float(np.percentile(each, percent)) for key, percent in _QUARTILES.items()}
        for name, each in zip(calls, samples, strict=True)
    }
    speedup = times["unfused"]["median_ms"] / times["fused"]["median_ms"]
    kernels, where = kernels_on(device)
    rows = [[name, *each.values()] for name, each in times.items()]
    lines = [
        tabulate(rows, ["", "median ms", "lower quartile", "upper quartile"], floatfmt=".3f"),
        "",
        f"Speed-up {speedup:.3g}x over {len(samples[0])} rounds: forward only, both without torch.compile.",
        f"{summary(explain(program))}. {where}",
        *([] if kernels == "gpu" else ["These times say nothing about speed on a GPU."]),
    ]
    data = {"device": str(device), "kernels": kernels, "rounds": len(samples[0]), "speedup": speedup}
    return Result("\n".join(lines), data | times)


def _interleaved(
    calls: list[functools.partial[object]], device: torch.device, seconds: float
) -> list[list[float]]:
    """Seconds per call, for each call in each round. Taking turns spreads the machine's drift over both."""
    for call in calls:
        call()  # compiles the kernels
    counts = [max(1, round(_SAMPLE_SECONDS / _time(call, 1, device))) for call in calls]
    samples: list[list[float]] = [[] for _ in calls]
    turns = list(zip(calls, counts, samples, strict=True))
    end = time.monotonic() + seconds
    while len(samples[0]) < _LEAST_ROUNDS or time.monotonic() < end:
        for call, count, found in turns:
            found.append(_time(call, count, device))
        turns.reverse()
    return samples


def _time(call: Callable[[], object], count: int, device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait(device)
    start = time.perf_counter()
    for _ in range(count):
        call()
    wait(device)
    return (time.perf_counter() - start) / count
