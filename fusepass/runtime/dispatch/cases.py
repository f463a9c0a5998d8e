"""Names the products that share a choice.

A name says almost nothing of the epilogue. A checkpoint's recompute may store more than its forward did, or
fuse with the backward's steps, and must still take the same algorithm to give the same bits.
"""

import torch

from fusepass.epilogue.dtypes import dtype_name
from fusepass.epilogue.kinds import GATHER, LEFT, STORE, WEIGHT_SCALE
from fusepass.epilogue.primitives import CASTS
from fusepass.epilogue.program import Epilogue
from fusepass.runtime import settings
from fusepass.runtime.problem import Matrix, Problem
from fusepass.runtime.target import target_of


def case_of(problem: Problem) -> str:
    """Sizes are rounded up, so that dynamic ones make few cases."""
    dtype, epilogue = problem.bound.dtype, problem.bound.epilogue
    a, b = problem.operands[:2]
    words = ["tf32" if problem.tf32 else dtype_name(dtype)]
    words += [
        f"M<={_power_of_two(problem.m)}",
        f"N<={_near(problem.n)}",
        f"K<={_near(problem.k)}",
    ]
    side_gemm = sum(problem.sides[at].columns for at in epilogue.sides_of(LEFT))
    flags = {
        f"batch<={_power_of_two(problem.batch)}": problem.batch > 1,
        "a.T": a.column_stride > 1,
        "b.T": b.column_stride > 1,
        "unaligned": not all(map(_is_aligned, problem.operands)),
        "as bf16": dtype == torch.float32 and problem.device.type == "cpu" and settings.allows_bf16(),
        f"groups<={_power_of_two(problem.groups)}": epilogue.has_ends,
        "gathered": GATHER in epilogue.sides,
        f"further K<={_near(side_gemm)}": side_gemm > 0,
        "packaged": problem.is_packaged and problem.device.type != "cpu",
        "int8" if epilogue.is_integer else "int8 weights": bool(epilogue.int8),
        f"scaled by {epilogue.int8 and epilogue.int8.block}": WEIGHT_SCALE in epilogue.sides,
        "gated": epilogue.is_gated,
        "bare": is_bare(epilogue),
        "softmax": epilogue.has_softmax,
        "held loss" if problem.holds_logits else "loss": epilogue.reduces_rows,
    }
    return " ".join(words + [word for word, holds in flags.items() if holds])


def key_of(problem: Problem) -> str:
    """The case on its device, under which the choice is stored."""
    without = "".join(f" without {name}" for name in settings.disabled())
    return f"{case_of(problem)} on {target_of(problem).fingerprint()}{without}"


def is_bare(epilogue: Epilogue) -> bool:
    """Whether PyTorch's product alone does as much."""
    is_plain = all(step.op == "bias" or step.op in CASTS for step in epilogue.steps)
    return is_plain and not epilogue.int8 and [output.kind for output in epilogue.outputs] == [STORE]


def _is_aligned(matrix: Matrix) -> bool:
    strides = matrix.batch_stride, matrix.row_stride, matrix.column_stride
    return matrix.aligned and all(stride == 1 or stride % 16 == 0 for stride in strides)


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _near(count: int) -> int:
    """The next of 64, 96, 128, 192, 256 and so on."""
    power = _power_of_two(max(count, 64))
    return power * 3 // 4 if 64 < count <= power * 3 // 4 else power
