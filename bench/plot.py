"""Draws each contender's speed-up, one row for each case. This is the only module that needs matplotlib."""

from __future__ import annotations

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench import contenders
from bench.results import Results, describe, speedup
from bench.table import WARNINGS

PANELS = {"graph_us": "CUDA graphs", "plain_us": "plain calls"}
STYLES = {
    contenders.EAGER: ("x", "tab:gray"),
    contenders.INDUCTOR: ("s", "tab:blue"),
    contenders.AUTOTUNE: ("D", "tab:cyan"),
    contenders.CUBLASLT: ("^", "tab:green"),
    contenders.PRODUCT: ("|", "black"),
    contenders.EXPORTED: ("v", "tab:orange"),
    contenders.BACKEND: ("o", "tab:red"),
}


def plot(results: Results, path: Path) -> None:
    on_cpu = results["machine"]["device"] == "cpu"
    keys, names = ["plain_us"] if on_cpu else list(PANELS), list(results["cases"])
    figure = Figure(figsize=(12, 2 + 0.3 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(keys), sharey=True, squeeze=False)[0]
    for axes, key in zip(panels, keys, strict=True):
        _panel(axes, results, key)
    panels[0].set_yticks(range(len(names)), names)
    panels[0].set_ylim(len(names) - 0.5, -0.5)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(STYLES))
    figure.suptitle(describe(results["machine"]) + f"\n{WARNINGS['cpu']}" * on_cpu, fontsize=9)
    figure.savefig(path, dpi=130)


def _panel(axes: Axes, results: Results, key: str) -> None:
    # A run without Inductor is drawn against eager alone, and the axis says so.
    cases = list(results["cases"].values())
    peers = [peer for peer in (contenders.EAGER, contenders.INDUCTOR) if all(peer in each for each in cases)]
    for name, (marker, color) in STYLES.items():
        points = [(speedup(each, name, key, peers), row) for row, each in enumerate(cases) if name in each]
        if points:
            axes.scatter(*zip(*points, strict=True), marker=marker, color=color, label=name, alpha=0.8)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.grid(alpha=0.3)
    axes.set(title=PANELS[key], xlabel=f"speed-up over {' and '.join(peers)}")
