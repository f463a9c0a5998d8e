"""Fuses the reference network, and shows the report, the node counts, the errors and the speed-up."""

import torch
import torch.nn.functional as F
from tabulate import tabulate

from fusepass.benchmark import cases, runner
from fusepass.benchmark.reference_network import ReferenceNetwork, reference_inputs
from fusepass.cli.console import kernels_on
from fusepass.runtime.timing import hardware
from fusepass.testing import Recorder, count_nodes, verify
from fusepass.testing.verification import Verification

_COUNTED = ("fusepass.gemm_epilogue", "aten.addmm", "aten.mm", "aten.bmm", "gelu", "gelu_grad", "aten.sum")
_SECONDS = 0.25  # of timing, for each contender in each row
_CHECKED = {"gpu": (64, 128, 768), "cpu": (4, 128, 96)}
_TINY = 2, 16, 32


def run_demo() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kernels, where = kernels_on(device)
    checked = _CHECKED.get(kernels, _TINY)
    print(
        f"The reference network with GELU, input {' x '.join(map(str, checked))}, on {hardware(device)}.",
        flush=True,
    )
    single = verify(*_build(checked, torch.float32, device), backward=True)
    _section("Report", single.report)
    _section("Node counts", _counts(*_build(checked, torch.float32, device), single))
    _section("Errors in float32, relative to float64", single)
    half = verify(*_build(checked, torch.float16, device), backward=True)
    _section("Errors in float16, relative to float64", half)
    if kernels in cases.DEMO:
        _section(f"Milliseconds on {hardware(device)}", "Compiling...\n")
        print(timings(cases.DEMO[kernels], device))
    else:
        print(f"\n{where} So there is no speed to measure.")


def _build(
    size: tuple[int, int, int], dtype: torch.dtype, device: torch.device
) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    torch.manual_seed(0)
    inputs = reference_inputs(*size, dtype=dtype, device=str(device))
    return ReferenceNetwork(F.gelu, size[-1]).to(device, dtype), inputs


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


def timings(timed: list[cases.Case], device: torch.device) -> str:
    runs = (runner.run(case._replace(contenders=cases.COMPILED), device.type, _SECONDS) for case in timed)
    rows = [[run.trial.case.name, *runner.cells(run.milliseconds())] for run in runs]
    return tabulate(rows, ["", *runner.HEADERS], floatfmt=".2f")
