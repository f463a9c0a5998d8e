"""Counts the nodes of a graph, by op or by label."""

import difflib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from tabulate import tabulate
from torch.fx import GraphModule

from fusepass._compat._torch import HigherOrderOperator, OpOverload, OpOverloadPacket
from fusepass.engine.nodes import graph_modules, op_name, overload_name
from fusepass.epilogue.kinds import SOFTMAXES
from fusepass.epilogue.label import FREE_WORDS, WORDS
from fusepass.epilogue.primitives import ACTIVATIONS
from fusepass.frontends.export.programs import copy_module, module_of
from fusepass.frontends.passes import REPORT, fuse_module, fused_label
from fusepass.patterns import DEFAULT_PATTERNS
from fusepass.patterns.activations.recognise import Activations
from fusepass.patterns.activations.spellings import Activation
from fusepass.patterns.aten.softmaxes import read_softmax
from fusepass.patterns.user.names import DEFINED
from fusepass.report.rows import Row
from fusepass.report.table import every_row
from fusepass.testing.recorder import Recorder


def _user_activations() -> list[Activation]:
    return [pattern for pattern in DEFINED.values() if isinstance(pattern, Activation)]


def _names_and_gradients(names: Iterable[str]) -> set[str]:
    return {name + ending for name in names for ending in ("", "_grad")}


class NodeCounts(Counter[str]):
    """Counts by op name and by label. Look up a name, a label or an op; a misspelt one is an error, not 0."""

    def __init__(self, modules: list[GraphModule] | None = None) -> None:
        super().__init__()
        self._overloads: Counter[str] = Counter()
        found: Counter[str] = Counter()
        for module in modules or []:
            for node in module.graph.nodes:
                if isinstance(node.target, OpOverload | HigherOrderOperator):
                    found[op_name(node) or _name(node.target)] += 1
                    self._overloads[overload_name(node)] += 1
                if name := fused_label(node):
                    found[name] += 1
                # A user's pattern may have this name, and is counted by it.
                if (softmax := read_softmax(node)) and softmax.kind not in DEFINED:
                    found[softmax.kind] += 1
            # Looked for separately, so that a user's name for GELU does not hide it from `gelu`.
            for users in ([], *([each] for each in _user_activations())):
                names = _names_and_gradients([each.name for each in users] or ACTIVATIONS)
                found.update(name for name in Activations(module.graph, users).labels() if name in names)
        dict.update(self, sorted(found.items()))

    def __getitem__(self, key: Any) -> int:
        name = _name(key)
        if "." in name:
            return self._overloads[name] if name.count(".") == 2 else dict.get(self, name, 0)
        # As aten.gelu does, `gelu` stands for both of its forms.
        return sum(count for each, count in self.items() if name in (each, each.replace("gelu_tanh", "gelu")))

    def get(self, key: Any, default: Any = None) -> int:
        return self[key]

    def __repr__(self) -> str:
        return dict.__repr__(self)


def count_nodes(graphs: Any) -> NodeCounts:
    """Counts over a program, a GraphModule, a list of them, or all graphs of a Recorder, with subgraphs.

    The keys are ops (`"aten.gelu"`), labels of fused nodes (`"matmul+bias+gelu"`), and labels of the
    activations and softmaxes that are left, in any spelling (`"gelu"`, `"relu_grad"`).
    """
    return NodeCounts([each for module in _modules(graphs) for _, each in graph_modules(module)])


def assert_node_counts(graphs: Any, expected: Mapping[Any, int]) -> None:
    """Fails, with the counts that it found, unless each op or label occurs as often as expected."""
    __tracebackhide__ = True
    if (
        not isinstance(expected, Mapping)
        or not expected
        or not all(type(n) is int for n in expected.values())
    ):
        raise TypeError(
            f'expected counts such as {{"fusepass.gemm_epilogue": 1, "gelu": 0}}, not {expected!r}'
        )
    counts = count_nodes(graphs)
    rows = [(_name(key), wanted, counts[key]) for key, wanted in expected.items()]
    if all(wanted == found for _, wanted, found in rows):
        return
    table = tabulate(
        [(*row, "" if row[1] == row[2] else "<-") for row in rows], ["", "expected", "found", ""]
    )
    message = f"node counts differ\n\n{table}\n\nall counts: {counts}"
    if refusals := [row for row in _report(graphs) if row["reason"]]:
        message += f"\n\nproducts that do not fuse:\n{every_row(refusals)}"
    raise AssertionError(message)


def _modules(graphs: Any) -> list[GraphModule]:
    if isinstance(graphs, Recorder):
        graphs = graphs.forward + graphs.backward
    if not isinstance(graphs, list | tuple):
        return [module_of(graphs)]
    if not graphs:
        raise ValueError(
            "there is no graph to count: call the compiled model first, with gradients for `backward`. "
            "After many backends on one model Dynamo stops compiling it, until torch.compiler.reset()"
        )
    return [module_of(each) for each in graphs]


def _report(graphs: Any) -> Iterator[Row]:
    for module in _modules(graphs):
        yield from module.meta.get(REPORT) or fuse_module(copy_module(module), DEFAULT_PATTERNS)


def _name(key: Any) -> str:
    """The checked name of an op or a label."""
    if isinstance(key, HigherOrderOperator):
        return f"higher_order.{key.name()}"
    if isinstance(key, OpOverload | OpOverloadPacket):
        return str(key)
    if not isinstance(key, str):
        raise TypeError(
            f'count by a name such as "aten.gelu" or an op such as torch.ops.aten.gelu, not {key!r}'
        )
    name = key.replace("::", ".").removeprefix("torch.ops.")
    users = _names_and_gradients(pattern.name for pattern in _user_activations())
    words = WORDS | FREE_WORDS | users
    labels = _names_and_gradients(ACTIVATIONS) | users | {*DEFINED, *map(str, SOFTMAXES)}
    if "." in name:
        _check_op(name)
    elif name.startswith("matmul+"):
        for word in name.split("+")[1:]:
            if word not in words:
                raise ValueError(f"{key!r} is not a label: no step is called {word!r}{_hint(word, words)}")
    elif name not in labels:
        ops = [
            f"{space}.{name}" for space in ("aten", "fusepass") if hasattr(getattr(torch.ops, space), name)
        ]
        raise ValueError(
            f"{key!r} is neither an op such as 'aten.gelu' nor a label such as 'gelu' or 'matmul+bias+gelu'"
            + (f"; did you mean {ops[0]!r}?" if ops else _hint(name, labels))
        )
    return name


def _check_op(name: str) -> None:
    namespace, op, *overload = name.split(".")
    found = getattr(getattr(torch.ops, namespace), op, None)
    if not isinstance(found, OpOverloadPacket | HigherOrderOperator):
        raise ValueError(f"there is no op {name!r}{_hint(op, dir(getattr(torch.ops, namespace)))}")
    overloads = found.overloads() if isinstance(found, OpOverloadPacket) else []
    if overload and ".".join(overload) not in overloads:
        raise ValueError(
            f"there is no op {name!r}; {namespace}.{op} has the overloads {', '.join(overloads)}"
        )


def _hint(word: str, known: Any) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    return f"; did you mean {close[0]!r}?" if close else ""
