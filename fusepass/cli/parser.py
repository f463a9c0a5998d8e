"""The commands' options and help."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from fusepass.cli import bench, check, commands, verify
from fusepass.cli.console import Problem, Result

_EPILOG = (
    "Exit codes: 0 done, 1 a check failed, 2 an unusable file or option, 3 an unexpected error. "
    "Loading a .pt2 file can run code, as a pickle can: open only files that you trust."
)


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Problem(f"{message}; see {self.prog} --help")


def build_parser() -> ArgumentParser:
    parser = _Parser(
        "fusepass", description="Fuses matmul + bias + activation in PyTorch graphs.", epilog=_EPILOG
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    subparsers.add_parser("demo", help="time, fuse and check a small network").set_defaults(run=commands.demo)

    def command(
        name: str,
        run: Callable[[Namespace], Result],
        does: str,
        *options: Callable[..., None],
        takes_file: bool = True,
    ) -> None:
        each = subparsers.add_parser(
            name, help=does, description=f"{does[0].upper()}{does[1:]}.", epilog=_EPILOG
        )
        each.set_defaults(run=run)
        for add in (*options, *[_file] * takes_file, _json):
            add(each)

    command("explain", commands.explain, "say what fuses, and why the rest does not", _explain, _min_fused)
    command("fuse", commands.fuse, "write a fused copy of a program", _output, _min_fused)
    command("unfuse", commands.unfuse, "write a copy that loads without fusepass", _output)
    command("package", commands.package, "write an AOTInductor package that holds the kernels", _package)
    command("verify", verify.run, "check fused results against unfused ones and float64", _verify)
    command("bench", bench.run, "time fused beside unfused on this machine", _bench)
    command(
        "check",
        check.run,
        "check every kernel on this machine, and time the headline cases",
        _timeout,
        takes_file=False,
    )
    return parser


def _file(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a .pt2 file from torch.export.save")
    parser.add_argument(
        "--import",
        dest="imports",
        type=_module,
        action="append",
        default=[],
        metavar="MODULE",
        help="first import this module, for the program's custom ops or output classes; may be repeated",
    )


def _json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def _explain(parser: ArgumentParser) -> None:
    parser.add_argument("--full", action="store_true", help="print a line for every product")
    parser.add_argument(
        "--draw", type=_drawing, metavar="OUT", help="draw the graph before and after, as .html or .svg"
    )


def _min_fused(parser: ArgumentParser) -> None:
    parser.add_argument("--min-fused", type=count, default=0, metavar="N", help="fail if fewer products fuse")


def _output(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT", help="may be FILE itself")


def _package(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT", help="a .pt2 file")


def _inputs(add_argument: Callable[..., object]) -> None:
    add_argument(
        "--inputs",
        type=Path,
        nargs="+",
        metavar="NPY",
        help="one .npy file for each input, in order (default: the example inputs in FILE)",
    )


def _verify(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    _inputs(source.add_argument)
    source.add_argument(
        "--golden",
        type=Path,
        metavar="DIR",
        help="run on this folder's inputs, and check against its outputs too",
    )
    parser.add_argument(
        "--original",
        type=Path,
        metavar="PT2",
        help="the program that FILE was fused from; without it, a fused FILE has only its kernels checked",
    )
    parser.add_argument(
        "--write-golden", type=Path, metavar="DIR", help="write the inputs and eager outputs to a new folder"
    )
    parser.add_argument("--backward", action="store_true", help="check the gradients too")
    parser.add_argument("--atol", type=number, help="compare each element, not norms; needs --rtol")
    parser.add_argument("--rtol", type=number, help="needs --atol")


def _bench(parser: ArgumentParser) -> None:
    _inputs(parser.add_argument)
    parser.add_argument("--seconds", type=number, default=2.0, help="how long to measure (default: 2)")


def _timeout(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=number,
        default=150.0,
        metavar="S",
        help="the seconds that each part may take (default: 150)",
    )


def number(text: str) -> float:
    """argparse puts this function's name in its message: "invalid number value"."""
    if not 0 <= (value := float(text)) < math.inf:
        raise ArgumentTypeError(f"expected a number of at least 0, not {text!r}")
    return value


def count(text: str) -> int:
    number(text)
    return int(text)


def _module(text: str) -> str:
    if "/" in text or text.endswith(".py") or not all(text.split(".")):
        raise ArgumentTypeError(f"expected the name of a module on PYTHONPATH, such as ops, not {text!r}")
    return text


def _drawing(text: str) -> Path:
    if Path(text).suffix.lower() not in (".html", ".svg"):
        raise ArgumentTypeError(f"the name must end in .html or .svg, and {text!r} does not")
    return Path(text)
