"""Times calls side by side. Choosing a kernel, the commands and the benchmark all use this."""

import functools
import math
import platform
import random
import re
import resource
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch

Call = Callable[[], object]
Clock = Callable[[Call], float]  # the seconds that a call takes
Samples = dict[str, list[float]]  # for each name, the seconds of one call in each round

# A sample is this long, so that reading the clock is a small part of it.
SAMPLE_SECONDS = 0.005
SETTLED_SECONDS = 0.1  # a call this long is not moved by what ran before it
_WAKING_SECONDS = 0.025
# For each thread and second. A thread that shares its core with another loses it over a hundred times.
_IDLE_PREEMPTIONS = 25


def race(calls: Mapping[str, Call], clock: Clock, rounds: int, seconds: float, fewest: int = 0) -> Samples:
    """For calls that have run before. Taking turns spreads the machine's drift over all of them.

    A slow call sits out some rounds, to keep to `seconds`. One that is over them at once runs only that once.
    """
    lengths = {name: _length(call, clock) for name, call in calls.items()}
    shares = {name: max(fewest, min(rounds, int(seconds / length))) for name, length in lengths.items()}
    samples = {name: [] if shares[name] else [lengths[name]] for name in calls}
    for name in turns(shares):
        count = math.ceil(SAMPLE_SECONDS / lengths[name])
        sample = functools.partial(repeat, calls[name], count)
        if lengths[name] < SETTLED_SECONDS:
            sample()  # the clock, the caches and the threads settle to this call, not the one before it
        samples[name].append(clock(sample) / count)
    return samples


def settle(calls: Mapping[str, Call], device: torch.device) -> None:
    """After a wait for a compiler, threads have to find their cores again, and clocks have to rise."""
    end = time.perf_counter() + _WAKING_SECONDS
    while time.perf_counter() < end:
        for call in calls.values():
            waited_for(device, call)


def one_round(calls: Mapping[str, Call], device: torch.device) -> dict[str, float]:
    """The device's own seconds for each call. Choosing reads no other clock."""
    return {name: _on_device(calls[name], device) for name in turns(dict.fromkeys(calls, 1))}


class Preemptions:
    """Counts how often the system has taken a core from this process since it was made."""

    def __init__(self) -> None:
        self._start, self._before = time.perf_counter(), self._count()

    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def are_frequent(self) -> bool:
        return self._count() - self._before > 1 + _IDLE_PREEMPTIONS * torch.get_num_threads() * self.seconds()

    @staticmethod
    def _count() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw


def _on_device(call: Call, device: torch.device) -> float:
    if device.type == "cpu":
        first = host_seconds(call)
        count = int(SAMPLE_SECONDS / first)
        return host_seconds(functools.partial(repeat, call, count)) / count if count else first
    from fusepass._compat import _inductor  # takes seconds

    with torch.cuda.device(device):
        return _inductor.seconds_on_gpu(call)


def host_seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def waited_for(device: torch.device, call: Call) -> float:
    wait = functools.partial(torch.get_device_module(device).synchronize, device)
    wait()
    return host_seconds(lambda: (call(), wait()))


def _length(call: Call, clock: Clock) -> float:
    first = clock(call)
    return clock(call) if first < SETTLED_SECONDS else first


_shuffler = random.Random(0)  # the module's own generator is the user's


def turns(shares: Mapping[str, int]) -> Iterator[str]:
    """Each name's turns, spread evenly over the rounds.

    Shuffled in each round: at its power limit a GPU runs slower after a hot kernel.
    """
    rounds = max(shares.values(), default=0)
    for index in range(rounds):
        due = [name for name, share in shares.items() if index * share % rounds < share]
        yield from _shuffler.sample(due, len(due))


def repeat(call: Call, count: int) -> None:
    for _ in range(count):
        call()


def hardware(device: torch.device) -> str:
    """What a time on this device was measured on."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return str(device)
    threads = torch.get_num_threads()
    return f"{cpu_name()} ({torch.backends.cpu.get_cpu_capability()}, {threads} thread{'s' * (threads > 1)})"


@functools.cache
def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.machine()
