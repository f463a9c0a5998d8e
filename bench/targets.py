"""The speed targets, for an H100 or H200 and for two CPU cores, and whether a run meets them."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import NamedTuple

from bench.results import Figures, Results, is_on_cpu, is_tiny
from fusepass.benchmark import cases
from fusepass.benchmark.contenders import (
    BACKEND,
    CUBLASLT,
    EAGER,
    EXPORTED,
    INDUCTOR,
    ONEDNN,
    ONNX_RUNTIME,
    PACKAGE,
    PRODUCT,
    TUNED,
    UNFUSED_EXPORT,
    UNQUANTISED,
    WIDENED,
)
from fusepass.benchmark.workloads import DTYPE_NAMES

MET, MISSED, NOT_MEASURED, DOES_NOT_APPLY = "met", "missed", "not measured", "not for this CPU"


class Figure(NamedTuple):
    """Compares one figure of fusepass with the least of its peers'."""

    words: str
    key: str
    peers: tuple[str, ...]
    compare: Callable[[float, float], float]
    unit: str = "x"
    ours: str = BACKEND

    def of(self, figures: Figures) -> float | None:
        values = [figures.get(name, {}).get(self.key) for name in (self.ours, *self.peers)]
        if None in values:
            return None
        ours, *peers = (median(value) if isinstance(value, list) else value for value in values)
        return self.compare(ours, min(peers))


class Target(NamedTuple):
    case: cases.Case | None  # None: the whole quick set, and any other case of the run
    figure: Figure
    at_least: float | None = None
    at_most: float | None = None
    apart_from: Sequence[cases.Case] = ()  # those with a target of their own, or without the contender
    on_cpu: bool = False


class Verdict(NamedTuple):
    case: str
    target: str
    figure: str
    status: str


def _speedup(*peers: str, key: str = "graph_us") -> Figure:
    return Figure(f"speed-up over {' and '.join(peers)}", key, peers, lambda ours, peer: peer / ours)


def _ratio(ours: float, peer: float) -> float:
    return ours / peer


SPEEDUP = _speedup(EAGER, INDUCTOR)
OVER_PRODUCT = Figure("time over the bare product's", "graph_us", (PRODUCT,), _ratio)
ERROR = Figure("error over eager's", "error", (EAGER,), _ratio)
CALL = Figure("time of a tiny call over inductor's", "plain_us", (INDUCTOR,), _ratio)
OP_CALL = Figure("exported, time of a tiny call over eager's", "plain_us", (EAGER,), _ratio, ours=EXPORTED)
COLD = Figure("cold first call minus inductor's", "cold_s", (INDUCTOR,), lambda ours, peer: ours - peer, " s")
MEMORY = Figure(
    "peak memory minus inductor's",
    "peak_bytes",
    (INDUCTOR,),
    lambda ours, peer: (ours - peer) / 2**20,
    " MiB",
)
EXTRA = Figure("extra memory over inductor's", "extra_bytes", (INDUCTOR,), _ratio)

GPU_TARGETS = [
    Target(cases.LINEAR, SPEEDUP, at_least=1.45),
    Target(cases.LINEAR, _speedup(CUBLASLT), at_least=1),
    Target(cases.LINEAR, OVER_PRODUCT, at_most=1.2),
    Target(cases.CALLS["fp16"], CALL, at_most=1.2),
    Target(cases.LINEAR_FP32, SPEEDUP, at_least=1.7),
    Target(cases.LINEAR_FP32, ERROR, at_most=1),
    Target(cases.GELU_MLP, _speedup(INDUCTOR), at_least=1.1),
    Target(cases.GELU_MLP, SPEEDUP, at_least=1.2),
    Target(cases.GELU_MLP, COLD, at_most=5),  # for each pair of kernels, and this step has one pair
    Target(cases.RELU_MLP, SPEEDUP, at_least=1.1),
    Target(cases.GATED, _speedup(INDUCTOR), at_least=1.08),
    Target(cases.GATED_LARGE, _speedup(INDUCTOR), at_least=0.97),
    Target(cases.BERT, SPEEDUP, at_least=1.05),
    Target(cases.VIT, SPEEDUP, at_least=1.05),
    *(Target(case, _speedup(INDUCTOR), at_least=1.2) for case in cases.LOSSES),
    *(Target(case, EXTRA, at_most=1 / 10) for case in cases.LOSSES),
    *(Target(case, _speedup(INDUCTOR), at_least=0.95) for case in cases.TRAINED_LOSSES),
    Target(None, SPEEDUP, at_least=0.97, apart_from=cases.TRAINED_LOSSES),
    Target(None, MEMORY, at_most=0),
]

_on_cpu, _cpu_speedup = partial(Target, on_cpu=True), partial(_speedup, key="plain_us")

CPU_SPEEDUP = _cpu_speedup(EAGER, INDUCTOR)
EXPORT_SPEEDUP = _cpu_speedup(UNFUSED_EXPORT)._replace(words="exported, speed-up over unfused", ours=EXPORTED)
PEAK = Figure("peak memory over the least of eager and inductor", "peak_bytes", (EAGER, INDUCTOR), _ratio)
COMPILING = Figure("cold compile over inductor's", "cold_s", (INDUCTOR,), _ratio)
PACKAGED = _cpu_speedup(BACKEND)._replace(words="packaged, speed-up over the backend", ours=PACKAGE)
INT8_SPEEDUP = _cpu_speedup(INDUCTOR, TUNED, ONNX_RUNTIME)
# A float copy of the weights that is kept for the backward would show here.
INT8_PEAK = Figure("peak memory over that on an unquantised base", "peak_bytes", (UNQUANTISED,), _ratio)

CPU_TARGETS = [
    _on_cpu(cases.CPU_LINEAR, OVER_PRODUCT._replace(key="plain_us"), at_most=1.04),
    _on_cpu(cases.CPU_LINEAR, _cpu_speedup(ONEDNN), at_least=1),
    _on_cpu(cases.CPU_LINEAR, _cpu_speedup(ONNX_RUNTIME), at_least=1),
    _on_cpu(cases.SHALLOW_MLP, CPU_SPEEDUP, at_least=1.4),
    _on_cpu(cases.TRAINED_SHALLOW_MLP, CPU_SPEEDUP, at_least=1.3),
    *(_on_cpu(case, CPU_SPEEDUP, at_least=4.5) for case in cases.MLPS_IN_16_BITS),
    *(_on_cpu(case, _cpu_speedup(WIDENED), at_least=1.1) for case in cases.MLPS_IN_16_BITS),
    _on_cpu(cases.CPU_LOSS, CPU_SPEEDUP, at_least=1.2),
    _on_cpu(cases.CPU_LOSS, PEAK, at_most=0.5),
    *(_on_cpu(case, CPU_SPEEDUP, at_least=3.5) for case in cases.SMOLLM2),
    *(_on_cpu(case, CPU_SPEEDUP, at_least=1.05) for case in cases.CPU_MODELS),
    _on_cpu(cases.ADAPTED_MLP, CPU_SPEEDUP, at_least=1.15),
    _on_cpu(cases.ADAPTED_MLP, PEAK, at_most=0.7),
    _on_cpu(cases.EXPERTS[0], CPU_SPEEDUP, at_least=1.2),
    _on_cpu(cases.EXPERTS[1], CPU_SPEEDUP, at_least=4),
    _on_cpu(None, CPU_SPEEDUP, at_least=0.97),
    _on_cpu(
        None,
        EXPORT_SPEEDUP,
        at_least=0.97,
        apart_from=[
            case for case in (*cases.CASES.values(), *cases.QUICK["cpu"]) if EXPORTED not in case.contenders
        ],
    ),
    *(_on_cpu(cases.CALLS["fp32"], figure, at_most=1) for figure in (CALL, OP_CALL)),
    *(_on_cpu(case, PACKAGED, at_least=1) for case in cases.MINILM),
    *(_on_cpu(case, COMPILING, at_most=1.2) for case in (cases.CPU_BERT, cases.DECODING)),
    *(_on_cpu(case, INT8_SPEEDUP, at_least=2) for case in cases.INT8_MINILM),
    *(_on_cpu(case, INT8_SPEEDUP, at_least=1.6) for case in cases.INT8_BASES),
    _on_cpu(cases.INT8_DECODING, _cpu_speedup(INDUCTOR, TUNED), at_least=2),
    _on_cpu(cases.INT8_DECODING, _cpu_speedup(UNQUANTISED), at_least=1.25),
    _on_cpu(cases.INT8_LORA, _cpu_speedup(UNQUANTISED), at_least=1),
    _on_cpu(cases.INT8_LORA, INT8_PEAK, at_most=1.05),
    *(_on_cpu(case, ERROR, at_most=1.05) for case in cases.INT8),
]
TARGETS = GPU_TARGETS + CPU_TARGETS


def judge(target: Target, results: Results) -> Verdict:
    """One case is enough to miss a target, but meeting it takes all of its cases."""
    quick = cases.QUICK["cpu" if target.on_cpu else "gpu"]
    every = {case.name for case in quick} | results["cases"].keys() | results["failed"].keys()
    names = [target.case.name] if target.case else sorted(every - {case.name for case in target.apart_from})
    measured = results["cases"] if is_on_cpu(results) == target.on_cpu and not is_tiny(results) else {}
    values = {
        name: value for name in names if (value := target.figure.of(measured.get(name, {}))) is not None
    }

    floor, unit = target.at_least is not None, target.figure.unit
    bound = f"at least {target.at_least:.3g}" if floor else f"at most {target.at_most:.3g}"
    about = (target.case.name if target.case else "every case", f"{target.figure.words}: {bound}{unit}")
    if not values:
        return Verdict(*about, "", NOT_MEASURED)
    worst = (min if floor else max)(values, key=values.__getitem__)
    holds = values[worst] >= target.at_least if floor else values[worst] <= target.at_most
    where = "" if target.case else f" at {worst}, the worst of {len(values)}"
    status = MISSED if not holds else MET if len(values) == len(names) else NOT_MEASURED
    figure = f"{values[worst]:.3f}{unit}{where}"
    return Verdict(*about, figure, status if _applies(target, results) else DOES_NOT_APPLY)


def _applies(target: Target, results: Results) -> bool:
    """A 16-bit case's own targets are for CPUs on which torch has no instructions for its dtype."""
    if not (target.on_cpu and target.case) or target.figure is COMPILING:
        return True
    if target.case.quantised:  # these are for CPUs that do have instructions for int8
        return results["machine"].get("int8 instructions") != "none"
    return DTYPE_NAMES[target.case.dtype] not in results["machine"]["16-bit instructions"]
