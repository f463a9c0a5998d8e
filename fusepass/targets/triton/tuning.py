"""Times every route for the products that a model really runs, on this card, and stores the winners."""

import contextlib
import dataclasses
import functools
import random
import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from fusepass.checking import NOTHING_TO_COMPARE, Expected
from fusepass.runtime import launch
from fusepass.runtime.problem import Matrix, Plan, Problem
from fusepass.targets.triton import tuned
from fusepass.targets.triton.tuned import TuningError
from fusepass.triton_kernels import catalog
from fusepass.triton_kernels.common import cards, routes
from fusepass.triton_kernels.common.cards import Card
from fusepass.triton_kernels.common.routes import Route

INPUT_SETS = 3  # taken in turn, so that a call does not find all of its inputs in L2
ROUNDS = 9

Call = Callable[[], object]


@contextlib.contextmanager
def recording() -> Iterator[list[Problem]]:
    """Collects the distinct fused products that run inside, in any thread. It keeps no tensor."""
    calls: list[Problem] = []
    seen: dict[Problem, object] = {}

    def observe(problem: Problem) -> None:
        mark = object()
        if seen.setdefault(problem, mark) is mark:
            calls.append(problem)

    launch.observers.append(observe)
    try:
        yield calls
    finally:
        launch.observers.remove(observe)


def measure(calls: Iterable[Problem]) -> list[dict[str, Any]]:
    """One row for each case and route: `card`, `case`, `route`, `microseconds` and `chosen`.

    Calls that must share a route, such as a forward with and without a stored slope, are one case, and
    their times add. A route with a wrong result has no time.
    """
    rows = []
    for (device, key), problems in _cases(calls).items():
        card = _card(device)
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            times = _times(problems, card)
        timed = [(time, route) for route, time in times.items() if time is not None]
        winner = min(timed, key=lambda each: each[0])[1] if timed else None
        if winner is not None:
            tuned.save(card, {key: winner})
            launch.forget_plans()
        rows += [
            {
                "card": card.name,
                "case": key,
                "route": str(route),
                "microseconds": time,
                "chosen": route == winner,
            }
            for route, time in times.items()
        ]
    return rows


def _cases(calls: Iterable[Problem]) -> dict[tuple[torch.device, str], list[Problem]]:
    """Of the calls that differ only in their row count, the largest stands for the rest."""
    cases: dict[tuple[torch.device, str], dict[Any, Problem]] = {}
    for call in sorted(calls, key=lambda call: call.rows):
        leading = (call.batch, call.height) if call.batch > 1 else (call.rows,)
        flat = dataclasses.replace(call, shape=(*leading, call.columns), copied=())
        cases.setdefault((call.device, tuned.key(call)), {})[call.bound, call.k_major] = flat
    return {case: list(problems.values()) for case, problems in cases.items()}


def _card(device: torch.device) -> Card:
    card = cards.card_of(device)
    if card is None or card is cards.INTERPRETER:
        raise TuningError("tuning times kernels on a card: move the model there, without TRITON_INTERPRET")
    return card


def _times(problems: Sequence[Problem], card: Card) -> dict[Route, float | None]:
    able = [[routes.LIBRARY, *catalog.routes(problem, card)] for problem in problems]
    totals = {route: 0.0 for route in able[0] if all(route in each for each in able)}
    wrong: dict[Route, str] = {}
    for problem in problems:
        contenders = {route: launch.plan_for(problem, route) for route in totals}
        inputs = [_inputs(problem, seed) for seed in range(INPUT_SETS)]
        wrong |= _wrong(problem, contenders, inputs[0])
        calls = {
            route: [functools.partial(plan, *each) for each in inputs] for route, plan in contenders.items()
        }
        for route, time in _race(calls, problem.device).items():
            totals[route] += time
    case = tuned.key(problems[0])
    for route, fault in wrong.items():
        failure = "could not be checked" if fault == NOTHING_TO_COMPARE else "gave a wrong result"
        warnings.warn(
            f"{route} {failure} for {case} on {card.name} ({fault}): please report it", stacklevel=3
        )
    return {route: None if route in wrong else total for route, total in totals.items()}


def _wrong(
    problem: Problem, contenders: Mapping[Route, Plan], inputs: list[torch.Tensor]
) -> dict[Route, str]:
    """What is wrong with the results of each route that has a fault."""
    (a, b, *c), sides = inputs[: len(problem.operands)], inputs[len(problem.operands) :]
    expected = Expected(problem.bound, a, b, sides, *c)
    return {route: fault for route, plan in contenders.items() if (fault := expected.problem(plan(*inputs)))}


def _inputs(problem: Problem, seed: int) -> list[torch.Tensor]:
    """Random inputs with the call's strides."""
    generator = torch.Generator(problem.device).manual_seed(seed)

    def filled(matrix: Matrix, scale: float) -> torch.Tensor:
        start = 0 if matrix.aligned else 1
        size = matrix.batch, matrix.rows, matrix.columns
        strides = matrix.batch_stride, matrix.row_stride, matrix.column_stride
        end = start + sum((n - 1) * stride for n, stride in zip(size, strides, strict=True)) + 1
        values = torch.randn(end, generator=generator, device=problem.device)
        if matrix.dtype == torch.int64:  # labels
            values = torch.randint(problem.columns, (end,), generator=generator, device=problem.device)
        else:
            values = values * scale if matrix.dtype.is_floating_point else values > 0
        return values.to(matrix.dtype).as_strided(size, strides, start).squeeze(0)

    weights, scale = range(1, len(problem.operands)), 0.5 ** (problem.depth.bit_length() // 2)
    return [filled(matrix, scale if index in weights else 1) for index, matrix in enumerate(problem.inputs)]


def _race(contenders: Mapping[Route, Sequence[Call]], device: torch.device) -> dict[Route, float]:
    """Median microseconds for one call, as CUDA graphs.

    The order changes each round, because a card at its power limit runs slower after a hot kernel.
    """
    with torch.cuda.device(device):
        stream, shuffler = torch.cuda.Stream(), random.Random(0)
        graphs = {route: _captured(calls, stream) for route, calls in contenders.items()}
        times: dict[Route, list[float]] = {route: [] for route in graphs}
        for _ in range(ROUNDS):
            for route in shuffler.sample(list(graphs), len(graphs)):
                start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                graphs[route].replay()
                start.record()
                graphs[route].replay()
                end.record()
                end.synchronize()
                times[route].append(start.elapsed_time(end) * 1000 / len(contenders[route]))
    return {route: statistics.median(each) for route, each in times.items()}


def _captured(calls: Sequence[Call], stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        calls[0]()  # cuBLAS sets up its workspace for a stream on first use
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        for call in calls:
            call()
    return graph
