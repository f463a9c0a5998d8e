"""The exhaustive search: times every algorithm for the products that a model ran, and stores the winners."""

from collections.abc import Iterable
from typing import Any

from fusepass._compat import _torch
from fusepass.runtime import timing
from fusepass.runtime.dispatch import autotune, cases
from fusepass.runtime.dispatch.autotune import Autotuner
from fusepass.runtime.problem import Problem
from fusepass.runtime.target import target_of
from fusepass.runtime.verdicts import fallback, store

ROUNDS = 9
_PATIENCE = 30  # seconds


class TuningError(RuntimeError):
    """Tuning that cannot run, or whose results cannot be stored."""


def measure(problems: Iterable[Problem]) -> list[dict[str, Any]]:
    """One row for each case and algorithm: `card`, `case`, `route`, `microseconds` and `chosen`.

    The largest problem of a case stands for the rest. An algorithm that failed has no time.
    """
    by_size = sorted(problems, key=lambda each: (each.rows, len(each.bound.output_dtypes)))
    largest = {cases.key_of(problem): problem for problem in by_size}
    return [row for key, problem in largest.items() for row in _tuned(key, problem)]


def _tuned(key: str, problem: Problem) -> list[dict[str, Any]]:
    target, kernels, case = target_of(problem), fallback.kernels_for(problem), cases.case_of(problem)
    if not autotune.can_time(problem):
        raise TuningError(f"{case} cannot be timed: free some memory, and tune outside CUDA graph capture")
    # A library that is sure to lose may take a hundred times as long.
    heuristic = target.heuristic(problem)
    rivals = [] if heuristic.is_sure and heuristic.reason is None else [target.library]
    winner = str(target.library)
    with _torch.unobserved():
        entered = Autotuner(problem, kernels, _PATIENCE)
        if entered.kernels:
            try:
                choice = entered.against_library(ROUNDS) if rivals else entered.against("", None, ROUNDS)
            except autotune.Disturbed:
                raise TuningError(
                    f"other programs disturb the timing of {case}: tune when they have ended"
                ) from None
            choice = _stored(key, choice._replace(is_tuned=True))
            winner = choice.kernel if choice.wins else winner
    times = {name: 1e6 * seconds for name, seconds in entered.seconds.items()}
    where = {"card": timing.hardware(problem.device), "case": case}
    return [
        where | {"route": name, "microseconds": times.get(name), "chosen": name == winner}
        for name in map(str, [*rivals, *kernels])
        if name in times or not any(name in map(str, each.parts) and str(each) in times for each in kernels)
    ]


def _stored(key: str, choice: store.Choice) -> store.Choice:
    try:
        return store.replace(key, choice)
    except OSError as error:
        raise TuningError(
            f"{store.folder()} cannot be written ({error.strerror or error}): "
            "set FUSEPASS_CACHE_DIR to a folder of your own"
        ) from error
