"""Prints an epilogue as a Triton function, `(accs, sides) -> outputs`, which every kernel calls on its tiles.

Only templates from this file, numbers and generated names reach the source, never an epilogue's text.
"""

import functools
import hashlib
import linecache
import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from fusepass.epilogue.bind import Bound, is_fast, round_to
from fusepass.epilogue.expr import ACCS, Expr, downstream, side, walk
from fusepass.triton_kernels.codegen import steps, user_forms
from fusepass.triton_kernels.codegen.forms import lower
from fusepass.triton_kernels.codegen.user_forms import UserForm

TEMPLATES = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "tl.div_rn({}, {})",
    "neg": "{} * -1.0",  # Triton's minus is 0 - x, which has the wrong sign at zero
    "abs": "tl.abs({})",
    "minimum": "tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "maximum": "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "exp": "steps.exp({})",
    "expm1": "steps.expm1({})",
    "sin": "tl.sin({})",
    "cos": "tl.cos({})",
    "log": "tl.log({})",
    "log1p": "steps.log1p({})",
    "sqrt": "tl.sqrt_rn({})",
    "erf": "tl.erf({})",
    "tanh": "steps.tanh({})",
    "where": "tl.where({}, {}, {})",
    "not": "{} == 0",
    "and": "{} & {}",
    "or": "{} | {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "gt": "{} > {}",
    "ge": "{} >= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "to_f16": "steps.widen(steps.narrow({}, tl.float16))",
    "to_bf16": "steps.widen(steps.narrow({}, tl.bfloat16))",
    "to_f32": "{}.to(tl.float32)",
    "fma": "tl.fma({}, {}, {})",
    "fast_min": "tl.minimum({}, {})",
    "fast_div": "{} / {}",
    "fast_exp2": "tl.exp2({})",
    "fast_reciprocal": "steps.fast_reciprocal({})",
    "fast_tanh": "steps.fast_tanh({})",
}


def source(bound: Bound, users: Sequence[UserForm] = ()) -> str:
    """It calls the function of `users[i]` by the name `user{i}`."""
    roots = lower(bound.epilogue.values, is_fast(bound), users)
    names = {acc: f"accs[{index}]" for index, acc in enumerate(ACCS)}
    names |= {side(index): f"sides[{index}]" for index in range(len(bound.epilogue.sides))}
    # A number takes its dtype from a tensor beside it. Where there is none, it has to be one itself.
    order = walk(roots)
    alone = {*roots, *(expr.args[0] for expr in order if {arg.op for arg in expr.args} == {"const"})}
    lines: list[str] = []
    for expr in order:
        if expr.op == "const":
            names[expr] = _number(expr.value, as_tensor=expr in alone)
        elif expr.args:
            names[expr] = f"t{len(lines)}"
            lines.append(
                f"{names[expr]} = {_template(expr, users).format(*(names[arg] for arg in expr.args))}"
            )
    whole = downstream(roots, ACCS)
    results = [names[root] if root in whole else f"tl.broadcast({names[root]}, accs[0])[0]" for root in roots]
    lines.append(f"return ({', '.join(results)},)")
    return "def epilogue(accs, sides):\n" + "".join(f"    {line}\n" for line in lines)


def _template(step: Expr, users: Sequence[UserForm]) -> str:
    if step.op != "user":
        return TEMPLATES[step.op]
    # The function is promised a whole tile, and its argument may be a row or a scalar.
    index = [form.function for form in users].index(step.value)
    return f"user{index}(tl.broadcast({{}}, accs[0])[0])"


def _number(value: float, as_tensor: bool) -> str:
    value = round_to(value, torch.float32)
    if repr(value) == "0.0" or torch.finfo(torch.float32).smallest_normal <= abs(value) < math.inf:
        return f"tl.cast({value!r}, tl.float32)" if as_tensor else repr(value)
    # Triton would make a subnormal fp64 and drop the sign of a zero. Infinity and NaN have no literal.
    (bits,) = struct.unpack("<i", struct.pack("<f", value))
    return f"tl.cast({bits}, tl.float32, bitcast=True)"


def _users(bound: Bound) -> tuple[UserForm, ...]:
    named = {step.value for step in bound.epilogue.steps}
    return tuple(form for form in user_forms.defined() if form.step.value in named)


def has_users_forms(bound: Bound) -> bool:
    return bool(_users(bound))


def definitions(bound: Bound) -> str:
    """Python that defines `epilogue` in a module of its own. It calls no user's form."""
    return f"from {steps.__package__} import steps\n@triton.jit\n{source(bound)}"


def epilogue_function(bound: Bound) -> Any:
    return _function(bound, _users(bound))


@functools.lru_cache(maxsize=1024)
def _function(bound: Bound, users: tuple[UserForm, ...]) -> Any:
    return _defined(source(bound, users), tuple(form.function for form in users))


@functools.cache  # Triton keeps every function that it has compiled in any case
def _defined(text: str, functions: tuple[Any, ...]) -> Any:
    # Triton's cache key takes in the source of each function that it finds among these names.
    users = {f"user{index}": function for index, function in enumerate(functions)}
    return triton.jit(executed(text, steps=steps, **users)["epilogue"])


def executed(text: str, **names: Any) -> dict[str, Any]:
    """The names that this Python defines."""
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    filename = f"<fusepass epilogue {digest}>"
    # Triton reads source through `inspect`. An entry with no timestamp is never dropped as stale.
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    namespace = {"__name__": f"fusepass_epilogue_{digest}", "triton": triton, "tl": tl, **names}
    exec(compile(text, filename, "exec"), namespace)
    return namespace
