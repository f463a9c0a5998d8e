"""Some backward ops give a layer's gradients together. Once the input's is fused, this computes the rest."""

from torch import Tensor
from torch.fx import Node

from fusepass.engine.nodes import arguments, op_name, val
from fusepass.engine.pattern import Emit
from fusepass.engine.retrace import emit_traced
from fusepass.ops.operand_gradients import weight_gradient


def other_results(backward: Node | None, root: Node) -> list[Node]:
    return [user for user in backward.users if user is not root] if backward else []


def emit_other_results(backward: Node, results: list[Node], emit: Emit, compiled: bool) -> list[Node]:
    *args, last = arguments(backward)
    if op_name(backward) == "aten.convolution_backward":
        rest = emit(backward.target, *args, [False, *last[1:]], val=(None, *backward.meta["val"][1:]))  # type: ignore[arg-type]
        return [emit(each.target, rest, each.args[1], val=each.meta.get("val")) for each in results]  # type: ignore[arg-type]

    is_transposed = val(results[0]).mT.is_contiguous()

    def of_experts(grad: Tensor, a: Tensor, ends: Tensor) -> Tensor:
        """In the layout that the op gives it, which is the weight's."""
        if is_transposed:
            return weight_gradient(grad, a, ends=ends)
        return weight_gradient(a, grad, ends=ends).mT

    a, _, ends = args
    return [
        emit_traced(of_experts, [last, a, ends], emit, "inductor" if compiled else "aten") for _ in results
    ]
