"""Fused products that run as one call. Only compiled graphs hold this op, and their code calls its kernel.

Its tensors are the left operand, and then each product's weights and side inputs. It returns each product's
result, or for a chain the last one's.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusepass.epilogue.text import parse
from fusepass.ops.calls import FusedCall
from fusepass.ops.gemm import LIBRARY, TAGS, run_fused

LIBRARY.define("linked(Tensor[] tensors, str[] epilogues, bool is_chain) -> Tensor[]", tags=TAGS)
LINKED = torch.ops.fusepass.linked.default


def in_turn(
    run: Callable[[FusedCall], Any], tensors: Sequence[Any], texts: Sequence[str], is_chain: bool
) -> list[Any]:
    """`run` gives the result of one product."""
    (a, *rest), results = tensors, []
    for text in texts:
        weights = 1 + parse(text).is_gated
        end = weights + len(parse(text).sides)
        results.append(run(FusedCall(a, rest[:weights], rest[weights:end], text)))
        a, rest = results[-1] if is_chain else a, rest[end:]
    return results[is_chain:]


_apart = functools.partial(in_turn, lambda call: run_fused(call.operands, call.sides, call.text)[0])
LIBRARY.impl(LINKED, _apart, "CompositeExplicitAutograd")
torch.library.register_fake(LINKED, _apart, lib=LIBRARY)
