"""`torch.compile(model, backend="fusepass")`: our pass, then Inductor for all that is left."""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from fusepass import targets
from fusepass._compat import _graph_breaks, _inductor
from fusepass.engine.pattern import Pattern
from fusepass.frontends.compile.heads import fuse_heads
from fusepass.frontends.compile.overwritten_inputs import keep_readers_of_overwritten_inputs
from fusepass.frontends.compile.precompile import precompile
from fusepass.frontends.compile.recomputed_steps import keep_recomputed_steps, keep_steps_after_saved_tensors
from fusepass.frontends.compile.saved_tensors import trim_saved_tensors
from fusepass.frontends.compile.scaled_results import scale_after_products
from fusepass.frontends.passes import checked_patterns, sketch_graph
from fusepass.patterns import DEFAULT_PATTERNS
from fusepass.patterns.region.bare import BARE_PRODUCTS
from fusepass.patterns.region.single import ARITHMETIC
from fusepass.report import Report, report_of
from fusepass.report.drawing.sketch import Sketch, from_json
from fusepass.report.graph_breaks import graph_breaks_of
from fusepass.report.rows import failure_row
from fusepass.report.table import cells
from fusepass.runtime.choosing import fallback
from fusepass.runtime.settings import source_digest, stop_timing

log = logging.getLogger("fusepass")

_REPORT_KEY = "fusepass report "


@dataclass(frozen=True)
class Fusion:
    """The pass with its options."""

    patterns: tuple[Pattern, ...]
    always: bool
    prefer: str = "speed"

    def __post_init__(self) -> None:
        if not isinstance(self.always, bool):
            raise TypeError(f"fusepass's option `always` is True or False, not {self.always!r}")
        if self.prefer not in ("speed", "memory"):
            raise ValueError(f"fusepass's option `prefer` is 'speed' or 'memory', not {self.prefer!r}")

    def run(self, graph: Graph, is_last: bool = False) -> Sketch:
        """Bare products wait for the last run, because until then something may still fuse with them."""
        patterns = (*self.patterns, *[BARE_PRODUCTS] * (is_last and ARITHMETIC in self.patterns))
        name = "backward" if _inductor.is_backward(graph) else "forward"
        return sketch_graph(graph, patterns, name, compiled=True, only_faster=not self.always)

    def run_early(self, module: GraphModule) -> Callable[[Any], Any]:
        """Fuses the heads of Dynamo's graph, in place. Pass what that is compiled to through the result."""
        return fuse_heads(
            module, self.patterns, only_faster=not self.always, for_memory=self.prefer == "memory"
        )

    def uuid(self, others: Sequence[Any]) -> str | None:
        """The cache key of this pass together with the user's own; None turns the cache off."""
        parts = [pattern.fingerprint() for pattern in self.patterns]
        parts += [other.uuid() if hasattr(other, "uuid") else None for other in others]
        # A cache hit would skip the pass, and with it the log that the user asked for.
        if None in parts or log.isEnabledFor(logging.INFO):
            return None
        return hashlib.sha256(
            repr((source_digest(), targets.fingerprint(), self.always, self.prefer, parts)).encode()
        ).hexdigest()


class PostGradPass(_inductor.CustomGraphPass):
    def __init__(self, fusion: Fusion, before: Sequence[Callable[[Graph], None]] = ()) -> None:
        self.fusion, self.before = fusion, before

    def __call__(self, graph: Graph) -> None:
        for other in self.before:
            other(graph)
        sketch = self.fusion.run(graph, is_last=True)
        precompile(graph)
        _inductor.keep_inputs_of_subgraphs(graph)
        _inductor.replayed_counter()[_REPORT_KEY + json.dumps(sketch)] += 1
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


class Partitioner(_inductor.CustomPartitionerFn):
    """Fuses as soon as the graph is split, while both halves are at hand to agree on what is saved."""

    def __init__(self, fusion: Fusion, other: Callable[..., Any] | None = None) -> None:
        self.fusion, self.other = fusion, other

    def __call__(self, gm: GraphModule, joint_inputs: Sequence[object], **kwargs: Any) -> Any:
        keep_readers_of_overwritten_inputs(gm.graph)
        forward, backward = (self.other or _inductor.min_cut_rematerialization_partition)(
            gm, joint_inputs, **kwargs
        )
        keep_recomputed_steps(forward.graph, backward.graph)
        with trim_saved_tensors(forward.graph, backward.graph, kwargs["num_fwd_outputs"]):
            self.fusion.run(forward.graph)
            self.fusion.run(backward.graph)
        scale_after_products(backward.graph)
        precompile(forward.graph, backward.graph)
        for module in forward, backward:
            module.recompile()
        return forward, backward

    def uuid(self) -> str | None:
        return self.fusion.uuid([self.other] if self.other else [])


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
        fusion = _pop_fusion(options)
        settings = _inductor.settings(mode, options)
        self._resets[bool(settings.config.get("triton.cudagraphs"))] = settings.reset
        if settings.config.get("deterministic"):
            stop_timing()
        if on_card := [x.device for x in inputs if isinstance(x, torch.Tensor) and x.is_cuda]:
            _inductor.choose_triton_cache(on_card[0])  # also when a cached graph skips the pass
        has_own_pass = _inductor.setting(settings.config, "post_grad_custom_pre_pass")  # see `_with_fusion`
        finished = (Fusion((), fusion.always) if has_own_pass else fusion).run_early(module)
        compiled = _inductor.compile_fx(module, inputs, config_patches=_with_fusion(settings.config, fusion))
        return finished(_inductor.resolving_gradients(compiled, inputs))

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`, to free CUDA graphs and start the report afresh."""
        for reset in self._resets.values():
            reset()
        for key in _recorded_keys():
            del _inductor.replayed_counter()[key]


backend = Backend()


def register() -> None:
    _inductor.register_backend(backend, name="fusepass")


def _recorded_keys() -> list[str]:
    return [key for key in _inductor.replayed_counter() if key.startswith(_REPORT_KEY)]


def recorded_report() -> Report:
    keys = (key for key in _recorded_keys() for _ in range(_inductor.replayed_counter()[key]))
    sketches = [from_json(key.removeprefix(_REPORT_KEY)) for key in keys]
    report = report_of(sketches, graph_breaks_of(_graph_breaks.stops()))
    # A kernel may also fail after the pass, when it is first called.
    named = {row["failure"] for row in report}
    report += [failure_row(*each) for each in fallback.failures.values() if each.text not in named]
    return report


def _pop_fusion(options: dict[str, Any]) -> Fusion:
    patterns = checked_patterns(options.pop("fusepass.patterns", DEFAULT_PATTERNS))
    always = options.pop("fusepass.always", False)
    prefer = options.pop("fusepass.prefer", "speed")
    for key in options:
        if key.startswith("fusepass") or key in ("prefer", "always", "patterns"):
            raise ValueError(
                f"unknown option {key!r}; fusepass has 'fusepass.prefer', 'fusepass.always' "
                "and 'fusepass.patterns'"
            )
    return Fusion(patterns, always, prefer)


def _with_fusion(patches: dict[str, Any], fusion: Fusion) -> dict[str, Any]:
    before = _inductor.setting(patches, "post_grad_custom_pre_pass") or []
    before = list(before) if isinstance(before, list | tuple) else [before]
    ours: dict[str, Any] = {"post_grad_custom_pre_pass": PostGradPass(fusion, before)}
    # A user's pass expects to see the graph before we do, so then nothing may fuse as early as the split.
    at_split = Fusion((), fusion.always) if before else fusion
    ours["custom_partitioner_fn"] = Partitioner(at_split, _inductor.setting(patches, "custom_partitioner_fn"))
    if fusion.always:
        patches = {"shape_padding": False} | patches  # padding puts a slice between product and epilogue
    return patches | ours
