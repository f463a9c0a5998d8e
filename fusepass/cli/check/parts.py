"""Runs a part of the check in a process of its own, so that a hang or a crash loses nothing else."""

import contextlib
import json
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fusepass.cli.console import first_line

OK, FAILED, TIMED_OUT, CRASHED, NOT_RUN = "ok", "failed", "timed out", "crashed", "not run"
_GRACE = 10  # seconds

Row = dict[str, Any]


class Case(NamedTuple):
    subject: str  # a kernel or a model
    name: str
    run: Callable[[], Row]  # gives "problem", which is None for a right result, and any figures


class Part(NamedTuple):
    """It reaches its process as a pickle."""

    name: str
    cases: Sequence[Case]
    prepare: Callable[[], None] | None = None


def run_alone(part: Part, seconds: float) -> list[Row]:
    """One row for each case. The first that does not finish is blamed, and those after it do not run."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "part").write_bytes(pickle.dumps((part, seconds)))
        (folder / "rows").touch()
        code = _exit_code(folder, seconds)
        # Text after the last line end is a row that was cut short.
        rows = [json.loads(line) for line in (folder / "rows").read_text().split("\n")[:-1]]
        if len(rows) < len(part.cases):
            rows.append(_unfinished(code, seconds, (folder / "log").read_text(errors="replace")))
    rows += [{"status": NOT_RUN, "problem": None}] * (len(part.cases) - len(rows))
    return [
        {"subject": case.subject, "case": case.name} | row for case, row in zip(part.cases, rows, strict=True)
    ]


def _exit_code(folder: Path, seconds: float) -> int | None:
    """None if the process ran out of time."""
    # In a session of its own, and not only a group, Linux would schedule it apart from this command.
    script = f"import os, sys; os.setpgrp(); sys.path[:] = sys.argv[2:]; import {__name__} as p; p.serve()"
    command = [sys.executable, "-c", script, str(folder), *sys.path]
    # A kernel that fails has to show, where it would otherwise be replaced.
    environment = os.environ | {"FUSEPASS_STRICT": "1"}
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        process.kill()  # it may not have made its group yet
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with any compilers that it started
        with contextlib.suppress(subprocess.TimeoutExpired):  # a driver may hold on to it
            process.wait(_GRACE)


def _unfinished(code: int | None, seconds: float, log: str) -> Row:
    if code is None:
        return {
            "status": TIMED_OUT,
            "problem": f"its part did not finish in {seconds:g} s; --timeout sets that",
        }
    ending = f"was ended by a signal ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
    last_words = "".join(f": {line[:300]}" for line in log.strip().splitlines()[-1:])
    return {"status": CRASHED, "problem": f"its process {ending}{last_words}"}


def serve() -> None:
    """What the part's process runs."""
    folder = Path(sys.argv[1])
    part, seconds = pickle.loads((folder / "part").read_bytes())
    signal.alarm(min(math.ceil(seconds) + _GRACE, 2**31 - 1))  # ends a hang even if the command was killed
    if part.prepare:
        part.prepare()
    with (folder / "rows").open("w") as rows:
        for case in part.cases:
            try:
                row = case.run()
            except Exception as error:  # whatever a kernel or a compiler raises is the finding
                row = {"problem": first_line(error)}
            print(json.dumps({"status": FAILED if row["problem"] else OK} | row), file=rows, flush=True)
