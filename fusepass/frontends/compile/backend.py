"""`torch.compile(model, backend="fusepass")`: our pass, then Inductor for all that is left."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from fusepass._compat import _graph_breaks, _inductor
from fusepass.frontends.compile import recorded
from fusepass.frontends.compile.fusion import Fusion
from fusepass.frontends.compile.partitioner import Partitioner
from fusepass.frontends.compile.precompile import choose_for_losses, precompile
from fusepass.frontends.compile.recomputed_steps import keep_steps_after_saved_tensors
from fusepass.frontends.passes import checked_patterns
from fusepass.patterns import DEFAULT_PATTERNS
from fusepass.report.table import cells
from fusepass.runtime import launch
from fusepass.runtime.choosing import fallback
from fusepass.runtime.settings import untime_backward, untimed

log = logging.getLogger("fusepass")


class PostGradPass(_inductor.CustomGraphPass):
    def __init__(self, fusion: Fusion, before: Sequence[Callable[[Graph], None]] = ()) -> None:
        self.fusion, self.before = fusion, before

    def __call__(self, graph: Graph) -> None:
        for other in self.before:
            other(graph)
        sketch = self.fusion.run(graph, is_last=True)
        precompile(graph)
        choose_for_losses(graph)
        _inductor.keep_inputs_of_subgraphs(graph)
        recorded.add(sketch)
        for product in sketch.products:
            log.info("%s", " | ".join(filter(None, cells(product.row))))

    def uuid(self) -> str | None:
        key = self.fusion.uuid(self.before)
        # Inductor's own key leaves out which saved tensors a backward may overwrite. One compiled for
        # retain_graph=True could then get cached code that does, and be wrong the second time.
        return key and f"{key} {_inductor.get_donated_idxs()}"


class PassAlone(PostGradPass):
    """For an Inductor that runs without our partitioner."""

    def __call__(self, graph: Graph) -> None:
        keep_steps_after_saved_tensors(graph)
        super().__call__(graph)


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
        fusion = _pop_fusion(options, module.code)
        settings = _inductor.settings(mode, options)
        self._resets[bool(settings.config.get("triton.cudagraphs"))] = settings.reset
        if on_card := [x.device for x in inputs if isinstance(x, torch.Tensor) and x.is_cuda]:
            _inductor.choose_triton_cache(on_card[0])  # also when a cached graph skips the pass
        has_own_pass = _inductor.setting(settings.config, "post_grad_custom_pre_pass")  # see `_with_fusion`
        is_deterministic = _inductor.setting(settings.config, "deterministic")
        with untimed() if is_deterministic else contextlib.nullcontext():
            finished = (Fusion((), fusion.always) if has_own_pass else fusion).run_early(module)
            patches = _with_fusion(settings.config, fusion)
            compiled: Any = _inductor.compile_fx(module, inputs, config_patches=patches)
        recorded.note_compile()
        if any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs):
            compiled = _inductor.before_backward(compiled, _inductor.resolved)
        return finished(_never_timing(compiled) if is_deterministic else compiled)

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


def _pop_fusion(options: dict[str, Any], graph: str) -> Fusion:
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


def _with_fusion(patches: dict[str, Any], fusion: Fusion) -> dict[str, Any]:
    before = _passes(patches, "post_grad_custom_pre_pass")
    ours: dict[str, Any] = {"post_grad_custom_pre_pass": PostGradPass(fusion, before)}
    if _inductor.setting(patches, "freezing") and not torch.is_grad_enabled() and not before:
        # Freezing hands the products to oneDNN and MKL before any later pass could see them.
        ours = {"joint_custom_post_pass": PostGradPass(fusion, _passes(patches, "joint_custom_post_pass"))}
    # A user's pass expects to see the graph before we do, so then nothing may fuse as early as the split.
    at_split = Fusion((), fusion.always) if before else fusion
    ours["custom_partitioner_fn"] = Partitioner(at_split, _inductor.setting(patches, "custom_partitioner_fn"))
    if fusion.always:
        patches = {"shape_padding": False} | patches  # padding puts a slice between product and epilogue
    return patches | ours


def _passes(patches: dict[str, Any], name: str) -> list[Callable[[Graph], None]]:
    """The user's own, of which Inductor takes none, one or a list."""
    given = _inductor.setting(patches, name) or []
    return list(given) if isinstance(given, list | tuple) else [given]
