"""The Hopper kernel's source in the simulator: its numbers, its use of buffers, and that it ends."""

import pytest
import torch

from fusepass.epilogue.kinds import STORE
from fusepass.runtime.problem import Problem
from fusepass.triton_kernels.nvidia.staging import staging_for
from tests.triton_kernels import algos
from tests.triton_kernels.cases import (
    BF16,
    CASES,
    F16,
    H100,
    arguments,
    assert_right,
    inputs_of,
    problem_of,
    sketch,
)
from tests.triton_kernels.simulator import Hazard, Program, junk, simulate


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """Each simulated warp group would start a pool of its own, for tiles too small to gain from one."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def run(call, algo=algos.TURNS, processors=2, **options):
    problem = problem_of(*call)
    assert algo.kernel.accepts(problem, H100)
    epilogue, types = problem.bound.epilogue, problem.bound.result_types(problem.shape)
    stored = [epilogue.outputs[parts[0]].kind is STORE for parts in epilogue.results]
    results = [
        torch.full(shape, junk(dtype), dtype=dtype)
        if store
        else torch.full((-(-problem.rows // algo.tile.m), *shape), torch.nan)
        for store, (shape, dtype) in zip(stored, types, strict=True)
    ]
    launch = algo.launch(problem, H100._replace(processors=processors))
    inputs = inputs_of(*call)
    simulate(launch, [*inputs, *results], **options)
    return [
        x if store else x.sum(0).to(dtype)
        for store, (_, dtype), x in zip(stored, types, results, strict=True)
    ]


@pytest.mark.parametrize(
    ("dtype", "size"), [(F16, (384, 384, 128)), (BF16, (300, 400, 136))], ids=["whole", "ragged"]
)
@pytest.mark.parametrize("name", CASES)
def test_epilogue(name, dtype, size):
    call = arguments(name, dtype, *size)
    assert_right(run(call, seed=name), *call)


@pytest.mark.parametrize("algo", [algos.TURNS, algos.SHORT_TURNS], ids=str)
@pytest.mark.parametrize(
    ("size", "processors"),
    [
        pytest.param((2, 8, 8), 132, id="the second worker has no tile"),
        pytest.param((129, 136, 64), 132, id="the second half is past the edge"),
        pytest.param((128 * 9 + 1, 136, 8), 3, id="one step for each tile, and a short band"),
        pytest.param((640, 64, 64 * 5), 1, id="a tile takes the whole ring"),
        pytest.param((384, 72, 64 * 11), 1, id="a tile goes round the ring"),
    ],
)
@pytest.mark.parametrize("name", ["gelu+slope", "masked"])
def test_schedule(name, size, processors, algo):
    call = arguments(name, F16, *size)
    assert_right(run(call, algo, processors, seed=size), *call)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "name", ["gelu", "relu+mask", "residual+slope", "dropout", "sum only", "gated", "gated backward"]
)
def test_any_order_of_events(name, seed):
    call = arguments(name, F16, 640, 128, 128)
    assert_right(run(call, processors=1, seed=seed), *call)


@pytest.mark.parametrize("offset", [8, 1], ids=["by TMA", "by pointer"])
def test_inputs_inside_larger_tensors(offset):
    def inside(x, offset):
        room = torch.full((x.shape[0] + 1, x.shape[1] + 16), torch.nan, dtype=x.dtype)
        return room[:-1, offset : offset + x.shape[1]].copy_(x)

    a, b, (slope,), text = arguments("times slope", F16, 200, 136, 72)
    call = inside(a, 8), inside(b, 8), [inside(slope, offset)], text
    assert staging_for(problem_of(*call)).loads == ((0,) if offset == 8 else ())
    assert_right(run(call), *call)


@pytest.mark.parametrize("name", ["gated", "gated+slopes", "groups", "gated backward"])
@pytest.mark.parametrize("shared", [None, 0, 1], ids=["stacked", "one a", "one b"])
def test_batch(name, shared):
    call = list(arguments(name, F16, 256, 72, 72 if CASES[name].k_major else 128, batch=(3,)))
    if shared is not None:
        call[shared] = call[shared][:1].expand_as(call[shared])
    assert_right(run(call, seed=name), *call)


@pytest.mark.parametrize("size", [(200, 64, 64), (128, 64, 72)], ids=["in M", "in K"])
def test_batch_whose_tiles_would_reach_into_the_next_matrix_is_not_served(size):
    assert algos.TURNS not in algos.candidates(sketch("groups", F16, *size, (3,)), H100)


def test_weights_with_different_strides():
    a, b, sides, text, c = arguments("gated+slopes", F16, 130, 72, 72)
    call = a, b, sides, text, torch.cat([c, c]).T.contiguous().T[:72]
    assert_right(run(call), *call)
    assert algos.TURNS not in algos.candidates(problem_of(a, b, sides, text, c.contiguous()), H100)


def test_halves_of_one_tensor_come_back_as_sides():
    a, b, sides, text = arguments("gated backward", F16, 200, 136, 72)
    call = a, b, torch.cat(sides, 1).chunk(2, 1), text
    assert staging_for(problem_of(*call)).loads == (0, 1)
    assert_right(run(call), *call)


def test_right_half_that_is_not_aligned_goes_by_pointer():
    call = arguments("gated dropout", F16, 130, 68, 72)
    assert staging_for(problem_of(*call)).stores == ()
    assert_right(run(call), *call)


def test_64_bit_offsets(monkeypatch):
    monkeypatch.setattr(Problem, "overflows_int32", True)
    call = arguments("everything", F16, 200, 136, 72)
    assert_right(run(call), *call)


@pytest.mark.parametrize(
    ("name", "loads", "stores", "in_place", "stages"),
    [
        ("gelu", (), (0,), 0, 5),
        ("gelu+slope", (), (1, 0), 0, 5),
        ("relu+mask", (), (1, 0), 0, 5),
        ("times slope", (0,), (0,), 1, 5),
        ("masked", (0,), (0,), 0, 5),
        ("two tiles", (0,), (0,), 1, 5),
        ("residual+slope", (1,), (0, 1), 1, 4),
        ("dropout", (1, 0), (0,), 1, 4),
        ("fp32 residual", (), (), 0, 5),
        ("gated+slopes", (), (2, 1, 0), 0, 5),
        ("gated backward", (0, 1), (0, 1), 2, 5),
    ],
)
def test_what_moves_by_tma(name, loads, stores, in_place, stages):
    launch = algos.TURNS.launch(sketch(name, F16, 8192, 3072, 768), H100)
    staging = launch.arguments["STAGING"]
    assert (staging.loads, staging.stores, staging.in_place) == (loads, stores, in_place)
    assert launch.arguments["STAGES"] == stages


class LateStoreWait(Program):
    def store_wait(self, pending):
        super().store_wait(pending + 1)


class LateMultiplyWait(Program):
    def warpgroup_mma_wait(self, pending, deps):
        return super().warpgroup_mma_wait(pending + 1, deps)


class NoFence(Program):
    def fence_async_shared(self):
        pass


class WrongByteCount(Program):
    def expect(self, barrier, nbytes):
        super().expect(barrier, nbytes + 16)


@pytest.mark.parametrize("name", ["gelu", "times slope"])
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (LateStoreWait, "in use|in flight"),
        (LateMultiplyWait, "in use"),
        (NoFence, "no fence"),
        (WrongByteCount, "deadlock"),
    ],
)
def test_simulator_notices_a_mistake(mistake, message, name):
    call = arguments(name, F16, 640, 128, 192)
    with pytest.raises(Hazard, match=message):
        for seed in range(8):
            run(call, processors=1, seed=seed, program_type=mistake)
