"""Runs a fused op on DTensors: each rank runs it, and its autograd formula, on plain local tensors.

A strategy from `register_sharding` could only move the arguments. It cannot put a collective between the
product and its epilogue, so it would gather a row-wise weight where unfused code reduces the product.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from fusepass._compat import _dtensor
from fusepass._compat._torch import OpOverload
from fusepass.epilogue.bind import Bound
from fusepass.epilogue.evaluate import evaluate, join
from fusepass.epilogue.kinds import GROUPS, INDICES, LEFT, ROW_REDUCTIONS, ROWSUM, STORE
from fusepass.epilogue.products import with_tiles
from fusepass.epilogue.stages import in_stages
from fusepass.epilogue.text import to_text
from fusepass.ops.calls import read_call
from fusepass.ops.dtensor import vocabulary
from fusepass.ops.dtensor.placements import Argument, Call, Placements, Split, choose_split
from fusepass.ops.dtensor.shards import Shards
from fusepass.ops.gemm import LIBRARY, OVERLOADS, as_returned, run_fused
from fusepass.runtime.problem import Tensors


def on_shards(op: OpOverload, *args: Any) -> torch.Tensor | Tensors:
    call = read_call(args)
    mesh = next(x.device_mesh for x in call.tensors if isinstance(x, DTensor))
    operands, sides = ([_on_mesh(op, x, mesh) for x in each] for each in (call.operands, call.sides))
    epilogue, text, bound = call.epilogue, call.text, call.bind()
    # Indices number the rows of the whole tensors. Partial sums of int8 would be rounded, and a shard could
    # cut the block that shares a scale.
    if epilogue.sides_of(*INDICES) or epilogue.int8:
        return as_returned(op, text, _on_every_rank(operands, sides, text))
    if lefts := epilogue.sides_of(LEFT):  # DTensor shards these products as it would in unfused code
        rest, read = with_tiles(epilogue)
        tiles = [sides[at] @ sides[at + 1] if at in lefts else sides[at] for at in read]
        return as_returned(op, text, run_fused(operands, tiles, to_text(rest)))
    split = choose_split(Call(epilogue, _described(operands), _described(sides), tuple(mesh.shape)))
    if "columns" in split.axes and epilogue.has_stages:
        # A stage reads what all ranks found in the one before, so each runs the product again.
        found = in_stages(
            epilogue, lambda stage, read: run_fused(operands, [*sides, *read], to_text(stage.epilogue))
        )
        return as_returned(op, text, found)
    if "columns" in split.axes and epilogue.joined:
        if epilogue.interleaved:  # DTensor cannot interleave uneven shards, nor any in torch 2.11
            return as_returned(op, text, _on_every_rank(operands, sides, text))
        # A rank's two halves side by side are not a shard of the result, so DTensor joins them.
        apart = to_text(dataclasses.replace(epilogue, joined=()))
        return as_returned(op, text, join(epilogue, run_fused(operands, sides, apart)))
    return as_returned(op, text, _run(split, bound, operands, sides, text))


def _on_every_rank(operands: list[DTensor], sides: list[DTensor], text: str) -> Tensors:
    mesh, shards = operands[0].device_mesh, Shards()
    everywhere = (Replicate(),) * mesh.ndim
    factors, others = (
        [shards.to_local(x, everywhere, everywhere) for x in each] for each in (operands, sides)
    )
    return tuple(shards.from_local(y, mesh, everywhere, y.shape) for y in run_fused(factors, others, text))


def _run(split: Split, bound: Bound, operands: list[DTensor], sides: list[DTensor], text: str) -> Tensors:
    mesh, shape = operands[0].device_mesh, (*operands[0].shape[:-1], operands[1].shape[-1])
    shards = Shards()
    a, *weights = (_local(shards, split, *each) for each in zip(operands, split.operands, strict=True))
    if "depth" in split.axes and split.call.addends is None:
        parts = [shards.from_local(a @ weight, mesh, split.output(STORE), shape) for weight in weights]
        split = split.reduced
        acc, *acc2 = (_local(shards, split, part, split.output(STORE)) for part in parts)
        results = evaluate(bound, acc, _local_sides(shards, split, sides), *acc2)
    elif "columns" in split.axes and bound.epilogue.reduces_rows:
        own = _local_sides(shards, split, sides)
        return _reduced_across_ranks(shards, split, mesh, bound, shape, (a, *weights), own, text)
    else:
        results = run_fused((a, *weights), _local_sides(shards, split, sides), text)
    kinds = (bound.epilogue.outputs[each[0]].kind for each in bound.epilogue.results)
    return tuple(
        shards.from_local(result, mesh, split.output(kind), size)
        for result, kind, (size, _) in zip(results, kinds, bound.result_types(shape), strict=True)
    )


def _reduced_across_ranks(
    shards: Shards,
    split: Split,
    mesh: DeviceMesh,
    bound: Bound,
    shape: Sequence[int],
    operands: Tensors,
    sides: list[torch.Tensor],
    text: str,
) -> Tensors:
    columns = [Shard(0) if axis == "columns" else Replicate() for axis in split.axes]
    numbers = (
        DTensor.from_local(torch.arange(shape[-1], device=operands[0].device), mesh)
        .redistribute(placements=columns)
        .to_local()
    )
    results = list(run_fused(operands, *vocabulary.with_own_labels(text, sides, numbers, shape[-1])))
    kinds, places = [kind for kind, _ in bound.epilogue.outputs], bound.epilogue.positions(*ROW_REDUCTIONS)
    ranks = math.prod(count for count, axis in zip(mesh.shape, split.axes, strict=True) if axis == "columns")
    spread = split.output(ROWSUM)
    whole = tuple(
        Replicate() if axis == "columns" else each for each, axis in zip(spread, split.axes, strict=True)
    )
    parts = [
        shards.to_local(shards.from_local(results[at], mesh, spread, (*shape[:-1], ranks)), whole, whole)
        for at in places
    ]
    for at, result in zip(places, vocabulary.joined([kinds[at] for at in places], parts), strict=True):
        results[at] = result
    return tuple(
        shards.from_local(
            result, mesh, whole if kind in ROW_REDUCTIONS else split.output(kind), kind.shape(shape)
        )
        for result, kind in zip(results, kinds, strict=True)
    )


def _local(shards: Shards, split: Split, x: DTensor, placements: Placements) -> torch.Tensor:
    return shards.to_local(x, placements, split.gradient(placements))


def _local_sides(shards: Shards, split: Split, sides: list[DTensor]) -> list[torch.Tensor]:
    if None in split.sides:
        call = split.call
        sides = [x if split.sides[at] else _like_rows(shards, call, at, x) for at, x in enumerate(sides)]
        split = Split(dataclasses.replace(call, sides=_described(sides)), split.axes)
    return [_local(shards, split, *each) for each in zip(sides, filter(None, split.sides), strict=True)]


def _like_rows(shards: Shards, call: Call, index: int, side: DTensor) -> DTensor:
    """A side input gathered, and given the leading shape of `a`, after which it shards as `a` does."""
    mesh, shape = side.device_mesh, (*call.leading, side.shape[-1])
    everywhere = (Replicate(),) * mesh.ndim
    whole = shards.to_local(side, everywhere, everywhere)
    kind = call.epilogue.sides[index]
    flat = kind.as_matrix(whole, math.prod(call.leading), side.shape[-1]) if kind is GROUPS else whole
    return shards.from_local(flat.reshape(shape), mesh, everywhere, shape)


def _on_mesh(op: OpOverload, x: torch.Tensor, mesh: DeviceMesh) -> DTensor:
    if not isinstance(x, DTensor):
        _dtensor.check_counts_as_replicated(op, x, mesh)
        return DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
    if x.device_mesh != mesh:
        raise ValueError(f"{op} takes DTensors on one mesh, not on {mesh} and {x.device_mesh}")
    return x


def _described(tensors: Sequence[DTensor]) -> tuple[Argument, ...]:
    return tuple(Argument(x.shape, x.dtype, x.placements) for x in tensors)


def _dispatch(cls: type, op: OpOverload, types: Any, args: Any, kwargs: Any) -> torch.Tensor | Tensors:
    return on_shards(op, *args)


# Calls that need a gradient never get this far: the op's autograd kernel hands them to `on_shards`.
for _op in OVERLOADS:
    torch.library.register_torch_dispatch(_op, DTensor, _dispatch, lib=LIBRARY)
