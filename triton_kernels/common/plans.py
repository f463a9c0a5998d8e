"""Turns a problem and a route into a function of the call's tensors. A plan holds no tensor."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from fusepass._compat import _torch, _triton
from fusepass.runtime.problem import Empty, Plan, Problem
from fusepass.triton_kernels.common import launcher, pointwise
from fusepass.triton_kernels.common.arguments import Launch
from fusepass.triton_kernels.common.cards import INTERPRETER, Card
from fusepass.triton_kernels.common.results import Results
from fusepass.triton_kernels.common.routes import Route

Runner = Callable[[Sequence[torch.Tensor]], None]

_compiling = threading.RLock()


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


def product_plan(problem: Problem, route: Route, card: Card, empty: Empty | None = None) -> Plan:
    with _preparing(problem.device, card):
        return _kernel_plan(problem, card, fitted(problem, route, card), route.piece, empty)


def pointwise_plan(problem: Problem, card: Card, empty: Empty | None = None) -> Plan:
    with _preparing(problem.device, card):
        return _kernel_plan(problem, card, *pointwise.launch(problem, card), empty)


def compile_together(jobs: Sequence[tuple[Problem, Route]], card: Card, threads: int) -> None:
    """Compiles side by side what the plans for these problems, on one card, will need."""
    device = jobs[0][0].device
    launches = [
        launch
        for problem, route in jobs
        for launch in (route.launch(problem, card), *Results(problem, route.piece).launches)
    ]
    pool = ThreadPoolExecutor(threads, "fusepass-compile", torch.cuda.set_device, (device.index,))
    with _preparing(device, card), pool:
        launcher.compile_together(launches, pool)


def fitted(problem: Problem, route: Route, card: Card) -> Launch:
    """The route's launch, with its pipeline cut down until the compiled kernel fits in shared memory."""
    tile = route.tile
    while tile.stages > 1:
        launch = route.kernel.launch(problem, tile, card)
        if card is INTERPRETER or _fits(launcher.compiled(launch), card):
            return launch
        tile = tile.smaller()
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
    """A contiguous tensor that is passed after the sides takes the place of a fresh first result."""
    results = Results(problem, piece)
    launches = [launch, *results.launches]
    if card is INTERPRETER:
        return _with_results(problem, results, empty or _empty_on(problem.device), _interpreted(launches))
    index = problem.device.index
    return _on_card(
        index,
        _with_results(problem, results, empty or _torch.empty_on_card, _launched(launches, card, index)),
    )


def _with_results(
    problem: Problem, results: Results, empty: Callable[..., torch.Tensor], run: Runner
) -> Plan:
    count, copied, returned = len(problem.inputs), problem.copied, results.returned
    fresh = [
        (tuple(shape), torch.empty(shape, device="meta").stride(), dtype) for shape, dtype in results.fresh
    ]

    def plan(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tensors = list(inputs)
        for index in copied:
            tensors[index] = tensors[index].contiguous()
        for shape, strides, dtype in fresh[len(inputs) - count :]:
            tensors.append(empty(shape, strides, dtype))
        for index in results.zeroed:
            tensors[index].zero_()
        run(tensors)
        return tuple([tensors[index] for index in returned])

    return plan


def _empty_on(device: torch.device) -> Callable[..., torch.Tensor]:
    return lambda shape, strides, dtype: torch.empty(shape, dtype=dtype, device=device)


def _interpreted(launches: list[Launch]) -> Runner:
    def run(tensors: Sequence[torch.Tensor]) -> None:
        for launch in launches:
            launcher.interpret(launch, tensors)

    return run


def _launched(launches: list[Launch], card: Card, index: int) -> Runner:
    kernels = [launcher.ready(launch, card) for launch in launches]

    def run(tensors: Sequence[torch.Tensor]) -> None:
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
