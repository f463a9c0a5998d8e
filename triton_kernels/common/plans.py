"""Turns a problem and a route into a function of the call's tensors. A plan holds no tensor."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from fusepass._compat import _torch, _triton
from fusepass.runtime.code import Code, allocating
from fusepass.runtime.problem import Empty, Plan, Problem
from fusepass.triton_kernels.common import flat, launcher, pointwise
from fusepass.triton_kernels.common.arguments import Launch
from fusepass.triton_kernels.common.cards import INTERPRETER, Card
from fusepass.triton_kernels.common.results import results_of
from fusepass.triton_kernels.common.routes import Route

_compiling = threading.RLock()


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


def product_plan(problem: Problem, route: Route, card: Card, empty: Empty | None = None) -> Plan:
    with _preparing(problem.device, card):
        return _kernel_plan(
            problem, card, fitted(problem, route, card).launch(problem, card), route.piece, empty
        )


def pointwise_plan(problem: Problem, card: Card, empty: Empty | None = None) -> Plan:
    with _preparing(problem.device, card):
        return _kernel_plan(problem, card, *pointwise.launch(problem, card), empty)


def code(problem: Problem, example: Problem, route: Route | None, card: Card) -> Code:
    """As `Target.code`."""
    if route is None:
        launch, piece = pointwise.launch(problem, card)
    else:
        with _preparing(problem.device, card):
            launch, piece = fitted(example, route, card).launch(problem, card), route.piece
    buffers, launches = results_of(problem, piece)
    return Code(buffers, [flat.as_call(each, problem.bound) for each in (launch, *launches)])


def compile_together(jobs: Sequence[tuple[Problem, Route]], card: Card, threads: int) -> None:
    """Compiles side by side what the plans for these problems, on one card, will need."""
    device = jobs[0][0].device
    launches = [
        launch
        for problem, route in jobs
        for launch in (route.launch(problem, card), *results_of(problem, route.piece)[1])
    ]
    pool = ThreadPoolExecutor(threads, "fusepass-compile", torch.cuda.set_device, (device.index,))
    with _preparing(device, card), pool:
        launcher.compile_together(launches, pool)


def fitted(problem: Problem, route: Route, card: Card) -> Route:
    """The route with its pipeline cut down until the compiled kernel fits in shared memory."""
    smaller = route
    while smaller.tile.stages > 1:
        if card is INTERPRETER or _fits(launcher.compiled(smaller.launch(problem, card)), card):
            return smaller
        smaller = smaller._replace(tile=smaller.tile.smaller())
    raise RuntimeError(
        f"{route} does not fit in the {card.shared_bytes} bytes of shared memory of {card.name}, "
        "or in its tensor memory"
    )


def _fits(kernel: object, card: Card) -> bool:
    return _triton.shared_bytes(kernel) <= card.shared_bytes and _triton.fits_tensor_memory(kernel)


@contextlib.contextmanager
def _preparing(device: torch.device, card: Card) -> Iterator[None]:
    """Triton compiles for the current card and loads on it, and its caches have no lock."""
    with _compiling, contextlib.nullcontext() if card is INTERPRETER else _made_current(device.index):
        yield


@contextlib.contextmanager
def _made_current(index: int) -> Iterator[None]:
    with torch.cuda.device(index):
        # A new thread, such as autograd's, counts card 0 as current before it has any CUDA context, and
        # encoding a tensor map needs one. Unlike the guard, `set_device` always binds it.
        torch.cuda.set_device(index)
        _thread.has_context = True
        yield


def _kernel_plan(
    problem: Problem, card: Card, launch: Launch, piece: tuple[int, int], empty: Empty | None
) -> Plan:
    buffers, others = results_of(problem, piece)
    launches, index = [launch, *others], problem.device.index
    if card is INTERPRETER:
        return allocating(problem, buffers, empty or _empty_on(problem.device), _interpreted(launches))
    run = _launched([launcher.ready(each, card) for each in launches], index)
    return _on_card(index, allocating(problem, buffers, empty or _torch.empty_on_card, run))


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


def _on_card(index: int, plan: Plan) -> Plan:
    def run(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if _thread.has_context and _torch.current_device() == index:
            return plan(*inputs)
        with _made_current(index):
            return plan(*inputs)

    return run
