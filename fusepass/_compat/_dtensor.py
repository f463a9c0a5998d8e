"""DTensor without importing it, which takes seconds, and the private name of it that sharding needs."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

_NAME = "torch.distributed.tensor"


def is_among(tensors: Sequence[torch.Tensor]) -> bool:
    module = sys.modules.get(_NAME)
    return module is not None and any(isinstance(tensor, module.DTensor) for tensor in tensors)


def local(tensor: Any) -> Any:
    """This rank's part of a DTensor, or any other tensor itself."""
    return tensor._local_tensor if is_among([tensor]) else tensor


def check_counts_as_replicated(op: Any, tensor: torch.Tensor, mesh: Any) -> None:
    """Raises unless DTensor takes this plain tensor: it is one number, or `implicit_replication` is on."""
    sys.modules[_NAME].DTensor._op_dispatcher._try_replicate_spec_for_scalar_tensor(op, tensor, mesh)
