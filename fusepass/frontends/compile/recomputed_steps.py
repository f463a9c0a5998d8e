"""Keeps steps out of a forward kernel where the backward repeats them, and meets their saved maximum.

A kernel would round them otherwise. A softmax's probability near 1 would then be off by its logit's last bit,
which is 6% in bf16 at 16, and the gradient of `amax` would find no value that equals the maximum.
"""

from collections.abc import Callable, Iterable, Iterator

from torch import Tag
from torch.fx import Graph, Node

from fusepass.engine.nodes import CAST_OPS, is_tensor, op_name, val
from fusepass.engine.search import reached
from fusepass.patterns.aten.pointwise import read_step
from fusepass.patterns.aten.products import is_product
from fusepass.patterns.aten.views import is_view
from fusepass.patterns.region.growth import STAYS

_EXTREMES = {
    f"aten.{name}"
    for name in ("amax", "amin", "max", "min", "median", "nanmedian", "scatter_reduce", "index_reduce")
}
_REASON = (
    "the backward computes these steps again and holds them to a saved maximum, so they must round alike"
)


def keep_recomputed_steps(forward: Graph, backward: Graph) -> None:
    """The partitioner gives a node the same name in both graphs."""
    repeated = {node.name: node for node in backward.nodes if node.op == "call_function"}
    # Any test for equality counts, whichever op's gradient it serves.
    tests = (x for x in backward.nodes if op_name(x) in ("aten.eq", "aten.ne") and len(x.all_input_nodes) > 1)
    operands = (each for test in tests for each in test.all_input_nodes)
    compared = {node.name for node in reached(operands, _sources)} & repeated.keys()

    def is_repeated(node: Node) -> bool:
        return node.name in repeated or op_name(node) in CAST_OPS

    chains = [chain for _, chain in _chains(forward, is_repeated) if _is_narrow(chain)]
    chains += [
        _chain([node], is_repeated) for node in forward.nodes if node.name in compared and _is_reduced(node)
    ]
    for chain in chains:
        # Where a checkpoint repeats the product too, both graphs fuse it alike.
        if not any(is_product(node) for node in chain if node.name in repeated):
            _keep(node for node in chain if node.name in repeated)


def keep_steps_after_saved_tensors(graph: Graph) -> None:
    """With no backward at hand, any output may be saved, and the steps after it repeated."""
    outputs = set(graph.output_node().all_input_nodes)

    def is_saved(node: Node) -> bool:
        return node in outputs or any(user in outputs and is_view(user) for user in node.users)

    for extreme, chain in _chains(graph, lambda node: not is_saved(node)):
        is_shift = any(op_name(user) == "aten.sub" for user in extreme.users)
        if any(map(is_saved, chain)) and (_is_narrow(chain) or not is_shift):
            _keep(node for node in chain if not is_saved(node))


def _chains(graph: Graph, is_repeated: Callable[[Node], bool]) -> Iterator[tuple[Node, list[Node]]]:
    """Each extreme, with the repeated steps before it and what those start from."""
    for extreme in (node for node in graph.nodes if op_name(node) in _EXTREMES):
        yield extreme, _chain(extreme.all_input_nodes, is_repeated)


def _chain(last: list[Node], is_repeated: Callable[[Node], bool]) -> list[Node]:
    return list(filter(is_tensor, reached(last, lambda node: _sources(node) if is_repeated(node) else [])))


def _sources(node: Node) -> list[Node]:
    return node.all_input_nodes if is_view(node) or _is_step(node) else []


def _is_reduced(node: Node) -> bool:
    """And not only compared element by element, as for a tie in `maximum`, where either side will do."""
    return any(user.op != "output" and not _sources(user) for user in node.users)


def _is_step(node: Node) -> bool:
    return bool(read_step(node)) or Tag.pointwise in getattr(node.target, "tags", ())


def _is_narrow(chain: list[Node]) -> bool:
    return any(val(node).dtype.itemsize == 2 for node in chain)


def _keep(nodes: Iterable[Node]) -> None:
    for node in filter(_is_step, nodes):
        node.meta[STAYS] = _REASON
