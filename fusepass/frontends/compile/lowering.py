"""Writes a fused node's schedule into Inductor's code, so that a call runs no Python of ours.

What cannot be written there stays an op: the Hopper kernel, and a loss that runs in chunks. A package has no
ops of ours to call, so it gets such a node's ATen ops.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx.node import map_arg

from fusepass._compat import _inductor, _lowering, _package_inputs, _torch
from fusepass.engine.nodes import arguments, val
from fusepass.engine.retrace import trace_on
from fusepass.epilogue.bind import Bound
from fusepass.epilogue.eager import as_eager
from fusepass.frontends.compile.fusion import LOWERED_BY
from fusepass.ops.calls import FusedCall, read_call
from fusepass.ops.gemm import as_returned
from fusepass.runtime import plans
from fusepass.runtime.code import Code, HostCall, Pointer, TritonCall
from fusepass.runtime.dispatch.decisions import algo_of
from fusepass.runtime.dispatch.typical import with_typical_sizes
from fusepass.runtime.problem import Layout, Problem, describe
from fusepass.runtime.schedule import Gemm, Map, Schedule, schedule_for
from fusepass.runtime.target import Algo, target_of
from fusepass.runtime.verdicts import fallback


def lower(op: _torch.OpOverload, *args: Any) -> Any:
    node = _lowering.current_node()
    fusion, is_packaging = node.meta.get(LOWERED_BY), _torch.is_packaging()
    # Without our pass, the key of Inductor's cache would not notice other kernels or settings.
    if fusion is None and not is_packaging:
        return _lowering.as_op(op, *args)
    call, examples = read_call(args), read_call(map_arg(arguments(node), val))  # type: ignore[arg-type]
    tensors = [_lowering.in_memory(x) for x in call.tensors]
    with fusion.deciding() if fusion else contextlib.nullcontext():
        if schedule := _schedule(examples, tensors):
            return as_returned(op, call.text, schedule.run(_ready)(*tensors))
    if is_packaging:
        return as_returned(
            op, call.text, tuple(_inlined(functools.partial(as_eager, call.epilogue), *tensors))
        )
    return _lowering.as_op(op, *args)


def _problems(bound: Bound, tensors: Sequence[Any], is_pointwise: bool = False) -> tuple[Problem, Problem]:
    """The problem as it is, and with typical numbers for its dynamic sizes."""
    layouts, count = [Layout(*_lowering.layout_of(x)) for x in tensors], len(tensors) - len(bound.side_dtypes)
    problem, example = (
        describe(bound, each[:count], each[count:], is_pointwise)
        for each in (layouts, with_typical_sizes(layouts, count))
    )
    return dataclasses.replace(problem, checks_indices=not is_pointwise), example


def _schedule(call: FusedCall, tensors: Sequence[Any]) -> Schedule | None:
    """None if Inductor's code cannot run all of it."""
    if call.epilogue.has_stages:
        return None
    problem, example = _problems(call.bind(), tensors)
    target, algo = target_of(example), algo_of(example)
    if not target.can_emit(problem, None if algo.is_library else algo, _lowering.writes_cpp()):
        return None
    if not algo.is_library and _has_failed(problem, example, algo):
        algo = target.library
    # PyTorch's grouped product is fast only in an op, which may read the groups' sizes.
    if plans.runs_in_chunks(example, algo) or (algo.is_library and call.epilogue.has_ends):
        return None
    return schedule_for(dataclasses.replace(example, checks_indices=True), algo)


def _has_failed(problem: Problem, example: Problem, algo: Algo | None) -> bool:
    """A kernel that serves all sizes is not the one that served the example, and gets a check of its own."""
    general = dataclasses.replace(example, is_dynamic=problem.is_dynamic)
    return fallback.is_off(algo) or fallback.why_failed(general, algo) is not None


def _ready(op: Any) -> Callable[..., Sequence[Any]]:
    return functools.partial(_kernel if isinstance(op, Gemm | Map) else _inlined, op)


def _inlined(function: Callable[..., Any], *tensors: Any) -> list[Any]:
    inputs = [_lowering.in_memory(x) for x in tensors]
    fakes, table = [_lowering.fake(x) for x in inputs], _inductor.select_decomp_table()
    return _lowering.inline(trace_on(function, fakes, decomposition_table=table), inputs)


def _kernel(op: Gemm | Map, *given: Any) -> list[Any]:
    inputs, algo = [_lowering.in_memory(x) for x in given], op.algo if isinstance(op, Gemm) else None
    for at in _problems(op.bound, inputs, algo is None)[0].copied:
        inputs[at] = _lowering.contiguous(inputs[at])
    problem, example = _problems(op.bound, inputs, algo is None)
    if isinstance(op, Map) and _has_failed(problem, example, None):
        return _inlined(op.in_aten, *inputs)
    example = dataclasses.replace(example, is_dynamic=problem.is_dynamic)
    code = target_of(example).code(problem, example, algo)
    spare = [inputs[op.overwritten]] if isinstance(op, Map) and op.overwritten is not None else []
    written = [x for x in spare if _lowering.is_dense(x)]
    for at, (shape, dtype) in list(enumerate(code.buffers.fresh, len(inputs)))[len(written) :]:
        written.append(_lowering.allocate(shape, dtype, problem.device, at in code.buffers.zeroed))
    sizes = [x for call in code.calls for x in _values(call) if not isinstance(x, Pointer | int)]
    _lowering.NativeCall(inputs, written, sizes, functools.partial(_write, code))
    return [written[at - len(inputs)] for at in code.buffers.returned]


def _values(call: HostCall | TritonCall) -> Sequence[Any]:
    return call.arguments if isinstance(call, HostCall) else [*call.arguments.values(), call.programs]


def _write(code: Code, tensors: Sequence[Any]) -> None:
    def filled(x: Any) -> Any:
        return tensors[x.tensor] if isinstance(x, Pointer) else x

    _package_inputs.refuse_wrong_inputs()
    for call in code.calls:
        if isinstance(call, HostCall):
            _lowering.call_host(list(map(filled, call.arguments)), *call[1:])
        else:
            _lowering.call_triton({name: filled(x) for name, x in call.arguments.items()}, *call[1:])
