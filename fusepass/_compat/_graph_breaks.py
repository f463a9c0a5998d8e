"""Reads from Dynamo's private records where it ended a graph early, and which functions it gave up on.

A backend is told of neither unless a graph comes of it, so the records are those of every backend.
"""

import contextlib
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch._dynamo import convert_frame, eval_frame, utils


class Function(NamedTuple):
    name: str
    path: str
    line: int


class Stop(NamedTuple):
    message: str  # Dynamo's
    path: str
    line: int
    skipped: Function | None = None  # if Dynamo could not resume, the function that it left to Python


class _Compiles:
    """Dynamo keeps the records of only its last few compiles, so they are copied from time to time."""

    def __init__(self) -> None:
        self.failures: dict[Function, Stop] = {}
        self._read: list[Any] = []
        self._functions: dict[str, Function] = {}

    def catch_up(self) -> None:
        read, records = set(map(id, self._read)), utils.get_compilation_metrics()
        self._read = records
        for record in records:
            if id(record) not in read:
                self._note(record)

    def _note(self, record: Any) -> None:
        # The record of a recompile limit names no function, only the number that Dynamo gave it.
        number = str(record.compile_id).partition("/")[0]
        if record.co_name:
            self._functions[number] = Function(record.co_name, record.co_filename, record.co_firstlineno)
            self.failures.pop(self._functions[number], None)
        if record.fail_reason and (function := self._functions.get(number)):
            path, line = record.fail_user_frame_filename, record.fail_user_frame_lineno
            self.failures[function] = Stop(
                record.fail_reason, path or function.path, line or function.line, function
            )


_compiles = _Compiles()
catch_up = _compiles.catch_up


def stops() -> list[Stop]:
    """Those since the last `torch.compiler.reset()`."""
    catch_up()
    stacks = ((each.reason, each.user_stack) for each in utils.graph_break_reasons)
    found = [Stop(reason, stack[-1].filename, stack[-1].lineno or 0) for reason, stack in stacks if stack]
    traced = {Function(code.co_name, code.co_filename, code.co_firstlineno) for code in _traced_code()}
    return found + [stop for function, stop in _compiles.failures.items() if function in traced]


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """For a tool's own compile: inside, `stops` has only its stops, and afterwards none of them."""
    catch_up()
    reasons, failures = utils.graph_break_reasons[:], _compiles.failures
    utils.graph_break_reasons.clear()
    _compiles.failures = {}
    _retry_skipped_code()
    try:
        yield
    finally:
        catch_up()
        utils.graph_break_reasons[:], _compiles.failures = reasons, failures
        _retry_skipped_code()


def _retry_skipped_code() -> None:
    """Once Dynamo has given up on a function, it skips that for every backend and says no more of it."""
    for code in _traced_code():
        if not eval_frame._debug_get_cache_entry_list(code):
            torch._dynamo.reset_code(code)


def _traced_code() -> list[types.CodeType]:
    return [code for reference in convert_frame.input_codes.seen if (code := reference())]
