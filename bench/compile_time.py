"""Times compiling a BERT-base training step, with empty caches and with filled ones, beside Inductor."""

import argparse
import contextlib
import tempfile
from functools import partial
from pathlib import Path

import torch
from tabulate import tabulate

from bench import timing, workloads
from bench.cases import Case
from bench.contenders import BACKEND, INDUCTOR
from bench.results import describe, machine
from bench.trial import Trial
from bench.worker import Worker, start_compiler

TARGETS = {"cold": 1.3, "warm": 1.1}  # over Inductor's time


def compile_seconds(contender: str, device: str, tiny: bool) -> float:
    """Those of the first step, less those of the second."""
    dtype, batch = (torch.float32, 4) if device == "cpu" else (torch.bfloat16, 64)
    trial = Trial(Case("bert", partial(workloads.bert, batch=batch), dtype, train=True, tiny=tiny), device)
    forward, _, first = trial.first_call(contender)
    return first - timing.host_seconds(
        lambda: (trial.step(forward)(trial.inputs), timing.synchronize(device))
    )


def measure(contender: str, device: str, tiny: bool) -> dict[str, float]:
    """Each start is a process of its own, and the warm one has the caches that the cold one left."""
    seconds = {}
    with tempfile.TemporaryDirectory() as caches:
        for start in TARGETS:
            with contextlib.closing(Worker(device, 1800, Path(caches))) as worker:
                worker.run(start_compiler, device)
                seconds[start] = worker.run(compile_seconds, contender, device, tiny)
    return seconds


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.compile_time", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--tiny", action="store_true", help="try the benchmark out on a tiny model")
    args = parser.parse_args(argv)
    theirs, ours = (measure(contender, args.device, args.tiny) for contender in (INDUCTOR, BACKEND))
    rows = [
        [start, theirs[start], ours[start], ours[start] / theirs[start], TARGETS[start]] for start in TARGETS
    ]
    table = tabulate(rows, ["start", "Inductor, s", "fusepass, s", "ratio", "at most"], "github", ".2f")
    print(describe(machine(args.device, args.tiny)), table, sep="\n\n")


if __name__ == "__main__":
    main()
