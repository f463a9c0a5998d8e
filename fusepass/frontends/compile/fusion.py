"""The pass with its options, as pipeline.py runs it."""

import contextlib
import hashlib
import logging
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.fx import Graph, GraphModule

from fusepass import targets
from fusepass._compat import _inductor
from fusepass.engine.nodes import graph_modules, leave_note, note_on
from fusepass.engine.pattern import Pattern
from fusepass.frontends.compile.heads import fuse_heads
from fusepass.frontends.compile.heads.graph_breaks import note_graph_break
from fusepass.frontends.explaining import NOT_TAKEN, explain_graph
from fusepass.frontends.export.programs import copy_module
from fusepass.frontends.passes import sketch_graph
from fusepass.patterns.attention.native import NATIVE
from fusepass.patterns.heads.matching import LEFT_WHOLE
from fusepass.patterns.region.bare import BARE_PRODUCTS
from fusepass.patterns.region.single import ARITHMETIC
from fusepass.report.drawing.sketch import Sketch
from fusepass.runtime.dispatch.decisions import noting_provisional
from fusepass.runtime.settings import source_digest

log = logging.getLogger("fusepass")

# In the `meta` of a fused node: the `Fusion` whose key the compiled graph is cached under.
LOWERED_BY = "fusepass_lowered_by"


@dataclass(frozen=True)
class Fusion:
    """The pass with its options."""

    patterns: tuple[Pattern, ...]
    always: bool
    prefer: str = "speed"
    graph: str = ""  # names the graph of Dynamo's that it is for, if that is known
    generates_code: bool = True
    explains: bool = False  # whether rows also say what would be taken without `always`

    def __post_init__(self) -> None:
        if not isinstance(self.always, bool):
            raise TypeError(f"fusepass's option `always` is True or False, not {self.always!r}")
        if self.prefer not in ("speed", "memory"):
            raise ValueError(f"fusepass's option `prefer` is 'speed' or 'memory', not {self.prefer!r}")

    @property
    def has_own_kernels(self) -> bool:
        """Whether it also takes what has no stored form, and changes no count of nodes."""
        return self.generates_code and ARITHMETIC in self.patterns

    def run(self, graph: Graph, name: str | None = None, is_last: bool = False) -> Sketch:
        name = name or ("backward" if _inductor.is_backward(graph) else "forward")
        if self.explains:
            return explain_graph(graph, self.patterns, name, compiled=True)
        # Bare products wait for the last run, because until then something may still fuse with them.
        patterns = (*self.patterns, *[BARE_PRODUCTS, NATIVE] * (is_last and self.has_own_kernels))
        with self.deciding():
            return sketch_graph(graph, patterns, name, compiled=True, only_faster=not self.always)

    @contextlib.contextmanager
    def deciding(self) -> Iterator[None]:
        """Keeps the graph out of the cache if a later process may decide better."""
        with noting_provisional() as provisional:
            yield
        if provisional:
            # Inductor has computed its key by now. A new salt keeps any later process from asking for that.
            self._salt.parent.mkdir(parents=True, exist_ok=True)
            self._salt.write_text(uuid.uuid4().hex)

    @property
    def _salt(self) -> Path:
        """It lies in Inductor's cache, so it can be written wherever the graph can."""
        return Path(_inductor.cache_dir(), "fusepass", hashlib.sha256(self.graph.encode()).hexdigest())

    def run_early(self, module: GraphModule) -> Callable[[Any], Any]:
        """Fuses the heads of Dynamo's graph, in place. Pass what that is compiled to through the result."""
        note_graph_break(module)
        if self.explains:
            _mark_heads_not_taken(module, self.patterns)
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
        parts += [self._salt.read_text()] if self._salt.exists() else []
        return hashlib.sha256(
            repr((source_digest(), targets.fingerprint(), self.always, self.prefer, parts)).encode()
        ).hexdigest()


def _mark_heads_not_taken(module: GraphModule, patterns: tuple[Pattern, ...]) -> None:
    """The backend decides on heads in Dynamo's graph, so it is asked on a copy of that."""
    twin = copy_module(module)
    graphs = (
        (each.graph, other.graph)
        for (_, each), (_, other) in zip(graph_modules(module), graph_modules(twin), strict=True)
    )
    pairs = [pair for graph, other in graphs for pair in zip(graph.nodes, other.nodes, strict=True)]
    fuse_heads(twin, patterns, only_faster=True)
    for node, other in pairs:
        if reason := note_on(other, LEFT_WHOLE):
            leave_note(node, NOT_TAKEN, reason)
