"""Turns a problem into a function of the call's tensors. A plan holds no tensor."""

import ctypes
import struct
from typing import Any

import torch

from fusepass._compat import _torch
from fusepass.cpu_kernels import blocks, call, codegen, compiler
from fusepass.cpu_kernels.blocks import Blocks
from fusepass.cpu_kernels.choice import Route
from fusepass.cpu_kernels.machine import Machine
from fusepass.cpu_kernels.results import Results
from fusepass.epilogue.kinds import GROUPS, INDICES, LEFT, TILE, SideKind
from fusepass.runtime.problem import Empty, Matrix, Plan, Problem, Tensors


def _sources(problem: Problem, machine: Machine) -> tuple[str, str]:
    """The products of the dtype, and the epilogue."""
    products = codegen.product_source(problem.bound.dtype, machine.unit_for(problem.bound.dtype))
    return products, codegen.epilogue_source(problem, in_memory=False)


def compile_later(problem: Problem, machine: Machine) -> None:
    for source in _sources(problem, machine):
        compiler.compile_later(source, machine.vectors)


def product_plan(problem: Problem, route: Route, machine: Machine, empty: Empty | None = None) -> Plan:
    if not route.accepts(problem):
        raise ValueError(f"{route} cannot read weights with the strides of {problem.operands[1:]}")
    compile_later(problem, machine)
    products, epilogue = (compiler.load(source, machine.vectors) for source in _sources(problem, machine))
    threads = torch.get_num_threads()
    if route is Route.FEW_ROWS:
        cut = blocks.for_few_rows(problem, threads)
    else:
        cut = blocks.for_tiles(problem, machine, threads)
    return _plan(problem, products.product, _described(problem, cut, epilogue, route.value), cut, empty)


def pointwise_plan(problem: Problem, machine: Machine, empty: Empty | None = None) -> Plan:
    epilogue = compiler.load(codegen.epilogue_source(problem, in_memory=True), machine.vectors)
    cut = blocks.for_pointwise(problem, torch.get_num_threads())
    return _plan(problem, epilogue.pointwise, _described(problem, cut, epilogue), cut, empty)


def _described(problem: Problem, cut: Blocks, epilogue: ctypes.CDLL, method: int = 0) -> call.Plan:
    sizes = problem.batch, problem.height, problem.columns, problem.depth, problem.products
    finish = ctypes.cast(epilogue.finish, ctypes.c_void_p)
    described = call.Plan(*sizes, method, *cut, finish=finish, parallel_for=_torch.parallel_for())
    further = []
    for tensor, (kind, x) in enumerate(
        zip(problem.bound.epilogue.sides, problem.sides, strict=True), len(problem.operands)
    ):
        if kind in INDICES:
            setattr(described, kind.name, tensor)
        elif kind is LEFT:
            further.append(call.Further(tensor, x.columns, x.dtype == torch.float32))
    described.further_count, described.further = len(further), (call.Further * len(further))(*further)
    described.groups = problem.operands[-1].batch
    return described


def _layout(kind: SideKind, matrix: Matrix, rows: int) -> call.Layout:
    is_streamed = kind in (TILE, GROUPS) and matrix.rows == rows and matrix.column_stride == 1
    strides = matrix.row_stride, matrix.column_stride, matrix.batch_stride
    return call.Layout(*strides, rows // matrix.rows, matrix.dtype.itemsize * is_streamed)


def _plan(problem: Problem, kernel: Any, described: call.Plan, cut: Blocks, empty: Empty | None) -> Plan:
    """A contiguous tensor that is passed after the sides takes the place of a fresh first result."""
    results = Results(problem, cut, empty or _torch.empty_on_cpu)
    kinds = (TILE,) * len(problem.operands) + problem.bound.epilogue.sides
    layouts = [
        _layout(*each, problem.rows) for each in zip(kinds, problem.inputs, strict=True)
    ] + results.layouts
    described.tensors, described.layouts = len(layouts), (call.Layout * len(layouts))(*layouts)
    kernel.restype = ctypes.c_bool
    pointer, pack = ctypes.byref(described), struct.Struct(f"{len(layouts)}P").pack
    count, copied, makers, places = len(problem.inputs), problem.copied, results.makers, results.places

    def run(*tensors: torch.Tensor) -> Tensors:
        inputs, written = list(tensors[:count]), list(tensors[count:])
        for index in copied:
            inputs[index] = inputs[index].contiguous()
        written += [make() for make in makers[len(written) :]]
        outputs = [written[index].data_ptr() + offset for index, offset in places]
        if not kernel(pointer, pack(*map(torch.Tensor.data_ptr, inputs), *outputs)):
            raise MemoryError("a fused product could not get its threads or their working memory")
        return results.joined(written) if results.reduces else tuple(written)

    return run
