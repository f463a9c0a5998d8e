"""ONNX Runtime as a contender. This is the only module that needs it."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from fusepass.benchmark.workloads import Tensors

OPSET = 20  # the first with a GELU op


class WithWeights(nn.Module):
    """A layer's weights become constants, as they are in any deployed model, so that they are packed once."""

    def __init__(self, module: nn.Module, weights: Tensors) -> None:
        super().__init__()
        self.module, self.weights = module, nn.ParameterList(weights)

    def forward(self, x: Tensor) -> Tensor:
        return self.module(x, *self.weights)


def installed() -> bool:
    return all(map(find_spec, ("onnxruntime", "onnxscript")))


def contender(module: nn.Module, inputs: Tensors) -> Callable[..., Tensor]:
    import onnxruntime

    whole = WithWeights(module, inputs[1:]).eval()
    exported: Any = torch.onnx.export(
        whole, inputs[:1], input_names=["x"], opset_version=OPSET, verbose=False
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin between the ops of a call, as torch's do, but not into another contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        exported.model_proto.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return lambda x, *weights: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])
