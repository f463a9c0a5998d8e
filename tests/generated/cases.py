"""Draws a case from a seed and a number. It has to fuse and agree with eager, or be left alone."""

import contextlib
import itertools
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from unittest import mock

import torch

from fusepass.checking import NOTHING_TO_COMPARE, Incomparable
from fusepass.testing import jitter
from fusepass.testing.jitter import Jitter
from fusepass.testing.reference import Float64, Tape
from fusepass.testing.runs import Runner
from fusepass.testing.sampling import for_float64, judge
from tests.generated import composites, quantised, routes
from tests.generated.data import UPSTREAM
from tests.generated.programs import Program, write
from tests.metadata import layout

# By what each costs: from a twentieth of a second to several seconds.
SHARES = {"traced": 860, "exported": 45, "decomposed": 15, "saved": 20, "recorder": 56}
SHARES |= {"backend": 2, routes.DYNAMIC: 2}
# The last two blame the program or PyTorch. Only a run with nothing of ours in it can do that.
FUSED, LEFT_ALONE, INVALID, AS_INDUCTOR = OUTCOMES = (
    "fused",
    "left alone",
    "fails unfused",
    "as wrong in Inductor",
)
# Only when they are asked for, so that no other program changes its number.
SHARES |= {routes.DROPOUT: 0, routes.NARROWED: 0, routes.ATTENTION: 0, routes.LINKS: 0}
COMPOSITES = {routes.ATTENTION: composites.with_attention, routes.LINKS: composites.with_links}


class WrongResults(AssertionError):
    def __init__(self, problems):
        super().__init__("\n".join(f"{name}: {problem}" for name, problem in problems.items()))
        self.names = set(problems)


@dataclass(frozen=True)
class Case:
    program: Program
    route: str
    upstream: str
    lowered: bool

    def __str__(self):
        thresholds = "lowered" if self.lowered else "default"
        return f"{self.program}\n# {self.route}, {thresholds} thresholds, upstream gradient: {self.upstream}"


def draw(seed, number, target, route=None, forms=False, int8=False):
    random = Random(f"{seed} {number}")
    (drawn,) = random.choices(list(SHARES), list(SHARES.values()))
    route = route or drawn
    # Only a compiled loss takes its gradients in the forward.
    with_loss = random.random() < (0.3 if route in routes.TRACERS else 0.55)
    # The interpreter takes long for each tile, and has none larger than this.
    largest = 128 if target == "interpreter" else 2048
    if int8:
        program = quantised.write(random, largest)
    elif route in COMPOSITES:
        program = COMPOSITES[route](random, largest)
        route = random.choice([route, route, routes.DYNAMIC])
    else:
        program = write(random, with_loss, largest, forms, route == routes.DROPOUT, route == routes.NARROWED)
    return Case(program, route, random.choice(["normal"] * 8 + list(UPSTREAM)), random.random() < 0.7)


class Question(Runner):
    """Leaves out what is a matter of chance under an upstream gradient that is not finite."""

    def ask(self):
        """Raises if the unfused model does, in its forward or its backward."""
        self._open = None
        results = self.run(self.model)
        if not all(x.isfinite().all() for x in self._upstream.values()):
            # Where a gradient does not depend on those values, 0 * inf may be NaN or 0.
            first, second = (self._given(fill) for fill in (torch.zeros_like, torch.rand_like))
            grads = [name for name in results if name.startswith("grad")]
            self._open = {name: results[name].isnan() & (first[name] == second[name]) for name in grads}
        return self

    def leave_out_flips(self):
        """Rounding may open or shut a mask, and such a gradient then turns a number into NaN."""
        if not self._open:
            return False
        tape = Tape()
        eager = Runner.run(self, self.model, tape)
        runs = [Runner.run(self, for_float64(self, tape), Float64(tape, Tape()), float64=True)]
        runs += [Runner.run(self, self.model, Tape(Jitter(seed))) for seed in range(16)]
        for name, run in itertools.product(self._open, runs):
            self._open[name] |= run[name].isfinite() != eager[name].isfinite()
        return True

    def _given(self, fill):
        finite = {name: x.where(x.isfinite(), fill(x)) for name, x in self._upstream.items()}
        return Runner.run(replace(self, _upstream=finite), self.model)

    def run(self, *args, **kwargs):
        results = super().run(*args, **kwargs)
        for name in results.keys() & (self._open or {}).keys():
            # The order of a sum decides between inf and NaN.
            results[name] = results[name].masked_fill(self._open[name] | results[name].isinf(), torch.nan)
        return results


def check(case, target):
    """Gives one of OUTCOMES, or raises."""
    function, device = case.program.function(), routes.device_of(target)
    try:
        trains = any(y.requires_grad for y in function(*case.program.arguments(device)))
        question = None if case.route in routes.TRACERS else question_for(case, function, device, trains)
    except (RuntimeError, IndexError, ValueError):
        return INVALID
    with routes.running_on(target, case.lowered):
        return check_compiled(case, question) if question else check_traced(case, function, device, trains)


def question_for(case, function, device, trains):
    model, values = case.program.taking_values(function), case.program.values(device)
    return Question(model, values, {}, trains, lambda y: UPSTREAM[case.upstream](y.shape).to(y)).ask()


def check_traced(case, function, device, trains):
    """The traced program is the reference, so that no fault of a tracer's can hide one of ours."""
    try:
        traced = routes.TRACERS[case.route](function, case.program.arguments(device))
        question = question_for(case, routes.callable_of(traced), device, trains)
    except Exception:
        return INVALID
    return check_fused(
        case, question, routes.fused_program(case.route, traced, case.program.arguments(device))
    )


def check_compiled(case, question):
    try:
        return check_fused(case, question, routes.compiled(case.route, case.program.function()))
    except Exception as error:
        # A Recorder generates no code, and a crash of Inductor's reads otherwise without it.
        controls = [routes.without_code] * (case.route == "recorder")
        controls += [partial(routes.by_inductor, dynamic=case.route == routes.DYNAMIC)]
        if any(fails_alike(case, question, error, control) for control in controls):
            return AS_INDUCTOR
        raise


def check_fused(case, question, fused):
    model = case.program.taking_values(fused.function)
    # Inductor's own code may round a row otherwise than eager. Nothing of ours may.
    is_exact = quantised.EXACT in case.program.source and case.route in (*routes.TRACERS, "recorder")
    with mock.patch.object(jitter, "_ROUNDINGS", ()) if is_exact else contextlib.nullcontext():
        assert_agrees(question, model)
    if is_exact:
        eager, ours = (quantised.integers_of(question, each) for each in (question.model, model))
        assert all(any(torch.equal(x, y) for y in eager) for x in ours), "a prologue gives other integers"
    report = fused.report()
    assert all(row["fused"] or row["reason"] for row in report)
    return FUSED if any(row["fused"] for row in report) else LEFT_ALONE


def assert_agrees(question, model, same_layouts=True):
    unfused, fused = (appearance(question, each) for each in (question.model, model))
    assert fused == unfused or not same_layouts, f"layouts or aliases differ: {fused} for {unfused}"
    with contextlib.suppress(Incomparable):  # every result is empty
        if (wrong := problems(question, model)) and question.leave_out_flips():
            wrong = problems(question, model)
        if wrong:
            raise WrongResults(wrong)


def problems(question, model):
    verdict = judge(question, model)
    rows = {row["tensor"]: row for row in verdict.errors} | dict(enumerate(verdict.nodes))
    # By then, each infinity and NaN was found where the unfused run has one.
    return {name: row for name, row in rows.items() if row["problem"] not in (None, NOTHING_TO_COMPARE)}


def appearance(question, model):
    args = [x.detach().clone().requires_grad_(x.requires_grad) for x in question.args]
    with torch.set_grad_enabled(question.backward):
        outputs = model(*args)
    memory = [x.untyped_storage().data_ptr() if x.numel() else object() for x in (*outputs, *args)]
    aliases = [
        pair for pair in itertools.combinations(range(len(memory)), 2) if memory[pair[0]] == memory[pair[1]]
    ]
    return [(layout(y), y.requires_grad) for y in outputs], aliases


def fails_alike(case, question, ours, control):
    """Failing too is not enough. Inductor alone must give the very same error, or the same wrong values."""
    function = case.program.function()
    plain = case.program.taking_values(control(function))
    try:
        assert_agrees(question, plain)
    except WrongResults as theirs:
        if not (isinstance(ours, WrongResults) and ours.names <= theirs.names):
            return False
        expected = question.run(plain)
        got = question.run(case.program.taking_values(routes.compiled(case.route, function).function))
        return all(is_close(got[name], expected[name]) for name in ours.names)
    except Exception as theirs:
        return type(theirs) is type(ours) and str(theirs).splitlines()[:2] == str(ours).splitlines()[:2]
    return False


def is_close(got, expected):
    allowed = 4 * torch.finfo(expected.dtype).eps * float(expected.nan_to_num(0, 0, 0).abs().max())
    return bool(got.isclose(expected, rtol=0, atol=allowed, equal_nan=True).all())
