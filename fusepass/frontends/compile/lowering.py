"""Writes a fused node's schedule into Inductor's code, so that a call runs no Python of ours.

What cannot be written there stays an op: the Hopper kernel, and a loss that runs in chunks. A package has no
ops of ours to call, so it gets such a node's ATen ops.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx.node import map_aggregate, map_arg

from fusepass._compat import _inductor, _lowering, _package_inputs, _torch
from fusepass.engine.nodes import arguments, val
from fusepass.engine.retrace import trace_on
from fusepass.epilogue.bind import Bound
from fusepass.epilogue.eager import as_eager
from fusepass.frontends.compile.fusion import LOWERED_BY
from fusepass.ops.calls import FusedCall, read_call
from fusepass.ops.gemm import as_returned, overload_for
from fusepass.ops.linked import LINKED, in_turn
from fusepass.runtime import plans
from fusepass.runtime.code import Buffers, HostCall, Pointer, TritonCall
from fusepass.runtime.dispatch.decisions import algo_of
from fusepass.runtime.dispatch.typical import standing_in, with_typical_sizes
from fusepass.runtime.links import Link
from fusepass.runtime.problem import Layout, Problem, describe
from fusepass.runtime.schedule import Gemm, Map, Schedule, schedule_for
from fusepass.runtime.target import Algo, target_of
from fusepass.runtime.verdicts import fallback
from fusepass.runtime.verdicts.composites import Linked


def lower(op: _torch.OpOverload, *args: Any) -> Any:
    node = _lowering.current_node()
    # Without our pass, the key of Inductor's cache would not notice other kernels or settings.
    if LOWERED_BY not in node.meta and not _torch.is_packaging():
        return _lowering.as_op(op, *args)
    call, examples = read_call(args), read_call(map_arg(arguments(node), val))  # type: ignore[arg-type]
    with deciding():
        results = _lowered(call, examples)
    return _lowering.as_op(op, *args) if results is None else as_returned(op, call.text, results)


def deciding() -> contextlib.AbstractContextManager[None]:
    fusion = _lowering.current_node().meta.get(LOWERED_BY)
    return fusion.deciding() if fusion else contextlib.nullcontext()


def _lowered(call: FusedCall, examples: FusedCall) -> tuple[Any, ...] | None:
    tensors = [_lowering.in_memory(x) for x in call.tensors]
    if schedule := _schedule(examples, tensors):
        return schedule.run(_ready)(*tensors)
    return (
        tuple(inlined(functools.partial(as_eager, call.epilogue), *tensors))
        if _torch.is_packaging()
        else None
    )


def lower_linked(given: Sequence[Any], texts: Sequence[str], is_chain: bool) -> list[Any]:
    """The products run apart unless all take one algorithm, which passes its check for them together."""
    tensors, problems, examples, algos = list[Any](), list[Problem](), list[Problem](), set[Algo]()

    def describe_call(call: FusedCall) -> Any:
        bound = read_call(map_aggregate(call.args, _as_fake)).bind()
        problem, example = _problems(bound, call.tensors)
        ((shape, dtype),) = Buffers.of_results(problem).fresh
        tensors.extend((*call.tensors, _lowering.allocate(shape, dtype, problem.device, zeroed=False)))
        algo = algo_of(example)
        is_ready = not (algo.is_library or problem.copied or _has_failed(problem, example, algo))
        algos.add(algo if is_ready else target_of(example).library)
        problems.append(problem)
        examples.append(example)
        return tensors[-1]

    def apart(call: FusedCall) -> Any:
        found = _lowered(call, read_call(map_aggregate(call.args, _as_fake)))
        return found[0] if found else _lowering.as_op(overload_for(call.text), *call.args)

    inputs, link = [_lowering.in_memory(x) for x in given], Link.CHAIN if is_chain else Link.SIBLINGS
    with deciding():
        results = in_turn(describe_call, inputs, texts, is_chain)
        algo = algos.pop()
        if (
            algos
            or algo.is_library
            or _has_failed(problems[0], examples[0], Linked.of(link, algo, examples[1:]))
        ):
            return in_turn(apart, inputs, texts, is_chain)
    written = [x for x in dict.fromkeys(map(id, tensors)) if x not in map(id, inputs)]
    order = {key: at for at, key in enumerate([*map(id, inputs), *written])}
    call = target_of(examples[0]).linked(problems, algo, link)
    given = [
        Pointer(order[id(tensors[x.tensor])], x.dtype) if isinstance(x, Pointer) else x
        for x in call.arguments
    ]
    emit([call._replace(arguments=given)], inputs, [{id(x): x for x in tensors}[key] for key in written])
    return results


def _as_fake(x: Any) -> Any:
    return x if isinstance(x, str) else _lowering.fake(_lowering.in_memory(x))


def _problems(bound: Bound, tensors: Sequence[Any], is_pointwise: bool = False) -> tuple[Problem, Problem]:
    """The problem as it is, and with typical numbers for its dynamic sizes."""
    layouts, count = [Layout(*_lowering.layout_of(x)) for x in tensors], len(tensors) - len(bound.side_dtypes)
    problem, example = (
        describe(bound, each[:count], each[count:], is_pointwise)
        for each in (layouts, with_typical_sizes(layouts, count))
    )
    return dataclasses.replace(problem, checks_indices=not is_pointwise), standing_in(
        example, layouts[0].shape
    )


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
    return functools.partial(lower_kernel if isinstance(op, Gemm | Map) else inlined, op)


def inlined(function: Callable[..., Any], *tensors: Any) -> list[Any]:
    inputs = [_lowering.in_memory(x) for x in tensors]
    fakes, table = [_lowering.fake(x) for x in inputs], _inductor.select_decomp_table()
    return _lowering.inline(trace_on(function, fakes, decomposition_table=table), inputs)


def lower_kernel(op: Gemm | Map, *given: Any) -> list[Any]:
    inputs, algo = [_lowering.in_memory(x) for x in given], op.algo if isinstance(op, Gemm) else None
    for at in _problems(op.bound, inputs, algo is None)[0].copied:
        inputs[at] = _lowering.contiguous(inputs[at])
    problem, example = _problems(op.bound, inputs, algo is None)
    if isinstance(op, Map) and _has_failed(problem, example, None):
        return inlined(op.in_aten, *inputs)
    example = dataclasses.replace(example, is_dynamic=problem.is_dynamic)
    code = target_of(example).code(problem, example, algo)
    spare = [inputs[op.overwritten]] if isinstance(op, Map) and op.overwritten is not None else []
    written = [x for x in spare if _lowering.is_dense(x)]
    for at, (shape, dtype) in list(enumerate(code.buffers.fresh, len(inputs)))[len(written) :]:
        written.append(_lowering.allocate(shape, dtype, problem.device, at in code.buffers.zeroed))
    emit(code.calls, inputs, written)
    return [written[at - len(inputs)] for at in code.buffers.returned]


def emit(calls: Sequence[HostCall | TritonCall], inputs: Sequence[Any], written: Sequence[Any]) -> None:
    sizes = [x for call in calls for x in _values(call) if not isinstance(x, Pointer | int)]
    _lowering.NativeCall(inputs, written, sizes, functools.partial(_write, calls))


def _values(call: HostCall | TritonCall) -> Sequence[Any]:
    return call.arguments if isinstance(call, HostCall) else [*call.arguments.values(), call.programs]


def _write(calls: Sequence[HostCall | TritonCall], tensors: Sequence[Any]) -> None:
    def filled(x: Any) -> Any:
        return tensors[x.tensor] if isinstance(x, Pointer) else x

    _package_inputs.refuse_wrong_inputs()
    for call in calls:
        if isinstance(call, HostCall):
            _lowering.call_host(list(map(filled, call.arguments)), call.module, call.python, call.cpp)
        else:
            _lowering.call_triton({name: filled(x) for name, x in call.arguments.items()}, *call[1:])


_lowering.register(LINKED, lower_linked)
