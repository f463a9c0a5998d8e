"""Names for the algorithms, as an NVIDIA GPU has them."""

from fusepass.targets.triton import choice
from fusepass.triton_kernels import catalog
from fusepass.triton_kernels.common import portable
from fusepass.triton_kernels.common.algos import LIBRARY, Algo
from fusepass.triton_kernels.nvidia import hopper

LARGEST, LARGE, MEDIUM, DECODE = (Algo(portable.KERNEL, tile) for tile in portable.TILES)
LARGE_FP32, MEDIUM_FP32, DECODE_FP32 = FP32 = [Algo(portable.KERNEL, tile) for tile in portable.FP32_TILES]
PORTABLE = [LARGEST, LARGE, MEDIUM, DECODE, *FP32]

TURNS = Algo(hopper.KERNEL, hopper.TILE)
SHORT_TURNS = Algo(hopper.KERNEL, hopper.TILE._replace(stages=4))
SMALL_TURNS = Algo(hopper.KERNEL, hopper.TILE._replace(m=64, n=16))  # compiles sooner


def chosen(problem, gpu):
    """Where timing is not allowed."""
    plausible, doubt = choice.heuristic(problem, gpu)
    return LIBRARY if doubt else plausible[0]


def candidates(problem, gpu):
    return [LIBRARY, *catalog.algos(problem, gpu)]
