"""The ways to run a module that are compared."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import ExportedProgram

import fusepass
from bench import cpu, onnx_runtime
from bench.workloads import DTYPE_NAMES, Linear, Tensors

Forward = Callable[..., Tensor]

EAGER, INDUCTOR, AUTOTUNE, CUBLASLT = "eager", "inductor", "max-autotune", "cublaslt"
PRODUCT, BACKEND, EXPORTED = "product", "fusepass", "fusepass-export"
ONEDNN, ONNX_RUNTIME, WIDENED = "onednn", "onnxruntime", "widened"
OWN_PRODUCT, UNFUSED_EXPORT = "fusepass-product", "export"
BARE_PRODUCTS = {PRODUCT, OWN_PRODUCT}  # they leave out the bias and the activation


def _compiled(module: nn.Module, inputs: Tensors, **settings: object) -> Forward:
    # With fullgraph, a graph break or the recompile limit is an error rather than a quiet return to eager.
    return torch.compile(module, fullgraph=True, dynamic=False, **settings)


def _cublaslt(module: nn.Module, inputs: Tensors) -> Forward:
    gelu = module.act is F.gelu
    return lambda x, weight, bias: torch._addmm_activation(bias, x, weight.t(), use_gelu=gelu)


def _onednn(module: nn.Module, inputs: Tensors) -> Forward:
    act, form = ("gelu", "none") if module.act is F.gelu else (module.act.__name__, "")
    return lambda x, weight, bias: torch.ops.mkldnn._linear_pointwise(x, weight, bias, act, [], form)


def _own_product(module: nn.Module, inputs: Tensors) -> Forward:
    return lambda x, weight, bias: torch.ops.fusepass.gemm_epilogue(x, weight.t(), [], "v1; store acc")


def _widened(module: nn.Module, inputs: Tensors) -> Forward:
    """Eager, with each linear layer's product in fp32."""
    linear = F.linear

    def in_fp32(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)

    def forward(*args: Tensor) -> Tensor:
        F.linear = in_fp32  # a TorchFunctionMode would slow every other op
        try:
            return module(*args)
        finally:
            F.linear = linear

    return forward


def fused_program(module: nn.Module, inputs: Tensors) -> ExportedProgram:
    return fusepass.fuse(torch.export.export(module, inputs))


CONTENDERS: dict[str, Callable[[nn.Module, Tensors], Forward]] = {
    EAGER: lambda module, inputs: module,
    INDUCTOR: _compiled,
    # The mode of that name would add CUDA graphs of its own, and leave out the TMA templates.
    AUTOTUNE: partial(_compiled, options={"max_autotune": True, "triton.enable_persistent_tma_matmul": True}),
    CUBLASLT: _cublaslt,
    ONEDNN: _onednn,
    ONNX_RUNTIME: onnx_runtime.contender,
    WIDENED: _widened,
    PRODUCT: lambda module, inputs: lambda x, weight, bias: F.linear(x, weight),
    OWN_PRODUCT: _own_product,
    BACKEND: partial(_compiled, backend="fusepass"),
    UNFUSED_EXPORT: lambda module, inputs: torch.export.export(module, inputs).module(),
    EXPORTED: lambda module, inputs: fused_program(module, inputs).module(),
}
DEFAULT = tuple(name for name in CONTENDERS if name != AUTOTUNE)


def applicable(
    wanted: Sequence[str], module: nn.Module, dtype: torch.dtype, train: bool, device: str
) -> list[str]:
    """Eager comes first and always runs, because its error sets the tolerance for the others."""
    on_cpu, single, fp32 = device == "cpu", isinstance(module, Linear), dtype == torch.float32
    applies = {
        # Its GELU is the tanh form, which passes for the exact one only in 16 bits.
        CUBLASLT: not on_cpu and single and not fp32,
        ONEDNN: on_cpu and single and cpu.onednn_runs(DTYPE_NAMES[dtype]),
        # It cannot be held to narrower vectors, as the others are.
        ONNX_RUNTIME: on_cpu and fp32 and not train and not cpu.is_held() and onnx_runtime.installed(),
        WIDENED: on_cpu and not fp32,
        PRODUCT: single,
        OWN_PRODUCT: on_cpu and single,
        UNFUSED_EXPORT: on_cpu,
    }
    return [name for name in CONTENDERS if name in (EAGER, *wanted) and applies.get(name, True)]


def fused_call(module: nn.Module, inputs: Tensors) -> Callable[[], object]:
    """The one fused op of a layer with its arguments ready, without the module around it."""
    interpreter = torch.fx.Interpreter(
        fused_program(module, inputs).graph_module, garbage_collect_values=False
    )
    interpreter.run(*inputs)
    (node,) = (node for node in interpreter.graph.nodes if str(node.target).startswith("fusepass."))
    args, kwargs = interpreter.fetch_args_kwargs_from_env(node)
    return partial(node.target, *args, **kwargs)
