"""Classifier heads, where what follows the product needs whole rows of it:

product + bias + softmax or log_softmax
product + bias + whatever makes one number of each row, such as a cross-entropy, with no logits written
"""

import contextlib
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusepass.engine.nodes import is_contiguous, is_dense, note_on, op_name, overload_name, shape, val
from fusepass.engine.pattern import Blocked, Context, Match, Pattern, Refusal, Turn
from fusepass.engine.rewrite import erasable
from fusepass.engine.search import reached
from fusepass.epilogue.dtypes import FLOATS
from fusepass.epilogue.kinds import ROWMAX, ROWSUMEXP
from fusepass.epilogue.primitives import CASTS
from fusepass.patterns.aten.pointwise import read_step
from fusepass.patterns.aten.product_forms import Product
from fusepass.patterns.aten.products import is_product, products_of, read_product
from fusepass.patterns.aten.softmaxes import find_all, read_logsumexp, read_softmax, reduced_dim, with_casts
from fusepass.patterns.aten.views import broadcast_source, is_view
from fusepass.patterns.heads.losses import is_loss, read_loss
from fusepass.patterns.heads.reading import OTHER_DIMENSION, Reader, stands_between
from fusepass.patterns.heads.results import LossHead, SoftmaxHead
from fusepass.patterns.heads.rows import read_move
from fusepass.patterns.heads.steps import read_head_step
from fusepass.patterns.heads.values import Place, is_reduced, reads
from fusepass.patterns.heads.written import SMALLEST_VOCABULARY
from fusepass.patterns.region.growth import Region
from fusepass.patterns.region.replacement import Head, Replacement
from fusepass.patterns.region.selection import with_ancestors
from fusepass.patterns.region.sums import SUMS

# The note on a product: why its head was not fused before the split.
LEFT_WHOLE = "fusepass_left_whole"

_ATTENTION = "it is part of an attention; call F.scaled_dot_product_attention or flex_attention for that"
# How many nodes a search from a softmax to its product may visit, and one from there to its losses.
_REACH, _LARGEST_HEAD = 48, 4096
_WITH_ITEMS = ("aten.max", "aten.nll_loss_forward")


def match_loss(node: Node, context: Context) -> Match | Refusal | None:
    return _match(node, context, _loss)


def match_softmax(node: Node, context: Context) -> Match | Refusal | None:
    return _match(node, context, _softmax)


CROSS_ENTROPY = Pattern("cross_entropy", match_loss, turn=Turn.LOSSES, roots=products_of)
HEADS = (CROSS_ENTROPY, Pattern("softmax", match_softmax, turn=Turn.SOFTMAXES, roots=products_of))


def _match(
    node: Node, context: Context, fit: Callable[[Region, list[Node]], Head | None]
) -> Match | Refusal | None:
    # This comes first, because Inductor may since have rewritten the softmax into a form that is not found.
    if reason := note_on(node, LEFT_WHOLE):
        return Refusal(reason)
    # Both at once, because they read nodes that the first rewrite may erase.
    normalisers, obstacle = context.analysis(_normalisers).get(node), context.analysis(_obstacles).get(node)
    if not normalisers:
        return Refusal(stands_between(obstacle)) if obstacle else None
    product = read_product(node, context)
    if isinstance(product, Refusal):
        return product
    if product.batched:
        is_attention = any((found := read_softmax(each)) and found.kind == "softmax" for each in normalisers)
        return Refusal(
            _ATTENTION if is_attention else "the head has a batch of weights, and a fused head takes only one"
        )
    try:
        region = Region({node: product}, context, sums=SUMS in context.patterns, draws=False)
        head = fit(region, [each for each in normalisers if each.users])
    except Blocked as stop:
        return Refusal(str(stop))
    if head is None:
        return None
    members = (
        each for each in head.nodes if each in region.members and region.members[each].role != "colsum"
    )
    replacement = Replacement(region, sorted(with_ancestors([node, *members], region)), head)
    reason = replacement.why_unfit()
    return Refusal(reason) if reason else replacement.match()


def _normalised(context: Context) -> dict[Node, list[Node]]:
    """For each softmax and loss, the nodes that lead to it. Those are few, so the search starts there."""
    sources = {node: each.source for node, each in find_all(context.graph).items()}
    for node in context.graph.nodes:
        if op_name(node) == "aten.cross_entropy_loss" or _picks_token(node):
            sources[node] = node.all_input_nodes[0]
    return {node: reached([sources[node]], _sources, _REACH) for node in sorted(sources)}


def _normalisers(context: Context) -> dict[Node, list[Node]]:
    """For each product, the softmaxes and losses after it."""
    found = defaultdict(list)
    for node, before in context.analysis(_normalised).items():
        for product in filter(is_product, before):
            found[product].append(node)
    return found


def _obstacles(context: Context) -> dict[Node, Node]:
    """For each product over a vocabulary, an op that no head can compute, on its way to a softmax or loss."""
    found: dict[Node, Node] = {}
    for node in (each for before in context.analysis(_normalised).values() for each in before):
        if not (_sources(node) or is_product(node)):
            call = node.all_input_nodes[0] if node.target is operator.getitem else node
            before = reached(filter(_has_vocabulary, call.all_input_nodes), _sources, _REACH)
            found |= dict.fromkeys(filter(is_product, before), call)
    return found


def _has_vocabulary(node: Node) -> bool:
    return is_dense(node) and statically_known_true((val(node).shape or (1,))[-1] >= SMALLEST_VOCABULARY)


def _picks_token(node: Node) -> bool:
    """An argmax by itself is worth fusing only over a vocabulary."""
    return op_name(node) == "aten.argmax" and _has_vocabulary(node.all_input_nodes[0])


def _sources(node: Node) -> list[Node]:
    if op_name(node) == "aten.index":  # so that one which cannot fuse gets its reason
        return node.all_input_nodes[:1]
    is_broadcast = op_name(node) == "aten.broadcast_tensors" or broadcast_source(node)
    return node.all_input_nodes if is_broadcast or is_view(node) or read_step(node) or read_move(node) else []


def _keeps_classes(node: Node) -> bool:
    return bool(_sources(node) or read_softmax(node) or read_head_step(node)) or op_name(node) == "aten.stack"


def _following(roots: Collection[Node], passes: Callable[[Node], bool]) -> set[Node]:
    """The roots, and their users for as long as those pass. The first that do not are included."""
    return set(
        reached(roots, lambda node: node.users if node in roots or passes(node) else (), _LARGEST_HEAD)
    )


def _loss(region: Region, normalisers: list[Node]) -> Head | None:
    """All that makes one number of each row of the logits, if some of that normalises them."""
    if others := _other_heads(region):
        if _is_frozen(region.root, region.products[region.root]) and not all(
            itertools.starmap(_is_frozen, others.items())
        ):
            return None  # the head that trains is the kernel's own product
        with contextlib.suppress(Blocked):  # the others' logits may still be read from memory
            head = _losses(region, normalisers, others)
            if head and erasable(head.nodes, head.results).issuperset(others.keys() & head.nodes):
                return head
    return _losses(region, normalisers, {})


def _tiles(products: Collection[Node]) -> set[Node]:
    """The nodes that have every class, and the first that read those."""
    return _following(products, lambda node: _keeps_classes(node) or op_name(node) in _WITH_ITEMS)


def _other_heads(region: Region) -> dict[Node, Product]:
    """Products of the same shape whose logits meet these, as a teacher's do."""
    tiles = _tiles([region.root])
    met = (
        each
        for node in tiles
        if node not in region.members
        for each in node.all_input_nodes
        if each not in tiles
    )
    sources = (
        node
        for each in met
        for node in reached([each], lambda x: x.all_input_nodes if _keeps_classes(x) else [], _REACH)
    )
    alike = {
        node
        for node in sources
        if is_product(node) and node not in tiles and shape(node) == shape(region.root)
    }
    found = {node: read_product(node, region.context) for node in sorted(alike)}
    return {
        node: each
        for node, each in found.items()
        if isinstance(each, Product)
        and not each.batched
        and each.alpha == each.beta == 1
        and val(node).device == val(region.root).device
    }


def _is_frozen(node: Node, product: Product) -> bool:
    return any(all(op_name(each) == "aten.detach" for each in nodes) for nodes in (node.users, [product.a]))


def _losses(region: Region, normalisers: list[Node], others: dict[Node, Product]) -> Head | None:
    tiles = _tiles([region.root, *others])
    reader = Reader(
        region, _following(tiles, lambda node: _keeps_classes(node) or is_loss(node)), read_loss, others
    )
    spellings = filter(None, (read_softmax(node) or read_logsumexp(node) for node in reader.follows))
    spelt = {node for each in spellings for node in each.interior}
    losses, stops = [], []
    for node in sorted({*tiles, *filter(read_logsumexp, reader.follows)} - spelt):
        try:
            if node.users and is_loss(node) and _checked(reader, node):
                losses.append(node)
        except Blocked as stop:
            # Any other sum may have nothing to do with a loss.
            if op_name(node) not in ("aten.sum", "aten.mean") or _sums_a_softmax(node, normalisers):
                stops.append(stop)
    is_argmax = all(map(_picks_token, normalisers))
    if not any(reads(reader.value(node).expr, ROWMAX if is_argmax else ROWSUMEXP) for node in losses):
        if stops and not is_argmax:
            raise stops[0]
        return None
    head = LossHead(reader, [*losses, *_differences(reader, losses)])
    head.left_out = str(stops[0]) if stops else None
    return None if is_argmax and region.root not in erasable(head.nodes, head.results) else head


def _sums_a_softmax(node: Node, normalisers: list[Node]) -> bool:
    is_along_rows = overload_name(node) == "aten.sum.dim_IntList" and reduced_dim(node) == -1
    return is_along_rows and node in _tiles(normalisers)


def _checked(reader: Reader, node: Node) -> bool:
    reader.value(node)
    if not is_contiguous(node):
        raise Blocked("the loss's result is not contiguous; make the logits contiguous first")
    return True


def _differences(reader: Reader, losses: list[Node]) -> list[Node]:
    """Such as a logit less its logsumexp. Taken before any rows are dropped, one gradient serves both."""
    found = []
    for node in sorted(_following(losses, is_view)):
        with contextlib.suppress(Blocked):  # it then stays in the graph
            if (
                op_name(node) in ("aten.sub", "aten.add")
                and not reader.value(node).is_tile
                and _checked(reader, node)
            ):
                found.append(node)
    return [node for node in found if node not in losses]


def _softmax(region: Region, normalisers: list[Node]) -> Head | None:
    node, softmax = next(
        ((each, found) for each in normalisers if (found := read_softmax(each))), (None, None)
    )
    if node is None or softmax is None:
        return None
    if region.context.compiled:  # elsewhere a backward may follow, and would read the rounded result
        node, softmax = with_casts(node, softmax)
    if softmax.interior and any(op_name(user).endswith("_") for user in node.users):
        raise Blocked(
            "the softmax's result is overwritten, and a fused backward needs it; write out of place"
        )
    if softmax.dim != -1:
        raise Blocked(OTHER_DIMENSION)
    if softmax.kind == "softmax" and any(map(is_product, reached(node.users, _mixing_users, _REACH))):
        raise Blocked(
            "the softmax goes into another product, which needs all of it; "
            "for an attention, call F.scaled_dot_product_attention"
        )
    reader = Reader(region, _following([region.root], _keeps_classes), read_loss, {})
    logits = reader.tile(softmax.source, -1)
    if logits.place != Place() or logits.detached or is_reduced(logits.expr):
        raise Blocked(
            "the softmax reads the logits after they are sliced, reordered, detached or normalised; "
            "do that to the hidden states, or after the softmax"
        )
    if val(node).dtype not in FLOATS or not is_contiguous(node):
        raise Blocked("the softmax's result is float64 or not contiguous, which a fused kernel cannot write")
    return SoftmaxHead(reader, node, softmax, logits.expr)


def _mixing_users(node: Node) -> Iterable[Node]:
    """Between attention's softmax and its second product stand only views, casts and dropout."""
    step = read_step(node)
    passes = is_view(node) or "dropout" in op_name(node) or not op_name(node)
    return node.users if passes or (step and step.op in ("mul", *CASTS)) else ()
