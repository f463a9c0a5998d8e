"""`fusepass verify`."""

import os
from argparse import Namespace
from typing import Any

import torch
from tabulate import tabulate
from torch.export import ExportedProgram

from fusepass.checking import Incomparable, Tolerance
from fusepass.cli.commands import load
from fusepass.cli.console import Problem, Result, first_line, kernels_on, progress
from fusepass.cli.files import archive, golden
from fusepass.cli.files.inputs import Inputs, device_of, eager_outputs, input_names, outputs_of, read_inputs
from fusepass.frontends.api import fuse, unfuse
from fusepass.report.table import summary
from fusepass.testing.runs import Runner
from fusepass.testing.verification import Disagreement, verify

_GOLDEN_HEADERS = ["tensor", "file", "distance", "allowed", "max difference", ""]


def run(options: Namespace) -> Result:
    _check_options(options)
    program = load(options).program
    original = archive.read(options.original).program if options.original else None
    paths = options.inputs
    if options.golden:
        paths = golden.golden_paths(options.golden, "input", len(input_names(program)))
    inputs = read_inputs(program, paths)
    eager = eager_outputs(unfuse(program), inputs)
    if original is not None:
        eager = eager_outputs(unfuse(original), inputs, str(options.original))
    _check_program(program, inputs, eager, options.backward)

    result = _against_unfused(program, original, inputs, options)
    if result.failure:
        return result
    if options.golden:
        return _against_golden(program, inputs, options, result)
    if options.write_golden:
        golden.write_golden(options.write_golden, inputs.named, eager)
        return result._replace(text=f"{result.text}\nWrote golden files to {options.write_golden}.")
    return result


def _check_options(options: Namespace) -> None:
    if (options.atol is None) != (options.rtol is None):
        raise Problem("pass both --atol and --rtol, or neither")
    if options.golden and options.write_golden:
        raise Problem("pass --golden or --write-golden, not both")
    folder = options.write_golden
    try:
        if folder and os.path.exists(folder) and (not folder.is_dir() or os.listdir(folder)):
            raise Problem(f"cannot write {folder}: it exists and is not an empty folder")
    except OSError as error:
        raise Problem(f"cannot write {folder}: {first_line(error)}") from error


def _check_program(program: ExportedProgram, inputs: Inputs, outputs: dict[str, Any], backward: bool) -> None:
    if not outputs:
        raise Problem("the program returns no tensor to compare")
    leaves = filter(torch.is_tensor, (*program.parameters(), *inputs.named.values()))
    if backward and not any(leaf.requires_grad for leaf in leaves):
        raise Problem("--backward has nothing to check: no parameter or input requires a gradient")


def _against_unfused(
    program: ExportedProgram, original: ExportedProgram | None, inputs: Inputs, options: Namespace
) -> Result:
    chosen = {name: getattr(options, name) for name in ("backward", "atol", "rtol")}
    try:
        with progress("comparing fused, unfused and float64"):
            failure, checked = None, verify(program, inputs.args, inputs.kwargs, original=original, **chosen)
    except Disagreement as error:
        failure, checked = str(error).splitlines()[0], error.result
    except Incomparable as error:
        raise Problem(str(error)) from error
    kernels, where = kernels_on(device_of(program))
    data = {name: getattr(checked, name) for name in ("only_kernels", "errors", "nodes")}
    text = f"{checked}\n\n{summary(checked.report)}. {where}"
    return Result(text, {"kernels": kernels, **data, "golden": None}, failure)


def _against_golden(program: ExportedProgram, inputs: Inputs, options: Namespace, so_far: Result) -> Result:
    tolerance = None if options.atol is None else Tolerance(options.atol, options.rtol)
    unfused = Runner(unfuse(program).module(), inputs.args, inputs.kwargs, backward=False)
    with progress("comparing with the golden files"):
        rows = golden.distances(options.golden, outputs_of(fuse(program), inputs), unfused, tolerance)
    cells = [list((row | {"problem": row["problem"] or "ok"}).values()) for row in rows]
    table = tabulate(cells, _GOLDEN_HEADERS, floatfmt=".1e", missingval="-")
    failed = ", ".join(row["tensor"] for row in rows if row["problem"])
    failure = f"results differ from the golden files: {failed}" if failed else None
    return Result(f"{so_far.text}\n\n{table}", so_far.data | {"golden": rows}, failure)
