"""Times contenders side by side."""

import math
import random
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch

from bench import cuda

Run = Callable[[], object]

ROUNDS, CPU_ROUNDS = 11, 21
SAMPLE_SECONDS = 0.005
BUDGET_SECONDS = 5.0  # for all the samples of one contender
SETTLED_SECONDS = 0.1  # a run this long is not moved by what ran before it
HOST_CALLS = 100  # few enough that the launch queue never fills and makes the host wait


def race(
    runs: Mapping[str, Run], calls: int, device: str, budget: float = BUDGET_SECONDS
) -> dict[str, list[float]]:
    """Microseconds per call in each round, for runs that make `calls` calls each and have run before.

    A slow run sits out some rounds, to keep to its budget. One that is over it at once runs only that once.
    """
    seconds, rounds = (cuda.seconds, ROUNDS) if device == "cuda" else (host_seconds, CPU_ROUNDS)
    lengths = {name: _length(run, seconds) for name, run in runs.items()}
    shares = {name: min(rounds, int(budget / length)) for name, length in lengths.items()}
    samples = {name: [] if shares[name] else [lengths[name] * 1e6 / calls] for name in runs}
    for name in _turns(shares):
        repeats = math.ceil(SAMPLE_SECONDS / lengths[name])
        sample = partial(_repeat, runs[name], repeats)
        if lengths[name] < SETTLED_SECONDS:
            sample()  # the clock, the caches and the threads settle to this contender, not the one before it
        samples[name].append(seconds(sample) * 1e6 / (repeats * calls))
    return samples


def _length(run: Run, seconds: Callable[[Run], float]) -> float:
    first = seconds(run)
    return seconds(run) if first < SETTLED_SECONDS else first


def host_race(calls: Mapping[str, Run], device: str) -> dict[str, list[float]]:
    """Microseconds that one call keeps the CPU busy, in each round."""
    count = HOST_CALLS if device == "cuda" else 1
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for name in _turns(dict.fromkeys(calls, ROUNDS)):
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


def _turns(shares: Mapping[str, int]) -> Iterator[str]:
    """Each name's turns, spread evenly over the rounds.

    Shuffled in each round: at its power limit a card runs slower after a hot kernel.
    """
    rounds = max(shares.values(), default=0)
    for index in range(rounds):
        due = [name for name, share in shares.items() if index * share % rounds < share]
        yield from random.sample(due, len(due))


def _repeat(run: Run, count: int) -> None:
    for _ in range(count):
        run()
