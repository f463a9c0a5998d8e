"""Draws each contender's speed-up, one row for each case. This is the only module that needs matplotlib."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.results import Results, describe, is_on_cpu, speedup
from bench.table import warning
from fusepass.benchmark import contenders

PANELS = {"graph_us": "CUDA graphs", "plain_us": "plain calls"}
STYLES = {
    contenders.EAGER: ("x", "tab:gray"),
    contenders.INDUCTOR: ("s", "tab:blue"),
    contenders.AUTOTUNE: ("D", "tab:cyan"),
    contenders.CUBLASLT: ("^", "tab:green"),
    contenders.ONEDNN: ("^", "tab:olive"),
    contenders.ONNX_RUNTIME: ("P", "tab:purple"),
    contenders.WIDENED: ("*", "tab:brown"),
    contenders.PRODUCT: ("|", "black"),
    contenders.OWN_PRODUCT: ("|", "tab:red"),
    contenders.UNFUSED_EXPORT: ("1", "tab:gray"),
    contenders.EXPORTED: ("v", "tab:orange"),
    contenders.PACKAGE: ("p", "tab:pink"),
    contenders.BACKEND: ("o", "tab:red"),
}


def plot(results: Results, path: Path) -> None:
    keys, names = ["plain_us"] if is_on_cpu(results) else list(PANELS), list(results["cases"])
    figure = Figure(figsize=(12, 2 + 0.3 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(keys), sharey=True, squeeze=False)[0]
    for axes, key in zip(panels, keys, strict=True):
        _panel(axes, results, key)
    panels[0].set_yticks(range(len(names)), names)
    panels[0].set_ylim(len(names) - 0.5, -0.5)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=7)
    figure.suptitle(f"{describe(results['machine'])}\n{warning(results)}".strip(), fontsize=9, wrap=True)
    figure.savefig(path, dpi=130)


def _panel(axes: Axes, results: Results, key: str) -> None:
    # A run without Inductor is drawn against eager alone, and the axis says so.
    cases = list(results["cases"].values())
    peers = [peer for peer in (contenders.EAGER, contenders.INDUCTOR) if all(peer in each for each in cases)]
    for name, (marker, color) in STYLES.items():
        points = [(speedup(each, name, key, peers), row) for row, each in enumerate(cases) if name in each]
        if points:
            axes.scatter(*zip(*points, strict=True), marker=marker, color=color, label=name, alpha=0.8)
    if is_on_cpu(results):  # the 16-bit gains would flatten all the others
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.grid(alpha=0.3)
    axes.set(title=PANELS[key], xlabel=f"speed-up over {' and '.join(peers)}")
