"""Whether the backend should run attention in its own kernel."""

import torch
import torch.nn.functional as F

from fusepass._compat import _torch
from fusepass.runtime import settings
from fusepass.runtime.attention import Call
from fusepass.runtime.dispatch import autotune, decisions
from fusepass.runtime.dispatch.decisions import Decision
from fusepass.runtime.problem import Layout, Problem
from fusepass.runtime.target import target_of, why_no_kernel
from fusepass.runtime.verdicts import fallback, store
from fusepass.runtime.verdicts.composites import Attention
from fusepass.runtime.verdicts.store import Choice

_TIMED_HEADS, _TIMED_LENGTH = 4, 256  # heads for each thread


def example_of(call: Call) -> Problem:
    """For `Layout`s. No size is compiled in, so any numbers will do for the dynamic ones."""

    def numbers(sizes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(_torch.size_at(size, 63) for size in sizes)

    return call.map(
        lambda x: x._replace(shape=numbers(x.shape), strides=numbers(x.strides), offset=0)
    ).problem()


@_torch.untraced
def decide(call: Call, is_backward: bool, against_pytorch: bool) -> Decision:
    """For `Layout`s. Only PyTorch's fused attention is a rival that is worth timing."""
    problem, algo = example_of(call), Attention(call.form._replace(order=(0, 1, 2, 3)), is_backward)
    if reason := why_no_kernel(problem):
        return Decision(reason)
    heuristic, choice = target_of(problem).attention_heuristic(problem), None
    if fallback.is_off(algo):
        return Decision("FUSEPASS_DISABLE turns its kernel off")
    if heuristic.reason and (against_pytorch or heuristic.is_sure):
        return Decision(heuristic.reason)
    if cause := fallback.why_failed(problem, algo):
        decisions.note_provisional(problem)
        return Decision(cause, failure=cause)
    if against_pytorch and not heuristic.is_sure and settings.allows_timing():
        key = f"attention {problem.bound.dtype} {problem.k} on {target_of(problem).fingerprint()}"
        if not (choice := store.find(key) or store.add(key, _timed(problem, algo))).seconds:
            decisions.note_provisional(problem)
        elif not choice.wins:
            return Decision(decisions.why_lost(choice), choice=choice)
    return Decision(None, algo, choice if choice and choice.seconds else None)


def _timed(problem: Problem, algo: Attention) -> Choice:
    """The forward stands for the backward too, which has the same arithmetic."""
    heads, length = _TIMED_HEADS * torch.get_num_threads(), _TIMED_LENGTH
    with _torch.unobserved():
        forward = Attention(algo.form._replace(is_causal=False))
        call = forward.made_up(
            problem, 1, heads, heads, length, length, problem.k, problem.k, is_masked=False
        )
        results = [each.empty(problem.device) for each in call.results()]
        kernel = target_of(problem).attention(call.map(Layout.of), list(map(Layout.of, results)))
        race = autotune.Race(problem, (call.q, call.k, call.v), f"{heads} heads of {length} x {problem.k}")
        race.enter("attention", kernel.bound_to([*call.tensors, *results]))
        try:
            return race.against(
                "PyTorch's attention", lambda *given: (F.scaled_dot_product_attention(*given),)
            )
        except autotune.Disturbed:
            return Choice("attention", True)
