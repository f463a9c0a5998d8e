"""All that runs only on a GPU."""

from collections.abc import Callable

import torch

from fusepass.benchmark.workloads import Tensors

ATTEMPTS = 5


def leave_default_stream() -> None:
    """The default stream cannot be captured, and a backward runs on the stream where its leaves were first
    used. So one other stream does everything: compiling, warming up, capturing and timing."""
    torch.cuda.set_stream(torch.cuda.Stream())


def capture(run: Callable[[], Tensors]) -> tuple[Callable[[], None], Tensors]:
    """The replay of `run`, and what one replay writes over poisoned results."""
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        results = run()
    for result in results:
        result.fill_(torch.nan)
    graph.replay()
    return graph.replay, results


def peak_bytes(run: Callable[[], object]) -> int:
    """Above what was held before. Requested bytes, unlike allocated ones, do not depend on cached blocks."""
    # Autograd's thread lets go of a backward's gradients a moment after it has returned them. If that fell
    # between two readings, the earlier one would be too high.
    with torch.autograd.set_multithreading_enabled(False):
        for _ in range(ATTEMPTS):
            torch.cuda.reset_peak_memory_stats()
            before = _requested("current")
            run()
            if _requested("current") == before:
                return _requested("peak") - before
    raise RuntimeError("what is allocated between steps keeps changing, so their peak cannot be told")


def _requested(which: str) -> int:
    return torch.cuda.memory_stats()[f"requested_bytes.all.{which}"]
