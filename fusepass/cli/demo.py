"""Fuses the reference network, and shows the report, the node counts, the errors and the speed-up."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from tabulate import tabulate

from fusepass.cli import speed
from fusepass.cli.console import kernels_on
from fusepass.cli.reference_network import ReferenceNetwork, reference_inputs
from fusepass.epilogue.dtypes import dtype_name
from fusepass.runtime.timing import hardware
from fusepass.testing import Recorder, count_nodes, verify
from fusepass.testing.verification import Verification

_COUNTED = ("fusepass.gemm_epilogue", "aten.addmm", "aten.mm", "aten.bmm", "gelu", "gelu_grad", "aten.sum")
_SECONDS = 1.5  # of timing, for each row


class Size(NamedTuple):
    batch: int
    sequence: int
    hidden: int

    def __str__(self) -> str:
        return " x ".join(map(str, self))


class Step(NamedTuple):
    dtype: torch.dtype
    train: bool


# On a CPU, fusing gains most where products are shallow: this is ConvNeXt-T's first stage, for four images.
_SIZES = {"gpu": Size(64, 128, 768), "cpu": Size(4, 3136, 96)}
_TINY = Size(2, 16, 32)
# Without 16-bit instructions, PyTorch's float16 backward would take longer than all the rest of the demo.
_STEPS = {
    "gpu": [Step(torch.float16, train=False), Step(torch.float16, train=True)],
    "cpu": [
        Step(torch.float32, train=False),
        Step(torch.float32, train=True),
        Step(torch.float16, train=False),
    ],
}


def run_demo() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kernels, where = kernels_on(device)
    size = _SIZES.get(kernels, _TINY)
    checked = size._replace(sequence=min(size.sequence, 128))
    print(f"The reference network with GELU, input {checked}, on {hardware(device)}.", flush=True)

    single = verify(*_build(checked, torch.float32, device), backward=True)
    _section("Report", single.report)
    _section("Node counts", _counts(*_build(checked, torch.float32, device), single))
    _section("Errors in float32, relative to float64", single)
    half = verify(*_build(checked, torch.float16, device), backward=True)
    _section("Errors in float16, relative to float64", half)
    if kernels in _STEPS:
        _section(f"Milliseconds at input {size}, on {hardware(device)}", "Compiling...\n")
        print(timings(size, _STEPS[kernels], device, _SECONDS))
    else:
        print(f"\n{where} So there is no speed to measure.")


def _build(
    size: Size, dtype: torch.dtype, device: torch.device
) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    torch.manual_seed(0)
    inputs = reference_inputs(*size, dtype=dtype, device=str(device))
    return ReferenceNetwork(F.gelu, size.hidden).to(device, dtype), inputs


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


def timings(size: Size, steps: list[Step], device: torch.device, seconds: float) -> str:
    rows = []
    for step in steps:
        times = speed.milliseconds(_contenders(size, step, device), device, seconds)
        name = f"{dtype_name(step.dtype)} {'training' if step.train else 'inference'}"
        rows.append([name, *speed.cells(times)])
    return tabulate(rows, ["", *speed.HEADERS], floatfmt=".2f")


def _contenders(size: Size, step: Step, device: torch.device) -> dict[str, Callable[[], object]]:
    model, inputs = _build(size, step.dtype, device)
    parameters = list(model.parameters())

    def run(forward: Callable[..., torch.Tensor]) -> object:
        with torch.set_grad_enabled(step.train):
            output = forward(*inputs)
            return torch.autograd.grad(output.mean(), parameters) if step.train else output

    return {name: functools.partial(run, forward) for name, forward in speed.contenders(model).items()}
