"""A `torch.compile` backend for tests."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch.fx import GraphModule

from fusepass.engine.pattern import Pattern
from fusepass.frontends.compile.fusion import Fusion
from fusepass.frontends.compile.pipeline import compile_graph
from fusepass.frontends.passes import REPORT, checked_patterns
from fusepass.patterns import DEFAULT_PATTERNS
from fusepass.report import Report
from fusepass.report.drawing.sketch import Sketch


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
        return compile_graph(module, inputs, self._fusion, {}, self._record)

    def _record(self, module: GraphModule, is_backward: bool, sketches: list[Sketch]) -> Callable[..., Any]:
        module.meta[REPORT] = Report(product.row for sketch in sketches for product in sketch.products)
        self.report += module.meta[REPORT]
        (self.backward if is_backward else self.forward).append(module)
        return module.forward
