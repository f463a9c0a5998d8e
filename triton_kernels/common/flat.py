"""Wraps a launch in a kernel that takes only pointers and integers, because Inductor passes nothing else.

The wrapper builds the tuples again and calls the launch's kernel, which Triton inlines.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import triton.language as tl

from fusepass._compat import _triton
from fusepass.epilogue.bind import Bound
from fusepass.runtime.code import HostCall, Pointer, TritonCall
from fusepass.runtime.problem import known
from fusepass.triton_kernels.codegen import printer
from fusepass.triton_kernels.codegen.steps import INTERPRETED
from fusepass.triton_kernels.common import launcher
from fusepass.triton_kernels.common.arguments import Grouped, Launch, Strided


class _Printer:
    def __init__(self, bound: Bound) -> None:
        self._bound, self.parameters, self.preamble = bound, dict[str, Any](), dict[str, None]()

    def imported(self, thing: Any) -> str:
        self.preamble[f"from {thing.__module__} import {thing.__name__}"] = None
        return thing.__name__

    def constant(self, name: str, value: Any) -> str:
        if name == "EPILOGUE":
            self.preamble[printer.definitions(self._bound)] = None
            return "epilogue"
        if not dataclasses.is_dataclass(value):
            return repr(value)
        self.imported(type(value))
        self.preamble[f"{name} = {value!r}" if INTERPRETED else f"{name} = tl.constexpr({value!r})"] = None
        return name

    def argument(self, name: str, value: Any) -> str:
        if isinstance(value, Strided | Grouped):
            fields = (self.argument(f"{name}_{field}", x) for field, x in value._asdict().items())
            return f"{self.imported(type(value))}({', '.join(fields)})"
        if isinstance(value, tuple):
            return f"({''.join(self.argument(f'{name}{at}', x) + ', ' for at, x in enumerate(value))})"
        if value is None:
            return "None"
        if isinstance(value, Pointer):
            name = f"tensor{value.tensor}"
        # As Triton's own launch does, it compiles a stride of 1 in. Only then are the loads vectors.
        elif name != "M" and not isinstance(value, tl.constexpr) and known(value == 1):
            return "1"
        self.parameters[name] = value
        return name


def as_call(launch: Launch, bound: Bound) -> TritonCall | HostCall:
    function: Any = _triton.python_function(launch.kernel)
    text, kinds = _Printer(bound), function.__annotations__
    arguments = "".join(
        f"    {name}={(text.constant if kinds[name] is tl.constexpr else text.argument)(name, value)},\n"
        for name, value in launch.arguments.items()
    )
    body, preamble = f"{text.imported(function)}(\n{arguments})", "\n".join(text.preamble)
    if not INTERPRETED:
        options = {**launch.options, **launcher.OPTIONS}
        return TritonCall(text.parameters, launch.programs, options, function.__name__, preamble, body)
    signature = (
        f"{name}: tl.constexpr" if isinstance(x, tl.constexpr) else name
        for name, x in text.parameters.items()
    )
    indented = body.replace("\n", "\n    ")
    source = f"{preamble}\n@triton.jit\ndef kernel({', '.join(signature)}):\n    {indented}\n"
    values = [x.value if isinstance(x, tl.constexpr) else x for x in text.parameters.values()]
    return HostCall([launch.programs, *values], __name__, f"{__name__}.interpreted({source!r})")


def interpreted(source: str) -> Callable[..., None]:
    """A function of the number of programs, and then of the kernel's arguments."""
    return functools.partial(launcher.interpret, printer.executed(source)["kernel"])
