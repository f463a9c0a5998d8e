"""The Hopper kernel: one warp loads by TMA, and two workers take turns on the tensor cores.

Each program stays on its processor and walks the tiles, which its workers take alternately. A worker runs
its epilogue during the other's turn, so the tensor cores never wait for it.

A gated op's two weights share each stage, half the columns each. The workers multiply as they do for one
weight, and find the two products side by side in one accumulator.

Barriers flip phase each time they complete, and `wait(barrier, p)` returns once phase p is over. A fresh
barrier counts phase 1 as over, which lets the loader and the first worker start.
"""

from typing import Any, NamedTuple

from fusepass._compat._gluon import (
    gl,
    gluon,
    hopper,
    mbarrier,
    reinterpret,
    store_wait,
    tma,
    tma_load,
    tma_store,
)
from fusepass.epilogue.kinds import SEED
from fusepass.runtime.problem import Problem
from fusepass.triton_kernels.codegen import steps
from fusepass.triton_kernels.common import tiles
from fusepass.triton_kernels.common.algos import Kernel, Tile
from fusepass.triton_kernels.common.arguments import Launch, TensorMap, epilogue_arguments, places
from fusepass.triton_kernels.common.gpus import HOPPER, Gpu
from fusepass.triton_kernels.nvidia.staging import LOAD_SLOTS, STORE_SLOTS, Staging, staging_for, tma_stores

TILE = Tile(128, 128, 64, 4, 5)

# Three warp groups start with 168 of a processor's 65,536 registers for each thread. The loader's group
# then hands most of its share to the workers.
REGISTERS = 168
WORKER_REGISTERS, LOADER_REGISTERS = gl.constexpr(232), gl.constexpr(40)


class Ring(NamedTuple):
    """The operands' way through shared memory. The barriers say when a stage has been filled or used."""

    a: Any
    b: Any
    full: Any
    empty: Any
    turn: Any  # for each worker, when it may start to multiply


class Staged(NamedTuple):
    """One worker's tensor maps for the epilogue, each with its buffers of half a tile."""

    loads: Any
    load_buffers: Any
    loaded: Any  # the barrier that the loads signal, if there are any
    stores: Any
    store_buffers: Any


@gluon.jit(do_not_specialize=["M"])
def fusepass_hopper(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    c: tma.tensor_descriptor,
    load0: tma.tensor_descriptor,
    load1: tma.tensor_descriptor,
    store0: tma.tensor_descriptor,
    store1: tma.tensor_descriptor,
    store2: tma.tensor_descriptor,
    batch: gl.tuple,
    sides: gl.tuple,
    outputs: gl.tuple,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    EPILOGUE: gl.constexpr,
    WIRING: gl.constexpr,
    STAGING: gl.constexpr,
    K_MAJOR: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """`c` is None unless the op is gated. `batch` is empty unless there is one: see `_corners`."""
    a_ring, b_ring = _buffers(a, STAGES), _weight_buffers(b, STAGES, WIRING.products, K_MAJOR)
    loads, stores = (load0, load1), (store0, store1, store2)
    ping, pong = _staged(loads, stores, STAGING), _staged(loads, stores, STAGING)
    ring = Ring(a_ring, b_ring, _barriers(STAGES), _barriers(STAGES), _barriers(2))
    weights = (b, c) if WIRING.products == 2 else (b,)
    FIRST: gl.constexpr = 0
    SECOND: gl.constexpr = 1
    gl.warp_specialize(
        [
            (_worker, (ring, ping, sides, outputs, M, N, K, FIRST, EPILOGUE, WIRING, STAGING, K_MAJOR)),
            (_worker, (ring, pong, sides, outputs, M, N, K, SECOND, EPILOGUE, WIRING, STAGING, K_MAJOR)),
            (_loader, (a, weights, batch, ring, M, N, K, K_MAJOR)),
        ],
        [4, 1],
        [WORKER_REGISTERS, LOADER_REGISTERS],
    )


@gluon.jit
def _buffers(source: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = [COUNT, source.block_type.shape[0], source.block_type.shape[1]]
    return gl.allocate_shared_memory(source.dtype, shape, source.layout)


@gluon.jit
def _weight_buffers(
    b: tma.tensor_descriptor, COUNT: gl.constexpr, WEIGHTS: gl.constexpr, K_MAJOR: gl.constexpr
) -> gl.shared_memory_descriptor:
    ROWS: gl.constexpr = b.block_type.shape[0] * (WEIGHTS if K_MAJOR else 1)
    COLUMNS: gl.constexpr = b.block_type.shape[1] * (1 if K_MAJOR else WEIGHTS)
    return gl.allocate_shared_memory(b.dtype, [COUNT, ROWS, COLUMNS], b.layout)


@gluon.jit
def _barriers(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=1)
    return barriers


@gluon.jit
def _staged(load_slots: gl.tuple, store_slots: gl.tuple, STAGING: gl.constexpr) -> Staged:
    loads: gl.tuple = ()
    load_buffers: gl.tuple = ()
    for slot in gl.static_range(len(STAGING.loads)):
        loads += (load_slots[slot],)
        load_buffers += (_buffers(load_slots[slot], STAGING.ahead),)
    stores: gl.tuple = ()
    store_buffers: gl.tuple = ()
    for slot in gl.static_range(len(STAGING.stores)):
        stores += (store_slots[slot],)
        if slot < STAGING.in_place:
            store_buffers += (load_buffers[slot],)
        else:
            store_buffers += (_buffers(store_slots[slot], STAGING.buffers),)
    # Triton would give the bytes of a barrier that nothing waits on to a buffer, which PTX leaves undefined.
    loaded = _barriers(1) if len(STAGING.loads) > 0 else ()
    return Staged(loads, load_buffers, loaded, stores, store_buffers)


@gluon.jit
def _loader(
    a: tma.tensor_descriptor,
    weights: gl.tuple,
    batch: gl.tuple,
    ring: Ring,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    K_MAJOR: gl.constexpr,
) -> None:
    STAGES: gl.constexpr = ring.a.shape[0]
    BLOCK_M: gl.constexpr = ring.a.shape[1]
    BLOCK_K: gl.constexpr = ring.a.shape[2]
    BLOCK_N: gl.constexpr = ring.b.shape[1 if K_MAJOR else 2] // len(weights)
    step = 0
    for tile in range(gl.program_id(0), gl.cdiv(M, BLOCK_M) * gl.cdiv(N, BLOCK_N), gl.num_programs(0)):
        i, j = tiles.position(tile, M, N, BLOCK_M, BLOCK_N)
        row, firsts = _corners(i * BLOCK_M, batch, len(weights))
        for k in range(0, K, BLOCK_K):
            stage = step % STAGES
            full = ring.full.index(stage)
            mbarrier.wait(ring.empty.index(stage), (step // STAGES & 1) ^ 1)
            # TMA fills what lies past an edge with zeros, and counts those bytes too.
            mbarrier.expect(full, a.block_type.nbytes + len(weights) * weights[0].block_type.nbytes)
            tma_load(a, [row, k], full, ring.a.index(stage))
            for w in gl.static_range(len(weights)):
                corner = [firsts[w] + j * BLOCK_N, k] if K_MAJOR else [firsts[w] + k, j * BLOCK_N]
                tma_load(weights[w], corner, full, _share(ring.b, stage, weights, w))
            step += 1


@gluon.jit
def _corners(top: gl.tensor, batch: gl.tuple, WEIGHTS: gl.constexpr) -> gl.tuple:
    """The row of `a` for the tile that starts at row `top`, and the row where each weight's matrix begins.

    To TMA a batch is one tall matrix. `batch` holds the rows from one matrix to the next: in the result,
    in `a`, and in each weight.
    """
    firsts: gl.tuple = ()
    for w in gl.static_range(WEIGHTS):
        firsts += (top // batch[0] * batch[2 + w] if len(batch) > 0 else top * 0,)
    return top // batch[0] * batch[1] + top % batch[0] if len(batch) > 0 else top, firsts


@gluon.jit
def _share(
    buffers: gl.shared_memory_descriptor, stage: gl.tensor, weights: gl.tuple, W: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Weight W's part of a stage.

    A block's rows are as long as the swizzle, 128 bytes. So whether the stage is twice as tall as a block
    or twice as wide, in memory it is one whole block and then the other.
    """
    if len(weights) == 1:
        share = buffers.index(stage)
    else:
        b = weights[W]
        gl.static_assert(b.block_type.nbytes == b.block_type.shape[0] * b.layout.swizzle_byte_width)
        shape: gl.constexpr = [2 * buffers.shape[0], b.block_type.shape[0], b.block_type.shape[1]]
        share = reinterpret(buffers, b.dtype, shape, b.layout).index(2 * stage + W)
    return share


@gluon.jit
def _worker(
    ring: Ring,
    staged: Staged,
    sides: gl.tuple,
    outputs: gl.tuple,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    ME: gl.constexpr,
    EPILOGUE: gl.constexpr,
    WIRING: gl.constexpr,
    STAGING: gl.constexpr,
    K_MAJOR: gl.constexpr,
) -> None:
    BLOCK_M: gl.constexpr = ring.a.shape[1]
    BLOCK_N: gl.constexpr = ring.b.shape[1 if K_MAJOR else 2] // WIRING.products
    # The epilogue takes the tile in two halves: a whole one would not fit in registers beside its results.
    HALF_N: gl.constexpr = BLOCK_N // 2
    HALF: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF_N, 16])
    count = gl.cdiv(K, ring.a.shape[2])
    lap = 0
    first = gl.program_id(0) + ME * gl.num_programs(0)
    for tile in range(first, gl.cdiv(M, BLOCK_M) * gl.cdiv(N, BLOCK_N), 2 * gl.num_programs(0)):
        i, j = tiles.position(tile, M, N, BLOCK_M, BLOCK_N)
        m = tiles.offset(i * BLOCK_M + gl.arange(0, BLOCK_M, gl.SliceLayout(1, HALF)), WIRING)
        n = tiles.offset(j * BLOCK_N + gl.arange(0, HALF_N, gl.SliceLayout(0, HALF)), WIRING)
        # Side inputs set off before the product, so that they are there when it ends.
        _request(staged, i * BLOCK_M, j * BLOCK_N)
        top = tiles.offset(i * BLOCK_M, WIRING)
        vectors = (
            _vectors(sides, top, m, n, M, N, WIRING),
            _vectors(sides, top, m, n + HALF_N, M, N, WIRING),
        )
        halves = _subtiles(_product(ring, lap, count, ME, K_MAJOR), HALF, WIRING.products)
        if len(staged.loads) > 0:
            mbarrier.wait(staged.loaded.index(0), lap & 1 if STAGING.ahead == 2 else 0)
        for h in gl.static_range(2):
            if h == STAGING.ahead:
                _request(staged, i * BLOCK_M, j * BLOCK_N + HALF_N)
                mbarrier.wait(staged.loaded.index(0), 1)
            values = _sides(staged, vectors[h], sides, top, m, n + h * HALF_N, M, N, h, HALF, WIRING, STAGING)
            results = EPILOGUE(halves[h], values)
            _send(staged, results, i * BLOCK_M, j * BLOCK_N + h * HALF_N, h, STAGING)
            row, column = tiles.offset(i, WIRING), tiles.offset(2 * j + h, WIRING)
            tiles.write_all(outputs, results, row, column, m, n + h * HALF_N, M, N, WIRING)
        lap += 1  # noqa: SIM113 (a kernel has no enumerate)
    store_wait(0)  # shared memory must outlive the copies that read it


@gluon.jit
def _product(
    ring: Ring, lap: gl.tensor, count: gl.tensor, ME: gl.constexpr, K_MAJOR: gl.constexpr
) -> gl.tensor:
    """Waits for this worker's turn, and multiplies the `count` stages of its tile number `lap`."""
    STAGES: gl.constexpr = ring.a.shape[0]
    BLOCK_M: gl.constexpr = ring.a.shape[1]
    BLOCK_N: gl.constexpr = ring.b.shape[1 if K_MAJOR else 2]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 16])
    step = (2 * lap + ME) * count
    acc = hopper.warpgroup_mma_init(gl.zeros((BLOCK_M, BLOCK_N), gl.float32, LAYOUT))
    mbarrier.wait(ring.turn.index(ME), (lap & 1) ^ (1 - ME))
    for k in range(count):
        stage = step % STAGES
        mbarrier.wait(ring.full.index(stage), step // STAGES & 1)
        b = ring.b.index(stage).permute((1, 0)) if K_MAJOR else ring.b.index(stage)
        acc = hopper.warpgroup_mma(ring.a.index(stage), b, acc, is_async=True)
        # This multiplication stays in flight. The one before it is done, so its stage can be refilled.
        acc = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=(acc,)))
        mbarrier.arrive(ring.empty.index((step + STAGES - 1) % STAGES), pred=k > 0)
        step += 1
    mbarrier.arrive(ring.turn.index(1 - ME))
    total = hopper.warpgroup_mma_wait(0, deps=(acc,))
    mbarrier.arrive(ring.empty.index((step - 1) % STAGES))
    return total


@gluon.jit
def _subtiles(acc: gl.tensor, HALF: gl.constexpr, PRODUCTS: gl.constexpr) -> gl.tuple:
    """For each half of the tile, that half of each product."""
    if PRODUCTS == 1:
        left, right = _halves(acc, HALF)
        subtiles: gl.tuple = (left,), (right,)
    else:
        first, second = _halves(acc, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, acc.shape[1] // 2, 16]))
        left, right = _halves(first, HALF)
        left2, right2 = _halves(second, HALF)
        subtiles = (left, left2), (right, right2)
    return subtiles


@gluon.jit
def _halves(x: gl.tensor, LAYOUT: gl.constexpr) -> gl.tuple:
    """The left and right halves. No value leaves its register, and the compiler checks that."""
    left, right = gl.split(gl.permute(gl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))
    return gl.convert_layout(left, LAYOUT, assert_trivial=True), gl.convert_layout(
        right, LAYOUT, assert_trivial=True
    )


@gluon.jit
def _request(staged: Staged, row: gl.tensor, column: gl.tensor) -> None:
    """Starts the copies of the staged sides, for as many halves from `column` on as have buffers."""
    if len(staged.loads) > 0:
        store_wait(0)  # earlier results may still be leaving these buffers
        if len(staged.stores) == 0:
            hopper.fence_async_shared()  # puts the last tile's reads before the copies, as `_send` does
        SECOND: gl.constexpr = staged.loads[1].block_type.nbytes if len(staged.loads) > 1 else 0
        HALVES: gl.constexpr = staged.load_buffers[0].shape[0]
        loaded = staged.loaded.index(0)
        mbarrier.expect(loaded, HALVES * (staged.loads[0].block_type.nbytes + SECOND))
        for slot in gl.static_range(len(staged.loads)):
            source, buffers = staged.loads[slot], staged.load_buffers[slot]
            for h in gl.static_range(HALVES):
                tma_load(source, [row, column + h * buffers.shape[2]], loaded, buffers.index(h))


@gluon.jit
def _vectors(
    sides: gl.tuple,
    top: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    WIRING: gl.constexpr,
) -> gl.tuple:
    """The sides small enough to wait in registers during the product. `n` holds the place of a tile."""
    values: gl.tuple = ()
    for s in gl.static_range(len(sides)):
        values += (
            n
            if WIRING.fills_tile[s]
            else tiles.read(sides[s], top, m, n, M, N, gl.constexpr(WIRING.sides[s])),
        )
    return values


@gluon.jit
def _sides(
    staged: Staged,
    vectors: gl.tuple,
    sides: gl.tuple,
    top: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    H: gl.constexpr,
    LAYOUT: gl.constexpr,
    WIRING: gl.constexpr,
    STAGING: gl.constexpr,
) -> gl.tuple:
    """Every side's values for half H of the tile."""
    values: gl.tuple = ()
    for s in gl.static_range(len(sides)):
        if STAGING.slots[s] >= 0:
            x = staged.load_buffers[STAGING.slots[s]].index(H % STAGING.ahead).load(LAYOUT)
        elif WIRING.fills_tile[s]:
            x = tiles.read(sides[s], top, m, n, M, N, gl.constexpr(WIRING.sides[s]))
        else:
            x = vectors[s]
        values += (steps.widen(x),)
    return values


@gluon.jit
def _send(
    staged: Staged,
    results: gl.tuple,
    row: gl.tensor,
    column: gl.tensor,
    H: gl.constexpr,
    STAGING: gl.constexpr,
) -> None:
    """Starts the copies of the staged outputs for half H of the tile."""
    packed: gl.tuple = ()
    for slot in gl.static_range(len(staged.stores)):
        packed += (steps.narrow(results[STAGING.stores[slot]], staged.stores[slot].dtype),)
    for slot in gl.static_range(len(staged.stores)):
        buffer = staged.store_buffers[slot].index(H % staged.store_buffers[slot].shape[0])
        if slot >= STAGING.in_place:
            # Copies finish in order, and this many have started since the last one from this buffer.
            store_wait(len(staged.stores) * STAGING.buffers - 1)
        buffer.store(packed[slot])
        hopper.fence_async_shared()
        tma_store(staged.stores[slot], [row, column], buffer)


def accepts(problem: Problem, gpu: Gpu) -> bool:
    # TMA clips at the edge of the whole batch. Between two matrices, a tile has to end there by itself.
    crosses = problem.m % TILE.m or (not problem.k_major and problem.k % TILE.k)
    return (
        gpu.arch == HOPPER
        and not problem.is_packaged
        and problem.bound.epilogue.is_plain
        and not problem.bound.epilogue.int8
        and not problem.bound.epilogue.interleaved
        and SEED not in problem.bound.epilogue.sides
        and problem.bound.dtype.itemsize == 2
        and all(matrix.suits_tma for matrix in problem.stored_operands)
        and not (problem.batch > 1 and crosses)
    )


def tiles_for(problem: Problem, gpu: Gpu) -> list[Tile]:
    return [TILE]


def launch(problem: Problem, tile: Tile, gpu: Gpu) -> Launch:
    staging, half = staging_for(problem), (tile.m, tile.n // problem.products // 2)
    batch = (problem.m, *(matrix.batch_rows for matrix in problem.stored_operands))
    arguments = {
        **_operand_maps(problem, tile),
        **_staged_maps(problem, staging, half),
        **epilogue_arguments(problem, half, problem.rows % tile.m != 0, staging.stores),
        "batch": batch if problem.batch > 1 else (),
        "K": problem.k,
        "K_MAJOR": problem.k_major,
        "STAGING": staging,
        "STAGES": tile.stages if staging.roomy else min(tile.stages, 4),
    }
    programs = min(tile.count_in(problem), gpu.processors)
    return Launch(fusepass_hopper, programs, arguments, {"num_warps": tile.warps, "maxnreg": REGISTERS})


def _operand_maps(problem: Problem, tile: Tile) -> dict[str, TensorMap | None]:
    a, b, *c = (matrix.stacked for matrix in problem.stored_operands)
    columns = tile.n // problem.products
    block = (columns, tile.k) if problem.k_major else (tile.k, columns)
    return {
        "a": TensorMap(0, a, (tile.m, tile.k)),
        "b": TensorMap(1, b, block),
        "c": TensorMap(2, c[0], block) if c else None,
    }


def _staged_maps(problem: Problem, staging: Staging, half: tuple[int, int]) -> dict[str, TensorMap | None]:
    outputs, placed = tma_stores(problem), places(problem)
    maps: dict[str, TensorMap | None] = {f"load{slot}": None for slot in range(LOAD_SLOTS)}
    maps |= {f"store{slot}": None for slot in range(STORE_SLOTS)}
    for slot, at in enumerate(staging.loads):
        maps[f"load{slot}"] = TensorMap(len(problem.operands) + at, problem.sides[at], half)
    for slot, at in enumerate(staging.stores):
        maps[f"store{slot}"] = TensorMap(placed[at].tensor, outputs[at], half, placed[at].part * problem.n)
    return maps


KERNEL = Kernel("hopper", accepts, tiles_for, launch, multiple=8, deepest=3072, subtiles=2)
