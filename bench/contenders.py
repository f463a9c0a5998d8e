"""The ways to run a module that are compared."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import ExportedProgram

import fusepass
from bench.workloads import Linear, Tensors

Forward = Callable[..., Tensor]

EAGER, INDUCTOR, AUTOTUNE, CUBLASLT = "eager", "inductor", "max-autotune", "cublaslt"
PRODUCT, BACKEND, EXPORTED = "product", "fusepass", "fusepass-export"


def _compiled(module: nn.Module, inputs: Tensors, **settings: object) -> Forward:
    # With fullgraph, a graph break or the recompile limit is an error rather than a quiet return to eager.
    return torch.compile(module, fullgraph=True, dynamic=False, **settings)


def _cublaslt(module: nn.Module, inputs: Tensors) -> Forward:
    gelu = module.act is F.gelu
    return lambda x, weight, bias: torch._addmm_activation(bias, x, weight.t(), use_gelu=gelu)


def fused_program(module: nn.Module, inputs: Tensors) -> ExportedProgram:
    return fusepass.fuse(torch.export.export(module, inputs))


CONTENDERS: dict[str, Callable[[nn.Module, Tensors], Forward]] = {
    EAGER: lambda module, inputs: module,
    INDUCTOR: _compiled,
    # The mode of that name would add CUDA graphs of its own, and leave out the TMA templates.
    AUTOTUNE: partial(_compiled, options={"max_autotune": True, "triton.enable_persistent_tma_matmul": True}),
    CUBLASLT: _cublaslt,
    PRODUCT: lambda module, inputs: lambda x, weight, bias: F.linear(x, weight),
    BACKEND: partial(_compiled, backend="fusepass"),
    EXPORTED: lambda module, inputs: fused_program(module, inputs).module(),
}
DEFAULT = [name for name in CONTENDERS if name != AUTOTUNE]


def applicable(wanted: Sequence[str], module: nn.Module, dtype: torch.dtype) -> list[str]:
    """Eager comes first and always runs, because its error sets the tolerance for the others."""
    left_out = set() if isinstance(module, Linear) else {CUBLASLT, PRODUCT}
    if dtype == torch.float32:
        left_out.add(CUBLASLT)  # its GELU is the tanh form, which passes for the exact one only in 16 bits
    return [name for name in CONTENDERS if name in {EAGER, *wanted} - left_out]


def fused_call(module: nn.Module, inputs: Tensors) -> Callable[[], object]:
    """The one fused op of a layer with its arguments ready, without the module around it."""
    interpreter = torch.fx.Interpreter(
        fused_program(module, inputs).graph_module, garbage_collect_values=False
    )
    interpreter.run(*inputs)
    (node,) = (node for node in interpreter.graph.nodes if str(node.target).startswith("fusepass."))
    args, kwargs = interpreter.fetch_args_kwargs_from_env(node)
    return partial(node.target, *args, **kwargs)
