"""Runs the Hopper kernel's own Python source on the CPU, since Gluon has no interpreter.

The loader and the two workers are threads, of which a seeded scheduler runs one at a time. TMA copies and
multiplications are put off, and read and write memory only when the scheduler lets them finish. A buffer
used too early, a missing fence, an access out of bounds and a deadlock all raise `Hazard`.

A warp group counts as one thread here. The barriers between its warps are the compiler's work, and
test_compiled.py checks them in the PTX.
"""

import collections
import functools
import random
import threading
from types import FunctionType, SimpleNamespace

import torch

from fusepass.runtime.code import Pointer
from fusepass.triton_kernels.common import tiles
from fusepass.triton_kernels.common.arguments import Grouped, Strided, TensorMap
from fusepass.triton_kernels.nvidia import hopper


class Hazard(AssertionError):
    pass


def require(condition, message):
    if not condition:
        raise Hazard(message)


class Address:
    """A pointer, or a tensor of them."""

    def __init__(self, memory, offsets=0):
        self.memory, self.offsets = memory, offsets
        self.dtype = SimpleNamespace(element_ty=memory.dtype)

    @staticmethod
    def of(tensor):
        span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return Address(tensor.as_strided((span + 1,), (1,)))

    def __add__(self, offsets):
        return Address(self.memory, self.offsets + offsets)

    def _lanes(self, mask):
        offsets, mask = torch.broadcast_tensors(torch.as_tensor(self.offsets), torch.as_tensor(mask))
        require(((offsets >= 0) & (offsets < len(self.memory)))[mask].all(), "access out of bounds")
        return offsets, mask

    def load(self, mask=True):
        offsets, mask = self._lanes(mask)
        return self.memory[offsets * mask].masked_fill(~mask, junk(self.memory.dtype))

    def store(self, values, mask):
        offsets, mask = self._lanes(mask)
        self.memory[offsets[mask]] = values[mask]


def junk(dtype):
    return torch.nan if dtype.is_floating_point else 1


class Descriptor:
    def __init__(self, tensor_map, tensor):
        matrix, self.dtype = tensor_map.matrix, tensor_map.dtype
        self.layout = SimpleNamespace(swizzle_byte_width=min(tensor_map.block[1] * self.dtype.itemsize, 128))
        first = tensor.storage_offset() + tensor_map.start
        require(first * self.dtype.itemsize % 16 == 0, "a tensor map is not aligned")
        self.matrix = tensor.view(self.dtype).as_strided(
            (matrix.rows, matrix.columns), (matrix.row_stride, 1), first
        )
        rows, columns = tensor_map.block
        self.block_type = SimpleNamespace(shape=(rows, columns), nbytes=rows * columns * self.dtype.itemsize)

    def clipped(self, corner, buffer):
        """The part of the block at `corner` that is inside the matrix, and the same part of the buffer."""
        require(
            buffer.data.shape == self.block_type.shape and buffer.data.dtype == self.dtype, "wrong buffer"
        )
        (row, column), (rows, columns) = corner, self.block_type.shape
        inside = self.matrix[row : row + rows, column : column + columns]
        return inside, buffer.data[: inside.shape[0], : inside.shape[1]]


class Buffer:
    def __init__(self, shape, dtype, program):
        self.data, self.program = torch.full(shape, junk(dtype), dtype=dtype), program
        self.readers, self.filling, self.unfenced = 0, False, None
        self.whole, self.shares = self, []

    def require_free(self):
        require(not self.whole.readers and not self.filling, "a buffer was overwritten while in use")

    def require_filled(self):
        require(
            not any(each.filling for each in (self, *self.shares)),
            "a buffer was read before its copy arrived",
        )

    def load(self, layout):
        self.program.pause()
        self.require_filled()
        self.unfenced = threading.current_thread()
        return self.data.clone()

    def store(self, values):
        self.program.pause()
        self.require_free()
        require(values.shape == self.data.shape and values.dtype == self.data.dtype, "wrong buffer")
        self.unfenced = threading.current_thread()
        self.data.copy_(values)

    def shared_out(self, block):
        """The buffer as blocks of this shape, one above another or side by side."""
        if not self.shares:
            for data in (part for rows in self.data.split(block[0]) for part in rows.split(block[1], 1)):
                self.shares.append(Buffer(block, data.dtype, self.program))
                self.shares[-1].data, self.shares[-1].whole = data, self
        return self.shares

    def permute(self, order):
        return SimpleNamespace(buffer=self, data=self.data.permute(order))

    @property
    def buffer(self):
        return self


class Barrier:
    def __init__(self):
        self.count = self.missing = None
        self.bytes = self.phase = 0

    def update(self, arrivals=0, nbytes=0):
        require(self.missing >= arrivals, "a barrier had too many arrivals")
        self.missing, self.bytes = self.missing - arrivals, self.bytes + nbytes
        if self.missing == self.bytes == 0:
            self.missing, self.phase = self.count, self.phase + 1


class Allocation:
    def __init__(self, shape, parts):
        self.shape, self.parts = shape, parts

    def index(self, at):
        require(0 <= at < len(self.parts), "shared memory out of bounds")
        return self.parts[at]


def reinterpret(allocation, dtype, shape, layout):
    blocks = [share for buffer in allocation.parts for share in buffer.shared_out(shape[1:])]
    require(len(blocks) == shape[0], "wrong buffer")
    return Allocation(shape, blocks)


class Program:
    """One program of the grid. Its public methods are the Gluon calls that wait or that are put off."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.buffers, self.waiting, self.failure = [], {}, None
        # Work that was put off finishes in order within a queue: a thread's stores, or its multiplications.
        self.queues = collections.defaultdict(collections.deque)
        # Some runs starve one kind of work, which is when a missing wait shows.
        self.haste = collections.defaultdict(lambda: self.random.choice([0.001, 1, 30]))
        self.paused = threading.Semaphore(0)

    def allocate_shared_memory(self, dtype, shape, layout):
        if dtype == torch.int64:
            return Allocation(shape, [Barrier() for _ in range(shape[0])])
        self.buffers += [Buffer(shape[1:], dtype, self) for _ in range(shape[0])]
        return Allocation(shape, self.buffers[-shape[0] :])

    def init(self, barrier, count):
        barrier.count = barrier.missing = count

    def wait(self, barrier, parity):
        self.pause(lambda: barrier.phase % 2 != parity)

    def arrive(self, barrier, pred=True):
        self.pause()
        barrier.update(arrivals=int(pred))

    def expect(self, barrier, nbytes):
        barrier.update(arrivals=1, nbytes=nbytes)

    def fence_async_shared(self):
        for buffer in self.buffers:
            if buffer.unfenced is threading.current_thread():
                buffer.unfenced = None

    def tma_load(self, descriptor, corner, barrier, buffer):
        buffer.require_free()
        require(not buffer.unfenced, "a copy started with no fence before it")
        buffer.filling = True

        def finish():
            source, target = descriptor.clipped(corner, buffer)
            buffer.data.zero_()
            target.copy_(source)
            buffer.filling = False
            barrier.update(nbytes=-descriptor.block_type.nbytes)

        self.queues["load", buffer].append(finish)

    def tma_store(self, descriptor, corner, buffer):
        require(not buffer.unfenced, "a copy started with no fence before it")
        self._read_later("store", [buffer], lambda: torch.Tensor.copy_(*descriptor.clipped(corner, buffer)))

    def store_wait(self, pending):
        self._drain("store", pending)

    def warpgroup_mma(self, a, b, acc, is_async):
        self._read_later("mma", [a.buffer, b.buffer], lambda: acc.addmm_(a.data.float(), b.data.float()))
        return acc

    def warpgroup_mma_wait(self, pending, deps):
        self._drain("mma", pending)
        return deps[0]

    def warp_specialize(self, partitions, warps, registers):
        threads = [threading.Thread(target=self._partition, args=each) for each in partitions]
        for thread in threads:
            thread.start()
            self.paused.acquire()
        try:
            while self.waiting and not self.failure:
                self._step()
        finally:
            self.failure = self.failure or (Hazard("stopped") if self.waiting else None)
            for _, resume in list(self.waiting.values()):
                resume.release()
            for thread in threads:
                thread.join()
        if self.failure:
            raise self.failure
        require(not any(self.queues.values()), "the program ended with a copy in flight")

    def pause(self, until=lambda: True):
        resume = threading.Semaphore(0)
        self.waiting[threading.current_thread()] = until, resume
        self.paused.release()
        resume.acquire()
        if self.failure:
            raise self.failure

    def _partition(self, function, arguments):
        try:
            self.pause()
            function(*arguments)
        except Exception as error:  # raised again by `warp_specialize`
            self.failure = self.failure or error
        finally:
            self.paused.release()

    def _step(self):
        threads = [thread for thread, (until, _) in self.waiting.items() if until()]
        queues = [key for key, queue in self.queues.items() if queue]
        require(threads or queues, "deadlock")
        weights = [self.haste[kind] for kind in threads + [kind for kind, _ in queues]]
        (chosen,) = self.random.choices(threads + queues, weights)
        if chosen in self.waiting:
            self.waiting.pop(chosen)[1].release()
            self.paused.acquire()
        else:
            self.queues[chosen].popleft()()

    def _read_later(self, kind, buffers, action):
        for buffer in buffers:
            buffer.require_filled()
            buffer.readers += 1

        def finish():
            action()
            for buffer in buffers:
                buffer.readers -= 1

        self.queues[kind, threading.current_thread()].append(finish)

    def _drain(self, kind, pending):
        queue = self.queues[kind, threading.current_thread()]
        self.pause(lambda: len(queue) <= pending)


def language(program, number, programs):
    """What the kernel uses of `gl` and `tl`. Tiles are torch tensors, and layouts mean nothing."""
    tensor = torch.as_tensor
    return SimpleNamespace(
        **{name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "int64", "sum")},
        **{name: getattr(torch, name) for name in ("reshape", "permute", "erf", "exp", "exp2", "abs")},
        max=torch.amax,
        where=lambda condition, x, y: torch.where(tensor(condition), x, y),
        **dict.fromkeys(["NVMMADistributedLayout", "SliceLayout"], lambda *_: None),
        allocate_shared_memory=program.allocate_shared_memory,
        warp_specialize=program.warp_specialize,
        program_id=lambda axis: number,
        num_programs=lambda axis: programs,
        static_range=range,
        static_assert=lambda condition: require(condition, "a static assertion failed"),
        constexpr=lambda value: value,
        cast=lambda value, dtype: value,
        cdiv=lambda x, y: -(-x // y),
        arange=lambda start, end, layout: torch.arange(start, end),
        zeros=lambda shape, dtype, layout: torch.zeros(shape, dtype=dtype),
        split=lambda x: x.clone().unbind(-1),
        convert_layout=lambda x, layout, assert_trivial: x,
        broadcast=torch.broadcast_tensors,
        load=Address.load,
        store=Address.store,
        fma=lambda x, y, z: x * y + z,
        minimum=lambda x, y, propagate_nan=None: torch.minimum(x, tensor(y)),
        maximum=lambda x, y, propagate_nan=None: torch.maximum(x, tensor(y)),
        PropagateNan=SimpleNamespace(ALL=None),
    )


STEPS = SimpleNamespace(
    widen=lambda x: x.float() if x.is_floating_point() else x != 0,
    narrow=torch.Tensor.to,
    fast_tanh=torch.tanh,
    fast_reciprocal=torch.reciprocal,
)


def rebound(functions, **names):
    """A module's kernels as plain Python functions that see `names` in place of Triton's."""
    scope = {}
    for name, value in functions.items():
        if isinstance(getattr(value, "fn", None), FunctionType):
            value = FunctionType(value.fn.__code__, scope)
        scope[name] = value.value if type(value).__name__ == "constexpr" else value
    scope.update(names)
    return SimpleNamespace(**scope)


def bound_to(tensors, value):
    if isinstance(value, Pointer):
        return Address.of(tensors[value.tensor])
    if isinstance(value, TensorMap):
        return Descriptor(value, tensors[value.tensor])
    if isinstance(value, Strided | Grouped):
        return value._replace(pointer=bound_to(tensors, value.pointer))
    return tuple(map(functools.partial(bound_to, tensors), value)) if isinstance(value, tuple) else value


def simulate(launch, tensors, seed=0, program_type=Program):
    arguments = {name: bound_to(tensors, value) for name, value in launch.arguments.items()}
    for number in range(launch.programs):
        program = program_type(f"{seed} {number}")
        program.MBarrierLayout, program.warpgroup_mma_init = lambda: None, lambda acc: acc
        shared = {"tl": language(program, number, launch.programs), "steps": STEPS}
        kernel = rebound(
            vars(hopper),
            gl=shared["tl"],
            steps=STEPS,
            tiles=rebound(vars(tiles), **shared),
            **dict.fromkeys(["hopper", "mbarrier", "tma"], program),
            reinterpret=reinterpret,
            store_wait=program.store_wait,
            tma_load=program.tma_load,
            tma_store=program.tma_store,
        )
        epilogue = rebound({"epilogue": arguments["EPILOGUE"]}, **shared).epilogue
        kernel.fusepass_hopper(**arguments | {"EPILOGUE": epilogue})
