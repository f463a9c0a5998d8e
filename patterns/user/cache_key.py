"""What a user's function depends on, for a cache key. An address in a repr only costs a cache miss."""

import functools
import inspect
import marshal
import sys
from types import CodeType, FunctionType
from typing import Any

# The key has their versions already.
_LIBRARIES = {"torch", "fusepass", *sys.stdlib_module_names}


def identity(root: Any) -> list[Any]:
    """The code of a function and of all that it names, and the values that they read."""
    found, seen = [root], {id(root)}
    for value in found:
        for part in _parts(value):
            if id(part) not in seen or not callable(part):
                seen.add(id(part))
                found.append(part)
    return list(map(_text, found))


def _text(value: Any) -> Any:
    if isinstance(value, FunctionType):
        return marshal.dumps(value.__code__, 2)  # later versions of the format depend on reference counts
    return "wrapper" if isinstance(value, functools.partial | staticmethod | classmethod) else repr(value)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.items()]
    if isinstance(value, staticmethod | classmethod) or inspect.ismethod(value):
        return [value.__func__, getattr(value, "__self__", None)]
    if not callable(value) or str(getattr(value, "__module__", "")).partition(".")[0] in _LIBRARIES:
        return []
    if isinstance(value, FunctionType):
        return _read_by(value)
    if inspect.isclass(value):
        members = vars(value).items()
        return [*value.__bases__, *(each for name, each in members if callable(each) or name[:2] != "__")]
    return [inspect.unwrap(value), type(value)]


def _read_by(function: FunctionType) -> list[Any]:
    names = _names(function.__code__)
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    values += inspect.getclosurevars(function).nonlocals.values()
    values += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    modules = list(filter(inspect.ismodule, values))
    for module in modules:
        members = [vars(module)[name] for name in names if name in vars(module)]
        modules += [each for each in members if inspect.ismodule(each) and each not in modules]
        values += members
    return values


def _names(code: CodeType) -> list[str]:
    """Those in its lambdas and comprehensions too."""
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]
