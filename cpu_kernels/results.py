"""The tensors that a kernel writes. Its reductions come in fp32 parts, which are joined here."""

import functools
from collections.abc import Callable

import torch

from fusepass.cpu_kernels import call
from fusepass.cpu_kernels.blocks import SUMMED_ROWS, Blocks, parts
from fusepass.epilogue.evaluate import joined
from fusepass.epilogue.kinds import COLSUM, ROW_REDUCTIONS, ROWMAX, ROWSHIFTED, ROWSUMEXP, STORE
from fusepass.runtime.problem import Empty, Problem, Tensors


class Results:
    def __init__(self, problem: Problem, blocks: Blocks, allocate: Empty) -> None:
        epilogue = problem.bound.epilogue
        self._types = problem.bound.result_types(problem.shape)
        self._kinds = [epilogue.outputs[each[0]].kind for each in epilogue.results]
        self.reduces = any(kind is not STORE for kind in self._kinds)
        self.makers: list[Callable[[], torch.Tensor]] = []
        self._reordered: list[int] = []  # the column sums whose halves are interleaved afterwards
        # For each output: its layout, and the result that holds it with its offset there in bytes.
        self.layouts: list[call.Layout] = []
        self.places: list[tuple[int, int]] = []
        for index, (kind, (shape, dtype)) in enumerate(zip(self._kinds, self._types, strict=True)):
            if kind is COLSUM:
                shape, dtype = (problem.batch * parts(problem.height, SUMMED_ROWS), *shape), torch.float32
            elif kind in ROW_REDUCTIONS:
                shape, dtype = (parts(problem.columns, blocks.piece_columns), problem.rows), torch.float32
            strides = torch.empty(shape, device="meta").stride()
            empty = functools.partial(allocate, tuple(shape), strides, dtype)
            self.makers.append(functools.partial(_zeroed, empty) if kind is COLSUM else empty)
            is_interleaved = epilogue.interleaved and len(epilogue.results[index]) == 2
            self._reordered += [index] * (is_interleaved and kind is COLSUM)
            apart = 1 if is_interleaved and kind is STORE else problem.columns
            streamed = dtype.itemsize * (kind is STORE and not is_interleaved)
            for half in range(len(epilogue.results[index])):
                self.layouts.append(call.Layout(shape[-1], 1, 0, 1, streamed))
                self.places.append((index, half * apart * dtype.itemsize))

    def joined(self, written: list[torch.Tensor]) -> Tensors:
        results = []
        for index, (kind, x, (_, dtype)) in enumerate(zip(self._kinds, written, self._types, strict=True)):
            if kind is ROWMAX:
                maxima, maximum = x, x.amax(0)
                x = maximum
            elif kind is ROWSUMEXP:
                x = (x * (maxima - maximum).exp()).sum(0)
            elif kind is ROWSHIFTED:
                # Each part is shifted by its own maximum, if that is finite. Its weights' sum comes next.
                shifts = maxima.nan_to_num(torch.nan, 0, 0)
                x = (x + written[index + 1] * (shifts - maximum)).sum(0)
            elif kind is not STORE:
                x = x.sum(0)
            results.append(
                (joined(x.chunk(2), interleaved=True).clone() if index in self._reordered else x).to(dtype)
            )
        # Resized, because autograd would forbid the caller to overwrite a view.
        return tuple(x.resize_(shape) for x, (shape, _) in zip(results, self._types, strict=True))


def _zeroed(empty: Callable[[], torch.Tensor]) -> torch.Tensor:
    return empty().zero_()
