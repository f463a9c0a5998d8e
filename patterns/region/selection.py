"""Picks the part of a region that pays. Taking all of it would run into norms and write fp32 tiles."""

from collections.abc import Iterator

from torch.fx import Node

from fusepass.engine.effects import has_one_reader
from fusepass.engine.nodes import val
from fusepass.epilogue.expr import inputs, leaf
from fusepass.patterns.region.growth import Region
from fusepass.patterns.region.steps import reaches_memory


def selections(region: Region) -> Iterator[list[Node]]:
    """Sets of members worth fusing, in graph order: first the largest, then smaller ones to fall back on."""
    members, scaled = region.members, _scaled(region)
    goals = [
        node
        for node, member in members.items()
        if member.role in ("sum", "activation", "gate", "glu", "dropout")
        or node is scaled
        or (member.role not in ("view", "colsum", "mask") and reaches_memory(node))
    ]
    for count in range(len(goals), 0, -1):
        chosen = with_ancestors([*region.products, *goals[:count]], region)
        written = set(goals[:count])
        for node, member in members.items():
            # These cost no further tile: a view, a sum of what is written anyway, a cast that shrinks it.
            if member.role in ("view", "narrowing", "colsum") and member.parents[0] in written:
                written.add(node)
            elif member.role == "view" and member.parents[0] in chosen:
                chosen.add(node)
        yield sorted(chosen | written)


def _scaled(region: Region) -> Node | None:
    """Where the scales and the bias of an int8 product end. Fusing pays up to there, whatever follows."""
    if not region.products[region.root].int8:
        return None
    last, tiles = region.root, set(map(leaf, region.sides.tiles()))
    found = last if val(last).is_floating_point() else None
    for node, member in region.members.items():
        if (
            member.parents != (last,)
            or not has_one_reader(last)
            or not tiles.isdisjoint(inputs(member.values))
        ):
            continue
        if member.role not in ("view", "step", "widening", "narrowing"):
            break
        if member.role in ("step", "narrowing") or (member.role == "widening" and not found):
            found = node
        last = node
    return found


def with_ancestors(goals: list[Node], region: Region) -> set[Node]:
    chosen = set(goals)
    for node in reversed(region.members):
        if node in chosen:
            chosen.update(region.members[node].parents)
    return chosen
