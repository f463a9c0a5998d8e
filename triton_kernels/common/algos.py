"""The ways to run a fused product: a kernel with one of its tiles, or the library and a pointwise kernel."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from fusepass.epilogue.kinds import ROW_ENDS
from fusepass.runtime.problem import Problem, parts
from fusepass.triton_kernels.common.gpus import Gpu

if TYPE_CHECKING:  # it imports Triton
    from fusepass.triton_kernels.common.arguments import Launch


class Tile(NamedTuple):
    m: int
    n: int  # of the accumulator: a gated op's two products take half each
    k: int
    warps: int
    stages: int

    def count_in(self, problem: Problem) -> int:
        down, across = parts(problem.m, self.m), parts(problem.products * problem.n, self.n)
        # Each group of rows may end in a short tile.
        short = problem.groups if ROW_ENDS in problem.bound.epilogue.sides else 0
        return (problem.batch * down + short) * across

    def smaller(self) -> "Tile":
        """The same rows and columns in less shared memory. An int8 product needs a depth of 32."""
        if self.stages > 3 or self.k <= 32:
            return self._replace(stages=self.stages - 1)
        return self._replace(k=self.k // 2)


class Kernel(NamedTuple):
    """All that the rest of fusepass knows of a kernel. See `catalog` for how one is found."""

    name: str
    accepts: Callable[[Problem, Gpu], bool]  # whether it gives the right result, however slowly
    tiles: Callable[[Problem, Gpu], Sequence[Tile]]  # from the largest to the smallest
    launch: Callable[[Problem, Tile, Gpu], "Launch"]
    multiple: int  # it is fast where sizes and strides are multiples of this
    deepest: int  # up to this depth its prototype beat cuBLAS and a pointwise kernel, on an H100
    subtiles: int = 1  # its epilogue finishes a tile's columns in this many parts


class Algo(NamedTuple):
    kernel: Kernel
    tile: Tile

    def __repr__(self) -> str:
        tile = self.tile
        return f"{self.name} {tile.m}x{tile.n}x{tile.k}, {tile.stages} stages"

    @property
    def is_library(self) -> bool:
        return False

    @property
    def parts(self) -> tuple["Algo"]:
        return (self,)

    @property
    def name(self) -> str:
        return self.kernel.name

    @property
    def subtile(self) -> tuple[int, int]:
        """The rows and columns of one product that the epilogue finishes at a time."""
        return self.tile.m, self.tile.n // self.kernel.subtiles

    def launch(self, problem: Problem, gpu: Gpu) -> "Launch":
        return self.kernel.launch(problem, self.tile, gpu)


class Library(NamedTuple):
    """PyTorch's own product, which is cuBLAS or hipBLAS, and then the pointwise kernel."""

    name: str = "library"
    is_library: bool = True
    parts: tuple[()] = ()

    def __repr__(self) -> str:
        return "library + pointwise"


LIBRARY = Library()
