"""Writes a file or a folder whole or not at all."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fusepass.cli.console import Problem, first_line


@contextlib.contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` if the block ends without an error."""
    try:
        target = Path(os.path.realpath(path))
        with contextlib.suppress(FileNotFoundError):
            _check_replaceable(path, target.stat().st_mode)
        # Beside the target, because only a rename within one file system is atomic.
        with tempfile.TemporaryDirectory(prefix=".fusepass-", dir=target.parent) as folder:
            draft = Path(folder, path.name or target.name)
            yield draft
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise Problem(f"cannot write {path}: {first_line(error)}") from error


def _check_replaceable(path: Path, mode: int) -> None:
    """A rename asks only for the folder's permissions."""
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise Problem(f"cannot write {path}: it is not a regular file")
    if not (mode & 0o222 and os.access(path, os.W_OK)):
        raise Problem(f"cannot write {path}: it is read-only")
