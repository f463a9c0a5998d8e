"""The results as Markdown tables."""

from __future__ import annotations

from collections.abc import Callable
from statistics import median, quantiles
from typing import Any

from tabulate import tabulate

from bench.results import Figures, Results, describe, speedup
from bench.targets import TARGETS, Verdict, judge

WARNINGS = {
    "cpu": "A trial run on the CPU at tiny sizes, whatever the cases' names say: no measure of the kernels.",
    "stub": "No kernel ran and no result was checked. Times are the CPU's, without a driver's share.",
}


def tables(results: Results) -> str:
    """The targets come last, where a terminal still shows them."""
    parts = [describe(results["machine"]), WARNINGS.get(results["machine"]["device"], "")]
    parts += [_case(name, figures) for name, figures in results["cases"].items()]
    parts += [f"## {name}: FAILED\n\n```\n{error}```" for name, error in results["failed"].items()]
    verdicts = tabulate([judge(target, results) for target in TARGETS], Verdict._fields, "github")
    return "\n\n".join(filter(None, [*parts, "## Targets", verdicts])) + "\n"


def _case(case: str, figures: Figures) -> str:
    rows = [_row(name, figures) for name in figures]
    columns = {header: [row[header] for row in rows] for header in rows[0]}
    filled = {header: cells for header, cells in columns.items() if any(cells)}
    return f"## {case}\n\n" + tabulate(filled, "keys", "github", disable_numparse=True)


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
        "plain gain": gain("plain_us"),
        "host, us": cell("host_us", _time),
        "CPU per step, us": cell("step_host_us", _time),
        "CPU per op, us": cell("op_host_us", _time),
        "launches": cell("launches", str),
        "first call, s": cell("first_call_s", "{:.1f}".format),
        "cold, s": cell("cold_s", "{:.1f}".format),
        "peak, MiB": cell("peak_bytes", lambda size: f"{size / 2**20:.1f}"),
        "extra, MiB": cell("extra_bytes", lambda size: f"{size / 2**20:.1f}"),
        "error": cell("error", "{:.1e}".format),
        "fused": cell("fused", lambda fused: f"{len(fused)} of {len(fused) + len(own['not_fused'])}"),
    }


def _time(samples: list[float]) -> str:
    """The median, and half the distance between the quartiles."""
    low, _, high = quantiles(samples)
    return f"{median(samples):.1f} ±{(high - low) / 2 / median(samples):.0%}"
