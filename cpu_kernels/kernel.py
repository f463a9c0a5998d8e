"""A compiled kernel, for Python and for Inductor's C++. source/entry.h says how it is called."""

import ctypes
import hashlib
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fusepass._compat import _torch
from fusepass.cpu_kernels import compiler
from fusepass.cpu_kernels.machine import Vectors
from fusepass.epilogue.products import BadIndices
from fusepass.runtime.links import MOST_LINKED

_BINDING = '#include "python_binding.cpp"'
_ANY_CPU = Vectors("any", (), 0, 0, 0)

_DEFINITION = """extern "C" void {name}({parameters}) {{
  static void* const run = ({requirements}fusepass::load({driver}, sizeof({driver}), "run"));
  static const fusepass::Epilogue* const epilogues[] = {{{epilogues}nullptr}};
  const int64_t numbers[] = {{{numbers}}};
  void* const tensors[] = {{{tensors}}};
  fusepass::call(run, epilogues, numbers, tensors);
}}"""
_EPILOGUE = '(fusepass::Epilogue*)fusepass::load({0}, sizeof({0}), "epilogue"), '


class Kernel(NamedTuple):
    """It takes `numbers` integers and then `tensors` tensors. Its `repr` is Python that makes it again."""

    driver: str  # C++, like the epilogues
    epilogues: tuple[str, ...]
    vectors: tuple[Any, ...]  # the fields of a `Vectors`
    numbers: int
    tensors: int

    def compile_later(self) -> None:
        for source in self.driver, *self.epilogues:
            compiler.compile_later(source, Vectors(*self.vectors))
        compiler.compile_later(_BINDING, _ANY_CPU)

    def function(self) -> Callable[..., None]:
        """A built-in function, so a call runs no Python."""
        driver, *epilogues = self._libraries()
        symbols = driver.run, *(each.epilogue for each in epilogues)
        run, *ends = (ctypes.cast(each, ctypes.c_void_p).value for each in symbols)
        python = _torch.DATA_PTR, id(BadIndices)
        ends += [0] * (MOST_LINKED + 1 - len(ends))
        bound = struct.pack(
            f"5P2n{len(ends)}P", run, *_torch.thread_functions(), *python, self.numbers, self.tensors, *ends
        )
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)
        return signature(("bind_kernel", compiler.load(_BINDING, _ANY_CPU)))(bound)

    def in_cpp(self, requirements: Sequence[str], name: str) -> list[str]:
        """As `HostCall.cpp`. It throws unless the CPU has the `requirements`, in the words of GCC's flags."""
        (driver, *epilogues), arrays = zip(*map(_as_array, self._libraries()), strict=True)
        numbers, tensors = [f"n{at}" for at in range(self.numbers)], [f"t{at}" for at in range(self.tensors)]
        parameters = [*(f"int64_t {each}" for each in numbers), *(f"void* {each}" for each in tensors)]
        definition = _DEFINITION.format(
            name=name,
            parameters=", ".join(parameters),
            requirements="".join(f'fusepass::require({_test(each)}, "{each}"), ' for each in requirements),
            driver=driver,
            epilogues="".join(map(_EPILOGUE.format, epilogues)),
            numbers=", ".join(numbers),
            tensors=", ".join(tensors),
        )
        loader = "\n".join((compiler.SOURCE / each).read_text() for each in ("entry.h", "embedded.h"))
        return [loader, *arrays, definition]

    def _libraries(self) -> list[ctypes.CDLL]:
        self.compile_later()
        return [compiler.load(source, Vectors(*self.vectors)) for source in (self.driver, *self.epilogues)]


def _test(instructions: str) -> str:
    if instructions.startswith("amx"):
        return "fusepass::may_use_amx()"
    return (
        "fusepass::has_dot_product()"
        if instructions == "dotprod"
        else f'__builtin_cpu_supports("{instructions}")'
    )


def _as_array(library: ctypes.CDLL) -> tuple[str, str]:
    """The name of a C++ array that holds it, and that array's definition."""
    content = Path(library._name).read_bytes()
    name = f"fusepass_library_{hashlib.sha256(content).hexdigest()[:16]}"
    lines = (",".join(map(str, content[at : at + 256])) for at in range(0, len(content), 256))
    return name, f"static const unsigned char {name}[] = {{\n" + ",\n".join(lines) + "};"
