"""Runs a set of patterns over one graph, in place."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch.fx import Graph, Node

from fusepass.engine.many_inputs import in_groups
from fusepass.engine.pattern import Context, Match, Pattern, Refusal
from fusepass.engine.rewrite import apply, why_unsafe


class Outcome(NamedTuple):
    fused: str | None  # the label of what replaced the node
    reason: str | None
    nodes: Collection[Node] = ()  # those whose work the replacement does


def run_patterns(
    graph: Graph, patterns: Sequence[Pattern], *, compiled: bool = False, only_faster: bool = False
) -> dict[Node, Outcome]:
    """Each pattern sees the whole graph before the next one does, so it chooses first."""
    with in_groups(graph):
        return _run(Context(graph, patterns, compiled, only_faster))


def _run(context: Context) -> dict[Node, Outcome]:
    outcomes: dict[Node, Outcome] = {}
    in_turn = sorted(context.patterns, key=lambda each: each.turn)
    for matcher, roots in dict.fromkeys((pattern.match, pattern.roots) for pattern in in_turn):
        for node in roots(context):
            if not node.users:  # erased by an earlier rewrite, or dead from the start
                continue
            answer = matcher(node, context)
            if isinstance(answer, Match):
                reason = why_unsafe(node, answer, context) or (
                    answer.why_slower() if context.only_faster else None
                )
                if reason is None:
                    apply(node, answer, context)
                    earlier = outcomes[node].reason if answer.is_bare and node in outcomes else None
                    outcomes[node] = Outcome(answer.label, earlier, answer.nodes)
                elif not answer.is_bare:
                    outcomes[node] = Outcome(None, reason)
            elif isinstance(answer, Refusal):
                outcomes.setdefault(node, Outcome(None, answer.reason))
    return outcomes
