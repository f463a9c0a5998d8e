"""Times contenders side by side."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch

from bench import cuda

Run = Callable[[], object]

ROUNDS = 11
SAMPLE_SECONDS = 0.005
HOST_CALLS = 100  # few enough that the launch queue never fills and makes the host wait


def race(runs: Mapping[str, Run], calls: int, device: str) -> dict[str, list[float]]:
    """Microseconds per call in each round, for runs that make `calls` calls each."""
    seconds = cuda.seconds if device == "cuda" else host_seconds
    repeats = {}
    for name, run in runs.items():
        run()
        repeats[name] = math.ceil(SAMPLE_SECONDS / seconds(run))
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for name in _turns(runs):
        sample = partial(_repeat, runs[name], repeats[name])
        sample()  # the card's clock settles to this contender, not to the one before it
        samples[name].append(seconds(sample) * 1e6 / (repeats[name] * calls))
    return samples


def host_race(calls: Mapping[str, Run], device: str) -> dict[str, list[float]]:
    """Microseconds that one call keeps the CPU busy, in each round."""
    count = HOST_CALLS if device == "cuda" else 1
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for name in _turns(calls):
        calls[name]()
        synchronize(device)
        samples[name].append(host_seconds(partial(_repeat, calls[name], count)) * 1e6 / count)
    return samples


def host_seconds(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def synchronize(device: str) -> None:
    torch.get_device_module(device).synchronize()


def _turns(runs: Mapping[str, Run]) -> Iterator[str]:
    """Shuffled in each round: at its power limit a card runs slower after a hot kernel."""
    for _ in range(ROUNDS):
        yield from random.sample(list(runs), len(runs))


def _repeat(run: Run, count: int) -> None:
    for _ in range(count):
        run()
