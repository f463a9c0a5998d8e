"""The command line: `fusepass` and `python -m fusepass`."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence

import torch


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "fusepass", description="Fuses matmul + bias + activation in PyTorch graphs."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("demo", help="fuse the reference network and check it").set_defaults(run=_demo)
    arguments = parser.parse_args(argv)
    return arguments.run(arguments)


def _demo(arguments: argparse.Namespace) -> int:
    if not torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1":
        # Triton reads this when it is imported, which may have happened already.
        environment = os.environ | {"TRITON_INTERPRET": "1"}
        return subprocess.run([sys.executable, "-m", "fusepass", "demo"], env=environment).returncode
    from fusepass.demo import run_demo

    run_demo()
    return 0
