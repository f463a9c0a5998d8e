"""Writes a file or a folder whole or not at all."""

import contextlib
import errno
import io
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path


@contextlib.contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` if the block ends without an error."""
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


def write_whole(path: Path, write: Callable[[io.BytesIO], None]) -> None:
    """Through memory, because PyTorch's writer aborts the process when a write fails, as on a full disk."""
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    with written_whole(path) as draft, draft.open("wb") as file:
        write(buffer := io.BytesIO())
        file.write(buffer.getbuffer())
        # The input may be replaced by this, so it must be on the disk first.
        file.flush()
        os.fsync(file.fileno())


def _check_replaceable(path: Path, mode: int) -> None:
    """A rename asks only for the folder's permissions."""
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise OSError(errno.EINVAL, "it is not a regular file", str(path))
    if not (mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(errno.EACCES, "it is read-only", str(path))
