"""Writes a file or a folder whole or not at all."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fusepass.cli.console import Problem, first_line


@contextlib.contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` if the block ends without an error."""
    try:
        target = path.resolve()
        if target.exists() and not (target.is_file() or target.is_dir()):
            raise Problem(f"cannot write {path}: it is not a regular file")
        # Beside the target, because only a rename within one file system is atomic.
        with tempfile.TemporaryDirectory(prefix=".fusepass-", dir=target.parent) as folder:
            draft = Path(folder, path.name or target.name)
            yield draft
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise Problem(f"cannot write {path}: {first_line(error)}") from error
