"""Compiles C++ on first use, in the background, and keeps the libraries on disk."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import subprocess
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import filelock

from fusepass.cpu_kernels.machine import Vectors
from fusepass.runtime import settings

SOURCE = Path(__file__).parent / "source"
FLAGS = ["-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-math-errno"]
FLAGS += ["-ffp-contract=off", "-Wno-psabi"]
_LOCK_SECONDS = 60


class CompileError(RuntimeError):
    """Its message is one line."""


_ahead: dict[tuple[str, Vectors], Future[ctypes.CDLL]] = {}
_errors: dict[tuple[str, Vectors], CompileError] = {}  # so that each product of a dtype does not try anew


def compile_later(code: str, vectors: Vectors) -> None:
    """Only gives `load` a head start. Once the main thread has ended, no pool takes any work."""
    if (code, vectors) not in _ahead:
        with contextlib.suppress(RuntimeError):
            _ahead[code, vectors] = _threads().submit(_library, code, vectors)


def finish_compiling() -> None:
    wait(list(_ahead.values()))


@functools.cache
def load(code: str, vectors: Vectors) -> ctypes.CDLL:
    """What failed in the background is tried again here, because an interrupt may have been its cause."""
    if error := _errors.get((code, vectors)):
        raise error
    if (future := _ahead.get((code, vectors))) and not future.cancel() and not future.exception():
        return future.result()
    try:
        return _library(code, vectors)
    except CompileError as error:
        _errors[code, vectors] = error
        raise


def forget_errors() -> None:
    _errors.clear()


def flags_for(vectors: Vectors) -> list[str]:
    constants = {"LANES": vectors.lanes, "TILE_LINES": vectors.tile_lines, "TILE_STRIPS": vectors.tile_strips}
    return [*vectors.flags, *(f"-D{name}={value}" for name, value in constants.items())]


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "fusepass compiler")


# A forked process has none of the threads that its parent was waiting for.
os.register_at_fork(after_in_child=_threads.cache_clear)
os.register_at_fork(after_in_child=_ahead.clear)


def _library(code: str, vectors: Vectors) -> ctypes.CDLL:
    flags = *FLAGS, *flags_for(vectors)
    # Machines that share a home folder may differ in their C library.
    identity = code, flags, _source_digest(), platform.machine(), platform.libc_ver()
    path = settings.cache_folder() / "cpu" / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.so"
    try:
        if not _is_whole(path):
            _build(code, flags, path)
        return ctypes.CDLL(str(path.absolute()))
    except OSError as error:
        raise CompileError(f"{path.parent} cannot hold compiled kernels: {error}") from error


@functools.cache
def _source_digest() -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(SOURCE.iterdir()))).hexdigest()


def _is_whole(path: Path) -> bool:
    """A library ends with its own checksum, because loading one that is cut short would end the process."""
    content = path.read_bytes() if path.is_file() else b""
    return content[-32:] == hashlib.sha256(content[:-32]).digest()


def _build(code: str, flags: tuple[str, ...], path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, path.name)
        _run_compiler([*flags, f"-I{SOURCE}", "-x", "c++", "-", "-o", str(built)], code)
        content = built.read_bytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    # The first writer wins. On NFS, replacing a library would break another machine's mapping of it.
    with filelock.FileLock(path.with_name("lock"), timeout=_LOCK_SECONDS):
        if not _is_whole(path):
            unfinished = path.with_name("unfinished")
            unfinished.write_bytes(content + hashlib.sha256(content).digest())
            unfinished.replace(path)  # other processes see all of it or nothing


def _run_compiler(arguments: list[str], code: str) -> None:
    compiler = os.environ.get("CXX") or "g++"  # as in Inductor
    try:
        # In a session of its own, a Ctrl-C that is meant for another thread does not reach it.
        run = subprocess.run(
            [compiler, *arguments],
            input=code,
            capture_output=True,
            text=True,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        raise CompileError(
            f"the C++ compiler {compiler!r} cannot be run ({error.strerror}); install one, or name it in CXX"
        ) from error
    if run.returncode:
        lines = run.stderr.splitlines() or [f"exit status {run.returncode}"]
        # The linker names its cause first, and the compiler first names the files that led to it.
        cause = next((line for line in lines if "error" in line and "collect2" not in line), lines[0])
        raise CompileError(f"{compiler} failed: {cause}")
