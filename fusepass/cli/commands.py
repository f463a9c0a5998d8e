"""`fusepass demo`, `explain`, `fuse`, `unfuse` and `package`."""

import importlib
from argparse import Namespace
from pathlib import Path

from fusepass.cli.console import Problem, Result, first_line, progress
from fusepass.cli.files import archive
from fusepass.cli.files.outputs import writing
from fusepass.frontends import api
from fusepass.frontends.export.files import written_whole
from fusepass.frontends.export.programs import fused_nodes, rewritten
from fusepass.frontends.passes import fuse_module
from fusepass.patterns import DEFAULT_PATTERNS
from fusepass.report import Report
from fusepass.report.table import summary


def demo(options: Namespace) -> int:
    from fusepass.cli.demo import run_demo

    run_demo()
    return 0


def explain(options: Namespace) -> Result:
    program = load(options).program
    with progress("matching"):
        report = api.explain(program)
    if options.draw:
        _draw(report, options.draw)
    text = report.full() if options.full else str(report)
    return Result(text, {"products": report}, _too_few(report, options.min_fused))


def fuse(options: Namespace) -> Result:
    program, extra_files = load(options)
    with progress("fusing"):
        fused, report = rewritten(program, lambda module: fuse_module(module, DEFAULT_PATTERNS))
    if failure := _too_few(report, options.min_fused):
        return Result(report.full(), {"output": None, "products": report}, f"{failure}; wrote nothing")
    archive.write(archive.Archive(fused, extra_files), options.output)
    data = {"output": str(options.output), "products": report}
    return Result(f"{options.output}: {summary(report)}", data)


def unfuse(options: Namespace) -> Result:
    program, extra_files = load(options)
    count = len(fused_nodes(program))
    with progress("unfusing"):
        plain = api.unfuse(program)
    archive.write(archive.Archive(plain, extra_files), options.output)
    text = f"{options.output}: {count} fused {'node' if count == 1 else 'nodes'} written as ATen ops"
    return Result(text, {"output": str(options.output), "unfused": count})


def package(options: Namespace) -> Result:
    program = load(options).program
    if options.output.exists() and options.output.samefile(options.file):
        raise Problem(f"a package cannot be turned back into a program, so it may not replace {options.file}")
    try:
        api.check_package(program, options.output)
    except ValueError as error:
        raise Problem(str(error)) from error
    with writing(options.output), progress("packaging"):
        api.package(program, options.output)
    report = api.backend_report()
    return Result(f"{options.output}: {summary(report)}", {"output": str(options.output), "products": report})


def load(options: Namespace) -> archive.Archive:
    for name in options.imports:
        try:
            importlib.import_module(name)
        except (Exception, SystemExit) as error:  # the module's own code runs
            raise Problem(f"cannot import {name}: {first_line(error)}") from error
    return archive.read(options.file)


def _draw(report: Report, path: Path) -> None:
    try:
        with writing(path), written_whole(path) as draft, progress("drawing"):
            report.draw(draft)
    except ModuleNotFoundError as error:
        raise Problem(str(error)) from error


def _too_few(report: Report, least: int) -> str | None:
    count = sum(row["fused"] is not None for row in report)
    return f"{summary(report)}, and --min-fused is {least}" if count < least else None
