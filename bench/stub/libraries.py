"""Builds driver.c and runtime.c, and gives the environment variables under which a new process loads them."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from importlib.metadata import files
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

_TRITON_HEADERS = Path(find_spec("triton").origin).parent / "backends/nvidia/include"


def with_driver(folder: Path) -> dict[str, str]:
    """Triton can then load and launch kernels, but torch finds no GPU."""
    _build("driver.c", folder / "libcuda.so.1", f"-I{_TRITON_HEADERS}", "-Wl,-soname,libcuda.so.1")
    ahead_of_a_real_driver = os.pathsep.join([str(folder), *filter(None, [os.getenv("LD_LIBRARY_PATH")])])
    return {
        "TRITON_INTERPRET": "0",
        # No kernel computes anything, so none can be checked or timed.
        "FUSEPASS_SELF_CHECK": "0",
        "FUSEPASS_TIMING": "0",
        "TRITON_LIBCUDA_PATH": str(folder),
        "LD_LIBRARY_PATH": ahead_of_a_real_driver,
    }


def with_gpu(folder: Path) -> dict[str, str]:
    """`torch.cuda` then works too."""
    variables, runtime = with_driver(folder), folder / "libruntime.so"
    # The layout of a GPU's properties differs between CUDA versions, so it must be that of torch's runtime.
    (types,) = (file for file in files("nvidia-cuda-runtime") or () if file.name == "driver_types.h")
    headers = f"-I{Path(types.locate()).parent}", f"-I{_TRITON_HEADERS}"
    _build("runtime.c", runtime, *headers, str(folder / "libcuda.so.1"))
    # With these two, Inductor's C++ wrapper compiles and links.
    shutil.copy(folder / "libcuda.so.1", folder / "libcuda.so")
    paths = {
        "CPATH": os.pathsep.join(each.removeprefix("-I") for each in headers),
        "LIBRARY_PATH": str(folder),
    }
    return variables | paths | {"LD_PRELOAD": str(runtime)}


@contextlib.contextmanager
def for_new_processes() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, with_gpu(Path(folder))):
        yield


def _build(source: str, library: Path, *options: str) -> None:
    compiler = os.environ.get("CC", "cc")
    subprocess.run(
        [compiler, Path(__file__).with_name(source), "-shared", "-fPIC", *options, "-o", library], check=True
    )
