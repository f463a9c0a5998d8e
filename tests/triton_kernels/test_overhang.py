"""A chunk of the classes ends inside a tile, and labels of the next chunk lie in the tile's overhang."""

import pytest
import torch

from fusepass.epilogue.evaluate import evaluate_product
from fusepass.ops.loss.forward_gradients import WITH_GRADS
from fusepass.ops.loss.repeated_product import BACKWARD
from fusepass.runtime.dispatch import decisions
from fusepass.runtime.dispatch.decisions import Decision
from fusepass.runtime.plans import plan_for
from fusepass.triton_kernels.common import gpus
from fusepass.triton_kernels.common.results import results_of
from tests.triton_kernels import algos
from tests.triton_kernels.cases import F16, F32, H100, problem_of
from tests.triton_kernels.simulator import simulate
from tests.triton_kernels.test_heads import TEXTS, small_chunks

# All logits are negative and all shares count, so one column of the overhang would change a result.
TEXT = (
    "v2; s0: row; s1: labels; t0 = add(acc, 0.5); t1 = where(s1, t0, 0); "
    "rowmax t0; rowsumexp t0; rowsum s0; rowsum t1; store t1"
)
TILES = {algos.LIBRARY: 128, algos.DECODE: 32, algos.LARGE: 128, algos.TURNS: 128}


def chunk(columns, labels, dtype=F16, device="cpu"):
    a, weight = torch.ones(len(labels), 16), -torch.randint(1, 4, (columns, 16)) / 8
    a, weight, row = (x.to(device, dtype) for x in (a, weight, torch.ones(columns)))
    return a, weight.T, [row, torch.tensor(labels, device=device)[:, None]]


def check_chunk(algo, columns, device):
    labels = [-1, 0, columns - 1, columns, columns + 1, *(columns | tile - 1 for tile in (32, 64, 128, 256))]
    simulated = algo == algos.TURNS
    a, b, sides = chunk(columns, labels, device="cpu" if simulated else device)
    problem, gpu = problem_of(a, b, sides, TEXT), gpus.gpu_of(a.device)
    if simulated:
        found = in_the_simulator(problem, a, b, *sides)
    elif device == "cpu" or algo in algos.candidates(problem, gpu):
        found = plan_for(problem, algo)(a, b, *sides)
    else:
        pytest.skip(f"{gpu.name} does not run {algo}")
    wanted = evaluate_product(problem.bound, a, b, sides)
    torch.testing.assert_close(found, wanted, msg=lambda text: f"{columns} columns: {text}")


def in_the_simulator(problem, *inputs):
    results = results_of(problem, algos.TURNS.subtile)[0]
    tensors = [*inputs, *(torch.full(shape, torch.nan, dtype=dtype) for shape, dtype in results.fresh)]
    for index in results.zeroed:
        tensors[index].zero_()
    simulate(algos.TURNS.launch(problem, H100._replace(processors=1)), tensors)
    maxima, sums, shares, picked, stored = tensors[len(inputs) :][:5]
    gap = maxima - maxima.amax(0)
    joined = maxima.amax(0), (sums * gap.exp()).sum(0), shares.sum(0)
    return *(x[:, None] for x in joined), picked, stored


@pytest.mark.parametrize("algo", TILES, ids=str)
def test_chunks_that_end_beside_each_edge(algo, device):
    tile = TILES[algo]
    for columns in (1, tile // 2, tile - 1, tile, tile + 1, tile * 3 // 2, 2 * tile + 1):
        check_chunk(algo, columns, device)


@pytest.mark.slow
@pytest.mark.parametrize("algo", TILES, ids=str)
def test_chunks_of_every_size(algo, device):
    for columns in range(1, 2 * TILES[algo] + 2):
        check_chunk(algo, columns, device)


def check_step(algo, classes, ahead, device, monkeypatch):
    small_chunks(monkeypatch)
    monkeypatch.setattr(decisions, "decide", lambda problem: Decision(algo=algo))
    labels = sorted({0, classes - 1, *(at for at in range(64, classes, 64))})
    a, b, sides = chunk(classes, labels, F32, device)
    wanted, ones = [True, True, True, False], torch.ones(len(labels), 1, device=device)
    if ahead:
        maximum, total, picked, *grads = WITH_GRADS(a, b, sides, [None, ones, -ones], wanted, TEXTS["loss"])
    else:
        maximum, total, picked = torch.ops.fusepass.gemm_epilogue.three(a, b, sides, TEXTS["loss"])
        grads = BACKWARD(a, b, sides, [maximum], [None, 1 / total, -ones], wanted, TEXTS["loss"])
    floats = [x.requires_grad_() for x in (a, b, sides[0])]
    losses = torch.nn.functional.cross_entropy(a @ b + sides[0], sides[1][:, 0], reduction="none")
    torch.testing.assert_close((maximum + total.log() - picked)[:, 0], losses)
    torch.testing.assert_close(grads, list(torch.autograd.grad(losses.sum(), floats)))


each_way = pytest.mark.parametrize("ahead", [False, True], ids=["repeated", "ahead"])
each_algo = pytest.mark.parametrize("algo", [algos.LIBRARY, algos.LARGE_FP32], ids=str)


@each_way
@each_algo
def test_labels_at_the_start_of_each_chunk(algo, ahead, device, monkeypatch):
    for classes in (65, 465):
        check_step(algo, classes, ahead, device, monkeypatch)


@pytest.mark.slow
@each_way
@each_algo
def test_training_steps_on_both_sides_of_each_chunks_edge(algo, ahead, device, monkeypatch):
    for classes in (edge + more for edge in range(64, 513, 64) for more in (-1, 0, 1)):
        check_step(algo, classes, ahead, device, monkeypatch)
