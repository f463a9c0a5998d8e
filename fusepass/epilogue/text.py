"""The text form of an epilogue, which is the fused op's string argument and is stored in `.pt2` files.

    v1; s0: row; t0 = bias(acc, s0); t1 = gelu(t0); store t1

Calls do not nest, so parsing is one pass over a text of bounded size. docs/format.md has the grammar.
"""

import functools
import re
from collections.abc import Sequence
from typing import cast

from fusepass.epilogue.expr import ACC, ACC2, Expr, call, const, inputs, side, walk
from fusepass.epilogue.int8 import (
    ELEMENT,
    MAX_PROLOGUE_STEPS,
    MAX_ROW_VALUES,
    PROLOGUE_INPUTS,
    PROLOGUE_STEPS,
    Int8,
)
from fusepass.epilogue.kinds import (
    COLSUM,
    INDICES,
    LABELS,
    LEFT,
    OF_WEIGHTS,
    OUTPUT_KINDS,
    RIGHT,
    ROW_REDUCTIONS,
    ROWMAX,
    ROWSUM,
    ROWSUMEXP,
    SEED,
    SIDE_KINDS,
    STORE,
    SideKind,
)
from fusepass.epilogue.primitives import CLAMPS, NAMED, PRIMITIVES
from fusepass.epilogue.program import (
    MAX_OUTPUTS,
    MAX_OUTPUTS_OF_LOSS,
    MAX_SIDES,
    MAX_STEPS,
    MAX_STEPS_OF_LOSS,
    Epilogue,
    Output,
    result,
)

VERSION = 5
MAX_LENGTH = 16384

_ADDED_IN = {
    2: "labels, row reductions and softmax",
    3: "clamp_min and clamp_max",
    4: "the features that this epilogue uses",
    5: "int8 operands",
}
_VERSION = re.compile(r"v([0-9]{1,6})")
_SIDE = re.compile(rf"(\w+): ({'|'.join(SIDE_KINDS)})", re.ASCII)
_STEP = re.compile(r"(\w+) = (\w+)(?:\[(\w{1,64})\])?\(([^()]*)\)", re.ASCII)
_OUTPUT = re.compile(rf"({'|'.join(OUTPUT_KINDS)}|rowshifted) (\w+|1\.0)(?:, (\w+))?", re.ASCII)
_INT8 = re.compile(r"int8|int8_weights(?: ([0-9]{1,9}) ([0-9]{1,9}))?")
_QUANTISE = re.compile(r"quantise (\w+(?:, \w+)*)", re.ASCII)
_RESULT = re.compile(r"r(0|[1-9][0-9]?)")
_NUMBER = re.compile(r"nan|-?(inf|[0-9]+(\.[0-9]+)?(e[-+]?[0-9]+)?)")


class EpilogueError(ValueError):
    """An epilogue that cannot be read, or that does not fit the tensors it is given."""


@functools.lru_cache(maxsize=1024)
def to_text(epilogue: Epilogue) -> str:
    names = {step: f"t{index}" for index, step in enumerate(epilogue.steps)}

    def name(expr: Expr) -> str:
        return names.get(expr) or str(expr.value)

    statements = [f"v{_oldest_version(epilogue)}", *([] if epilogue.autocast else ["no_autocast"])]
    statements += ["interleaved"] * epilogue.interleaved
    statements += _int8_statements(epilogue.int8) if epilogue.int8 else []
    statements += [f"{name(value)}: {kind}" for value, kind in epilogue.side_kinds.items()]
    for step in names:
        op = f"{step.op}[{step.value}]" if step.value else step.op
        statements.append(f"{name(step)} = {op}({', '.join(map(name, step.args))})")
    for parts in epilogue.results:
        values = ", ".join(name(epilogue.values[index]) for index in parts)
        statements.append(f"{epilogue.outputs[parts[0]].kind} {values}")
    return "; ".join(statements)


def _int8_statements(form: Int8) -> list[str]:
    if not form.is_integer:
        return ["int8_weights" + " {} {}".format(*form.block) * any(form.block)]
    names = {step: f"p{index}" for index, step in enumerate(x for x in walk(form.prologue) if x.args)}

    def listed(values: Sequence[Expr]) -> str:
        return ", ".join(names.get(each) or str(each.value) for each in values)

    steps = [f"{name} = {step.op}({listed(step.args)})" for step, name in names.items()]
    return ["int8", *steps, *[f"quantise {listed(form.prologue)}"] * bool(form.prologue)]


def _oldest_version(epilogue: Epilogue) -> int:
    """Text is written in the oldest version that can say it, so that older releases open what they can."""
    if epilogue.int8:
        return 5
    has_new_form = epilogue.has_stages or epilogue.interleaved or not epilogue.is_plain
    if has_new_form or _is_large(epilogue) or any(step.op == "detach" for step in epilogue.steps):
        return 4
    if any(step.op in CLAMPS for step in epilogue.steps):
        return 3
    return 2 if _works_along_rows(epilogue) else 1


def _is_large(epilogue: Epilogue) -> bool:
    return len(epilogue.outputs) > MAX_OUTPUTS or len(epilogue.steps) > MAX_STEPS or len(epilogue.sides) > 8


def _works_along_rows(epilogue: Epilogue) -> bool:
    return epilogue.needs_whole_rows or LABELS in epilogue.sides


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Epilogue:
    if len(text) > MAX_LENGTH:
        raise EpilogueError(f"the epilogue text has {len(text)} characters; the limit is {MAX_LENGTH}")
    header, *statements = (part.strip() for part in text.split(";"))
    version = _read_version(header)
    reader = _Reader(is_loss=version >= 4 and any(each.startswith("row") for each in statements))
    for statement in statements:
        try:
            reader.read(statement)
        except EpilogueError as error:
            raise EpilogueError(f"bad epilogue statement {statement[:60]!r}: {error}") from None
    if not reader.outputs:
        raise EpilogueError("the epilogue has no output: it needs one such as `store acc`")
    epilogue = Epilogue(
        tuple(reader.sides),
        tuple(reader.outputs),
        reader.autocast,
        tuple(reader.joined),
        reader.interleaved,
        reader.int8,
    )
    if version < (oldest := 2 if reader.is_migrated else _oldest_version(epilogue)):
        raise EpilogueError(f"{_ADDED_IN[oldest]} need format v{oldest}")
    _check_rows(epilogue)
    _check_stages(epilogue)
    _check_products(epilogue)
    _check_int8(epilogue)
    return epilogue


def promotable(value: Expr) -> Expr:
    """Marks a value that CUDA's autocast gives in fp32. That is all it does, so `parse` drops it."""
    return call("type_as", value, value)


def promoted(text: str) -> str:
    """The text with each `promotable` value in fp32."""
    return re.sub(r"type_as\((\w+), \1\)", r"to_f32(\1)", text)


def _check_rows(epilogue: Epilogue) -> None:
    if _works_along_rows(epilogue) and (epilogue.is_gated or epilogue.joined):
        raise EpilogueError("labels, row reductions and softmax take one product, and no result in halves")
    if epilogue.has_softmax and epilogue.reduces_rows:
        raise EpilogueError("an epilogue has either softmaxes or row reductions")
    if SEED in epilogue.sides and (epilogue.autocast or epilogue.needs_whole_rows):
        raise EpilogueError("a seed stands only in a compiled graph, and with no row reduction or softmax")
    if LABELS in epilogue.sides and not epilogue.reduces_rows:
        raise EpilogueError("labels need a row reduction")
    for index, (kind, value) in enumerate(epilogue.outputs):
        before, after = (None, *epilogue.outputs)[index], (*epilogue.outputs, None)[index + 1]
        if (kind is ROWMAX and after != (ROWSUMEXP, value)) or (
            kind is ROWSUMEXP and before != (ROWMAX, value)
        ):
            raise EpilogueError("`rowmax x` and `rowsumexp x` stand together, in that order")


def _check_stages(epilogue: Epilogue) -> None:
    earlier: set[Expr] = set()
    for index, (kind, value) in enumerate(epilogue.outputs):
        read = {each for each in inputs([value]) if _RESULT.fullmatch(each.value)}
        if read and (kind not in ROW_REDUCTIONS or not read <= earlier):
            raise EpilogueError("only a row reduction can read a result, and only that of an earlier one")
        if kind in ROW_REDUCTIONS:
            earlier.add(result(index))
    if epilogue.has_stages and epilogue.positions(COLSUM):
        raise EpilogueError("`colsum` cannot stand in an epilogue that reads its own results")


def _check_products(epilogue: Epilogue) -> None:
    if [index + 1 for index in epilogue.sides_of(LEFT)] != epilogue.sides_of(RIGHT):
        raise EpilogueError("a `left` and a `right` stand together, in that order")
    indices = [kind for kind in epilogue.sides if kind in INDICES]
    if len(indices) > 1 and sorted(map(str, indices)) != ["gather", "row_ends"]:
        raise EpilogueError("of gather, row_ends and depth_ends, only the first two can stand together")
    if indices and any(output.kind is not STORE for output in epilogue.outputs):
        raise EpilogueError(f"with {indices[0]}, every output is a store")
    for name in inputs(epilogue.values):
        if name in epilogue.side_kinds and not epilogue.side_kinds[name].is_value:
            raise EpilogueError(f"{name} is a {epilogue.side_kinds[name]}, which no step can read")


def _check_int8(epilogue: Epilogue) -> None:
    scales, zeros = (len(epilogue.sides_of(kind)) for kind in OF_WEIGHTS)
    allowed = 1 + epilogue.is_gated if epilogue.int8 and not epilogue.is_integer else 0
    if scales not in (0, allowed) or zeros not in (0, scales):
        raise EpilogueError("`int8_weights` may have one weight_scale and one weight_zero for each weight")
    if epilogue.int8 and (epilogue.needs_whole_rows or epilogue.sides_of(*INDICES)):
        raise EpilogueError("int8 operands stand with no row reduction, softmax, gather or groups")
    if epilogue.prologue and epilogue.autocast:
        raise EpilogueError("`quantise` stands only in a compiled graph")


def _read_version(header: str) -> int:
    found = _VERSION.fullmatch(header)
    if not found or int(found[1]) == 0:
        raise EpilogueError(f"epilogue text starts with a version such as 'v1', not {header[:60]!r}")
    if int(found[1]) > VERSION:
        raise EpilogueError(
            f"this epilogue has format {header}, and this fusepass reads up to v{VERSION}: upgrade fusepass"
        )
    return int(found[1])


class _Reader:
    def __init__(self, is_loss: bool) -> None:
        self.max_steps = MAX_STEPS_OF_LOSS if is_loss else MAX_STEPS
        self.max_outputs = MAX_OUTPUTS_OF_LOSS if is_loss else MAX_OUTPUTS
        self.sides: list[SideKind] = []
        self.outputs: list[Output] = []
        self.joined: list[int] = []
        self.autocast, self.interleaved, self.is_migrated = True, False, False
        self.steps, self.int8 = 0, cast(Int8 | None, None)
        self.in_prologue = {each.value: each for each in PROLOGUE_INPUTS}
        self.names = {"acc": ACC, "acc2": ACC2}

    def read(self, statement: str) -> None:
        if statement == "no_autocast":
            self.autocast = False
        elif statement == "interleaved":
            self.interleaved = True
        elif not self.int8 and (found := _INT8.fullmatch(statement)):
            self.int8 = Int8(statement == "int8", (int(found[1] or 0), int(found[2] or 0)))
        elif (found := _STEP.fullmatch(statement)) and statement.startswith("p") and not found[3]:
            self._prologue_step(found[1], found[2], found[4])
        elif found := _QUANTISE.fullmatch(statement):
            self._quantise(self._prologue_values(found[1]))
        elif found := _SIDE.fullmatch(statement):
            self._define(found[1], "s", len(self.sides), MAX_SIDES, side(len(self.sides)))
            self.sides.append(SIDE_KINDS[found[2]])
        elif found := _STEP.fullmatch(statement):
            self._define(found[1], "t", self.steps, self.max_steps, self._step(*found.groups()[1:]))
            self.steps += 1
        elif found := _OUTPUT.fullmatch(statement):
            self._output(found[1], [name for name in found.groups()[1:] if name])
        else:
            raise EpilogueError("expected `s0: row`, `t0 = step(a, b)` with no nested call, or `store t0`")

    def _define(self, name: str, prefix: str, index: int, limit: int, value: Expr) -> None:
        if index == limit:
            raise EpilogueError(f"the limit is {limit} {'side inputs' if prefix == 's' else 'steps'}")
        if name != f"{prefix}{index}":
            raise EpilogueError(f"the next name is {prefix}{index}")
        self.names[name] = value

    def _prologue_step(self, name: str, op: str, arguments: str) -> None:
        args, index = self._prologue_values(arguments), len(self.in_prologue) - len(PROLOGUE_INPUTS)
        if op not in PROLOGUE_STEPS or len(args) != PROLOGUE_STEPS[op][0]:
            raise EpilogueError(f"a prologue has no {op} of {len(args)} arguments")
        if name != f"p{index}" or index == MAX_PROLOGUE_STEPS:
            raise EpilogueError(f"the next name is p{index}, and the limit is {MAX_PROLOGUE_STEPS} steps")
        self.in_prologue[name] = Expr(op, args)

    def _prologue_values(self, names: str) -> tuple[Expr, ...]:
        words = [word.strip() for word in names.split(",")]
        if unknown := [x for x in words if x not in self.in_prologue and not _NUMBER.fullmatch(x)]:
            raise EpilogueError(f"{unknown[0][:20]!r} is not defined")
        return tuple(self.in_prologue.get(word) or const(float(word)) for word in words)

    def _quantise(self, values: tuple[Expr, ...]) -> None:
        element, *of_rows = (set(inputs([value])) for value in values)
        if self.int8 != Int8(is_integer=True) or ELEMENT not in element:
            raise EpilogueError("it stands once, after `int8`, and its first value is computed from `a`")
        if len(of_rows) > MAX_ROW_VALUES or any(not read or ELEMENT in read for read in of_rows):
            raise EpilogueError(f"up to {MAX_ROW_VALUES} more values are computed from a_min and a_max alone")
        self.int8 = Int8(is_integer=True, prologue=values)
        self.names |= {each.value: each for each in self.int8.row_values}

    def _output(self, word: str, names: list[str]) -> None:
        is_one = names == ["1.0"] and word in ("rowshifted", ROWSUM.name)  # every class has the same weight
        values = [const(1) if is_one else self._lookup(name) for name in names]
        if word == "rowshifted":
            word, values = ROWSUM.name, [self._shifted(weight) for weight in values]
        self.outputs += [Output(OUTPUT_KINDS[word], value) for value in values]
        if len(self.outputs) > self.max_outputs:
            raise EpilogueError(f"the limit is {self.max_outputs} outputs")
        if len(names) == 2:
            self.joined.append(len(self.outputs) - 1)

    def _shifted(self, weight: Expr) -> Expr:
        """Version 2 had a word for this sum, which is a later stage like any other."""
        if not self.outputs or self.outputs[-1].kind is not ROWSUMEXP:
            raise EpilogueError("`rowshifted w` stands right after a `rowsumexp`")
        self.is_migrated = True
        return (self.outputs[-1].value - result(len(self.outputs) - 2)) * weight

    def _step(self, op: str, name: str | None, arguments: str) -> Expr:
        words = [word.strip() for word in arguments.split(",")]
        if op not in PRIMITIVES:
            raise EpilogueError("unknown step; if a newer fusepass wrote it, upgrade fusepass")
        if len(words) != PRIMITIVES[op].arity:
            raise EpilogueError(f"{op} takes {PRIMITIVES[op].arity} arguments, not {len(words)}")
        if (op in NAMED) != (name is not None):
            raise EpilogueError(f"{', '.join(NAMED)} take a name in brackets, and no other step does")
        args = tuple(const(float(word)) if _NUMBER.fullmatch(word) else self._lookup(word) for word in words)
        if all(arg.op == "const" for arg in args):
            raise EpilogueError("a step needs an argument that is not a number")
        if any(arg.op != "const" for arg in args[len(args) - PRIMITIVES[op].constants :]):
            raise EpilogueError(f"the last argument of {op} must be a number")
        return args[0] if op == "type_as" and args[0] is args[1] else Expr(op, args, name)

    def _lookup(self, name: str) -> Expr:
        if found := _RESULT.fullmatch(name):
            return result(int(found[1]))
        if name not in self.names:
            raise EpilogueError(f"{name[:20]!r} is not defined")
        return self.names[name]
