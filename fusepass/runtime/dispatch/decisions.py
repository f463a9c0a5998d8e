"""The one decision on a product: the algorithm that its op takes, and whether the backend should fuse it."""

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from fusepass._compat import _torch
from fusepass.runtime import settings
from fusepass.runtime.dispatch import autotune, cases
from fusepass.runtime.dispatch.autotune import Autotuner
from fusepass.runtime.problem import Problem
from fusepass.runtime.target import Algo, Heuristic, target_of
from fusepass.runtime.verdicts import fallback, self_check, store
from fusepass.runtime.verdicts.store import Choice


class Decision(NamedTuple):
    reason: str | None = None  # why the backend leaves the product to Inductor
    algo: Algo | None = None  # None where it is not one product that will run
    choice: Choice | None = None  # with the times, if there are any
    failure: str | None = None  # of a kernel that would have been preferred


_provisional = contextvars.ContextVar[list[Problem] | None]("provisional", default=None)


@contextlib.contextmanager
def noting_provisional() -> Iterator[list[Problem]]:
    """Collects the problems that a later process may decide better: a kernel failed, or none was timed."""
    problems: list[Problem] = []
    token = _provisional.set(problems)
    try:
        yield problems
    finally:
        _provisional.reset(token)


def note_provisional(problem: Problem) -> None:
    if (problems := _provisional.get()) is not None:
        problems.append(problem)


def _heuristic(problem: Problem) -> Heuristic:
    heuristic = target_of(problem).heuristic(problem)
    return heuristic._replace(is_sure=True) if _why_small_head(problem) else heuristic


def _why_small_head(problem: Problem) -> str | None:
    """The backend leaves such a head. An op is called anyway, and for it timing is not worth while."""
    is_head = problem.bound.epilogue.needs_whole_rows and not problem.holds_logits
    return _why_few_logits(problem) if is_head else None


def _why_few_logits(problem: Problem) -> str | None:
    if problem.rows * problem.n >= target_of(problem).few_logits:
        return None
    return f"at {problem.size} the logits stay in the cache, so fusing the head would only add calls"


def decide_in_chunks(problem: Problem) -> Decision:
    """For a loss that runs a few rows at a time. Each of its chunks chooses its own algorithm.

    Even through PyTorch's product it does no more than unfused code, and it never holds all the logits.
    """
    target = target_of(problem)
    return Decision(_why_few_logits(problem) if target.has_kernels else target.heuristic(problem).reason)


@_torch.untraced
def decide(problem: Problem, against_inductor: bool = False) -> Decision:
    """An op's rival is the library algorithm, and the backend's is Inductor.

    The first problem of a case may check and time kernels.
    """
    target, heuristic, kernels = target_of(problem), _heuristic(problem), fallback.kernels_for(problem)
    if against_inductor and (reason := _why_small_head(problem)):
        return Decision(reason, target.library)
    if not kernels:
        return Decision(heuristic.reason or "FUSEPASS_DISABLE turns its kernels off", target.library)
    choice = _choice(problem, heuristic, kernels, against_inductor)
    timed = choice if choice.seconds else None
    if _is_timed(heuristic) and not timed:
        note_provisional(problem)
    if not choice.wins:
        return Decision(why_lost(choice) if timed else heuristic.reason or _UNTIMED, target.library, timed)
    failure = None
    for algo in sorted(kernels, key=lambda algo: str(algo) != choice.kernel):
        if (cause := fallback.why_failed(problem, algo)) is None:
            return Decision(None, algo, timed if str(algo) == choice.kernel else None, failure)
        failure = failure or cause
        note_provisional(problem)
    return Decision(failure, target.library, None, failure)


def algo_of(problem: Problem) -> Algo:
    """The one that its op takes."""
    algo = decide(problem).algo
    assert algo is not None
    return algo


_UNTIMED = "a product much like it could not be timed, and was left to PyTorch's"


def likely(problem: Problem) -> list[Algo]:
    """The kernel that an op will take, unless that is still to be timed. It checks and times nothing."""
    heuristic, kernels, key = _heuristic(problem), fallback.kernels_for(problem), cases.key_of(problem)
    if not kernels:
        return []
    choice = store.find(key) if _is_timed(heuristic) else store.tuned(key) or _guess(heuristic, kernels)
    return [algo for algo in kernels if choice and choice.wins and str(algo) == choice.kernel]


def _is_timed(heuristic: Heuristic) -> bool:
    return not heuristic.is_sure and settings.allows_timing()


def _guess(heuristic: Heuristic, kernels: Sequence[Algo]) -> Choice:
    return Choice(str(kernels[0]), heuristic.reason is None)


def _choice(
    problem: Problem, heuristic: Heuristic, kernels: Sequence[Algo], against_inductor: bool
) -> Choice:
    key, guess = cases.key_of(problem), _guess(heuristic, kernels)
    if not _is_timed(heuristic):
        return store.tuned(key) or guess
    measure = functools.partial(_measured, problem, guess)
    taken, plausible = store.find(key), kernels[: heuristic.plausible]
    if not against_inductor:
        return taken or store.add(key, measure(plausible, Autotuner.against_library))
    if taken and not taken.wins:
        return taken
    # Once an op has taken a kernel, that is the one which would run.
    entered = [algo for algo in kernels if taken and str(algo) == taken.kernel] or plausible
    own_key = f"{key}; against {autotune.inductors_name()}"
    choice = store.find(own_key) or store.add(own_key, measure(entered, Autotuner.against_inductor))
    if not choice.wins:
        return choice
    taken = store.add(key, choice)
    return choice if (taken.kernel, taken.wins) == (choice.kernel, True) else taken


def _measured(
    problem: Problem,
    guess: Choice,
    kernels: Sequence[Algo],
    race: Callable[[Autotuner], Choice],
) -> Choice:
    try:
        if not autotune.can_time(problem):
            return guess
        with _torch.unobserved():
            entered = Autotuner(problem, kernels)
            # With no kernel left there is nothing to time, and the decision names their failure.
            return race(entered) if entered.kernels else guess._replace(wins=True)
    except (torch.OutOfMemoryError, MemoryError, autotune.Disturbed):
        return guess
    except Exception as error:  # the rival's, because a kernel's only ends that kernel's race
        if settings.is_strict() or isinstance(error, Warning):
            raise
        cause = self_check.described(error)
        warnings.warn(f"fusepass cannot time {cases.case_of(problem)}, so it guesses: {cause}", stacklevel=1)
        return guess


def why_lost(choice: Choice) -> str:
    own, other = (f"{1000 * each:.3g} ms" for each in (choice.seconds, choice.rival_seconds))
    reason = f"timed at {choice.timed_at}, the fused kernel takes {own} and {choice.rival} {other}"
    if choice.seconds >= choice.rival_seconds:
        return reason
    return f"{reason}, which is within the noise"
