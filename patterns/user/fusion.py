"""`fusepass.pattern`: a fusion from two torch functions, what to match and what to put in its place."""

import functools
import hashlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from fusepass.engine.nodes import is_contiguous, is_dense, shape, val
from fusepass.engine.pattern import Context, Emit, Match, Pattern, Refusal
from fusepass.engine.retrace import emit_graph, stand_ins, trace_at
from fusepass.engine.rewrite import LABEL
from fusepass.patterns.user.cache_key import identity
from fusepass.patterns.user.fusion_checks import check_agreement, check_graphs, check_signatures
from fusepass.patterns.user.names import DEFINED, PatternError, check_name
from fusepass.patterns.user.subgraph import between, bindings, is_incidental

Guard = Callable[..., str | None]

# How many ways to bind the inputs are tried at one node.
_MAX_BINDINGS = 32
# What PyTorch raises for tensors that do not fit an op.
_SHAPE_ERRORS = (RuntimeError, IndexError, ValueError)


def pattern(
    name: str,
    match: Callable[..., Tensor],
    replacement: Callable[..., Tensor],
    example: Sequence[Tensor],
    guards: Sequence[Guard] = (),
) -> Pattern:
    """A pattern that replaces each `match(*tensors)` in a graph with `replacement(*tensors)`.

    A guard takes some of the same parameters, by name, as tensors without data. It returns None to allow the
    rewrite, or the reason against it. The two functions are run and compared on `example` right here.
    """
    fusion = _Fusion(check_name(name), match, replacement, tuple(guards), example)
    DEFINED[name] = _UserPattern(name, fusion.match, fusion.fingerprint)
    return DEFINED[name]


@dataclass(frozen=True)
class _UserPattern(Pattern):
    key: Callable[[], str] = field(repr=False)

    def fingerprint(self) -> str:
        return self.key()


class _Fusion:
    def __init__(
        self, name: str, match: Any, replacement: Any, guards: tuple[Guard, ...], example: Sequence[Tensor]
    ) -> None:
        self.name, self.function, self.replacement, self.guards = name, match, replacement, guards
        self.parameters = check_signatures(match, replacement, guards, example)
        self._example = [x.detach() for x in example]
        self._outline = functools.cache(lambda level: trace_at(self.function, self._example, level))
        check_graphs(self.parameters, self._outline("export"), trace_at(replacement, self._example, "export"))
        if reason := self.why_not(self._example):
            raise PatternError(f"a guard refuses the example: {reason}")
        check_agreement(match, replacement, self._example)

    def match(self, node: Node, context: Context) -> Match | Refusal | None:
        if not is_dense(node) or node.op != "call_function":
            return None
        for level in ("inductor",) if context.compiled else ("export", "aten", "core"):
            for inputs in self._occurrences(node, level):
                reason = self.why_not(stand_ins([val(each) for each in inputs]))
                return Refusal(f"{self.name}: {reason}") if reason else self._replace(node, inputs, level)
        return None

    def _occurrences(self, node: Node, level: str) -> Iterator[list[Node]]:
        outline = self._outline(level)
        for loose in itertools.islice(bindings(outline, node, exact=False), _MAX_BINDINGS):
            # An input that gives only its dtype, as to type_as, is gone from a decomposed graph.
            inputs: Any = [loose.get(each) for each in outline.find_nodes(op="placeholder")]
            if not all(map(is_dense, inputs)):
                continue
            try:
                traced = trace_at(self.function, [val(each) for each in inputs], level)
            except _SHAPE_ERRORS:
                continue  # the function does not take tensors of these shapes, so they are not its inputs
            given = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
            if any(given.items() <= exact.items() for exact in bindings(traced, node, exact=True)):
                yield inputs

    def why_not(self, tensors: Sequence[Tensor]) -> str | None:
        by_name = dict(zip(self.parameters, tensors, strict=True))
        for guard in self.guards:
            try:
                reason = guard(**{name: by_name[name] for name in inspect.signature(guard).parameters})
            except GuardOnDataDependentSymNode:
                return "a guard depends on a dynamic size; have it test only sizes that are static"
            except Exception as error:
                shapes = {name: list(x.shape) for name, x in by_name.items()}
                raise PatternError(f"a guard of {self.name} failed on {shapes}: {error!r}") from error
            if not isinstance(reason, str | None):
                raise PatternError(f"a guard of {self.name} returned {reason!r}; return None, or a reason")
            if reason is not None:
                return reason
        return None

    def _replace(self, root: Node, inputs: list[Node], level: str) -> Match | Refusal:
        try:
            traced = trace_at(self.replacement, [val(each) for each in inputs], level)
        except _SHAPE_ERRORS as error:
            return Refusal(
                f"{self.name}: the replacement does not take these tensors ({str(error).splitlines()[0]})"
            )
        result: Any = traced.output_node().args[0]
        if _layout(result) != _layout(root):
            return Refusal(
                f"{self.name}: the replacement gives another shape, dtype or layout than the match"
            )

        def build(emit: Emit) -> list[Node]:
            made = emit_graph(traced, inputs, emit)
            made.meta |= {"val": val(root), LABEL: self.name}
            return [made]

        nodes = between(root, inputs)
        costly = [node for node in nodes if node.all_input_nodes and not is_incidental(node)]
        return Match(self.name, nodes=nodes, costly=costly, inputs=inputs, outputs=[root], build=build)

    def fingerprint(self) -> str:
        traces = [str(trace_at(each, self._example, "export")) for each in (self.function, self.replacement)]
        functions = (self.function, self.replacement, *self.guards)
        return hashlib.sha256(
            repr((self.name, traces, [identity(each) for each in functions])).encode()
        ).hexdigest()


def _layout(node: Node) -> tuple[Any, ...]:
    strides = None if is_contiguous(node) else str(val(node).stride())
    return shape(node), val(node).dtype, val(node).device, strides
