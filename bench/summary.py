"""The headline figures of a run on a CPU, with no targets: a table for serving, and one for the rest."""

from collections.abc import Sequence
from statistics import median

from tabulate import tabulate

from bench.results import Figures, Results, speedup
from fusepass.benchmark import cases
from fusepass.benchmark.contenders import (
    BACKEND,
    EAGER,
    EXPORTED,
    FROZEN,
    INDUCTOR,
    ONNX_RUNTIME,
    OPENVINO,
    PACKAGE,
    TUNED,
    UNFUSED_EXPORT,
    UNQUANTISED,
    ZENTORCH,
)

SERVERS = {
    EAGER: "Eager",
    INDUCTOR: "Inductor",
    FROZEN: "Inductor, frozen",
    TUNED: "Inductor, frozen and tuned",
    ZENTORCH: "zentorch",
    ONNX_RUNTIME: "ONNX Runtime",
    OPENVINO: "OpenVINO",
    BACKEND: "fusepass",
    PACKAGE: "fusepass package",
    UNQUANTISED: "fusepass, unquantised",
}
_SERVED = [case for case in (*cases.SERVING, *cases.INT8) if case.title]
_TITLES = {case.name: case.title for case in (*cases.SERVING, *cases.TRAINING)}
Row = dict[str, str]


def served(results: Results) -> dict[str, Figures]:
    """By title."""
    return {each.title: results["cases"][each.name] for each in _SERVED if each.name in results["cases"]}


def milliseconds(figures: Figures, name: str) -> float:
    return median(figures[name]["plain_us"]) / 1000


def shown(time: float) -> str:
    return f"{time:.3g}" if time < 100 else f"{time:.0f}"


def summary(results: Results) -> str:
    serving = {case.name for case in _SERVED}
    others = {name: figures for name, figures in results["cases"].items() if name not in serving}
    tables = {
        "Serving": [_serving_row(*each) for each in served(results).items()],
        "Beside eager and Inductor": [_row(_TITLES.get(name, name), each) for name, each in others.items()],
    }
    return "\n\n".join(f"## {title}\n\n{table(rows)}" for title, rows in tables.items() if rows)


def table(rows: Sequence[Row]) -> str:
    """Without its empty columns."""
    columns = {header: [row[header] for row in rows] for header in rows[0]}
    filled = {header: cells for header, cells in columns.items() if any(cells)}
    return tabulate(filled, "keys", "github", disable_numparse=True)


def _serving_row(title: str, figures: Figures) -> Row:
    """The rival is the faster runtime. PyTorch's own count too where none ran, or where one is tuned."""
    runtimes, own = (figures.keys() & x for x in ({OPENVINO, ONNX_RUNTIME}, {EAGER, INDUCTOR, FROZEN, TUNED}))
    rivals = runtimes | own if TUNED in own else runtimes or own
    rival = min(rivals, key=lambda name: milliseconds(figures, name))
    gains = {"Speed-up": _gain(figures, BACKEND, rival), "As a package": _gain(figures, PACKAGE, rival)}
    return {"Case": title} | _times(figures, list(SERVERS)) | gains | {"Over": SERVERS[rival]}


def _row(title: str, figures: Figures) -> Row:
    ours, *peers = (figures.get(name, {}).get("peak_bytes") for name in (BACKEND, EAGER, INDUCTOR))
    return {
        "Case": title,
        **_times(figures, [EAGER, INDUCTOR, BACKEND, UNQUANTISED]),
        "Speed-up": _gain(figures, BACKEND, EAGER, INDUCTOR),
        "Peak memory": f"{ours / min(peers):.2f}x" if ours and all(peers) else "",
        "Exported, over unfused": _gain(figures, EXPORTED, UNFUSED_EXPORT),
    }


def _times(figures: Figures, names: Sequence[str]) -> Row:
    return {
        f"{SERVERS[name]}, ms": shown(milliseconds(figures, name)) if name in figures else ""
        for name in names
    }


def _gain(figures: Figures, name: str, *peers: str) -> str:
    return f"{value:.2f}x" if (value := speedup(figures, name, "plain_us", peers)) else ""
