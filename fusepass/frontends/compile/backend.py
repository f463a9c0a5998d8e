"""`torch.compile(model, backend="fusepass")`: our pass, then Inductor for all that is left."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fusepass._compat import _graph_breaks, _inductor
from fusepass.frontends.compile import recorded
from fusepass.frontends.compile.fusion import Fusion
from fusepass.frontends.compile.pipeline import compile_graph
from fusepass.frontends.passes import checked_patterns
from fusepass.patterns import DEFAULT_PATTERNS
from fusepass.runtime import launch
from fusepass.runtime.settings import untime_backward, untimed
from fusepass.runtime.verdicts import fallback


class Backend:
    __name__ = "fusepass"

    def __init__(self) -> None:
        self._resets: dict[bool, Callable[[], None]] = {}

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
        name: str | None = None,
    ) -> Any:
        _graph_breaks.catch_up()
        options = dict(options or {})
        fusion = pop_fusion(options, module.code)
        settings = _inductor.settings(mode, options)
        self._resets[bool(settings.config.get("triton.cudagraphs"))] = settings.reset
        if on_gpu := [x.device for x in inputs if isinstance(x, torch.Tensor) and x.is_cuda]:
            _inductor.choose_triton_cache(on_gpu[0])  # also when a cached graph skips the pass
        is_deterministic = _inductor.setting(settings.config, "deterministic")
        with untimed() if is_deterministic else contextlib.nullcontext():
            compiled = compile_graph(module, inputs, fusion, settings.config)
        recorded.note_compile()
        return _never_timing(compiled) if is_deterministic else compiled

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`, to free CUDA graphs and start the report afresh."""
        for reset in self._resets.values():
            reset()
        recorded.forget()
        if fallback.failures:  # their cause may have passed
            launch.forget_plans()


backend = Backend()


def register() -> None:
    _inductor.register_backend(backend, name="fusepass")


def _never_timing(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Its ops choose their kernels when they first run, and by then Inductor's option is no longer set."""
    return untimed()(_inductor.before_backward(compiled, lambda _: untime_backward()))


def pop_fusion(options: dict[str, Any], graph: str) -> Fusion:
    patterns = checked_patterns(options.pop("fusepass.patterns", DEFAULT_PATTERNS))
    always = options.pop("fusepass.always", False)
    prefer = options.pop("fusepass.prefer", "speed")
    for key in options:
        if key.startswith("fusepass") or key in ("prefer", "always", "patterns"):
            raise ValueError(
                f"unknown option {key!r}; fusepass has 'fusepass.prefer', 'fusepass.always' "
                "and 'fusepass.patterns'"
            )
    return Fusion(patterns, always, prefer, graph)
