"""Turns a problem and a route into a function of the call's tensors. A plan holds no tensor."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import threading
from collections.abc import Callable, Iterator, Sequence

import torch

from fusepass.epilogue.bind import Bound
from fusepass.epilogue.expr import ACC, ACCS, Expr, substitute, walk
from fusepass.epilogue.program import Output
from fusepass.triton_kernels import _torch, _triton, pointwise
from fusepass.triton_kernels.arguments import Launch
from fusepass.triton_kernels.cards import INTERPRETER, Card
from fusepass.triton_kernels.problem import Matrix, Problem
from fusepass.triton_kernels.results import Results
from fusepass.triton_kernels.routes import CUBLAS, Route

Plan = Callable[..., tuple[torch.Tensor, ...]]  # takes the operands, then the sides
Runner = Callable[[Sequence[torch.Tensor]], None]

_compiling = threading.RLock()


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


def product_plan(problem: Problem, route: Route, card: Card) -> Plan:
    if route == CUBLAS:
        return _cublas_plan(problem, card)
    with _preparing(problem.device, card):
        return _kernel_plan(problem, card, fitted(problem, route, card), route.piece)


def pointwise_plan(problem: Problem, card: Card) -> Plan:
    with _preparing(problem.device, card):
        return _kernel_plan(problem, card, *pointwise.launch(problem, card))


def fitted(problem: Problem, route: Route, card: Card) -> Launch:
    """The route's launch, with its pipeline cut down until the compiled kernel fits in shared memory."""
    kernel = importlib.import_module(f"{__package__}.{route.kernel}")
    while route.stages > 1:
        launch = kernel.launch(problem, route, card)
        if card is INTERPRETER or _triton.shared_bytes(launch) <= card.shared_bytes:
            return launch
        route = route.smaller()
    raise RuntimeError(
        f"{route} does not fit in the {card.shared_bytes} bytes of shared memory of {card.name}"
    )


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


def _kernel_plan(problem: Problem, card: Card, launch: Launch, piece: tuple[int, int]) -> Plan:
    device, copied, results = problem.device, problem.copied, Results(problem, piece)
    launches, fresh, returned = [launch, *results.launches], results.fresh, results.returned
    run = _interpreted(launches) if card is INTERPRETER else _on_card(launches, device.index)

    def plan(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tensors = list(inputs)
        for index in copied:
            tensors[index] = tensors[index].contiguous()
        for shape, dtype in fresh:
            tensors.append(torch.empty(shape, dtype=dtype, device=device))
        for index in results.zeroed:
            tensors[index].zero_()
        run(tensors)
        return tuple([tensors[index] for index in returned])

    return plan


def _interpreted(launches: list[Launch]) -> Runner:
    def run(tensors: Sequence[torch.Tensor]) -> None:
        for launch in launches:
            _triton.interpret(launch, tensors)

    return run


def _on_card(launches: list[Launch], index: int) -> Runner:
    kernels = [_triton.ready(launch) for launch in launches]

    def run_here(tensors: Sequence[torch.Tensor]) -> None:
        stream, addresses = _torch.current_stream(index), [tensor.data_ptr() for tensor in tensors]
        for kernel in kernels:
            kernel(stream, addresses)

    def run(tensors: Sequence[torch.Tensor]) -> None:
        if _thread.has_context and _torch.current_device() == index:
            run_here(tensors)
        else:
            with _made_current(index):
                run_here(tensors)

    return run


def _cublas_plan(problem: Problem, card: Card) -> Plan:
    bound, count = problem.bound, problem.products
    multiplies = []
    for acc in ACCS[:count]:
        # cuBLAS has no batched product with a bias: baddbmm first copies it into the result.
        bias = _leading_bias(bound, acc) if problem.batch == 1 else None
        addend = None if bias is None else list(bound.epilogue.side_kinds).index(bias.args[1])
        multiplies.append(_multiply(problem, addend))
        bound = bound if bias is None else _substituted(bound, bias, acc)
    products = (Matrix.dense(bound.dtype, problem.rows, problem.columns),) * count
    copied = tuple(index - 1 for index in problem.copied if index > count)
    finish = _finish(dataclasses.replace(problem, bound=bound, operands=products, copied=copied), card)
    shape = (problem.height, problem.depth) if problem.batch == 1 else (problem.batch, -1, problem.depth)

    def plan(a: torch.Tensor, *rest: torch.Tensor) -> tuple[torch.Tensor, ...]:
        a, sides = a if a.dim() == len(shape) else a.reshape(shape), rest[count:]
        return finish(*[multiply(a, rest[at], sides) for at, multiply in enumerate(multiplies)], *sides)

    return plan


def _finish(problem: Problem, card: Card) -> Plan:
    bound = problem.bound
    if bound.epilogue.outputs == (Output("store", ACC),) and bound.output_dtypes == (bound.dtype,):
        return lambda product, *sides: (product.view(problem.shape),)  # as before a plain softmax
    return pointwise_plan(problem, card)


def _multiply(problem: Problem, addend: int | None) -> Callable[..., torch.Tensor]:
    """One product in cuBLAS, as a function of a, a weight and the sides. It adds side number `addend`."""
    shape = problem.depth, problem.columns

    def multiply(a: torch.Tensor, b: torch.Tensor, sides: Sequence[torch.Tensor]) -> torch.Tensor:
        b = b if b.dim() == a.dim() else b.reshape(*a.shape[:-2], *shape)
        if addend is None:
            return torch.mm(a, b) if a.dim() == 2 else torch.bmm(a, b)
        bias = sides[addend]  # cuBLASLt takes only a 1-D bias into its own epilogue
        return torch.addmm(bias if bias.dim() == 1 else bias.reshape(-1), a, b)

    return multiply


def _substituted(bound: Bound, old: Expr, new: Expr) -> Bound:
    outputs = tuple(Output(kind, substitute(value, {old: new})) for kind, value in bound.epilogue.outputs)
    return dataclasses.replace(bound, epilogue=dataclasses.replace(bound.epilogue, outputs=outputs))


def _leading_bias(bound: Bound, acc: Expr) -> Expr | None:
    """The `bias(acc, row)` that is the product's only reader, if `addmm` can take it, as it does in eager."""
    epilogue = bound.epilogue
    readers = [expr for expr in walk(epilogue.values) if acc in expr.args]
    if len(readers) != 1 or readers[0].op != "bias" or acc in epilogue.values:
        return None
    for (row, kind), dtype in zip(epilogue.side_kinds.items(), bound.side_dtypes, strict=True):
        if readers[0].args == (acc, row) and kind == "row" and dtype == bound.dtype:
            return readers[0]
    return None
