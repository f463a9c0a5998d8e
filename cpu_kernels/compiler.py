"""Compiles C++ on first use, in the background, and keeps the libraries on disk."""

import ctypes
import functools
import hashlib
import os
import platform
import subprocess
import tempfile
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from fusepass.cpu_kernels import blocks
from fusepass.cpu_kernels.machine import Vectors
from fusepass.runtime import settings

SOURCE = Path(__file__).parent / "source"
FLAGS = ["-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-math-errno"]
FLAGS += ["-ffp-contract=off", "-Wno-psabi"]


class CompileError(RuntimeError):
    """Its message is one line."""


@functools.cache
def compile_later(code: str, vectors: Vectors) -> Future[ctypes.CDLL]:
    return _threads().submit(_library, code, (*FLAGS, *flags_for(vectors)))


def flags_for(vectors: Vectors) -> list[str]:
    constants = {
        "LANES": vectors.lanes,
        "TILE_ROWS": vectors.tile_rows,
        "TILE_VECTORS": vectors.tile_vectors,
        "DEEPEST_BLOCK": blocks.DEEPEST_BLOCK,
        "SUMMED_ROWS": blocks.SUMMED_ROWS,
        "WIDEST_REDUCED": blocks.WIDEST_REDUCED,
    }
    return [*vectors.flags, *(f"-D{name}={value}" for name, value in constants.items())]


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "fusepass compiler")


# A forked process has none of the threads that its parent was waiting for.
os.register_at_fork(after_in_child=_threads.cache_clear)
os.register_at_fork(after_in_child=compile_later.cache_clear)


def _library(code: str, flags: tuple[str, ...]) -> ctypes.CDLL:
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
    unfinished = path.with_suffix(f".{uuid.uuid4().hex}")
    unfinished.write_bytes(content + hashlib.sha256(content).digest())
    unfinished.replace(path)  # other processes see all of it or nothing


def _run_compiler(arguments: list[str], code: str) -> None:
    compiler = os.environ.get("CXX") or "g++"  # as in Inductor
    try:
        run = subprocess.run(
            [compiler, *arguments], input=code, capture_output=True, text=True, errors="replace"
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
