"""The ways to run a module that are compared."""

import importlib
import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import ExportedProgram

from fusepass.benchmark import heads, runtimes
from fusepass.benchmark.workloads import DTYPE_NAMES, Linear, Tensors
from fusepass.cpu_kernels.machine import NATIVE
from fusepass.frontends.api import fuse, package

Forward = Callable[..., Tensor]

EAGER, INDUCTOR, AUTOTUNE, CUBLASLT = "eager", "inductor", "max-autotune", "cublaslt"
PRODUCT, BACKEND, EXPORTED = "product", "fusepass", "fusepass-export"
ONEDNN, ONNX_RUNTIME, WIDENED = "onednn", "onnxruntime", "widened"
OWN_PRODUCT, UNFUSED_EXPORT = "fusepass-product", "export"
PACKAGE, CHUNKED_LOSSES = "fusepass-package", ("linear_cross_entropy", "trl")
OPENVINO, FROZEN, ZENTORCH = "openvino", "inductor-frozen", "zentorch"
TUNED, UNQUANTISED = "inductor-tuned", "fusepass-unquantised"
BARE_PRODUCTS = {PRODUCT, OWN_PRODUCT}  # they leave out the bias and the activation


def _compiled(module: nn.Module, inputs: Tensors, **settings: Any) -> Forward:
    # With fullgraph, a graph break or the recompile limit is an error rather than a quiet return to eager.
    return torch.compile(module, fullgraph=True, dynamic=False, **settings)


def _frozen(module: nn.Module, inputs: Tensors, **settings: Any) -> Forward:
    """Dynamo reads this setting too, and no option reaches it."""
    compiled = _compiled(module, inputs, **settings)
    with torch._inductor.config.patch(freezing=True):
        compiled(*inputs)
    return compiled


def _zentorch(module: nn.Module, inputs: Tensors) -> Forward:
    importlib.import_module("zentorch")  # it registers its backend
    return _frozen(module, inputs, backend="zentorch")


def _cublaslt(module: Any, inputs: Tensors) -> Forward:
    gelu = module.act is F.gelu
    return lambda x, weight, bias: torch._addmm_activation(bias, x, weight.t(), use_gelu=gelu)


def _onednn(module: Any, inputs: Tensors) -> Forward:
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
        F.linear = in_fp32  # type: ignore[assignment]  # a TorchFunctionMode would slow every other op
        try:
            return module(*args)
        finally:
            F.linear = linear

    return forward


def fused_program(module: nn.Module, inputs: Tensors) -> ExportedProgram:
    return fuse(torch.export.export(module, inputs))


def _packaged(module: nn.Module, inputs: Tensors) -> Forward:
    with tempfile.TemporaryDirectory() as folder:
        return torch._inductor.aoti_load_package(
            package(torch.export.export(module, inputs), f"{folder}/model.pt2")
        )


CONTENDERS: dict[str, Callable[..., Forward]] = {
    EAGER: lambda module, inputs: module,
    INDUCTOR: _compiled,
    # The mode of that name would add CUDA graphs of its own, and leave out the TMA templates.
    AUTOTUNE: partial(_compiled, options={"max_autotune": True, "triton.enable_persistent_tma_matmul": True}),
    FROZEN: partial(_frozen, options={"freezing": True}),
    TUNED: partial(_frozen, options={"freezing": True, "max_autotune": True}),
    ZENTORCH: _zentorch,
    CUBLASLT: _cublaslt,
    ONEDNN: _onednn,
    ONNX_RUNTIME: runtimes.onnx_runtime,
    OPENVINO: runtimes.openvino,
    WIDENED: _widened,
    PRODUCT: lambda module, inputs: lambda x, weight, bias: F.linear(x, weight),
    OWN_PRODUCT: _own_product,
    BACKEND: partial(_compiled, backend="fusepass"),
    UNQUANTISED: partial(_compiled, backend="fusepass"),
    UNFUSED_EXPORT: lambda module, inputs: torch.export.export(module, inputs).module(),
    EXPORTED: lambda module, inputs: fused_program(module, inputs).module(),
    PACKAGE: _packaged,
    CHUNKED_LOSSES[0]: lambda module, inputs: partial(heads.by_torch, module),
    CHUNKED_LOSSES[1]: lambda module, inputs: partial(heads.by_trl, module),
}


def applicable(
    wanted: Sequence[str], module: nn.Module, dtype: torch.dtype, train: bool, device: str
) -> list[str]:
    """Eager comes first and always runs, because its error sets the tolerance for the others."""
    on_cpu, single, fp32 = device == "cpu", isinstance(module, Linear), dtype == torch.float32
    is_loss = isinstance(module, heads.Head) and module.kind == "loss"
    # These cannot be held to narrower vectors, as the others are.
    is_served = on_cpu and not train and "ATEN_CPU_CAPABILITY" not in os.environ
    has_bf16 = dtype == torch.bfloat16 and any(map(torch.cpu.get_capabilities().get, NATIVE[dtype]))
    applies = {
        # Its GELU is the tanh form, which passes for the exact one only in 16 bits.
        CUBLASLT: not on_cpu and single and not fp32,
        ONEDNN: on_cpu and single and onednn_runs(DTYPE_NAMES[dtype]),
        ONNX_RUNTIME: is_served and fp32 and runtimes.installed(ONNX_RUNTIME),
        OPENVINO: is_served and (fp32 or has_bf16) and runtimes.installed(OPENVINO),
        ZENTORCH: is_served and (fp32 or has_bf16) and find_spec(ZENTORCH) is not None,
        **dict.fromkeys((FROZEN, TUNED, PACKAGE), not train),
        WIDENED: on_cpu and not fp32,
        PRODUCT: single,
        OWN_PRODUCT: on_cpu and single,
        UNFUSED_EXPORT: on_cpu,
        CHUNKED_LOSSES[0]: is_loss and hasattr(F, "linear_cross_entropy"),
        CHUNKED_LOSSES[1]: is_loss and find_spec("trl") is not None,
    }
    return [name for name in CONTENDERS if name in (EAGER, *wanted) and applies.get(name, True)]


def onednn_runs(dtype: str) -> bool:
    """It also runs bf16 on any CPU with AVX-512, by converting."""
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == "fp32" or getattr(torch.ops.mkldnn, f"_is_mkldnn_{dtype}_supported")()
