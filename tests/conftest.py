import os

import pytest
import torch

torch.set_num_threads(1)  # the tensors are tiny, and the tests run side by side

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Set before any kernel is defined, so that CPU tensors run the real kernels.
    os.environ["TRITON_INTERPRET"] = "1"

import torch._dynamo  # noqa: E402 (it imports Triton, which reads the variable above)

from fusepass.patterns.defined import DEFINED  # noqa: E402


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA card")


@pytest.fixture
def device():
    """Where the Triton kernels run on this machine."""
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch._dynamo.utils.counters.clear()
    yield
    torch.compiler.reset()
    DEFINED.clear()
    torch.cuda.empty_cache()  # workers share the card, and a full-size test takes 10 GiB
