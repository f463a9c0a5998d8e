"""Fuses the reference network, and shows the report, the node counts, the errors and, on a GPU, timings."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from tabulate import tabulate

from fusepass.reference_network import ReferenceNetwork, reference_inputs
from fusepass.testing import Recorder, count_nodes, verify
from fusepass.testing.verification import Verification

_COUNTED = ("fusepass.gemm_epilogue", "aten.addmm", "aten.mm", "aten.bmm", "gelu", "gelu_grad", "aten.sum")


def run_demo() -> None:
    on_gpu = torch.cuda.is_available()
    batch, sequence, hidden = (64, 128, 768) if on_gpu else (2, 16, 32)
    where = (
        f"on {torch.cuda.get_device_name()}"
        if on_gpu
        else "in Triton's interpreter on the CPU (no GPU found)"
    )
    print(
        f"The reference network with GELU, input {batch} x {sequence} x {hidden}.\nKernels run {where}.",
        flush=True,
    )

    def build(dtype: torch.dtype) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
        torch.manual_seed(0)
        device = "cuda" if on_gpu else "cpu"
        inputs = reference_inputs(batch, sequence, hidden, dtype=dtype, device=device)
        return ReferenceNetwork(F.gelu, hidden).to(device, dtype), inputs

    single = verify(*build(torch.float32), backward=True)
    _section("Report", single.report)
    _section("Node counts", _counts(*build(torch.float32), single))
    _section("Errors in float32, relative to float64", single)
    _section("Errors in float16, relative to float64", verify(*build(torch.float16), backward=True))
    if on_gpu:
        _section("Microseconds in float16, as CUDA graphs", _timings(*build(torch.float16)))


def _section(title: str, body: object) -> None:
    print(f"\n== {title}\n\n{body}", flush=True)


def _counts(model: torch.nn.Module, inputs: tuple[torch.Tensor, ...], after: Verification) -> str:
    before = Recorder(patterns=[])
    torch.compile(model, backend=before, dynamic=False)(*inputs)
    counts = [
        count_nodes(graphs) for graphs in (before.forward, after.forward, before.backward, after.backward)
    ]
    headers = ["", "forward before", "forward after", "backward before", "backward after"]
    return tabulate([[name, *(each[name] for each in counts)] for name in _COUNTED], headers)


def _timings(model: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> str:
    from triton.testing import do_bench_cudagraph

    def infer(run: Callable[..., torch.Tensor]) -> Any:
        with torch.no_grad():
            return run(*inputs)

    def train(run: Callable[..., torch.Tensor]) -> Any:
        return torch.autograd.grad(run(*inputs).mean(), list(model.parameters()))

    torch.compiler.reset()
    contenders: dict[str, Callable[..., torch.Tensor]] = {
        "eager": model,
        "Inductor": torch.compile(model, dynamic=False),
        "fusepass": torch.compile(model, backend="fusepass", dynamic=False),
    }
    rows = [
        [
            name,
            *(
                1000 * do_bench_cudagraph(functools.partial(step, run), return_mode="median")
                for step in (infer, train)
            ),
        ]
        for name, run in contenders.items()
    ]
    return tabulate(rows, ["", "forward", "forward + backward"], floatfmt=".0f")
