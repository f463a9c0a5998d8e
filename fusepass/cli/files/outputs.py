"""Turns a failure to write into one line for the user."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from fusepass.cli.console import Problem, first_line


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Problem(f"cannot write {path}: {first_line(error)}") from error
