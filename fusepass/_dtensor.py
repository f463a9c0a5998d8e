"""DTensor without importing it, which takes seconds, and the private name of it that sharding needs."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch

_NAME = "torch.distributed.tensor"


def is_among(tensors: Sequence[torch.Tensor]) -> bool:
    module = sys.modules.get(_NAME)
    return module is not None and any(isinstance(tensor, module.DTensor) for tensor in tensors)


def check_counts_as_replicated(op: Any, tensor: torch.Tensor, mesh: Any) -> None:
    """Raises unless DTensor takes this plain tensor: it is one number, or `implicit_replication` is on."""
    sys.modules[_NAME].DTensor._op_dispatcher._try_replicate_spec_for_scalar_tensor(op, tensor, mesh)


def import_after(name: str) -> None:
    """Imports a module as soon as DTensor has been imported, which may be now or never."""
    if _NAME in sys.modules:
        importlib.import_module(name)
    else:
        sys.meta_path.insert(0, _Follower(name))


class _Follower:
    def __init__(self, name: str) -> None:
        self.name = name

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _NAME else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_both(module: ModuleType) -> None:
                execute(module)
                importlib.import_module(self.name)

            spec.loader.exec_module = execute_both
        return spec
