"""Compiles the kernels of fused graphs side by side, before their first call asks for one after another.

A call is foreseen from the example's sizes and strides. If the real one differs, it compiles its own kernel.
"""

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fusepass._compat import _inductor, _torch
from fusepass.engine.nodes import arguments, val
from fusepass.frontends.passes import problem_of
from fusepass.ops.calls import call_of
from fusepass.ops.gemm import is_fused
from fusepass.ops.loss.forward_gradients import WITH_GRADS
from fusepass.ops.loss.repeated_product import BACKWARD
from fusepass.runtime import launch
from fusepass.runtime.dispatch.decisions import decide
from fusepass.runtime.loss import ways
from fusepass.runtime.loss.gradients import Differential
from fusepass.runtime.problem import Problem


def precompile(*graphs: Graph) -> None:
    if (threads := _inductor.compile_threads()) <= 1:
        return
    problems = dict.fromkeys(filter(None, (problem_of(node) for graph in graphs for node in graph.nodes)))
    for device in {problem.device for problem in problems if problem.device.type == "cuda"}:
        _inductor.choose_triton_cache(device)
    with _torch.unobserved():
        launch.foresee(list(problems), threads)


def choose_for_losses(graph: Graph) -> None:
    """On a GPU their first call may be in a CUDA graph's pool, which would never free timing's memory."""
    for node in graph.nodes:
        is_loss = node.target in (WITH_GRADS, BACKWARD) or (
            is_fused(node) and call_of(node).epilogue.reduces_rows
        )
        if is_loss and val(call_of(node).a).is_cuda:
            for problem in _products_of_loss(node):
                decide(problem)


def _products_of_loss(node: Node) -> list[Problem]:
    call, whole = call_of(node).examples(), call_of(node).foreseen()
    if call is None or whole is None:
        return []
    if node.target is BACKWARD:
        return [whole]
    differential, for_memory = None, bool(node.kwargs.get("for_memory"))
    if node.target is WITH_GRADS:
        factors, wanted = map_arg(arguments(node)[3:5], val)
        differential = Differential(call.epilogue, call.a.dtype, factors, wanted, logarithmic=True)
    with _torch.unobserved():
        in_chunks = ways.products_of_chunks(call.epilogue, call.tensors, differential, for_memory)
    # Where memory is preferred, the gradients may take the product again, on the algorithm of the whole.
    return in_chunks if in_chunks and not (differential and for_memory) else [*in_chunks, whole]
