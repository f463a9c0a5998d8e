"""A product that ends in a softmax. Its kernel stores the logits with their row reductions, and the pointwise
kernel normalises them in place."""

import torch

from fusepass.epilogue.bind import Bound, bind_types
from fusepass.epilogue.dtypes import Type
from fusepass.epilogue.expr import ACC, call, side
from fusepass.epilogue.kinds import COLUMN, LOG_SOFTMAX, ROWMAX, ROWSUMEXP, SOFTMAX, SOFTMAXES, STORE
from fusepass.epilogue.primitives import CAST_TO, exp
from fusepass.epilogue.program import Epilogue, Output

_NORMALISED = {
    SOFTMAX: exp(ACC - side(0)) / side(1),
    # Adding the two column vectors first would round the logarithm away beside a large maximum.
    LOG_SOFTMAX: ACC - side(0) - call("log", side(1)),
}


def storing_logits(bound: Bound, with_reductions: bool) -> Bound:
    """Each softmax's logits are stored in its place. Their maxima and sums come after all other outputs."""
    outputs = [Output(STORE if kind in SOFTMAXES else kind, x) for kind, x in bound.epilogue.outputs]
    reduced = bound.epilogue.positions(*SOFTMAXES) * with_reductions
    for index in reduced:
        value, dtype = outputs[index].value, bound.output_dtypes[index]
        # The logits are read again as they were stored, and the maximum must be one of those.
        value = value if dtype == torch.float32 else call(CAST_TO[dtype], value)
        outputs += [Output(ROWMAX, value), Output(ROWSUMEXP, value)]
    return bound.writing(outputs, bound.output_dtypes + (torch.float32,) * 2 * len(reduced))


def normalising(bound: Bound, index: int) -> Bound:
    """For the softmax at this position. It reads the logits, their maxima and their sums."""
    kind, dtype = bound.epilogue.outputs[index].kind, bound.output_dtypes[index]
    epilogue = Epilogue((COLUMN, COLUMN), (Output(STORE, call(CAST_TO[dtype], _NORMALISED[kind])),))
    return bind_types(epilogue, dtype, (Type(torch.float32),) * 2)
