import os
from pathlib import Path

import pytest
import torch

torch.set_num_threads(1)  # the tensors are tiny, and the tests run side by side

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Set before any kernel is defined, so that CPU tensors run Triton's kernels. With 0 they run C++.
    os.environ.setdefault("TRITON_INTERPRET", "1")
    # In the interpreter a self-check takes as long as a test's own call. `as_machine` turns it on for C++.
    os.environ.setdefault("FUSEPASS_SELF_CHECK", "0")
os.environ["FUSEPASS_STRICT"] = "1"  # a kernel that fails must fail its test
os.environ.setdefault("FUSEPASS_TIMING", "0")  # what a test finds must not depend on the machine's load
os.environ.setdefault("FUSEPASS_CACHE_DIR", str(Path(__file__).parent.parent / ".pytest_cache" / "fusepass"))

import torch._dynamo  # noqa: E402 (it imports Triton, which reads the variable above)

from fusepass.cpu_kernels.machine import Unit  # noqa: E402
from fusepass.patterns.user.names import DEFINED  # noqa: E402
from fusepass.runtime import launch, plans  # noqa: E402
from fusepass.targets import cpu  # noqa: E402


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")


@pytest.fixture
def device():
    """Where the Triton kernels run on this machine."""
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture
def as_machine(monkeypatch):
    """`as_machine(machine)` runs CPU tensors as that CPU would, and `as_machine(None)` runs them in ATen."""

    def switch(machine):
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        monkeypatch.setenv("FUSEPASS_SELF_CHECK", "1")
        monkeypatch.setattr(cpu, "this_machine", lambda: machine)
        launch.forget_plans()

    yield switch
    launch.forget_plans()


@pytest.fixture
def in_aten(as_machine):
    as_machine(None)


@pytest.fixture
def in_cpp(as_machine):
    """What this CPU would leave to PyTorch's product runs in the kernels too, so all CPUs test alike."""
    alike = {"native_dtypes": (), "bf16_unit": Unit.VECTOR, "library_lacks_vectors": False}
    machine = cpu.this_machine()._replace(has_slow_library=True, **alike)
    as_machine(machine)
    return machine


@pytest.fixture(params=["in_aten", "in_cpp", "in_triton"])
def each_target(request):
    """The device for each way to run fused nodes in turn."""
    if request.param == "in_triton":
        return "cuda" if HAS_GPU else "cpu"
    request.getfixturevalue(request.param)
    return "cpu"


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch._dynamo.utils.counters.clear()
    yield
    torch.compiler.reset()
    plans.forget()  # the next test may run on another target
    DEFINED.clear()
    torch.cuda.empty_cache()  # workers share the GPU, and a full-size test takes 10 GiB
