"""What `explain` finds in a graph: what can fuse, and which of that the backend would take on its device."""

from typing import Any

from torch.fx import Graph, GraphModule

from fusepass.engine.nodes import graph_modules, note_on
from fusepass.engine.pattern import Pattern
from fusepass.frontends.export.programs import copy_module
from fusepass.frontends.passes import earlier_sketch, fuse_products, fused_label, sketch_graph
from fusepass.report.drawing.sketch import Sketch, origin_of
from fusepass.report.rows import Row, is_fusion

# The note on a head that was fused before tracing: why the backend would have left it.
NOT_TAKEN = "fusepass_not_taken"
_MEASURED = ("kernel", "microseconds", "rival", "rival_microseconds", "failure", "timed_at")


def explain_module(module: GraphModule, patterns: tuple[Pattern, ...]) -> list[Sketch]:
    """Rewrites a module and its subgraphs in place."""
    sketches = []
    for path, each in graph_modules(module):
        sketches.append(explain_graph(each.graph, patterns, f"forward {path}".strip(), compiled=False))
        each.recompile()
    return sketches


def explain_graph(graph: Graph, patterns: tuple[Pattern, ...], name: str, compiled: bool) -> Sketch:
    """Rewrites the graph in place, and a copy of it as the backend would."""
    owner: Any = graph.owning_module
    twin, earlier = copy_module(owner), earlier_sketch(graph)
    heads = {origin_of(node): note_on(node, NOT_TAKEN) for node in filter(fused_label, graph.nodes)}
    sketch = sketch_graph(graph, patterns, name, compiled=compiled)
    # What an earlier run fused is fused in the copy too, so only that run can say whether it would be taken.
    decided = {each.name: each.row for each in earlier.products if is_fusion(each.row)} if earlier else {}
    fusions = [product for product in sketch.products if is_fusion(product.row)]
    if any(product.name not in decided for product in fusions):
        on_device = {
            x.name: x.row for x in fuse_products(twin.graph, patterns, name, compiled, only_faster=True)
        }
    for product in fusions:
        if product.name in decided:
            _copy(decided[product.name], product.row, "taken", "why_not_taken", *_MEASURED)
        # The copy lacks a user's pattern whose nodes another fusion has taken there.
        elif product.name in on_device:
            _add_choice(product.row, on_device[product.name], heads.get(product.name))
    return sketch


def _add_choice(row: Row, on_device: Row, why_not_head: str | None) -> None:
    why_less = on_device["why_not_more"] if on_device["fused"] != row["fused"] else None
    row["why_not_taken"] = why_not_head or on_device["reason"] or why_less
    row["taken"] = row["why_not_taken"] is None
    _copy(on_device, row, *_MEASURED)


def _copy(source: Any, row: Any, *keys: str) -> None:
    row.update({key: source[key] for key in keys})
