"""Times fusepass beside eager, Inductor and other libraries, and judges it against its speed targets."""

import argparse
import contextlib
import importlib.util
import os
import random
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from bench import cpu
from bench.results import Results, describe, is_on_cpu, load, save
from bench.run import Settings, run
from bench.stub import libraries
from bench.summary import served, summary
from bench.table import tables, warning
from fusepass.benchmark import cases, contenders, runner, runtimes

TIMEOUTS = {"cuda": 300, "stub": 300, "cpu": 900}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add = parser.add_argument
    add(
        "cases",
        nargs="*",
        help="serving, training, int8, names, or patterns such as 'bert-*' (default: the quick set)",
    )
    add("--random", type=int, default=0, metavar="N", help="add layers of random kinds, sizes and dtypes")
    add("--seed", type=int, default=0, help="of those")
    add("--list", action="store_true", help="print the selected cases' names and stop")
    add(
        "--contenders",
        nargs="+",
        choices=contenders.CONTENDERS,
        metavar="NAME",
        help="what runs beside eager where it applies, of: %(choices)s (default: each case's own)",
    )
    add("--max-autotune", action="store_true", help="add Inductor's max-autotune, which compiles slowly")
    add(
        "--device",
        choices=["cuda", "stub", "cpu"],
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="stub takes a GPU's memory, launches and CPU time with no GPU (default: %(default)s)",
    )
    add("--isa", choices=cpu.HELD_TO, help="hold torch and fusepass to these CPU instructions")
    add("--tiny", action="store_true", help="try the benchmark out: any case at a tiny size, on the CPU")
    add(
        "--seconds",
        type=float,
        default=runner.BUDGET_SECONDS,
        help="a contender gets fewer rounds if they would take longer than this (default: %(default)s)",
    )
    add("--timeout", type=float, help="seconds before a case fails (default: 300, and 900 on a CPU)")
    add(
        "--cache",
        type=Path,
        metavar="DIR",
        help="keep compiled code here between runs (default: start empty)",
    )
    add(
        "--no-cold", action="store_true", help="leave out the cold first calls, which take two processes each"
    )
    add(
        "--out",
        type=Path,
        default=Path("bench-results", time.strftime("%Y%m%d-%H%M%S")),
        help="the folder to write to (default: a new one in bench-results/)",
    )
    add("--resume", action="store_true", help="keep the cases that --out holds, and measure only the others")
    add("--redraw", nargs="+", type=Path, metavar="JSON", help="join earlier results; measure nothing")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.tiny:
        args.device = "cpu"
    if args.isa and args.device != "cpu":
        parser.error("--isa is for --device cpu")
    try:
        selected = [_as_asked(case, args) for case in _select(args)]
        results = load(args.redraw) if args.redraw else None
        earlier = [load([path]) for path in args.out.glob("results.json") if args.resume]
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if args.list:
        print(*(case.name for case in selected), sep="\n")
        return 0
    if results:
        _write(args.out, results)
    elif args.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA GPU; --device cpu and --device stub need none")
    else:
        results = _run(selected, args, earlier)
    print(tables(results))
    print(f"{len(results['cases'])} measured, {len(results['failed'])} failed; written to {args.out}")
    for runtime in contenders.ONNX_RUNTIME, contenders.OPENVINO:
        if is_on_cpu(results) and not runtimes.installed(runtime):
            print(f"{runtime} was left out. To add it: pip install --group bench")
    if results["machine"]["device"] != "stub":  # it has no speed-ups to draw
        _draw(args.out, results)
    return 1 if results["failed"] else 0


def _select(args: argparse.Namespace) -> list[cases.Case]:
    kind, generator = "cpu" if args.device == "cpu" else "gpu", random.Random(args.seed)
    drawn = [cases.drawn(generator, kind) for _ in range(args.random)]
    return cases.select(args.cases) + drawn or cases.QUICK[kind]


def _as_asked(case: cases.Case, args: argparse.Namespace) -> cases.Case:
    wanted = (*(args.contenders or case.contenders), *[contenders.AUTOTUNE] * args.max_autotune)
    return case._replace(contenders=wanted, cold=case.cold and not args.no_cold, tiny=args.tiny)


def _run(selected: Sequence[cases.Case], args: argparse.Namespace, earlier: Sequence[Results]) -> Results:
    # Inductor's cached code is for the vectors that it was generated with.
    caches = args.cache and args.cache.resolve() / (args.isa or args.device)
    settings = Settings(args.device, args.tiny, args.seconds, args.timeout or TIMEOUTS[args.device], caches)
    variables = {"TRITON_INTERPRET": "0"} | cpu.HELD_TO.get(args.isa, {})
    stub = libraries.for_new_processes() if args.device == "stub" else contextlib.nullcontext()
    with stub, mock.patch.dict(os.environ, variables):
        return run(selected, settings, earlier, partial(_write, args.out))


def _write(folder: Path, results: Results) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save(results, folder / "results.json")
    (folder / "results.md").write_text(tables(results), encoding="utf-8")
    if is_on_cpu(results):
        parts = describe(results["machine"]), warning(results), summary(results)
        (folder / "summary.md").write_text("\n\n".join(filter(None, parts)) + "\n", encoding="utf-8")


def _draw(folder: Path, results: Results) -> None:
    if not importlib.util.find_spec("matplotlib"):
        print(f"No plot without matplotlib. Later: python -m bench --redraw {folder / 'results.json'}")
    elif results["cases"]:
        from bench.plot import plot, plot_serving

        plot(results, folder / "speedup.png")
        if is_on_cpu(results) and served(results):
            plot_serving(results, folder / "serving.png")


if __name__ == "__main__":
    sys.exit(main())
