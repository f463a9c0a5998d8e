"""Shows the reference network's speed, what fused in it and its errors, on one screen."""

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
_NEXT = """\
Next, try your own model:
  model = torch.compile(model, backend="fusepass")  # or fusepass.prepare(model), for transformers
  model(*inputs); print(fusepass.backend_report())"""


def run_demo() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kernels, where = kernels_on(device)
    _say(f"A network of five matrix products and three GELUs, on {hardware(device)}. Compiling...")
    if kernels in cases.DEMO:
        _say(timings(cases.DEMO[kernels], device))
    else:
        _say(f"{where} So there is no speed to measure.")
    size = _CHECKED.get(kernels, _TINY)
    single, half = (verify(*_build(size, x, device), backward=True) for x in (torch.float32, torch.float16))
    _say(_labels(single, "forward"), _labels(single, "backward"))
    _say(_counts(*_build(size, torch.float32, device), single))
    _say(_errors(single), _errors(half))
    print(_NEXT)


def _build(
    size: tuple[int, int, int], dtype: torch.dtype, device: torch.device
) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    torch.manual_seed(0)
    inputs = reference_inputs(*size, dtype=dtype, device=str(device))
    return ReferenceNetwork(F.gelu, size[-1]).to(device, dtype), inputs


def _say(*lines: str) -> None:
    print(*lines, "", sep="\n", flush=True)


def _labels(checked: Verification, graph: str) -> str:
    labels = [row["fused"] for row in checked.report if row["fused"] and row["graph"] == graph]
    return f"Fused in the {graph}: {', '.join(dict.fromkeys(labels))}"


def _counts(model: torch.nn.Module, inputs: tuple[torch.Tensor, ...], after: Verification) -> str:
    before = Recorder(patterns=[])
    torch.compile(model, backend=before, dynamic=False)(*inputs)
    rows = []
    for graph in "forward", "backward":
        old, new = (count_nodes(getattr(each, graph)) for each in (before, after))
        rows.append([graph, *(f"{old[name]} -> {new[name]}" for name in _COUNTED)])
    return tabulate(rows, ["nodes", *(name.rpartition(".")[2] for name in _COUNTED)])


def _errors(checked: Verification) -> str:
    """`verify` has raised if any is too large."""
    rows = checked.errors
    fused, unfused = max(x["fused_error"] for x in rows), max(x["unfused_error"] for x in rows)
    return (
        f"In {rows[0]['dtype']}, the output and {len(rows) - 1} gradients are within {fused:.1e} of float64's"
        f" (unfused: {unfused:.1e})."
    )


def timings(timed: list[cases.Case], device: torch.device) -> str:
    rows = []
    for case in timed:
        times = runner.run(case._replace(contenders=cases.COMPILED), device.type, _SECONDS).milliseconds()
        name = f"{str(case.dtype).removeprefix('torch.')} {'training' if case.train else 'inference'}"
        rows.append([name, *runner.cells(times)])
    return tabulate(rows, ["milliseconds", *runner.HEADERS], floatfmt=".2f")
