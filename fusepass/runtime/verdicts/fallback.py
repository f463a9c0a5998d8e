"""Lets a kernel serve only once it has passed its self-check, and puts the next in its place if it fails."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fusepass._compat import _torch
from fusepass.epilogue.products import BadIndices
from fusepass.epilogue.text import to_text
from fusepass.runtime import settings
from fusepass.runtime.problem import Plan, Problem, Tensors
from fusepass.runtime.target import POINTWISE, Algo, Composite, kernel_names, target_of
from fusepass.runtime.verdicts import samples, self_check, store


class KernelError(RuntimeError):
    """A kernel failed, and FUSEPASS_STRICT forbids a fallback."""


class Failure(NamedTuple):
    text: str  # the kernel's name and the cause
    problem: Problem


# These are no fault of a kernel's, and would stop any other algorithm too.
PASSED_ON = KernelError, torch.OutOfMemoryError, MemoryError, BadIndices, Warning

failures: dict[str, Failure] = {}  # by cause, so that kernels that fail alike make one warning
_failed: dict[tuple[Problem, Algo | None], str] = {}
_faults: dict[tuple[str, Problem, Algo | None], str] = {}  # of the self-check; empty for a pass
on_forgetting: list[Callable[[], None]] = []  # for the failures that a target remembers by itself


def name_of(algo: Algo | None) -> str:
    return POINTWISE if algo is None else str(algo)


def is_off(algo: Algo | None) -> bool:
    if unknown := [name for name in settings.disabled() if name not in kernel_names()]:
        known = ", ".join(sorted(kernel_names()))
        raise ValueError(f"FUSEPASS_DISABLE names no kernel in {unknown[0]!r}; there are {known}")
    return any(name_of(part).split()[0] in settings.disabled() for part in _parts(algo))


def _parts(algo: Algo | None) -> Sequence[Algo | None]:
    return [None] if algo is None else algo.parts


def kernels_for(problem: Problem) -> list[Algo]:
    """Those that are not turned off, with the best guess first."""
    return [algo for algo in target_of(problem).kernels(problem) if not is_off(algo)]


def kernels_from(problem: Problem, first: Algo) -> list[Algo]:
    """Those to try once `first` has been chosen."""
    return [] if first.is_library else sorted(kernels_for(problem), key=lambda algo: algo != first)


def sample_of(problem: Problem, algo: Algo | None) -> Problem:
    return samples.resized(problem, target_of(problem).sample_size(problem, algo))


def why_failed(problem: Problem, algo: Algo | None) -> str | None:
    """None if the kernel may serve the problem. It is checked now if it has never been."""
    causes = (_why_failed(problem, part) for part in _parts(algo))
    return _failed.get((problem, algo)) or next(filter(None, causes), None)


def _why_failed(problem: Problem, algo: Algo | None) -> str | None:
    if (problem, algo) not in _failed and settings.checks_kernels() and settings.exists(problem.device):
        try:
            cause = _fault(sample_of(problem, algo), algo)
        except PASSED_ON:
            raise
        except Exception as error:  # not stored, because a compiler may be missing only today
            fail(problem, algo, error)
        else:
            if cause:
                fail(problem, algo, cause)
    return _failed.get((problem, algo))


def _fault(sample: Problem, algo: Algo | None) -> str:
    known = target_of(sample).fingerprint(), sample, algo
    if known not in _faults:
        bound = sample.bound
        types = bound.dtype, bound.side_dtypes, bound.output_dtypes
        flags = sample.tf32, sample.is_dynamic
        name = algo if isinstance(algo, Composite) else name_of(algo)
        key = repr((known[0], name, to_text(bound.epilogue), types, sample.inputs, flags))
        if (fault := store.check(key)) is None:
            if _torch.is_capturing(sample.device):
                return "it cannot be checked during CUDA graph capture; run the model once before that"
            fault = _wrong_result(sample, algo) or ""
            store.add_check(key, fault)
        _faults[known] = fault and f"it did not pass its self-check, where {fault}"
    return _faults[known]


def _wrong_result(sample: Problem, algo: Algo | None) -> str | None:
    if not isinstance(algo, Composite):
        return self_check.wrong_result(sample, algo)
    with _torch.unobserved():
        return algo.wrong_result(sample)


def fail(problem: Problem, algo: Algo | None, error: Exception | str) -> None:
    cause = error if isinstance(error, str) else self_check.described(error)
    text = f"the kernel {name_of(algo)!r} failed: {cause}"
    if settings.is_strict():
        raise KernelError(text) from (None if isinstance(error, str) else error)
    _failed[problem, algo], failure = text, Failure(text, problem)
    # A kernel that is wrong for many epilogues is wrong in other values for each.
    if failures.setdefault(name_of(algo) if isinstance(error, str) else cause, failure) is failure:
        warnings.warn(f"fusepass takes another algorithm, which may be slower, because {text}", stacklevel=1)


def first_working(
    problem: Problem,
    algos: Sequence[Algo | None],
    make: Callable[..., Plan],
    otherwise: Callable[[], Plan],
) -> Plan:
    """`make(algo)` for the first of the kernels that passes its check, compiles, loads and launches."""
    for algo in algos:
        try:
            if why_failed(problem, algo) is None:
                return _guarded(
                    problem, algo, make(algo), lambda: first_working(problem, algos, make, otherwise)
                )
        except PASSED_ON:
            raise
        except Exception as error:
            fail(problem, algo, error)
    return otherwise()


def _guarded(problem: Problem, algo: Algo | None, first: Plan, make_next: Callable[[], Plan]) -> Plan:
    plan, count = first, len(problem.inputs)

    def run(*tensors: torch.Tensor) -> Tensors:
        nonlocal plan
        try:
            return plan(*tensors)
        except PASSED_ON:
            raise
        except Exception as error:
            if plan is not first or len(tensors) > count:  # it may have overwritten an input by now
                raise
            fail(problem, algo, error)
        plan = make_next()
        return plan(*tensors)

    return run


def forget() -> None:
    for each in failures, _failed, _faults:
        each.clear()
    for forget_own in on_forgetting:
        forget_own()
