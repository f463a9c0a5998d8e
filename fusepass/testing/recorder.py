"""A `torch.compile` backend for tests."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch.fx import GraphModule

from fusepass._compat import _inductor
from fusepass.engine.pattern import Pattern
from fusepass.frontends.compile.fusion import Fusion
from fusepass.frontends.compile.partitioner import Partitioner
from fusepass.frontends.passes import checked_patterns, fuse_module
from fusepass.patterns import DEFAULT_PATTERNS
from fusepass.report import Report


class Recorder:
    """Fuses whatever can be fused, on any device, keeps the graphs, and runs them without generating code.

    `forward` and `backward` list the fused GraphModules, and `report` has a row for each of their products.
    """

    def __init__(self, patterns: Iterable[Pattern] = DEFAULT_PATTERNS) -> None:
        self._fusion = Fusion(checked_patterns(patterns), always=True)
        self.forward: list[GraphModule] = []
        self.backward: list[GraphModule] = []
        self.report = Report()

    def __call__(self, module: GraphModule, inputs: Sequence[Any], *, mode: str | None = None) -> Any:
        """`mode` has no effect: it only steers code generation."""
        finished = self._fusion.run_early(module)
        patches = {"custom_partitioner_fn": Partitioner(self._fusion)}
        return finished(_inductor.trace_only(module, inputs, self._record, patches))

    def _record(self, module: GraphModule, is_backward: bool) -> Callable[..., Any]:
        name = "backward" if is_backward else "forward"
        self.report += fuse_module(module, self._fusion.patterns, name, compiled=True)
        (self.backward if is_backward else self.forward).append(module)
        return module.forward
