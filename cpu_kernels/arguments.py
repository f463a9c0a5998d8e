"""The integers that a kernel takes before its tensors. They may be symbolic."""

import struct
from collections.abc import Sequence

from fusepass.cpu_kernels.choice import KERNELS, Algo
from fusepass.cpu_kernels.machine import Machine
from fusepass.epilogue.int8 import Int8
from fusepass.runtime.attention import Call, mask_of, strides_of
from fusepass.runtime.links import Link
from fusepass.runtime.problem import Layout, Problem


def numbers(problem: Problem, algo: Algo, machine: Machine, link: Link = Link.ALONE) -> list[int]:
    """The `Sizes` of source/call.h, and then an `Argument` for each input."""
    kernels = sum(1 << KERNELS.index(name) for name in algo.kernels)
    found = [link.value, kernels, machine.l2_bytes, int(problem.checks_indices)]
    found += problem.batch, problem.m, problem.n, problem.k, problem.groups
    found += (problem.bound.epilogue.int8 or Int8()).block
    a, *others = problem.inputs
    for x in a if problem.gathered_from is None else a._replace(rows=problem.gathered_from), *others:
        found += x.rows, x.columns, x.row_stride, x.column_stride, x.batch_stride
    return found


def for_attention(call: Call, results: Sequence[Layout]) -> list[int]:
    """The `Shape` of source/attention.h, and then each tensor's `Strides`."""
    (batch, heads, queries, depth), (_, key_heads, keys, width) = call.q.shape, call.v.shape
    side, hiding = mask_of(call.bound()) or (-2, False)
    found = [batch, heads, key_heads, queries, keys, depth, width]
    found += map(int, (call.form.is_causal, call.form.empty_is_zero, 2 + side, hiding))
    found += struct.unpack("2i", struct.pack("2f", call.form.dropout, call.form.scale or 0))
    for at, x in enumerate((*call.tensors, *results)):
        is_logsumexp = len(x.shape) == 3 and at >= 2 + len(call.sides)
        found += (*x.strides, 0) if is_logsumexp else strides_of(x)
    return found
