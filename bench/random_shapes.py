"""Runs the backend beside eager and Inductor on layers of random shapes and dtypes, to find its losses."""

import argparse
import contextlib
import random
import sys
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median, quantiles
from typing import Any

import torch
from tabulate import tabulate
from tqdm import tqdm

import fusepass
from bench import cases, timing
from bench.cases import Case
from bench.contenders import BACKEND, EAGER, INDUCTOR
from bench.measure import forget_earlier_cases
from bench.results import describe, machine
from bench.trial import Trial
from bench.worker import Worker
from bench.workloads import DTYPES

LEAST_SPEEDUP = 0.97
SECONDS = 0.15  # of timing, for each contender in each case


def draw(generator: random.Random, device: str) -> Case:
    """Sizes are log-uniform. Half of the cases have them rounded to multiples of 64."""
    kind, dtype = generator.choice(["linear", "mlp", "gated"]), generator.choice(list(DTYPES))
    activation, train = generator.choice(["gelu", "relu", "silu"]), generator.random() < 0.25
    multiple = generator.choice([1, 64])
    # On a CPU with no 16-bit instructions, PyTorch's products would take minutes.
    most = 2**40 if device == "cuda" else 2**30 if dtype == "fp32" else 2**22 if train else 2**26
    while True:
        rows = round(2 ** generator.uniform(0, 13))
        hidden, inner = (round(2 ** generator.uniform(6, 12) / multiple) * multiple for _ in range(2))
        if rows * hidden * inner <= most:
            return cases.layer(kind, activation, dtype, rows, hidden, inner, train)


def measure(case: Case, device: str) -> dict[str, Any]:
    forget_earlier_cases()
    trial = Trial(case, device)
    with torch.set_grad_enabled(case.train):
        steps = {name: trial.step(trial.first_call(name)[0]) for name in (EAGER, INDUCTOR, BACKEND)}
        runs = {name: partial(trial.rotate, step) for name, step in steps.items()}
        samples = timing.race(runs, 1 + len(trial.others), device, SECONDS, fewest=5)
    times = {name: median(each) for name, each in samples.items()}
    peer = min(EAGER, INDUCTOR, key=times.__getitem__)
    return {
        "case": case.name,
        **{f"{name}, us": each for name, each in times.items()},
        "taken": sum(row["fused"] is not None for row in fusepass.backend_report()),
        "speed-up": times[peer] / times[BACKEND],
        "loses to": [name for name in (EAGER, INDUCTOR) if loses(samples[BACKEND], samples[name])],
    }


def loses(own: list[float], other: list[float]) -> bool:
    """Beyond the noise: even with its own fast quartile, against the other's slow one."""
    return quantiles(other)[-1] / quantiles(own)[0] < LEAST_SPEEDUP


def summary(rows: list[dict[str, Any]]) -> str:
    lines = []
    for name, own in {"all": rows, "with a product taken": [row for row in rows if row["taken"]]}.items():
        if speedups := [row["speed-up"] for row in own]:
            losses = (sum(peer in row["loses to"] for row in own) for peer in (EAGER, INDUCTOR))
            lines.append([name, len(own), min(speedups), geometric_mean(speedups), *losses])
    under = [f"under {LEAST_SPEEDUP}x {peer}" for peer in (EAGER, INDUCTOR)]
    return tabulate(lines, ["cases", "count", "worst", "geometric mean", *under], "github", ".2f")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.random_shapes", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, help="keep compiled code and verdicts here between runs")
    args = parser.parse_args(argv)
    generator = random.Random(args.seed)
    drawn = [draw(generator, args.device) for _ in range(args.count)]
    rows = []
    with contextlib.closing(Worker(args.device, 900, args.cache)) as worker:
        for case in tqdm(drawn, unit="case"):
            rows.append(worker.run(measure, case, args.device))
            tqdm.write(f"{case.name}: {rows[-1]['speed-up']:.2f}x", sys.stderr)
    table = tabulate(sorted(rows, key=lambda row: row["speed-up"]), "keys", "github", ".2f")
    print(describe(machine(args.device, tiny=False)), table, summary(rows), sep="\n\n")


if __name__ == "__main__":
    main()
