"""Finds the kernels. Each is one module that defines `KERNEL`, in common/ or in its vendor's folder."""

import functools
import importlib
import pkgutil
import warnings

from fusepass import triton_kernels
from fusepass.runtime.problem import Problem
from fusepass.triton_kernels.common.algos import Algo, Kernel
from fusepass.triton_kernels.common.gpus import Gpu, triton_version


def algos(problem: Problem, gpu: Gpu) -> list[Algo]:
    """Every kernel that gives the right result here, with each of its tiles. A vendor's own come first."""
    kernels = [*_kernels_in(gpu.vendor), *_kernels_in("common")]
    able = (kernel for kernel in kernels if kernel.accepts(problem, gpu))
    return [Algo(kernel, tile) for kernel in able for tile in kernel.tiles(problem, gpu)]


def names() -> list[str]:
    """Of the kernels for any GPU."""
    if not triton_version():
        return []
    folders = (found.name for found in pkgutil.iter_modules(triton_kernels.__path__) if found.ispkg)
    return [kernel.name for folder in folders for kernel in _kernels_in(folder)]


@functools.cache
def _kernels_in(folder: str) -> list[Kernel]:
    kernels = []
    for found in pkgutil.iter_modules([f"{path}/{folder}" for path in triton_kernels.__path__]):
        try:
            module = importlib.import_module(f"{__package__}.{folder}.{found.name}")
        except (ImportError, AttributeError) as error:  # Gluon is experimental, and its names change
            warnings.warn(
                f"fusepass's {found.name} kernel does not work with this Triton, and is left out: {error}",
                stacklevel=2,
            )
            continue
        kernels += [module.KERNEL] if hasattr(module, "KERNEL") else []
    return kernels
