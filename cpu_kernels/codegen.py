"""Prints an epilogue as a C++ function that finishes a block of sums. source/epilogue.h has its parts.

Only templates from this file, numbers and generated names reach the source, never an epilogue's text.
Sizes and row strides come with each call, so a new shape needs no new kernel.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence

import torch

from fusepass.cpu_kernels.machine import Unit
from fusepass.epilogue.bind import Bound, is_fast, round_to
from fusepass.epilogue.dtypes import dtype_name
from fusepass.epilogue.expr import ACCS, Expr, downstream, side, walk
from fusepass.epilogue.int8 import ELEMENT
from fusepass.epilogue.kinds import (
    COLSUM,
    GROUPS,
    LABELS,
    LEFT,
    MATRIX,
    ROWMAX,
    ROWSUM,
    ROWSUMEXP,
    SEED,
    SideKind,
)
from fusepass.epilogue.primitives import expand
from fusepass.runtime.problem import Matrix, Problem, known

TYPES = {torch.float32: "float", torch.bfloat16: "bfloat16", torch.float16: "float16", torch.bool: "bool"}

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_OPERATORS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_UNARY = "abs cos erf exp expm1 gelu gelu_slope log log1p sigmoid sin sqrt tanh to_bf16 to_f16 to_f32"
TEMPLATES = {
    **{name: f"{{}} {symbol} {{}}" for name, symbol in _OPERATORS.items()},
    **{name: f"steps::{name}({{}})" for name in _UNARY.split()},
    "neg": "-{}",
    "minimum": "steps::minimum({}, {})",
    "maximum": "steps::maximum({}, {})",
    "where": "steps::truth({}) ? {} : {}",
    "not": "~steps::truth({})",
    "and": "steps::truth({}) & steps::truth({})",
    "or": "steps::truth({}) | steps::truth({})",
}
_FAST_TEMPLATES = TEMPLATES | {name: f"steps::fast_{name}({{}})" for name in ("gelu", "gelu_slope")}
_PROLOGUE_TEMPLATES = TEMPLATES | {name: f"steps::{name}({{}})" for name in ("round", "to_i8")}
_CLAMPS = {"minimum": "steps::at_most({}, {}[0])", "maximum": "steps::at_least({}, {}[0])"}
_READERS = {LABELS: "Labels", SEED: "Uniform"}
_WRITERS = {COLSUM: "ColumnSum", ROWSUM: "RowSum", ROWMAX: "RowMax"}

_DTYPES = {
    dtype: f"Dtype::{dtype_name(dtype).upper()}" for dtype in (*TYPES, torch.int8, torch.int32, torch.int64)
}

POINTWISE = '#include "pointwise.cpp"\n'

_FINISH = """#include "epilogue.h"
{prologue}
static void finish(const Call& call, const Block& block, const Accumulators& sums) {{
  for (i64 i = 0; i < block.rows; i++) {{
    Row row{{call, block.row + i, block.column}};
{before}
    along_row(block.columns, [&](auto at) ALWAYS_INLINE {{
{steps}
      return [&, at, {kept}]() ALWAYS_INLINE {{
{writes}
      }};
    }});
{after}
  }}
}}

constexpr InputType INPUTS[] = {{{inputs}}};
constexpr OutputType OUTPUTS[] = {{{outputs}}};
EXPORTED const fusepass::Epilogue epilogue = {{finish, {counts}, INPUTS, OUTPUTS, {quantise}}};
"""

_QUANTISE = """#include "prologue.h"

static void quantise(const FloatRows& from, const Block& part, int8_t* to, i64 stride, RowValues* found) {{
  quantise_rows<{layout}>(from, part, to, stride, found, [](Vector a_min, Vector a_max) ALWAYS_INLINE {{
{of_rows}
    return [=](int lane, float* values) ALWAYS_INLINE {{
{values}
      return [{captures}](Vector a) ALWAYS_INLINE {{
{of_elements}
      }};
    }};
  }});
}}
"""


def gemm_source(dtype: torch.dtype, unit: Unit = Unit.VECTOR, weight: torch.dtype | None = None) -> str:
    """`weight` is the weights' dtype, if that is another."""
    types = {torch.int8: "int8_t"} | ({} if dtype == torch.float32 else {torch.float32: "Narrowed"})
    words = "pairs" if unit in (Unit.DOT, Unit.AMX) else "integers"
    return (
        f"#define ELEMENT {TYPES[dtype]}\n#define WEIGHT {types.get(weight or dtype, 'Element')}\n"
        f'#include "{words}.h"\n#include "{"amx" if "AMX" in unit.name else "vector"}_unit.h"\n'
        f'using Unit = {unit.value};\n#include "gemm.cpp"\n'
    )


def epilogue_source(problem: Problem) -> str:
    readers = [
        _reader(index, MATRIX, problem.operands[index])
        if problem.is_pointwise
        else f"Product{{sums.first[{index}] + i * sums.stride}}"
        for index in range(problem.products)
    ]
    epilogue = problem.bound.epilogue
    for index, (kind, matrix) in enumerate(zip(epilogue.sides, problem.sides, strict=True)):
        if kind is LEFT:
            side_gemm = epilogue.sides_of(LEFT).index(index)
            readers.append(
                f"Product{{sums.side_gemm + {side_gemm} * sums.side_gemm_size + i * sums.side_gemm_stride}}"
            )
        else:
            readers.append(_reader(len(problem.operands) + index, kind, matrix) if kind.is_value else "")
    kinds = [MATRIX] * len(problem.operands) + list(epilogue.sides)
    types = (
        f"{{Reads::{'MATRIX' if kind is MATRIX else kind.name.upper()}, {_DTYPES[x.dtype]}}}"
        for kind, x in zip(kinds, problem.inputs, strict=True)
    )
    a = problem.operands[0]
    prologue = _prologue(epilogue.prologue, f"{TYPES[a.dtype]}, {_spacing(a)}") if epilogue.prologue else ""
    return _source(problem.bound, tuple(readers), tuple(types), prologue)


@functools.lru_cache(maxsize=64)
def _prologue(values: tuple[Expr, ...], layout: str) -> str:
    """Steps that read no element run once for a vector of rows, and the others get their own row's lane."""
    names = {x: x.value if x.op == "input" else f"p{at}" for at, x in enumerate(walk(values))}
    of_elements = downstream(values, [ELEMENT])
    of_rows = [x for x in names if x not in of_elements]

    def lines(steps: Iterable[Expr]) -> list[str]:
        return [f"Vector {names[x]} = {_prologue_step(x, names)};" for x in steps if x.op != "input"]

    steps = [x for x in names if x in of_elements]
    read = [x for x in of_rows if any(x in step.args for step in steps)]
    return _QUANTISE.format(
        layout=layout,
        of_rows=_indented(lines(of_rows), 4),
        values=_indented([f"values[{at}] = {names[x]}[lane];" for at, x in enumerate(values[1:])], 6),
        captures=", ".join(f"{names[x]} = all({names[x]}[{0 if x.op == 'const' else 'lane'}])" for x in read),
        of_elements=_indented([*lines(steps), f"return {names[values[0]]};"], 8),
    )


def _prologue_step(expr: Expr, names: dict[Expr, str]) -> str:
    # A bound that is a number takes one instruction, where another tensor's NaN would take three.
    is_clamp = expr.op in _CLAMPS and expr.args[1].op == "const" and not math.isnan(expr.args[1].value)
    return _step(expr, names, _PROLOGUE_TEMPLATES | (_CLAMPS if is_clamp else {}))


def _reader(tensor: int, kind: SideKind, matrix: Matrix) -> str:
    if kind in _READERS:
        return f"{_READERS[kind]}(row, {tensor})"
    return f"Input<{TYPES[matrix.dtype]}, {_spacing(matrix)}, {int(kind is GROUPS)}>(row, {tensor})"


def _spacing(matrix: Matrix) -> str:
    stride = matrix.column_stride
    return "REPEATED" if known(stride == 0) else "ADJACENT" if known(stride == 1) else "STRIDED"


@functools.lru_cache(maxsize=1024)
def _source(bound: Bound, readers: tuple[str, ...], input_types: tuple[str, ...], prologue: str) -> str:
    count, first_output = len(bound.side_dtypes), len(input_types)
    leaves = [*ACCS[: len(readers) - count], *map(side, range(count))]
    before = [
        f"auto {each.value} = {reader};" for each, reader in zip(leaves, readers, strict=True) if reader
    ]
    for at, value in enumerate(bound.epilogue.row_values):
        before.append(f"RowValue {value.value}{{all(sums.of_rows[i].values[{at}])}};")
    steps, values = _steps(bound.epilogue.values, _FAST_TEMPLATES if is_fast(bound) else TEMPLATES)
    writes, after = [], []
    for index, ((kind, _), dtype) in enumerate(zip(bound.epilogue.outputs, bound.output_dtypes, strict=True)):
        if kind is ROWSUMEXP:  # the rowmax before it writes it
            continue
        name = f"out{index}"
        is_half = {index, index + 1} & set(bound.epilogue.joined)
        store = f"{'Interleaved' * bool(is_half and bound.epilogue.interleaved)}Store<{TYPES[dtype]}>"
        before.append(f"{_WRITERS.get(kind, store)} {name}(row, {first_output + index});")
        writes.append(
            f"{name}.put(at, steps::{'truth' if dtype == torch.bool else 'to_f32'}({values[index]}));"
        )
        after += {ROWSUM: [f"{name}.finish();"], ROWMAX: [f"{name}.finish(block.columns);"]}.get(kind, [])
    counts = len(readers) - count, first_output, len(bound.output_dtypes), int(bound.epilogue.interleaved)
    return _FINISH.format(
        prologue=prologue,
        quantise="quantise" if prologue else "nullptr",
        before=_indented(before, 4),
        steps=_indented(steps, 6),
        kept=", ".join(dict.fromkeys(values)),
        writes=_indented(writes, 8),
        after=_indented(after, 4),
        inputs=", ".join(input_types),
        outputs=", ".join(_output_types(bound)),
        counts=", ".join(map(str, counts)),
    )


def _output_types(bound: Bound) -> Iterator[str]:
    for result, parts in enumerate(bound.epilogue.results):
        for half, at in enumerate(parts):
            kind, dtype = bound.epilogue.outputs[at].kind, _DTYPES[bound.output_dtypes[at]]
            yield f"{{Writes::{kind.name.upper()}, {dtype}, {result}, {half}, {len(parts)}}}"


def _steps(values: Sequence[Expr], templates: dict[str, str]) -> tuple[list[str], list[str]]:
    """The lines, and each value's name. All reads are among them, so an output may overwrite an input."""
    roots = expand(values, keep=templates.__contains__)
    names = {expr: f"t{index}" for index, expr in enumerate(walk(roots))}
    lines = [f"auto {name} = {_step(expr, names, templates)};" for expr, name in names.items()]
    return lines, [names[root] for root in roots]


def _step(expr: Expr, names: dict[Expr, str], templates: dict[str, str]) -> str:
    if expr.op == "input":
        return f"{expr.value}(at)"
    if expr.op == "const":
        return f"all({_number(round_to(expr.value, torch.float32))})"
    return templates[expr.op].format(*(names[arg] for arg in expr.args))


def _number(value: float) -> str:
    if math.isfinite(value):
        return f"{value.hex()}f"
    return "NOT_A_NUMBER" if math.isnan(value) else "INF" if value > 0 else "-INF"


def _indented(lines: Sequence[str], spaces: int) -> str:
    return "\n".join(" " * spaces + line for line in lines)
