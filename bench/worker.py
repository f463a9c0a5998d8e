"""Measures in a child process, so that a hung kernel or a broken CUDA context costs only its own case."""

import faulthandler
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch

from bench import cuda

T = TypeVar("T")


class Worker:
    """One process. Unless given a folder for them, it starts with empty caches and no stored tuning."""

    def __init__(self, device: str, timeout: float, caches: Path | None = None) -> None:
        self._timeout = timeout
        self._caches = tempfile.TemporaryDirectory(prefix="fusepass-bench-", ignore_cleanup_errors=True)
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, context, _start, (device, str(caches or self._caches.name)))

    def run(self, function: Callable[..., T], *args: Any) -> T:
        return self._pool.submit(_watched, self._timeout, function, *args).result()

    def close(self) -> None:
        self._pool.shutdown()
        self._caches.cleanup()


def _start(device: str, caches: str) -> None:
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FUSEPASS_CACHE_DIR"):
        os.environ[variable] = os.path.join(caches, variable.lower())
    if device == "stub":  # it has no cuDNN
        torch.backends.cudnn.enabled = False
        torch.backends.cuda.enable_cudnn_sdp(False)
    if device != "cpu":
        cuda.leave_default_stream()


def start_compiler(device: str) -> None:
    """Otherwise whichever contender compiles first is charged for what a process does only once."""
    torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))


def _watched(timeout: float, function: Callable[..., T], *args: Any) -> T:
    faulthandler.dump_traceback_later(timeout, exit=True)  # works even while a CUDA call holds the thread
    try:
        return function(*args)
    finally:
        faulthandler.cancel_dump_traceback_later()
