"""The results as Markdown tables."""

from collections.abc import Callable, Sequence
from statistics import median, quantiles
from typing import Any

from tabulate import tabulate

from bench.results import Figures, Results, describe, is_on_cpu, is_tiny, speedup
from bench.summary import summary, table
from bench.targets import CPU_TARGETS, GPU_TARGETS, Target, Verdict, judge


def tables(results: Results) -> str:
    """The targets come last, where a terminal still shows them."""
    parts = [describe(results["machine"]), warning(results)]
    parts += [_case(name, figures) for name, figures in results["cases"].items()]
    parts += [f"## {name}: FAILED\n\n```\n{error}```" for name, error in results["failed"].items()]
    if is_on_cpu(results):
        parts += [summary(results), _verdicts("two CPU cores", CPU_TARGETS, results)]
    else:
        parts.append(_verdicts("an H100", GPU_TARGETS, results))
    return "\n\n".join(filter(None, parts)) + "\n"


def warning(results: Results) -> str:
    if results["machine"]["device"] == "stub":
        return "No kernel ran and no result was checked. Times are the CPU's, without a driver's share."
    if is_tiny(results):
        return "A trial run at tiny sizes, whatever the cases' names say: no measure of the kernels."
    return ""


def _verdicts(hardware: str, targets: Sequence[Target], results: Results) -> str:
    verdicts = tabulate([judge(target, results) for target in targets], Verdict._fields, "github")
    return f"## Targets for {hardware}\n\n{verdicts}"


def _case(case: str, figures: Figures) -> str:
    return f"## {case}\n\n" + table([_row(name, figures) for name in figures])


def _row(name: str, figures: Figures) -> dict[str, str]:
    own = figures[name]

    def cell(key: str, show: Callable[[Any], str]) -> str:
        return show(own[key]) if key in own else ""

    def gain(key: str) -> str:
        return f"{value:.2f}x" if (value := speedup(figures, name, key)) else ""

    return {
        "contender": name,
        "graph, us": cell("graph_us", _time),
        "graph gain": gain("graph_us"),
        "plain, us": cell("plain_us", _time),
        "rounds": cell("plain_us", lambda samples: str(len(samples))),
        "plain gain": gain("plain_us"),
        "launches": cell("launches", str),
        "first call, s": cell("first_call_s", "{:.1f}".format),
        "cold, s": cell("cold_s", "{:.1f}".format),
        "warm, s": cell("warm_s", "{:.1f}".format),
        "peak, MiB": cell("peak_bytes", lambda size: f"{size / 2**20:.1f}"),
        "extra, MiB": cell("extra_bytes", lambda size: f"{size / 2**20:.1f}"),
        "error": cell("error", "{:.1e}".format),
        "cosine: mean, worst": cell("cosine", "{0[0]:.5f}, {0[1]:.5f}".format),
        "fused": cell("fused", lambda fused: f"{len(fused)} of {len(fused) + len(own['not_fused'])}"),
    }


def _time(samples: list[float]) -> str:
    """The median, and half the distance between the quartiles."""
    if len(samples) == 1:
        return f"{samples[0]:.1f}"
    low, _, high = quantiles(samples)
    return f"{median(samples):.1f} ±{(high - low) / 2 / median(samples):.0%}"
