"""Judges each fused node by itself, on the arguments that it really got."""

from typing import Any, TypedDict

import torch

from fusepass.checking import NOTHING_TO_COMPARE, Expected
from fusepass.epilogue.bind import bind
from fusepass.epilogue.label import label
from fusepass.epilogue.text import parse
from fusepass.ops.gemm import OVERLOADS
from fusepass.ops.loss.forward_gradients import WITH_GRADS


class NodeCheck(TypedDict):
    label: str
    shape: list[int]  # of the product
    problem: str | None


def check_node(func: Any, args: Any, returned: Any) -> NodeCheck | None:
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
    problem = Expected(bind(epilogue, a, b, sides, *c), a, b, sides, *c).problem(results)
    if problem == NOTHING_TO_COMPARE:
        return None
    return NodeCheck(label=label(epilogue), shape=[*a.shape[:-1], b.shape[-1]], problem=problem)
