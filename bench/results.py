"""The results of a run, as they are kept in JSON."""

import json
import platform
from collections.abc import Sequence
from importlib.metadata import packages_distributions, version
from pathlib import Path
from statistics import median
from typing import TypedDict

import torch

from bench import cpu
from fusepass.benchmark.contenders import EAGER, INDUCTOR
from fusepass.benchmark.runner import Figures
from fusepass.runtime.timing import cpu_name


class Results(TypedDict):
    machine: dict[str, str]
    cases: dict[str, Figures]
    failed: dict[str, str]  # the traceback of each


def machine(device: str, tiny: bool) -> dict[str, str]:
    found = {"device": device, "CPU": cpu_name()} | ({"sizes": "tiny"} if tiny else {})
    if device == "cpu":
        found |= cpu.describe()
    else:
        found |= {"card": torch.cuda.get_device_name(), "CUDA": str(torch.version.cuda)}
    found |= {"Python": platform.python_version(), "torch": str(torch.__version__)}
    # Triton's distribution has had several names, and the others are optional.
    installed = packages_distributions()
    packages = ("triton", "transformers", "onnxruntime", "openvino", "zentorch", "torchao")
    return found | {name: version(installed[name][0]) for name in packages if name in installed}


def is_tiny(results: Results) -> bool:
    return results["machine"].get("sizes") == "tiny"


def is_on_cpu(results: Results) -> bool:
    return results["machine"]["device"] == "cpu"


def describe(machine: dict[str, str]) -> str:
    return ", ".join(f"{key} {value}" for key, value in machine.items() if key != "device")


def save(results: Results, path: Path) -> None:
    """A run that is killed leaves the last whole file."""
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(path)


def load(paths: Sequence[Path]) -> Results:
    return join(*(json.loads(path.read_text()) for path in paths))


def join(first: Results, *others: Results) -> Results:
    """Of runs from one kind of machine. Where they share a case, the later one counts."""
    joined = first.copy()
    for other in others:
        if other["machine"] != joined["machine"]:
            raise ValueError(
                f"these runs are from different machines: {joined['machine']}, {other['machine']}"
            )
        for kind in ("cases", "failed"):
            kept = joined[kind].keys() - other["cases"].keys() - other["failed"].keys()
            joined[kind] = {name: value for name, value in joined[kind].items() if name in kept} | other[kind]
    return joined


def speedup(figures: Figures, name: str, key: str, peers: Sequence[str] = (EAGER, INDUCTOR)) -> float | None:
    """The fastest peer's median time over this contender's, or None unless all of them were timed."""
    if not all(key in figures.get(each, {}) for each in (name, *peers)):
        return None
    return min(median(figures[peer][key]) for peer in peers) / median(figures[name][key])
