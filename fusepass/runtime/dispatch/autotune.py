"""Times a problem's kernels against a rival, on made-up tensors."""

import functools
import math
import statistics
import time
from collections.abc import Sequence

from fusepass._compat import _torch
from fusepass.epilogue.kinds import SEED
from fusepass.runtime import library, memory, settings, timing
from fusepass.runtime.dispatch import cases
from fusepass.runtime.plans import plan_for
from fusepass.runtime.problem import Plan, Problem, Tensors
from fusepass.runtime.schedule import Map, as_compiled, schedule_for
from fusepass.runtime.target import Algo, target_of
from fusepass.runtime.verdicts import fallback, samples
from fusepass.runtime.verdicts.store import Choice

PRODUCT_ALONE, EAGER = "PyTorch's product alone", "eager"

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 9
_MARGIN = 0.01  # a smaller gain is not worth another algorithm
_CLEAR = 1.2  # noise seldom makes this much of a difference three times in a row
_SECONDS = 1.0  # after this long, the rounds so far have to do


class Disturbed(Exception):
    """Other programs kept taking the cores, so the times say nothing of the kernels."""


def inductors_name() -> str:
    from fusepass._compat import _inductor  # the backend has imported it

    return "Inductor with max-autotune" if _inductor.tunes_products() else "Inductor"


def can_time(problem: Problem) -> bool:
    if not settings.exists(problem.device) or _torch.is_capturing(problem.device):
        return False
    timed = samples.for_timing(problem, target_of(problem).timed_work)
    return 2 * samples.bytes_of(timed) < memory.free_bytes(problem.device)


class Race:
    """Make and use it inside `_torch.unobserved`. The rivals take `tensors`, whose size is `timed_at`."""

    def __init__(self, problem: Problem, tensors: Tensors, timed_at: str, patience: float = _SECONDS) -> None:
        """`patience` is how many seconds of disturbed rounds it sits out."""
        self._timed, self._tensors, self._timed_at, self._patience = problem, tensors, timed_at, patience
        self.kernels: dict[str, timing.Call] = {}
        self.seconds: dict[str, float] = {}

    def enter(self, name: str, call: timing.Call) -> None:
        call()
        self.kernels[name] = call

    def against(self, rival: str, plan: Plan | None, fewest_rounds: int = _FEWEST_ROUNDS) -> Choice:
        """With no plan, the fastest kernel wins."""
        calls = self.kernels | ({rival: self._warmed_up(plan)} if plan else {})
        times: timing.Samples = {name: [] for name in calls}
        target_of(self._timed).finish_compiling()
        timing.settle(calls, self._timed.device)
        end = time.monotonic() + _SECONDS
        for rounds in range(1, max(_MOST_ROUNDS, fewest_rounds) + 1):
            for name, seconds in self._undisturbed_round(calls).items():
                times[name].append(seconds)
            self.seconds = {name: statistics.median(each) for name, each in times.items()}
            kernel = min(self.kernels, key=self.seconds.__getitem__)
            own, other = times[kernel], times.get(rival, [math.inf] * rounds)
            if rounds >= fewest_rounds and (_is_plain(own, other) or time.monotonic() > end):
                break
        medians = self.seconds[kernel], rival, self.seconds.get(rival, 0.0)
        return Choice(kernel, _wins(own, other), *medians, self._timed_at)

    def _undisturbed_round(self, calls: dict[str, timing.Call]) -> dict[str, float]:
        while True:
            watch = timing.Preemptions()
            times = timing.one_round(calls, self._timed.device)
            if self._timed.device.type != "cpu" or not watch.are_frequent():
                return times
            self._patience -= watch.seconds()
            if self._patience < 0:
                raise Disturbed

    def _warmed_up(self, plan: Plan) -> timing.Call:
        call = functools.partial(plan, *self._tensors)
        call()
        return call


class Autotuner(Race):
    """Of a product's kernels. `kernels` holds those that passed their checks and ran."""

    def __init__(self, problem: Problem, kernels: Sequence[Algo], patience: float = _SECONDS) -> None:
        self._target = target_of(problem)
        timed = samples.for_timing(problem, self._target.timed_work)
        jobs = [(each, algo) for algo in kernels for each in (fallback.sample_of(problem, algo), timed)]
        self._target.compile_together([(as_compiled(x), algo) for x, algo in jobs], len(jobs))
        super().__init__(timed, samples.inputs(timed), str(timed.size), patience)
        for algo in kernels:
            try:
                if fallback.why_failed(problem, algo) is None:
                    self.kernels[str(algo)] = self._warmed_up(plan_for(timed, algo))
            except fallback.PASSED_ON:
                raise
            except Exception as error:
                fallback.fail(problem, algo, error)
            # The later algorithms would only tie each call to one of the kernels that this chooses among.
            if str(algo) in self.kernels and len(algo.parts) > 1:
                break

    def against_library(self, fewest_rounds: int = _FEWEST_ROUNDS) -> Choice:
        plan = plan_for(self._timed, self._target.library)
        return self.against(str(self._target.library), plan, fewest_rounds)

    def against_inductor(self) -> Choice:
        """Inductor takes seconds to compile, so that waits until the bounds on its time leave a doubt."""
        from fusepass._compat import _inductor

        timed, name = self._timed, inductors_name()
        # It calls PyTorch's grouped product. A seed would compile to integer ops that it never runs.
        if timed.bound.epilogue.has_ends or SEED in timed.bound.epilogue.sides:
            return self.against(name, plan_for(timed, self._target.library))
        # It writes its own kernel for a product with a vector, and otherwise calls PyTorch's.
        if not _inductor.tunes_products() and min(timed.m, timed.n, timed.k) > 1:
            if cases.is_bare(timed.bound.epilogue):
                return self.against(name, plan_for(timed, self._target.library))
            least = self.against(PRODUCT_ALONE, _products_alone(timed))
            if least.wins:
                return least
            self.kernels = {least.kernel: self.kernels[least.kernel]}
            if least.seconds > _CLEAR * least.rival_seconds:
                most = self.against(EAGER, _unfused(timed))
                if most.seconds > most.rival_seconds:
                    return most
        return self.against(name, _inductor.compiled(_unfused(timed), self._tensors))


def _products_alone(problem: Problem) -> Plan:
    return functools.partial(library.products, problem.bound.epilogue, [None] * problem.products)


def _unfused(problem: Problem) -> Plan:
    """The ATen ops that a fused node stands for."""
    schedule = schedule_for(problem, target_of(problem).library)
    return schedule.run(lambda op: op.in_aten if isinstance(op, Map) else op)


def _gains(own: Sequence[float], other: Sequence[float]) -> list[float]:
    return sorted(theirs / ours for ours, theirs in zip(own, other, strict=True))


def _wins(own: Sequence[float], other: Sequence[float]) -> bool:
    """Beyond the noise: by the margin in the middle round, and in three rounds of four.

    Noise only ever adds time, so a clear gain between the best times will do too.
    """
    gains = _gains(own, other)
    is_steady = gains[(len(gains) - 1) // 4] > 1
    return statistics.median(gains) > 1 + _MARGIN and (is_steady or min(other) > _CLEAR * min(own))


def _is_plain(own: Sequence[float], other: Sequence[float]) -> bool:
    """Whether more rounds are unlikely to change the verdict."""
    gains = _gains(own, other)
    if gains[0] > _CLEAR or gains[-1] < 1 / _CLEAR:
        return True
    losses = sum(gain <= 1 for gain in gains)
    return losses > _MOST_ROUNDS // 4 if losses else len(gains) > _MOST_ROUNDS // 2
