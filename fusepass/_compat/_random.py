"""How Inductor draws a dropout's mask. Only its graphs have such nodes, so it is imported by then."""

import functools
import types
from typing import Any

import torch


def draws_by_offset(device: torch.device) -> bool:
    """Whether each number is `rand(seed, offset)`. Other ways depend on the kernel's tiles or on eager's."""
    from torch._inductor import config

    if device.type == "cpu":
        return config.cpu_backend == "cpp"
    others = (getattr(config, name, False) for name in ("align_random_eager", "use_rand4x"))
    return device.type == "cuda" and config.cuda_backend == "triton" and not any(others)


def compared_with(number: float, dtype: torch.dtype) -> float | None:
    """For `x.to(dtype) > number`: what Inductor compares the fp32 `x` itself with. None if it rounds `x`."""
    from torch._inductor import config

    may_round = config.emulate_precision_casts or not config.triton.codegen_upcast_to_fp32
    return None if may_round and dtype != torch.float32 else _as_lowered(number, dtype)


@functools.cache
def _as_lowered(number: float, dtype: torch.dtype) -> float:
    """Only newer releases round the number to the dtype, so this asks the lowering."""
    from torch._inductor import ir, lowering
    from torch._inductor.sizevars import SizeVarAllocator
    from torch._inductor.virtualized import V

    x = ir.Constant(value=0.0, dtype=dtype, device=torch.device("cpu"))
    with V.set_graph_handler(types.SimpleNamespace(sizevars=SizeVarAllocator())):  # type: ignore[arg-type]
        _, constant = lowering.promote_constants([x, number], override_return_dtype=torch.bool)
    held: Any = getattr(constant, "data", constant)
    return held.value
