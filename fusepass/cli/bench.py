"""`fusepass bench`."""

import functools
from argparse import Namespace

import numpy as np
import torch
from tabulate import tabulate

from fusepass.benchmark.runner import race
from fusepass.cli.commands import load
from fusepass.cli.console import Result, kernels_on, progress
from fusepass.cli.files.inputs import device_of, eager_outputs, read_inputs
from fusepass.frontends.api import unfuse
from fusepass.frontends.export.programs import rewritten
from fusepass.frontends.passes import fuse_module
from fusepass.patterns import DEFAULT_PATTERNS
from fusepass.report.table import summary
from fusepass.runtime.timing import hardware

_QUARTILES = {"median_ms": 50, "lower_quartile_ms": 25, "upper_quartile_ms": 75}


def run(options: Namespace) -> Result:
    program = load(options).program
    inputs, device = read_inputs(program, options.inputs), device_of(program)
    fused, report = rewritten(program, lambda module: fuse_module(module, DEFAULT_PATTERNS))
    programs = {"unfused": unfuse(program), "fused": fused}
    eager_outputs(programs["unfused"], inputs)
    calls = {
        name: functools.partial(each.module(), *inputs.args, **inputs.kwargs)
        for name, each in programs.items()
    }
    with progress("timing"), torch.no_grad():
        for call in calls.values():
            call()  # compiles the kernels
        # Each sample follows one that settles the caches, and there are two contenders.
        samples = race(calls, str(device), options.seconds / 4, rounds=1000, fewest=5)
    times = {
        name: {key: float(np.percentile(each, percent)) / 1000 for key, percent in _QUARTILES.items()}
        for name, each in samples.items()
    }
    speedup = times["unfused"]["median_ms"] / times["fused"]["median_ms"]
    kernels, where = kernels_on(device)
    rounds = len(samples["fused"])
    rows = [[name, *each.values()] for name, each in times.items()]
    lines = [
        tabulate(rows, ["", "median ms", "lower quartile", "upper quartile"], floatfmt=".3f"),
        "",
        f"Speed-up {speedup:.3g}x over {rounds} rounds: forward only, both without torch.compile.",
        f"Measured on {hardware(device)}.",
        f"{summary(report)}. {where}",
        *(["The interpreter's times say nothing about speed."] if kernels == "interpreter" else []),
    ]
    data = {"device": str(device), "kernels": kernels, "rounds": rounds, "speedup": speedup}
    return Result("\n".join(lines), data | times)
