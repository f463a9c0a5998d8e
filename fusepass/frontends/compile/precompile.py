"""Compiles the kernels of fused graphs side by side, before their first call asks for one after another.

A call is foreseen from the example's sizes and strides. If the real one differs, it compiles its own kernel.
"""

from torch.fx import Graph

from fusepass._compat import _inductor, _torch
from fusepass.frontends.passes import problem_of
from fusepass.runtime import launch


def precompile(*graphs: Graph) -> None:
    if (threads := _inductor.compile_threads()) <= 1:
        return
    problems = dict.fromkeys(filter(None, (problem_of(node) for graph in graphs for node in graph.nodes)))
    for device in {problem.device for problem in problems if problem.device.type == "cuda"}:
        _inductor.choose_triton_cache(device)
    with _torch.unobserved():
        launch.foresee(list(problems), threads)
