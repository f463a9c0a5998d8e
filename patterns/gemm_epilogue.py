"""The fusions of one product with what follows it:

    product + bias + activation + residual          (forward)
    product + activation gradient + bias gradient   (backward)
    product + any other allow-listed arithmetic

All are one region and one op. They differ in what makes the region worth fusing.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch.fx import Node

from fusepass.engine.nodes import describe
from fusepass.engine.pattern import Context, Match, Pattern, Refusal
from fusepass.ops.gemm import is_fused
from fusepass.patterns.activations import SPELLINGS
from fusepass.patterns.products import is_product, read_product
from fusepass.patterns.region import Region
from fusepass.patterns.replacement import Replacement
from fusepass.patterns.selection import selections
from fusepass.patterns.sides import Blocked
from fusepass.patterns.views import is_view


@dataclass(frozen=True)
class Activation(Pattern):
    """Lets regions hold the activation of this name, and its gradient."""


def match_activation(node: Node, context: Context) -> Match | Refusal | None:
    return _match(node, context, with_activation=True)


def match_arithmetic(node: Node, context: Context) -> Match | Refusal | None:
    return _match(node, context, with_activation=False)


ACTIVATION_PATTERNS = tuple(Activation(name, match_activation) for name in SPELLINGS)
ARITHMETIC = Pattern("arithmetic", match_arithmetic)


def _match(node: Node, context: Context, *, with_activation: bool) -> Match | Refusal | None:
    if not is_product(node):
        return None
    product = read_product(node, context)
    if isinstance(product, Refusal):
        return product
    try:
        region = Region(node, product, context.analysis(_enabled), context)
    except Blocked as stop:
        return Refusal(str(stop))
    has_activation = any(member.role == "activation" for member in region.members.values())
    if has_activation != with_activation:
        return (
            None if has_activation or ARITHMETIC in context.patterns else Refusal(_why_no_activation(region))
        )
    return _largest_fit(region)


def _enabled(context: Context) -> frozenset[str]:
    return frozenset(pattern.name for pattern in context.patterns if isinstance(pattern, Activation))


def _largest_fit(region: Region) -> Match | Refusal:
    reason = None
    for chosen in selections(region):
        if all(region.members[node].role in ("product", "view", "widening", "narrowing") for node in chosen):
            break
        replacement = Replacement(region, chosen)
        reason = replacement.why_unfit()
        if reason is None:
            match = replacement.match()
            if match.label in ("matmul", "matmul+bias"):
                return Refusal("only a bias and casts follow it, which cuBLAS already fuses")
            return match
    return Refusal(reason or _why_nothing(region))


def _why_no_activation(region: Region) -> str:
    return (
        region.stops[0]
        if region.stops
        else "no activation follows it, and `arithmetic` is not in the pattern set"
    )


def _why_nothing(region: Region) -> str:
    if region.stops:
        return region.stops[0]
    readers = ", ".join(sorted({_reader(node) for node in region.foreign_readers})[:3])
    if any(member.role in ("step", "colsum") for member in region.members.values()):
        return f"the steps after it feed {readers or 'other ops'} and fuse better with that"
    return f"no activation or arithmetic follows; it goes to {readers}"


def _reader(node: Node) -> str:
    while is_view(node) and len(node.users) == 1:
        (node,) = node.users
    return "another product" if is_product(node) else "a fused node" if is_fused(node) else describe(node)
