"""Names for the routes, as an NVIDIA card has them."""

from fusepass.targets.triton import choice
from fusepass.triton_kernels import catalog
from fusepass.triton_kernels.common import portable
from fusepass.triton_kernels.common.routes import LIBRARY, Route
from fusepass.triton_kernels.nvidia import hopper

LARGEST, LARGE, MEDIUM, DECODE = (Route(portable.KERNEL, tile) for tile in portable.TILES)
LARGE_FP32, MEDIUM_FP32, DECODE_FP32 = FP32 = [Route(portable.KERNEL, tile) for tile in portable.FP32_TILES]
PORTABLE = [LARGEST, LARGE, MEDIUM, DECODE, *FP32]

TURNS = Route(hopper.KERNEL, hopper.TILE)
SHORT_TURNS = Route(hopper.KERNEL, hopper.TILE._replace(stages=4))
SMALL_TURNS = Route(hopper.KERNEL, hopper.TILE._replace(rows=64, columns=16))  # compiles sooner


def chosen(problem, card):
    """Where timing is not allowed."""
    plausible, doubt = choice.prior(problem, card)
    return LIBRARY if doubt else plausible[0]


def candidates(problem, card):
    return [LIBRARY, *catalog.routes(problem, card)]
