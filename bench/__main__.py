"""Times fusepass beside eager, Inductor and cuBLAS, and judges it against its speed targets."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from bench import cases, contenders
from bench.results import Results, load, save
from bench.run import run
from bench.stub import libraries
from bench.table import tables


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", help="names or patterns, such as 'bert-*' (default: the quick set)")
    add("--list", action="store_true", help="print the selected cases' names and stop")
    add(
        "--contenders",
        nargs="+",
        choices=contenders.CONTENDERS,
        default=contenders.DEFAULT,
        metavar="NAME",
        help=f"what runs beside eager (default: {' '.join(contenders.DEFAULT[1:])})",
    )
    add("--max-autotune", action="store_true", help="add Inductor's max-autotune, which compiles slowly")
    add(
        "--device",
        choices=["cuda", "stub", "cpu"],
        default="cuda",
        help="stub takes memory, launches and CPU time with no card; cpu only tries the benchmark out",
    )
    add("--timeout", type=float, default=300, help="seconds before a case fails (default: %(default)s)")
    add(
        "--out",
        type=Path,
        default=Path("bench-results", time.strftime("%Y%m%d-%H%M%S")),
        help="the folder to write to (default: a new one in bench-results/)",
    )
    add("--redraw", nargs="+", type=Path, metavar="JSON", help="join earlier results; measure nothing")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        selected = cases.select(args.cases)
        results = load(args.redraw) if args.redraw else None
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if args.list:
        print(*(case.name for case in selected), sep="\n")
        return 0
    if results:
        _write(args.out, results)
    elif args.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA card; --device stub takes the figures that need none")
    else:
        wanted = args.contenders + [contenders.AUTOTUNE] * args.max_autotune
        with libraries.for_new_processes() if args.device == "stub" else contextlib.nullcontext():
            results = run(selected, wanted, args.device, args.timeout, partial(_write, args.out))
    print(tables(results))
    print(f"{len(results['cases'])} measured, {len(results['failed'])} failed; written to {args.out}")
    if results["machine"]["device"] != "stub":  # it has no speed-ups to draw
        _draw(args.out, results)
    return 1 if results["failed"] else 0


def _write(folder: Path, results: Results) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save(results, folder / "results.json")
    (folder / "results.md").write_text(tables(results), encoding="utf-8")


def _draw(folder: Path, results: Results) -> None:
    if not importlib.util.find_spec("matplotlib"):
        print(f"No plot without matplotlib. Later: python -m bench --redraw {folder / 'results.json'}")
    elif results["cases"]:
        from bench.plot import plot

        plot(results, folder / "speedup.png")


if __name__ == "__main__":
    sys.exit(main())
