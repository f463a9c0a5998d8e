"""What a drawing needs to know of a graph, as plain data that keeps no module or weight alive."""

import json
import operator
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from fusepass._compat._torch import pytree
from fusepass.engine.nodes import CAST_OPS, describe, op_name
from fusepass.patterns.aten.views import is_view
from fusepass.report.rows import Row

# A replacement inherits its product's metadata, so this key leads from a new node to its row.
ORIGIN = "fusepass_origin"


class SketchNode(NamedTuple):
    op: str
    inputs: Collection[str]
    origin: str  # the step's own name, or for a new one that of the product it replaced


class Product(NamedTuple):
    name: str
    region: Collection[str]  # the names of the steps that its replacement computes
    row: Row


class Sketch(NamedTuple):
    title: str
    before: dict[str, SketchNode]
    after: dict[str, SketchNode]
    products: list[Product]


def from_json(text: str) -> Sketch:
    """Reads what `json.dumps` made of a sketch."""
    title, *graphs, products = json.loads(text)
    before, after = ({name: SketchNode(*step) for name, step in steps.items()} for steps in graphs)
    return Sketch(title, before, after, [Product(*each) for each in products])


def origin_of(node: Node) -> str:
    return node.meta.get(ORIGIN, node.name)


def steps_of(graph: Graph) -> dict[str, SketchNode]:
    """The nodes that compute a tensor, by name. An edge runs through views and casts."""
    steps: dict[str, SketchNode] = {}
    sources: dict[Node, tuple[str, ...]] = {}
    for node in graph.nodes:
        origin = node.meta.setdefault(ORIGIN, node.name)
        if not node.op.startswith("call") or not _gives_tensors(node):
            sources[node] = ()
        elif node.target is operator.getitem or is_view(node) or op_name(node) in CAST_OPS:
            sources[node] = sources[node.all_input_nodes[0]]
        else:
            inputs = dict.fromkeys(name for each in node.all_input_nodes for name in sources[each])
            steps[node.name] = SketchNode(
                describe(node).rpartition(".")[2].lstrip("_"), tuple(inputs), origin
            )
            sources[node] = (node.name,)
    return steps


def _gives_tensors(node: Node) -> bool:
    # A sparse value, or the result of a subgraph, may have no `val`.
    if "val" not in node.meta:
        return bool(node.users)
    return any(map(torch.is_tensor, pytree.tree_leaves(node.meta["val"])))
