"""Runs generated programs, and prints each that fails. A seed and a number name a program."""

import argparse
import logging
import os
import sys
import traceback
from collections import Counter

parser = argparse.ArgumentParser("python -m tests.generated", description=__doc__)
parser.add_argument("count", type=int, help="how many programs to run")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--first", type=int, default=0, help="the number of the first program")
parser.add_argument("--target", choices=["aten", "cpu", "interpreter", "gpu"])
parser.add_argument("--route", help="one route for all programs; by default the cheap ones get most")
parser.add_argument(
    "--forms", action="store_true", help="start from adapters, experts, gates and convolutions"
)
parser.add_argument("--int8", action="store_true", help="start from hand-written int8 layers")
parser.add_argument(
    "--usage", action="store_true", help="also overwrite tensors, change something and call again, in C++"
)
args = parser.parse_args()
args.target = args.target or ("cpu" if args.usage else "aten")
os.environ["TRITON_INTERPRET"] = str(int(args.target == "interpreter"))  # before Triton is imported
os.environ["FUSEPASS_STRICT"], os.environ["FUSEPASS_TIMING"] = "1", "0"  # as in conftest.py

import torch  # noqa: E402
from tabulate import tabulate  # noqa: E402
from tqdm import trange  # noqa: E402

from tests.generated import cases, usage  # noqa: E402

SHARES, check = (usage.SHARES, usage.check) if args.usage else (cases.SHARES, cases.check)


def draw(number):
    if args.usage:
        return usage.draw(args.seed, number, args.route)
    return cases.draw(args.seed, number, args.target, args.route, args.forms, args.int8)


def cpu_seconds():
    return sum(os.times()[:4])  # with those of the compilers


if args.route not in (None, *SHARES):
    parser.error(f"the routes are {', '.join(SHARES)}")
torch.set_num_threads(1)
logging.disable(logging.ERROR)  # PyTorch logs each size of 0 or 1 that it refuses or specialises
counts, seconds = Counter(), Counter()
for number in trange(args.first, args.first + args.count, unit="program", disable=None):
    case, start = draw(number), cpu_seconds()
    try:
        counts[case.route, check(case, args.target)] += 1
    except Exception:
        counts[case.route, "failed"] += 1
        print(f"Program {number} of seed {args.seed} failed:\n{case}\n{traceback.format_exc(-3)}", flush=True)
    seconds[case.route] += cpu_seconds() - start

columns = *cases.OUTCOMES, "failed"
rows = [(route, *(counts[route, each] for each in columns), round(seconds[route])) for route in SHARES]
print(tabulate(rows, ["route", *columns, "CPU s"], "github"))
sys.exit(any(outcome == "failed" for _, outcome in counts))
