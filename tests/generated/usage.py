"""What users do around a call: they overwrite tensors before the backward, change something, and call again.

Each program goes through the backend with its default options or with dynamic sizes, through `prepare`, or
through export.
"""

import contextlib
import copy
import re
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from unittest import mock

import torch
from torch import nn

import fusepass
from fusepass.frontends.compile.heads import choice as head_choice
from fusepass.runtime.target import Heuristic
from fusepass.targets import cpu
from tests.generated import cases, routes, usage_programs
from tests.generated.cases import AS_INDUCTOR, FUSED, INVALID, LEFT_ALONE, WrongResults
from tests.generated.programs import Program

# By what each costs: a compile by Inductor takes ten times as long as an export.
SHARES = {"exported": 90, "backend": 3, routes.DYNAMIC: 3, "prepared": 4}
_OF_ANY_CALL = ("sizes", "strides", "requires_grad", "threads")
# `torch.compile` by itself does not notice a new hook, and an exported program has no mode.
CHANGES = {
    "exported": _OF_ANY_CALL,
    "backend": (*_OF_ANY_CALL, "training mode"),
    routes.DYNAMIC: ("sizes", "sizes", "strides", "threads"),
    "prepared": (
        *_OF_ANY_CALL,
        "training mode",
        "hook",
        "backward hook",
        "adapters",
        "adapter_names",
        "copy",
    ),
}


@dataclass(frozen=True)
class Use:
    program: Program
    route: str
    change: str
    changed: Program  # for the second call

    def __str__(self):
        pairs = enumerate(zip(self.program.inputs, self.changed.inputs, strict=True))
        inputs = "".join(f"\n# x{at}: {new}" for at, (old, new) in pairs if new != old)
        return f"{self.program}\n# {self.route}, then a change of {self.change}{inputs}"


def draw(seed, number, route=None):
    random = Random(f"usage {seed} {number}")
    (drawn,) = random.choices(list(SHARES), list(SHARES.values()))
    (family,) = random.choices(list(usage_programs.FAMILIES), list(usage_programs.FAMILIES.values()))
    route, own_seed = route or drawn, random.getrandbits(32)
    program, change = usage_programs.write(Random(own_seed), family), random.choice(CHANGES[route])
    inputs = program.inputs
    if change == "sizes":
        larger = usage_programs.write(Random(own_seed), family, more=random.choice([1, 2, 50]))
        inputs = larger.inputs if larger.source == program.source else inputs
    elif change == "strides":
        layouts = "contiguous", "transposed", "padded", "stepped", "channels last"
        inputs = tuple(replace(x, layout=random.choice(layouts)) for x in inputs)
    elif change == "requires_grad":
        inputs = tuple(replace(x, grad=x.dtype.is_floating_point and random.random() < 0.5) for x in inputs)
    return Use(program, route, change, replace(program, inputs=inputs))


class Model(nn.Module):
    """The program, with a first layer for hooks and adapters."""

    def __init__(self, program):
        super().__init__()
        self.function, self.first = program.function(), nn.Identity()

    def forward(self, x0, *others):
        return self.function(self.first(x0 if self.training else x0 * 0.5), *others)


class Caller:
    """Calls a model, and makes the same change to any."""

    def __init__(self, use, wrap):
        torch.manual_seed(0)
        self.model, self.keywords, x = Model(use.program), {}, use.program.inputs[0]
        if use.change.startswith("adapter") and all(x.shape):
            self.model = with_adapters(self.model, x)
        self.call = wrap(self.model)

    def __call__(self, *args):
        return self.call(*args, **self.keywords)

    def change(self, use):
        first = self.model.first
        if use.change == "training mode":
            self.model.eval()
        elif use.change == "hook":
            first.register_forward_hook(lambda module, args, y: y * 0.5)
        elif use.change == "backward hook":
            first.register_full_backward_hook(
                lambda module, grads, _: (grads[0] * 0.5,) if grads[0] is not None else None
            )
        elif use.change == "copy" and self.call is self.model:
            self.call = copy.copy(self.model)
            self.call._modules = {"first": nn.Tanh()}
        elif use.change == "copy":
            self.model.first = nn.Tanh()
        elif use.change == "adapters" and hasattr(first, "lora_A"):
            self.model.set_adapter("two")
            self.model.requires_grad_(False)
        elif use.change == "adapter_names" and hasattr(first, "lora_A"):
            rows = range(use.program.inputs[0].shape[0])
            self.keywords = {"adapter_names": [("two", "__base__", "one")[row % 3] for row in rows]}


def with_adapters(model, x):
    import peft

    def config(rank):
        return peft.LoraConfig(r=rank, target_modules=["first"], init_lora_weights=False)

    model.first = nn.Linear(x.shape[-1], x.shape[-1])
    model = peft.get_peft_model(model, config(2), "one")
    model.add_adapter("two", config(1))
    return model.to(x.dtype).eval().requires_grad_(False)


@contextlib.contextmanager
def taking_small_products():
    """With these, the backend's own choice takes of small products what it may take of large ones."""
    with (
        mock.patch.object(cpu.Cpu, "heuristic", lambda *_: Heuristic(is_sure=True)),
        mock.patch.multiple(cpu.Cpu, few_logits=0, shortest_chunk=1),
        mock.patch.object(head_choice, "_FEW_LOGITS", 0),
        torch._inductor.config.patch(routes.EAGER_DRAWS),
    ):
        yield


def check(use, target="cpu"):
    """Gives one of `cases.OUTCOMES`, or raises."""
    with taking_small_products(), routes.running_on(target, lowered=True):
        try:
            return _exported(use) if use.route == "exported" else _compiled(use)
        except Unfit:
            return INVALID


class Unfit(Exception):
    """The program fails with nothing of ours in it."""


class Overwritten(AssertionError):
    """For each call and tensor, what goes wrong if that is overwritten before the backward."""

    def __init__(self, faults):
        super().__init__(faults)
        self.faults = faults


RAISES, CHANGES_GRADIENT = "it raises, and eager does not", "a gradient changes"


def _exported(use):
    args = use.program.arguments("cpu")
    sizes = [dict.fromkeys(range(x.dim() - (x.dim() > 1)), torch.export.Dim.AUTO) for x in args]
    dynamic = (sizes[0], tuple(sizes[1:])) if use.change == "sizes" else None
    try:
        program = torch.export.export(Model(use.program), args, dynamic_shapes=dynamic)
    except Exception as error:
        raise Unfit from error
    fused, plain = fusepass.fuse(program), program.module()
    module = fused.module()
    _both_calls(use, Caller(use, lambda _: plain), Caller(use, lambda _: module))
    return _outcome(fusepass.explain(fused))


def _compiled(use):
    def run(wrap):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        _both_calls(use, Caller(use, lambda model: model), Caller(use, wrap))

    plain = partial(torch.compile, dynamic=use.route == routes.DYNAMIC or None)
    try:
        run(fusepass.prepare if use.route == "prepared" else partial(plain, backend="fusepass"))
    except Unfit:
        raise
    except Exception as ours:
        try:
            with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
                run(plain)
        except Exception as theirs:
            if _are_alike(ours, theirs):
                return AS_INDUCTOR
        raise
    return _outcome(fusepass.backend_report())


def _outcome(report):
    assert all(row["fused"] or row["reason"] for row in report)
    return FUSED if any(row["fused"] for row in report) else LEFT_ALONE


def _are_alike(ours, theirs):
    """Failing too is not enough. Inductor alone must give the very same error, or the same wrong values."""
    if isinstance(ours, WrongResults) and isinstance(theirs, WrongResults):
        same = (cases.is_close(ours.results[name], theirs.results[name]) for name in ours.names)
        return ours.names <= theirs.names and all(same)
    if isinstance(ours, Overwritten) and isinstance(theirs, Overwritten):
        return all(theirs.faults.get(at) in (fault, CHANGES_GRADIENT) for at, fault in ours.faults.items())
    return type(ours) is type(theirs) and str(ours).splitlines()[:2] == str(theirs).splitlines()[:2]


def _both_calls(use, plain, fused):
    faults = {("first", at): fault for at, fault in _one_call(use.program, plain, fused, same_layouts=True)}
    plain.change(use), fused.change(use)
    threads = torch.get_num_threads()
    torch.set_num_threads(3 if use.change == "threads" else threads)
    # An exported program's results keep the layouts that they had for its example.
    same_layouts = (use.route, use.change) != ("exported", "strides")
    try:
        with contextlib.suppress(Unfit):
            faults |= {("second", at): x for at, x in _one_call(use.changed, plain, fused, same_layouts)}
    finally:
        torch.set_num_threads(threads)
    if faults:
        raise Overwritten(faults)


def _one_call(program, plain, fused, same_layouts):
    """Raises for a wrong result, and gives the faults of `_overwrite_each`."""
    try:
        trains = any(y.requires_grad for y in plain(*program.arguments("cpu")))
        question = cases.question_for(cases.Case(program, "", "normal", True), plain, "cpu", trains)
    except Exception as error:
        raise Unfit from error
    if usage_programs.BACKWARDS_ORDER in program.source:
        return _equal_or_refused(program, plain, fused)
    model = program.taking_values(fused)
    try:
        cases.assert_agrees(question, model, same_layouts)
    except WrongResults as error:
        error.results = question.run(model)
        raise
    return list(_overwrite_each(program, plain, fused)) if trains else []


def _equal_or_refused(program, plain, fused):
    """Offsets that go backwards have no meaning in float64 to judge by."""
    args = program.arguments("cpu")
    try:
        got = fused(*args)
    except (RuntimeError, ValueError) as error:
        assert "must not go backwards" in str(error)
    else:
        torch.testing.assert_close(got, plain(*args), atol=0.05, rtol=0.05)
    return []


def _overwrite_each(program, plain, fused):
    """The outcome must be the gradient at the old values, or eager's error."""
    untouched, count = _gradients(program, fused, None)
    for victim in range(count):
        got, _ = _gradients(program, fused, victim)
        if got is None and _gradients(program, plain, victim)[0] is not None:
            yield victim, RAISES
        elif got is not None and not all(map(_are_equal, got, untouched)):
            yield victim, CHANGES_GRADIENT


def _are_equal(x, y):
    return x is y or x.nan_to_num().equal(y.nan_to_num())


def _gradients(program, model, victim):
    """None for autograd's error. Then how many inputs and results there are, among which `victim` counts."""
    args = program.arguments("cpu")
    torch.manual_seed(0)
    results = model(*args)
    tensors, roots = [*args, *results], [y for y in results if y.requires_grad]
    total = sum((y * torch.randn(y.shape).to(y)).sum() for y in roots)
    if victim is not None and 0 not in (x := tensors[victim].detach()).stride():
        x.copy_(1 - x if x.is_floating_point() else ~x if x.dtype == torch.bool else x.roll(1))
    try:
        return torch.autograd.grad(total, [x for x in args if x.requires_grad], allow_unused=True), len(
            tensors
        )
    except RuntimeError as error:
        if not re.search("modified (by an )?inplace", str(error)):
            raise
        return None, len(tensors)
