"""Turns a problem and an algorithm into a function of the call's tensors. A plan holds no tensor."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from fusepass._compat import _torch, _triton
from fusepass.runtime.code import Code, allocating
from fusepass.runtime.problem import Empty, Plan, Problem
from fusepass.triton_kernels.common import flat, launcher, pointwise
from fusepass.triton_kernels.common.algos import Algo
from fusepass.triton_kernels.common.arguments import Launch
from fusepass.triton_kernels.common.gpus import INTERPRETER, Gpu
from fusepass.triton_kernels.common.results import results_of

_compiling = threading.RLock()


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


def product_plan(problem: Problem, algo: Algo, gpu: Gpu, empty: Empty | None = None) -> Plan:
    with _preparing(problem.device, gpu):
        return _kernel_plan(
            problem, gpu, fitted(problem, algo, gpu).launch(problem, gpu), algo.subtile, empty
        )


def pointwise_plan(problem: Problem, gpu: Gpu, empty: Empty | None = None) -> Plan:
    with _preparing(problem.device, gpu):
        return _kernel_plan(problem, gpu, *pointwise.launch(problem, gpu), empty)


def code(problem: Problem, example: Problem, algo: Algo | None, gpu: Gpu) -> Code:
    """As `Target.code`."""
    if algo is None:
        launch, subtile = pointwise.launch(problem, gpu)
    else:
        with _preparing(problem.device, gpu):
            launch, subtile = fitted(example, algo, gpu).launch(problem, gpu), algo.subtile
    buffers, launches = results_of(problem, subtile)
    return Code(buffers, [flat.as_call(each, problem.bound) for each in (launch, *launches)])


def compile_together(jobs: Sequence[tuple[Problem, Algo]], gpu: Gpu, threads: int) -> None:
    """Compiles side by side what the plans for these problems, on one GPU, will need."""
    device = jobs[0][0].device
    launches = [
        launch
        for problem, algo in jobs
        for launch in (algo.launch(problem, gpu), *results_of(problem, algo.subtile)[1])
    ]
    pool = ThreadPoolExecutor(threads, "fusepass-compile", torch.cuda.set_device, (device.index,))
    with _preparing(device, gpu), pool:
        launcher.compile_together(launches, pool)


def fitted(problem: Problem, algo: Algo, gpu: Gpu) -> Algo:
    """The algorithm with its pipeline cut down until the compiled kernel fits in shared memory."""
    smaller = algo
    while smaller.tile.stages > 1:
        if gpu is INTERPRETER or _fits(launcher.compiled(smaller.launch(problem, gpu)), gpu):
            return smaller
        smaller = smaller._replace(tile=smaller.tile.smaller())
    raise RuntimeError(
        f"{algo} does not fit in the {gpu.shared_bytes} bytes of shared memory of {gpu.name}, "
        "or in its tensor memory"
    )


def _fits(kernel: object, gpu: Gpu) -> bool:
    return _triton.shared_bytes(kernel) <= gpu.shared_bytes and _triton.fits_tensor_memory(kernel)


@contextlib.contextmanager
def _preparing(device: torch.device, gpu: Gpu) -> Iterator[None]:
    """Triton compiles for the current GPU and loads on it, and its caches have no lock."""
    with _compiling, contextlib.nullcontext() if gpu is INTERPRETER else _made_current(device.index):
        yield


@contextlib.contextmanager
def _made_current(index: int) -> Iterator[None]:
    with torch.cuda.device(index):
        # A new thread, such as autograd's, counts GPU 0 as current before it has any CUDA context, and
        # encoding a tensor map needs one. Unlike the guard, `set_device` always binds it.
        torch.cuda.set_device(index)
        _thread.has_context = True
        yield


def _kernel_plan(
    problem: Problem, gpu: Gpu, launch: Launch, subtile: tuple[int, int], empty: Empty | None
) -> Plan:
    buffers, others = results_of(problem, subtile)
    launches, index = [launch, *others], problem.device.index
    if gpu is INTERPRETER:
        return allocating(problem, buffers, empty or _empty_on(problem.device), _interpreted(launches))
    run = _launched([launcher.ready(each, gpu) for each in launches], index)
    return _on_gpu(index, allocating(problem, buffers, empty or _torch.empty_on_gpu, run))


def _empty_on(device: torch.device) -> Empty:
    return lambda shape, strides, dtype: torch.empty(shape, dtype=dtype, device=device)


def _interpreted(launches: list[Launch]) -> Callable[..., None]:
    def run(*tensors: torch.Tensor) -> None:
        for launch in launches:
            launcher.interpret(launch.kernel, launch.programs, **launcher.jit_arguments(launch, tensors))

    return run


def _launched(kernels: list[launcher.Launcher], index: int) -> Callable[..., None]:
    def run(*tensors: torch.Tensor) -> None:
        stream = _torch.current_stream(index)
        for kernel in kernels:
            kernel(stream, tensors)

    return run


def _on_gpu(index: int, plan: Plan) -> Plan:
    def run(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if _thread.has_context and _torch.current_device() == index:
            return plan(*inputs)
        with _made_current(index):
            return plan(*inputs)

    return run
