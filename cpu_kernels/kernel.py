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

_BINDING = '#include "python_binding.cpp"'
_ANY_CPU = Vectors("any", (), 0, 0, 0)

_DEFINITION = """extern "C" void {name}({parameters}) {{
  static void* const run = ({requirements}fusepass::load({driver}, sizeof({driver}), "run"));
  static void* const epilogue = fusepass::load({epilogue}, sizeof({epilogue}), "epilogue");
  const int64_t numbers[] = {{{numbers}}};
  void* const tensors[] = {{{tensors}}};
  fusepass::call(run, epilogue, numbers, tensors);
}}"""


class Kernel(NamedTuple):
    """It takes `numbers` integers and then `tensors` tensors. Its `repr` is Python that makes it again."""

    driver: str  # C++, like the epilogue
    epilogue: str
    vectors: tuple[Any, ...]  # the fields of a `Vectors`
    numbers: int
    tensors: int

    def compile_later(self) -> None:
        for source in self.driver, self.epilogue:
            compiler.compile_later(source, Vectors(*self.vectors))
        compiler.compile_later(_BINDING, _ANY_CPU)

    def function(self) -> Callable[..., None]:
        """A built-in function, so a call runs no Python."""
        driver, epilogue = self._libraries()
        symbols = (ctypes.cast(each, ctypes.c_void_p).value for each in (driver.run, epilogue.epilogue))
        bound = (
            *symbols,
            *_torch.thread_functions(),
            _torch.DATA_PTR,
            id(BadIndices),
            self.numbers,
            self.tensors,
        )
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)
        return signature(("bind_kernel", compiler.load(_BINDING, _ANY_CPU)))(struct.pack("6P2n", *bound))

    def in_cpp(self, requirements: Sequence[str], name: str) -> list[str]:
        """As `HostCall.cpp`. It throws unless the CPU has the `requirements`, in the words of GCC's flags."""
        (driver, driver_bytes), (epilogue, epilogue_bytes) = map(_as_array, self._libraries())
        numbers, tensors = [f"n{at}" for at in range(self.numbers)], [f"t{at}" for at in range(self.tensors)]
        parameters = [*(f"int64_t {each}" for each in numbers), *(f"void* {each}" for each in tensors)]
        definition = _DEFINITION.format(
            name=name,
            parameters=", ".join(parameters),
            requirements="".join(f'fusepass::require({_test(each)}, "{each}"), ' for each in requirements),
            driver=driver,
            epilogue=epilogue,
            numbers=", ".join(numbers),
            tensors=", ".join(tensors),
        )
        loader = "\n".join((compiler.SOURCE / each).read_text() for each in ("entry.h", "embedded.h"))
        return [loader, driver_bytes, epilogue_bytes, definition]

    def _libraries(self) -> list[ctypes.CDLL]:
        self.compile_later()
        return [compiler.load(source, Vectors(*self.vectors)) for source in (self.driver, self.epilogue)]


def _test(instructions: str) -> str:
    return (
        "fusepass::may_use_amx()"
        if instructions == "amx-bf16"
        else f'__builtin_cpu_supports("{instructions}")'
    )


def _as_array(library: ctypes.CDLL) -> tuple[str, str]:
    """The name of a C++ array that holds it, and that array's definition."""
    content = Path(library._name).read_bytes()
    name = f"fusepass_library_{hashlib.sha256(content).hexdigest()[:16]}"
    lines = (",".join(map(str, content[at : at + 256])) for at in range(0, len(content), 256))
    return name, f"static const unsigned char {name}[] = {{\n" + ",\n".join(lines) + "};"
