"""What `explain` finds in a graph: what can fuse, and which of that the backend would take on its device."""

from torch.fx import GraphModule

from fusepass.engine.nodes import graph_modules, note_on
from fusepass.engine.pattern import Pattern
from fusepass.frontends.export.programs import copy_module
from fusepass.frontends.passes import fuse_products, fused_label, sketch_graph
from fusepass.report.drawing.sketch import Sketch, origin_of
from fusepass.report.rows import Row, is_fusion

# The note on a head that was fused before tracing: why the backend would have left it.
NOT_TAKEN = "fusepass_not_taken"
_MEASURED = ("kernel", "microseconds", "rival", "rival_microseconds", "failure", "timed_at")


def explain_module(
    module: GraphModule, patterns: tuple[Pattern, ...], name: str = "forward", *, compiled: bool = False
) -> list[Sketch]:
    """Rewrites a module and its subgraphs in place, and a copy of them as the backend would."""
    sketches = []
    for (path, each), (_, twin) in zip(
        graph_modules(module), graph_modules(copy_module(module)), strict=True
    ):
        title, fused = f"{name} {path}".strip(), filter(fused_label, each.graph.nodes)
        heads = {origin_of(node): note_on(node, NOT_TAKEN) for node in fused}
        sketch = sketch_graph(each.graph, patterns, title, compiled=compiled)
        if fusions := [product for product in sketch.products if is_fusion(product.row)]:
            products = fuse_products(twin.graph, patterns, title, compiled, only_faster=True)
            on_device = {product.name: product.row for product in products}
            for product in fusions:
                _add_choice(product.row, on_device.get(product.name), heads.get(product.name))
        each.recompile()
        sketches.append(sketch)
    return sketches


def _add_choice(row: Row, on_device: Row | None, why_not_head: str | None) -> None:
    if on_device is None:  # a user's pattern, whose nodes another fusion has taken there
        return
    why_less = on_device["why_not_more"] if on_device["fused"] != row["fused"] else None
    row["why_not_taken"] = why_not_head or on_device["reason"] or why_less
    row["taken"] = row["why_not_taken"] is None
    row.update({key: value for key, value in on_device.items() if key in _MEASURED})  # type: ignore[typeddict-item]
