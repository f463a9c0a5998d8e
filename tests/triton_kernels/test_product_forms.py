"""Side products, groups, gathered rows and interleaved results, in the portable kernel."""

import dataclasses

import pytest
import torch

from fusepass.triton_kernels import catalog
from tests import product_forms as forms
from tests.product_forms import assert_exact, endings
from tests.triton_kernels import algos
from tests.triton_kernels.cases import A100, BF16, F16, F32, GPUS, H100, problem_of, slow_but
from tests.triton_kernels.test_gpus import assert_uses_matrix_cores

each_algo = pytest.mark.parametrize("algo", [algos.DECODE, algos.LIBRARY], ids=str)


@each_algo
@pytest.mark.parametrize("factors", [F16, F32], ids=str)
@pytest.mark.parametrize("rank", [1, 16, 17, 150])
def test_adapters(rank, factors, algo, device):
    assert_exact(algo, *forms.adapted(F16, 19, 70, 9, rank, factors, rank % 2, device))
    assert_exact(algo, *forms.adapted_gate(F16, 17, 21, 9, rank, factors, device))


@each_algo
@pytest.mark.parametrize("name", slow_but(["empty groups", "out of order and range"], endings(1)))
def test_groups(name, algo, device):
    ends = endings(37)[name]
    assert_exact(algo, *forms.grouped(F16, 37, 70, 9, ends, device=device))
    assert_exact(algo, *forms.gathered_gate(BF16, 37, 21, 9, ends, False, device))
    assert_exact(algo, *forms.by_depth(F16, 9, 21, 37, ends, device))


@each_algo
def test_interleaved_results(algo, device):
    assert_exact(algo, *forms.interleaved(F16, 19, 70, 9, device))


SIZE, ENDS = (2048, 512, 512), list(range(0, 2048, 64))
FORMS = {
    "adapter": lambda: forms.adapted(BF16, *SIZE, 16),
    "fp32 adapters on a gate": lambda: forms.adapted_gate(BF16, *SIZE, 16, F32),
    "deep side product": lambda: forms.adapted(BF16, *SIZE, 512),
    "groups": lambda: forms.grouped(BF16, *SIZE, ENDS),
    "gathered gate": lambda: forms.gathered_gate(BF16, *SIZE, ENDS),
    "groups along the depth": lambda: forms.by_depth(BF16, 256, 256, 2048, ENDS),
    "interleaved": lambda: forms.interleaved(BF16, *SIZE),
}


def described(name):
    return dataclasses.replace(problem_of(*FORMS[name]()[0]), device=torch.device("cpu"))


@pytest.mark.parametrize(
    ("name", "gpu"),
    slow_but(
        [("fp32 adapters on a gate", A100), ("gathered gate", A100)],
        [(name, gpu) for name in FORMS for gpu in GPUS],
    ),
    ids=lambda each: getattr(each, "arch", each),
)
def test_each_form_compiles_for_each_gpu(name, gpu, offline):
    problem = described(name)
    algo = next(each for each in catalog.algos(problem, gpu) if each.kernel is algos.DECODE.kernel)
    assert_uses_matrix_cores(gpu, algo, problem, offline)


@pytest.mark.parametrize("name", FORMS)
def test_the_hopper_kernel_takes_none(name):
    assert algos.TURNS not in catalog.algos(described(name), H100)
