"""Runs a set of patterns over one graph, in place."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch.fx import Graph, Node

from fusepass.engine.many_inputs import in_groups
from fusepass.engine.pattern import Context, Match, Pattern, Refusal
from fusepass.engine.rewrite import apply, why_unsafe
from fusepass.runtime.dispatch.decisions import Decision

# On a fused node: why an earlier pattern, which would have fused more, did not.
WHY_NOT_MORE = "fusepass_why_not_more"


class Outcome(NamedTuple):
    fused: str | None  # the label of what replaced the node
    reason: str | None
    nodes: Collection[Node] = ()  # those whose work the replacement does
    is_miss: bool = True  # as in a `Refusal`
    decision: Decision = Decision()
    declined: Collection[Node] = ()  # those of a match that was not worth it
    made: Collection[Node] = ()  # the replacement
    why_not_bare: str | None = None  # why the product by itself stays PyTorch's, on a device that has its own


def run_patterns(
    graph: Graph, patterns: Sequence[Pattern], *, compiled: bool = False, only_faster: bool = False
) -> dict[Node, Outcome]:
    """Each pattern sees the whole graph before the next one does: it chooses first, and its reason stays."""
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
                unsafe = why_unsafe(node, answer, context)
                decision = answer.decide() if context.only_faster and not unsafe else Decision(unsafe)
                if decision.reason is None:
                    applied = _applied(node, answer, outcomes.get(node, Outcome(None, None)), context)
                    outcomes[node] = applied._replace(decision=decision)
                elif not answer.is_bare:
                    declined = () if unsafe else answer.nodes
                    outcomes.setdefault(node, Outcome(None, decision.reason, (), True, decision, declined))
                elif not unsafe and node in outcomes and not outcomes[node].declined:
                    outcomes[node] = outcomes[node]._replace(why_not_bare=decision.reason)
            elif isinstance(answer, Refusal):
                outcomes.setdefault(node, Outcome(None, answer.reason, is_miss=answer.is_miss))
    return outcomes


def _applied(node: Node, match: Match, earlier: Outcome, context: Context) -> Outcome:
    if (why_not_more := earlier.reason or match.why_not_more) and not match.is_bare:
        node.meta[WHY_NOT_MORE] = why_not_more  # the replacement inherits it, for a later run's report
    reason, made = earlier.reason if match.is_bare else None, apply(node, match, context)
    return Outcome(match.label, reason, match.nodes, earlier.is_miss, made=made)
