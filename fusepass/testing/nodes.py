"""Judges each fused node by itself, on the arguments that it really got."""

from typing import Any, TypedDict

import torch

from fusepass.checking import NOTHING_TO_COMPARE, Expected
from fusepass.epilogue.bind import bind
from fusepass.epilogue.kinds import STORE
from fusepass.epilogue.label import label
from fusepass.epilogue.stages import stages
from fusepass.epilogue.text import parse
from fusepass.ops.gemm import OVERLOADS
from fusepass.ops.loss.forward_gradients import WITH_GRADS
from fusepass.runtime import chunks
from fusepass.runtime.target import target_for


class NodeCheck(TypedDict):
    label: str
    shape: list[int]  # of the product
    problem: str | None


def check_node(func: Any, args: Any, kwargs: Any, returned: Any) -> NodeCheck | None:
    """None if this is no fused node, or one with nothing to judge. The program's results then decide."""
    if func in OVERLOADS:
        a, b, *c, sides, text = args
    elif func is WITH_GRADS:
        (a, b, sides, *_, text), c = args, []
    else:
        return None
    if any(type(x) not in (torch.Tensor, torch.nn.Parameter) or x.is_meta for x in (a, b, *c, *sides)):
        return None
    epilogue = parse(text)
    # The gradients that `with_grads` returns after these are judged as the program's.
    results = [returned] if isinstance(returned, torch.Tensor) else returned[: len(epilogue.results)]
    shape, problems = [*a.shape[:-1], b.shape[-1]], []
    if kwargs.get("only_counted") and not epilogue.positions(STORE):
        factors = torch.cat([x.reshape(-1, 1) for x in args[3] if x is not None], 1)
        rows = factors.ne(0).any(1).nonzero()[:, 0]
        a, *results = (x.reshape(len(factors), x.shape[-1])[rows] for x in (a, *results))
        sides = chunks.in_rows(epilogue, sides, rows, len(factors))
    # A later stage is judged on the results that it really read.
    for own, writes, reads in stages(epilogue):
        given = [*sides, *(results[at] for at in reads)]
        written = [results[at] for at in writes] if epilogue.has_stages else results
        bound, tanh_error = bind(own, a, b, given, *c), target_for(a.device).tanh_error
        problems.append(Expected(bound, a, b, given, *c, tanh_error=tanh_error).problem(written))
    if not (judged := [each for each in problems if each != NOTHING_TO_COMPARE]):
        return None
    return NodeCheck(label=label(epilogue), shape=shape, problem=next(filter(None, judged), None))
