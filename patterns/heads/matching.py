"""Classifier heads, where what follows the product needs whole rows of it:

product + bias + softmax or log_softmax
product + bias + cross_entropy, or any losses that read one number for each row, with no logits written
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch.fx import Node

from fusepass.engine.nodes import is_contiguous, is_dense, op_name, val
from fusepass.engine.pattern import Blocked, Context, Match, Pattern, Refusal, Turn, reached
from fusepass.epilogue.dtypes import FLOATS
from fusepass.epilogue.primitives import CASTS
from fusepass.patterns.aten.losses import Loss, read_loss
from fusepass.patterns.aten.pointwise import read_step
from fusepass.patterns.aten.products import is_product, products_of, read_product
from fusepass.patterns.aten.softmaxes import find_all, read_logsumexp, read_softmax, with_casts
from fusepass.patterns.aten.views import is_view
from fusepass.patterns.heads.forward_gradients import ReplacementAhead
from fusepass.patterns.heads.logits import OTHER_DIMENSION, Logits, read_logits
from fusepass.patterns.heads.reductions import LossEnding, softmax_ending, unwidened
from fusepass.patterns.region.growth import Region
from fusepass.patterns.region.replacement import Ending, Replacement
from fusepass.patterns.region.selection import with_ancestors

# In a node's `meta["custom"]`, which tracing hands on: why its head was not fused before the split.
LEFT_WHOLE = "fusepass_left_whole"

_ATTENTION = "attention's softmax is left to PyTorch's attention kernels"
# How many nodes a search from a softmax to its product, or from there to its losses, may visit.
_REACH = 48

Fit = tuple[Node, Ending]  # the last member of the region, and what follows it


def match_loss(node: Node, context: Context) -> Match | Refusal | None:
    return _match(node, context, _loss)


def match_loss_ahead(node: Node, context: Context) -> Match | None:
    """Leaves refusing to `match_loss`, which has its turn next."""
    answer = _match(node, context, _loss, ReplacementAhead)
    return answer if isinstance(answer, Match) else None


def match_softmax(node: Node, context: Context) -> Match | Refusal | None:
    return _match(node, context, _softmax)


CROSS_ENTROPY = Pattern("cross_entropy", match_loss, turn=Turn.LOSSES, roots=products_of)
HEADS = (CROSS_ENTROPY, Pattern("softmax", match_softmax, turn=Turn.SOFTMAXES, roots=products_of))
# In no set of patterns: it wastes work unless a backward follows, which only a compiler's graph can tell.
CROSS_ENTROPY_AHEAD = dataclasses.replace(CROSS_ENTROPY, match=match_loss_ahead)


def _match(
    node: Node,
    context: Context,
    fit: Callable[[Region, list[Node]], Fit | None],
    replace: type[Replacement] = Replacement,
) -> Match | Refusal | None:
    # This comes first, because Inductor may since have rewritten the softmax into a form that is not found.
    # A product of the backward inherits the mark.
    if (reason := node.meta.get("custom", {}).get(LEFT_WHOLE)) and "fwd_source_fn_stack" not in node.meta:
        return Refusal(reason)
    normalisers = context.analysis(_normalisers).get(node)
    if not normalisers:
        return None
    product = read_product(node, context)
    if isinstance(product, Refusal):
        return product
    if product.batched:
        is_attention = any(_kind(each) == "softmax" for each in normalisers)
        return Refusal(_ATTENTION if is_attention else "a fused head takes one weight, not a batch of them")
    try:
        region = Region({node: product}, context)
        found = fit(region, [each for each in normalisers if each.users])
    except Blocked as stop:
        return Refusal(str(stop))
    if found is None:
        return None
    last, ending = found
    replacement = replace(region, sorted(with_ancestors([last], region)), ending)
    reason = replacement.why_unfit()
    return Refusal(reason) if reason else replacement.match()


def _normalisers(context: Context) -> dict[Node, list[Node]]:
    """For each product, the softmaxes and losses after it. Those are few, so the search starts there."""
    sources = {node: each.source for node, each in find_all(context.graph).items()}
    losses = context.graph.find_nodes(op="call_function", target=torch.ops.aten.cross_entropy_loss.default)
    sources |= {node: node.all_input_nodes[0] for node in losses}
    found = defaultdict(list)
    for node in sorted(sources):
        for product in filter(is_product, reached([sources[node]], _sources, _REACH)):
            found[product].append(node)
    return found


def _sources(node: Node) -> list[Node]:
    return node.all_input_nodes if is_view(node) or read_step(node) else []


def _kind(node: Node) -> str | None:
    softmax = read_softmax(node)
    return softmax.kind if softmax else None


def _loss(region: Region, normalisers: list[Node]) -> Fit | None:
    """Every loss that reads the same logits as the first that normalises them."""
    readers, stops = _readers(region, normalisers)
    keys = [(unwidened(logits.value), logits.moves) for _, logits in readers]
    normalised = [
        key for key, (loss, logits) in zip(keys, readers, strict=True) if loss.normalises or logits.softmax
    ]
    alike = [reader for key, reader in zip(keys, readers, strict=True) if key in normalised[:1]]
    # A mean of log-probabilities alone is no loss: that softmax is for the other pattern.
    if any(loss.labels or loss.normalises for loss, _ in alike):
        return max(logits.member for _, logits in alike), LossEnding(region, alike)
    if stops:
        raise stops[0]
    return None


def _readers(region: Region, normalisers: list[Node]) -> tuple[list[tuple[Loss, Logits]], list[Blocked]]:
    """The losses that an ending can compute, and why it cannot compute the others."""
    spellings = filter(None, (read_softmax(node) or read_logsumexp(node) for node in normalisers))
    spelt = {node for each in spellings for node in each.interior}
    readers, stops = [], []
    for node in sorted(set(reached([region.root, *normalisers], _tile_users, _REACH)) - spelt):
        try:
            if node.users and (loss := read_loss(node)):
                readers.append((loss, _checked(loss, read_logits(loss.source, loss.dim, region), region)))
        except Blocked as stop:
            if op_name(node) not in ("aten.sum", "aten.mean"):  # those may have nothing to do with a loss
                stops.append(stop)
    return readers, stops


def _tile_users(node: Node) -> Iterable[Node]:
    return node.users if is_product(node) or read_softmax(node) or _sources(node) else ()


def _checked(loss: Loss, logits: Logits, region: Region) -> Logits:
    if (loss.normalises and logits.softmax) or (logits.weight and loss.ignored is not None):
        raise Blocked("the logits are normalised or weighted twice")
    for tensor in filter(None, (loss.result, loss.labels, loss.weight, logits.weight)):
        if not is_dense(tensor) or val(tensor).device != val(region.root).device:
            raise Blocked("the loss's labels and weights must be dense, and on the product's device")
    if any(val(each).dtype not in FLOATS for each in (loss.result, loss.weight, logits.weight) if each):
        raise Blocked("the loss or its weights are not float16, bfloat16 or float32")
    if not is_contiguous(loss.result):
        raise Blocked("the loss's result is not contiguous")
    return logits


def _softmax(region: Region, normalisers: list[Node]) -> Fit | None:
    node, softmax = next(
        ((each, found) for each in normalisers if (found := read_softmax(each))), (None, None)
    )
    if node is None or softmax is None:
        return None
    if region.context.compiled:  # elsewhere a backward may follow, and would read the rounded result
        node, softmax = with_casts(node, softmax)
    if softmax.interior and any(op_name(user).endswith("_") for user in node.users):
        raise Blocked("the softmax's result is overwritten, and a fused backward would need it")
    if softmax.dim != -1:
        raise Blocked(OTHER_DIMENSION)
    if softmax.kind == "softmax" and any(map(is_product, reached(node.users, _mixing_users, _REACH))):
        raise Blocked(f"its softmax goes into another product, and {_ATTENTION}")
    logits = read_logits(softmax.source, -1, region)
    if logits.moves:
        raise Blocked("the softmax reads only some of the product's rows, or in another order")
    if val(node).dtype not in FLOATS or not is_contiguous(node):
        raise Blocked("the softmax's result is float64, or not contiguous")
    return logits.member, softmax_ending(node, softmax, logits)


def _mixing_users(node: Node) -> Iterable[Node]:
    """Between attention's softmax and its second product stand only views, casts and dropout."""
    step = read_step(node)
    passes = is_view(node) or "dropout" in op_name(node) or not op_name(node)
    return node.users if passes or (step and step.op in ("mul", *CASTS)) else ()
