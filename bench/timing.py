"""Times contenders side by side."""

from collections.abc import Mapping
from functools import partial

import torch

from bench import cuda
from fusepass.runtime import timing
from fusepass.runtime.timing import host_seconds, repeat, turns

Run = timing.Call

ROUNDS, CPU_ROUNDS = 11, 21
BUDGET_SECONDS = 5.0  # for all the samples of one contender
HOST_CALLS = 100  # few enough that the launch queue never fills and makes the host wait


def race(
    runs: Mapping[str, Run], calls: int, device: str, budget: float = BUDGET_SECONDS, fewest: int = 0
) -> dict[str, list[float]]:
    """Microseconds per call in each round, for runs that make `calls` calls each and have run before."""
    clock, rounds = (cuda.seconds, ROUNDS) if device == "cuda" else (host_seconds, CPU_ROUNDS)
    samples = timing.race(runs, clock, rounds, budget, fewest)
    return {name: [seconds * 1e6 / calls for seconds in each] for name, each in samples.items()}


def host_race(calls: Mapping[str, Run], device: str) -> dict[str, list[float]]:
    """Microseconds that one call keeps the CPU busy, in each round."""
    count = HOST_CALLS if device == "cuda" else 1
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for name in turns(dict.fromkeys(calls, ROUNDS)):
        calls[name]()
        synchronize(device)
        samples[name].append(host_seconds(partial(repeat, calls[name], count)) * 1e6 / count)
    return samples


def synchronize(device: str) -> None:
    torch.get_device_module(device).synchronize()
