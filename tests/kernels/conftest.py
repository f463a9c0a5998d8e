import multiprocessing
import os
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
import triton

from fusepass.triton_kernels import launch
from tests.kernels import stub_card


@pytest.fixture(autouse=True)
def no_stored_tunings(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEPASS_CACHE_DIR", str(tmp_path / "cache"))
    launch.forget_plans()
    yield
    launch.forget_plans()


@pytest.fixture
def matmul_settings():
    settings = torch.backends.cuda.matmul
    before = settings.fp32_precision
    yield settings
    settings.fp32_precision = before


@pytest.fixture(scope="session")
def offline(tmp_path_factory):
    """`offline(function, *args)` runs in a process where Triton compiles, with stub_cuda.c as driver."""
    folder = tmp_path_factory.mktemp("stub_cuda")
    headers = Path(triton.__file__).parent / "backends/nvidia/include"
    build = ["-shared", "-fPIC", f"-I{headers}", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"]
    subprocess.run([os.environ.get("CC", "cc"), Path(__file__).with_name("stub_cuda.c"), *build], check=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        # The process takes its environment when the first job starts it.
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TRITON_INTERPRET", raising=False)
            patch.setenv("TRITON_LIBCUDA_PATH", str(folder))
            patch.setenv("LD_LIBRARY_PATH", str(folder), prepend=os.pathsep)  # ahead of a real driver
            patch.setenv("FUSEPASS_CACHE_DIR", str(folder))
            pool.submit(stub_card.install).result()
        yield lambda function, *args: pool.submit(function, *args).result()
