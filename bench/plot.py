"""Draws each contender's speed-up, one row for each case. This is the only module that needs matplotlib."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.results import Figures, Results, describe, is_on_cpu, speedup
from bench.summary import SERVERS, milliseconds, served, shown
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
    contenders.OPENVINO: ("X", "tab:green"),
    contenders.FROZEN: ("d", "tab:cyan"),
    contenders.TUNED: ("D", "tab:cyan"),
    contenders.UNQUANTISED: (".", "tab:red"),
    contenders.ZENTORCH: ("h", "tab:olive"),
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


def plot_serving(results: Results, path: Path) -> None:
    """For the README: a small panel of bars for each model, with the milliseconds beside them."""
    models, machine = served(results), results["machine"]
    columns = min(3, len(models))
    rows = -(-len(models) // columns)
    figure = Figure(figsize=(max(7, 3.7 * columns), 0.8 + 1.6 * rows), layout="constrained")
    for index, (title, figures) in enumerate(models.items()):
        _bars(figure.add_subplot(rows, columns, index + 1), title, figures)
    cpu = f"{machine['CPU']} ({machine['vectors']}, {machine['threads']} threads), torch {machine['torch']}"
    figure.suptitle(
        f"Milliseconds for a call; shorter is faster\n{cpu}\n{warning(results)}".strip(), fontsize=11
    )
    figure.savefig(path, dpi=110)


def _bars(axes: Axes, title: str, figures: Figures) -> None:
    names = [name for name in SERVERS if name in figures]
    times = [milliseconds(figures, name) for name in names]
    colors = ["tab:red" if name in (contenders.BACKEND, contenders.PACKAGE) else "darkgray" for name in names]
    bars = axes.barh([SERVERS[name] for name in names], times, color=colors)
    axes.bar_label(bars, [shown(time) for time in times], padding=3, fontsize=9)
    axes.set(xticks=[], xlim=(0, 1.25 * max(times)), ylim=(len(names) - 0.5, -0.5))
    axes.set_title(title, fontsize=10, fontweight="bold", loc="right")
    axes.tick_params(length=0, labelsize=9)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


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
