"""ONNX Runtime and OpenVINO as contenders. This is the only module that needs them."""

import copy
import functools
import os
import sys
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fusepass.benchmark.workloads import Layer, Tensors

OPSET = 20  # the first with a GELU op
_PRECISIONS = {torch.float32: "f32", torch.bfloat16: "bf16"}


class WithWeights(nn.Module):
    """A layer's weights become constants, as they are in any deployed model, so that they are packed once."""

    def __init__(self, module: nn.Module, weights: Tensors) -> None:
        super().__init__()
        self.module, self.weights = module, nn.ParameterList(weights)

    def forward(self, x: Tensor) -> Tensor:
        return self.module(x, *self.weights)


def installed(runtime: str) -> bool:
    return all(map(find_spec, (runtime, "onnxscript")))


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x


@functools.lru_cache(1)  # both runtimes read it
def _exported(module: nn.Module, inputs: Tensors) -> tuple[bytes, list[str]]:
    """The model in fp32, and the names of the leading inputs, which are those that it still takes."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before the exporter can load ONNX Runtime
    if isinstance(module, Layer):
        module, inputs = WithWeights(module, inputs[1:]), inputs[:1]
    names = [f"input{index}" for index in range(len(inputs))]
    whole, example = copy.deepcopy(module).float().eval(), tuple(map(_widened, inputs))
    exported: Any = torch.onnx.export(whole, example, input_names=names, opset_version=OPSET, verbose=False)
    return exported.model_proto.SerializeToString(), names


def _feed(names: list[str], inputs: Tensors) -> dict[str, Any]:
    return {name: _widened(x).numpy() for name, x in zip(names, inputs, strict=False)}


def _quantised(model: bytes) -> bytes:
    """As torchao does, it takes only the linear layers, and gives each channel of a weight its own scale."""
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(model)
        quantize_dynamic(path, path, ["MatMul"], per_channel=True)
        return path.read_bytes()


def onnx_runtime(module: nn.Module, inputs: Tensors, int8: bool = False) -> Callable[..., Tensor]:
    model, names = _exported(module, inputs)
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    model = _quantised(model) if int8 else model
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin between the ops of a call, as torch's do, but not into another contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda *inputs: torch.from_numpy(session.run(None, _feed(names, inputs))[0])


def openvino(module: nn.Module, inputs: Tensors) -> Callable[..., Tensor]:
    """It narrows an fp32 model by itself. Its results are left in fp32, and in its own buffer."""
    model, names = _exported(module, inputs)
    # Importing its converter would send a usage event. The runtime does without it, and sends nothing.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    from openvino import Core

    hints = {
        "INFERENCE_PRECISION_HINT": _PRECISIONS[next(module.parameters(), inputs[0]).dtype],
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # it would pin the thread that the other contenders run on
    }
    core = Core()
    request = core.compile_model(core.read_model(model), "CPU", hints).create_infer_request()
    return lambda *inputs: torch.from_numpy(request.infer(_feed(names, inputs), share_outputs=True)[0])
