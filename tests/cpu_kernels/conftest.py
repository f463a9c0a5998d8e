import os

import pytest
import torch

from fusepass.cpu_kernels import compiler
from fusepass.cpu_kernels.machine import AVX2, AVX512, NEON, Unit, this_machine

OWN = this_machine().vectors
IS_SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")  # by `make test-sanitized`

if IS_SANITIZED:
    del os.environ["LD_PRELOAD"]  # it would slow the compiler down
    compiler.FLAGS += ["-fsanitize=address,undefined", "-fno-sanitize-recover=undefined", "-g"]


def runnable(vectors):
    """On a CPU without these instructions, the compiler builds the same lanes and tiles from others."""
    return (
        vectors if vectors == OWN or (vectors, OWN) == (AVX2, AVX512) else vectors._replace(flags=OWN.flags)
    )


@pytest.fixture(autouse=True)
def three_threads(in_cpp):
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


@pytest.fixture(
    params=[pytest.param(each, marks=[pytest.mark.slow] * (each != OWN)) for each in (AVX2, AVX512, NEON)],
    ids=lambda vectors: vectors.name,
)
def machine(request, in_cpp, as_machine):
    """With a small L2, so that small products span several blocks."""
    chosen = in_cpp._replace(vectors=runnable(request.param), l2_bytes=2**18, int8_unit=Unit.SHORTS)
    as_machine(chosen)
    return chosen
