"""The headline cases: compiled as a user would, held to the accuracy rule, and timed beside their rivals."""

import functools

import torch

from fusepass.benchmark import cases, runner
from fusepass.benchmark.contenders import BACKEND
from fusepass.cli.check.parts import Case, Part, Row
from fusepass.runtime.target import Target

_SECONDS = 0.25  # of timing, for each contender in each case


def parts(target: Target, device: torch.device) -> list[Part]:
    def part(case: cases.Case) -> Part:
        kind, step, dtype, size, *_ = case.name.split("-")
        subject = f"{kind} {step}{' training' * case.train}"
        own = Case(subject, f"{dtype} {size}", functools.partial(measure, case, device))
        return Part(case.name, [own])

    return list(map(part, cases.HEADLINES.get(target.kind, [])))


def measure(case: cases.Case, device: torch.device) -> Row:
    run = runner.run(case._replace(contenders=cases.COMPILED), device.type, _SECONDS)
    return {"problem": None, "fused": len(run.figures[BACKEND]["fused"]), "milliseconds": run.milliseconds()}
