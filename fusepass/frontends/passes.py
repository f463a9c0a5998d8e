"""The fusion pass over one graph, with its report. Every front door comes through here."""

from collections.abc import Iterable
from typing import Any

from torch.fx import Graph, GraphModule, Node

from fusepass.engine.nodes import arguments, graph_modules, note_on
from fusepass.engine.pattern import Pattern
from fusepass.engine.rewrite import LABEL, PARTNER, SIDE_GEMM
from fusepass.engine.run import WHY_NOT_MORE, Outcome, run_patterns
from fusepass.epilogue.kinds import LEFT
from fusepass.epilogue.label import backward_label, label, label_with_grads
from fusepass.ops import attention
from fusepass.ops.calls import call_of
from fusepass.ops.gemm import is_fused
from fusepass.ops.loss.forward_gradients import WITH_GRADS
from fusepass.ops.loss.repeated_product import BACKWARD
from fusepass.patterns.aten.products import is_product, operands
from fusepass.patterns.attention.common import label_of
from fusepass.patterns.heads.written import why_written
from fusepass.report import Report
from fusepass.report.drawing.sketch import ORIGIN, Product, Sketch, origin_of, steps_of
from fusepass.report.rows import new_row, traffic, with_decision, with_origin
from fusepass.runtime.dispatch.decisions import decide
from fusepass.runtime.problem import Problem

# The key under which a fused module's `meta` keeps its report, for the message of a failed count.
REPORT = "fusepass_report"
_SKETCH = "fusepass_sketch"

_LABELS: dict[Any, Any] = {BACKWARD: backward_label, WITH_GRADS: label_with_grads}


def checked_patterns(patterns: Iterable[Pattern]) -> tuple[Pattern, ...]:
    hint = "pass a list of patterns, such as fusepass.DEFAULT_PATTERNS"
    if isinstance(patterns, str) or not isinstance(patterns, Iterable):
        raise TypeError(f"patterns is a {type(patterns).__name__}; {hint}")
    patterns = tuple(patterns)
    for pattern in patterns:
        if not isinstance(pattern, Pattern):
            raise TypeError(f"{pattern!r} is not a pattern; {hint}")
    return patterns


def sketch_graph(
    graph: Graph,
    patterns: tuple[Pattern, ...],
    name: str,
    *,
    compiled: bool = False,
    only_faster: bool = False,
) -> Sketch:
    """As `fuse_products`, with the graph as it is afterwards, and as it was before the first of its runs."""
    first = earlier_sketch(graph) or Sketch(name, steps_of(graph), {}, [])
    regions = {each.name: each.region for each in first.products}
    products = [
        each._replace(region=regions.get(each.name) or each.region)
        for each in fuse_products(graph, patterns, name, compiled, only_faster)
    ]
    sketch = graph.output_node().meta[_SKETCH] = Sketch(name, first.before, steps_of(graph), products)
    return sketch


def earlier_sketch(graph: Graph) -> Sketch | None:
    return graph.output_node().meta.get(_SKETCH)


def fuse_products(
    graph: Graph, patterns: tuple[Pattern, ...], name: str, compiled: bool = False, only_faster: bool = False
) -> list[Product]:
    """Rewrites the graph in place. `name` goes in the report's graph column."""
    # Read before the rewrite, which takes the arguments off the nodes it erases.
    reported = (node for node in graph.nodes if is_product(node) or fused_label(node))
    products = {node: [] if LABEL in node.meta else operands(node) for node in reported}
    side_gemm = {node: _side_gemm_factors(node) for node in products}
    outcomes = run_patterns(graph, patterns, compiled=compiled, only_faster=only_faster)
    # A gated node takes the place of two products.
    outcomes |= {node: each for each in outcomes.values() for node in each.nodes if node in products}
    # Where the device declines a fusion, that is the reason for each of its products.
    declined = {
        node: each for each in reversed(outcomes.values()) for node in each.declined if node in products
    }
    outcomes |= {node: each for node, each in declined.items() if not outcomes.get(node, each).fused}
    found = []
    # A user's pattern has a row of its own, unless it holds a product.
    own_rows = [node for node, each in outcomes.items() if products.keys().isdisjoint(each.nodes)]
    for node in sorted({*products, *own_rows}):
        row = new_row(node, name, products.get(node, []))
        outcome = outcomes.get(node) or _untouched(node)
        row["fused"], row["reason"], row["why_not_taken"] = (
            outcome.fused,
            outcome.reason,
            outcome.why_not_bare,
        )
        row["why_not_more"] = _why_not_more(node, outcome)
        if row["why_not_more"] or (outcome.reason and outcome.is_miss):
            row["bytes"] = traffic(node)
        # An earlier run may have fused it, and its decision has been known since.
        problem = problem_of(node) if only_faster and node not in outcomes else None
        row = with_decision(row, decide(problem) if problem else outcome.decision)
        found.append(Product(origin_of(node), list(map(origin_of, outcome.nodes)), row))
        if partner := node.meta.get(PARTNER):
            found.append(Product(partner.get(ORIGIN, origin_of(node)), [], with_origin(row, partner)))
        for meta, factors in side_gemm.get(node, []):
            own, described = with_origin(row, meta), new_row(node, name, factors)
            own["shapes"], own["dtype"] = described["shapes"], described["dtype"]
            found.append(Product(meta.get(ORIGIN, origin_of(node)), [], own))
    return found


def _why_not_more(node: Node, outcome: Outcome) -> str | None:
    if reason := node.meta.get(WHY_NOT_MORE):
        return reason
    fused = next((x for x in (node, *outcome.made) if is_fused(x) or x.target is WITH_GRADS), None)
    # A head that was fused before tracing has its reason in a note.
    return (note_on(fused, WHY_NOT_MORE) or why_written(fused)) if fused else None


def _side_gemm_factors(node: Node) -> list[tuple[dict[str, Any], list[Node]]]:
    """Of a node that an earlier run fused. Tracing keeps only its own origin, which then serves for all."""
    if not (node.args and (is_fused(node) or node.target in _LABELS)):
        return []
    call = call_of(node)
    factors = [list(call.sides[at : at + 2]) for at in call.epilogue.sides_of(LEFT)]
    return list(zip(node.meta.get(SIDE_GEMM) or [node.meta] * len(factors), factors, strict=True))


def problem_of(node: Node) -> Problem | None:
    """What a fused node will ask of its device. A user's pass may add nodes that have no examples."""
    has_examples = is_fused(node) and all("val" in each.meta for each in node.all_input_nodes)
    return call_of(node).foreseen() if has_examples and not call_of(node).epilogue.has_stages else None


def fused_label(node: Node) -> str | None:
    """The label of a node that fusepass wrote."""
    if node.args and node.target in (attention.FORWARD, attention.BACKWARD):
        return label_of(attention.read_call(*arguments(node)))
    name = label if is_fused(node) else _LABELS.get(node.target)
    return name(call_of(node).epilogue) if name and node.args else node.meta.get(LABEL)


def _untouched(node: Node) -> Outcome:
    if name := fused_label(node):
        return Outcome(name, None)
    if not node.users:
        return Outcome(None, "nothing reads its result", is_miss=False)
    return Outcome(None, "none of the patterns that you passed applies to it; add fusepass.DEFAULT_PATTERNS")


def fuse_module(module: GraphModule, patterns: tuple[Pattern, ...]) -> Report:
    """Rewrites a module and its subgraphs in place."""
    report = Report()
    for path, each in graph_modules(module):
        products = fuse_products(each.graph, patterns, f"forward {path}".strip())
        report += [product.row for product in products]
        each.recompile()
    module.meta[REPORT] = report
    return report
