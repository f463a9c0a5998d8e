"""What a command tells its user: a result, a one-line problem, and progress."""

import contextlib
import sys
import textwrap
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from fusepass.report.table import printable
from fusepass.runtime.target import target_for

# Seconds before the first line of progress, and between the later ones.
FIRST_PROGRESS, NEXT_PROGRESS = 3.0, 15.0


class Result(NamedTuple):
    text: str
    data: dict[str, Any]  # for --json
    failure: str | None = None  # the check that failed


class Problem(Exception):
    """Something that the user can put right. Its message is one line."""


def first_line(error: BaseException) -> str:
    """Of the innermost cause: PyTorch wraps its errors in others that say less."""
    while error.__cause__:
        error = error.__cause__
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    line = str(error).strip().partition("\n")[0].rstrip(": ") or type(error).__name__
    return textwrap.shorten(line, 300, placeholder=" ...", break_on_hyphens=False)


def show(text: str) -> None:
    print("\n".join(map(printable, text.split("\n"))))


def complain(message: object) -> None:
    print(f"fusepass: {printable(str(message))}", file=sys.stderr)


@contextlib.contextmanager
def progress(work: str) -> Iterator[None]:
    """Silent for short work. For long work it writes whole lines, which suit a CI log too."""
    done, start = threading.Event(), time.monotonic()

    def tell() -> None:
        wait = FIRST_PROGRESS
        while not done.wait(wait):
            print(f"{printable(work)}... {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
            wait = NEXT_PROGRESS

    thread = threading.Thread(target=tell)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def kernels_on(device: torch.device) -> tuple[str, str]:
    """What runs the fused nodes on this device: a word for --json, and a sentence."""
    target = target_for(device)
    return target.kind, f"Fused nodes ran {target.name}."
