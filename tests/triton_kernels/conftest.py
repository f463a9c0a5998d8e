import pytest
import torch

from bench import cuda
from bench.stub import libraries
from fusepass.runtime import launch
from tests.helpers import other_process
from tests.triton_kernels import stub_gpu


@pytest.fixture(autouse=True)
def fresh_plans():
    launch.forget_plans()
    yield
    launch.forget_plans()


@pytest.fixture
def matmul_settings():
    settings = torch.backends.cuda.matmul
    before = settings.fp32_precision
    yield settings
    settings.fp32_precision = before


@pytest.fixture(scope="session")
def offline(tmp_path_factory):
    """`offline(function, *args)` runs in a process where Triton compiles, with the stub as driver."""
    folder = tmp_path_factory.mktemp("stub_cuda")
    variables = libraries.with_driver(folder) | {"FUSEPASS_CACHE_DIR": str(folder)}
    with other_process(variables, stub_gpu.install) as call:
        yield call


@pytest.fixture(scope="session")
def on_stub(tmp_path_factory):
    """As `offline`, in a process where `torch.cuda` works too."""
    folder = tmp_path_factory.mktemp("stub_gpu")
    caches = {name: str(folder / name) for name in ("FUSEPASS_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
    with other_process(libraries.with_gpu(folder) | caches, cuda.leave_default_stream) as call:
        yield call
