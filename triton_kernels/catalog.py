"""Finds the kernels. Each is one module that defines `KERNEL`, in common/ or in its vendor's folder."""

import functools
import importlib
import pkgutil
import warnings

from fusepass import triton_kernels
from fusepass.runtime.problem import Problem
from fusepass.triton_kernels.common.cards import Card, triton_version
from fusepass.triton_kernels.common.routes import Kernel, Route


def routes(problem: Problem, card: Card) -> list[Route]:
    """Every kernel that gives the right result here, with each of its tiles. A vendor's own come first."""
    kernels = [*_kernels_in(card.vendor), *_kernels_in("common")]
    able = (kernel for kernel in kernels if kernel.accepts(problem, card))
    return [Route(kernel, tile) for kernel in able for tile in kernel.tiles(problem, card)]


def names() -> list[str]:
    """Of the kernels for any card."""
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
