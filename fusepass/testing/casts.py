"""In float64 a cast may copy where the original does not, or the reverse. A later write would show that."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fusepass.testing.reference import Tape, memory_of

_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "double"}


class Casts(TorchFunctionMode):
    """Run `watching(model)` once under the tape. After that, `repeating(model)` is the model for float64."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape, self._copies = tape, dict[Any, bool]()
        self._seen: list[tuple[Any, torch.Tensor, torch.Tensor, int]] = []

    def watching(self, model: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            with self:
                return model(*args, **kwargs)

        return run

    def repeating(self, model: Callable[..., Any]) -> Callable[..., Any]:
        last_write = {memory: count for count, memory in enumerate(self._tape.writes)}
        for key, source, result, count in self._seen:
            if any(last_write.get(memory_of(x), -1) >= count for x in (source, result)):
                self._copies[key] = result is not source
        self._seen.clear()
        # Only if needed, because PyTorch's transformer layers leave their fast path under such a mode.
        return self.watching(model) if self._copies else model

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling() or getattr(func, "__name__", "").partition(".")[0] not in _CASTS:
            return result
        if not (args and all(torch.is_tensor(x) and x.is_floating_point() for x in (args[0], result))):
            return result
        source, key = args[0], (func, result.shape)
        if not self._copies:
            self._seen.append((key, source, result, len(self._tape.writes)))
        if key not in self._copies:
            return result
        return source if not self._copies[key] else source.clone() if result is source else result
