"""A folder of golden files: a program's inputs, its eager outputs, and a list of them."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

import torch

from fusepass.checking import Errors, Run, Tolerance, compare
from fusepass.cli.console import Problem
from fusepass.cli.files.arrays import read_array, write_array
from fusepass.cli.files.outputs import writing
from fusepass.epilogue.dtypes import dtype_name
from fusepass.frontends.export.files import written_whole
from fusepass.testing.runs import Runner
from fusepass.testing.sampling import judge_stored


class Distance(TypedDict):
    tensor: str
    file: str
    distance: float  # relative, in the 2-norm
    allowed: float | None
    max_difference: float
    problem: str | None


def write_golden(folder: Path, inputs: Mapping[str, Any], outputs: Mapping[str, torch.Tensor]) -> None:
    manifest: dict[str, list[dict[str, Any]]] = {"inputs": [], "outputs": []}
    with writing(folder), written_whole(folder) as draft:
        draft.mkdir()
        for kind, values in (("input", inputs), ("output", outputs)):
            for path, (name, value) in zip(_paths(draft, kind, len(values)), values.items(), strict=True):
                tensor = torch.as_tensor(value)
                write_array(tensor, path)
                manifest[f"{kind}s"].append(
                    {
                        "name": name,
                        "file": path.name,
                        "dtype": dtype_name(tensor.dtype),
                        "shape": tensor.shape,
                    }
                )
        (draft / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")


def golden_paths(folder: Path, kind: str, count: int) -> list[Path]:
    if not os.path.isdir(folder):
        raise Problem(f"{folder} is not a folder of golden files")
    if (found := len(list(folder.glob(f"{kind}_*.npy")))) != count:
        raise Problem(f"{folder} has {found} {kind} files, and the program needs {count}")
    return _paths(folder, kind, count)


def _paths(folder: Path, kind: str, count: int) -> list[Path]:
    return [folder / f"{kind}_{number}.npy" for number in range(count)]


def distances(
    folder: Path, outputs: Mapping[str, torch.Tensor], unfused: Runner, tolerance: Tolerance | None
) -> list[Distance]:
    """How far each output is from its file. The outputs are known to meet the accuracy rule."""
    paths = dict(zip(outputs, golden_paths(folder, "output", len(outputs)), strict=True))
    stored = {name: read_array(paths[name], y.dtype, y.device) for name, y in outputs.items()}
    by_rule = {} if tolerance else judge_stored(unfused, stored)
    return [
        _distance(name, outputs[name], x, paths[name], by_rule.get(name), tolerance)
        for name, x in stored.items()
    ]


def _distance(
    name: str,
    output: torch.Tensor,
    golden: torch.Tensor,
    path: Path,
    by_rule: Errors | None,
    tolerance: Tolerance | None,
) -> Distance:
    # With no limit for an element, this still compares shapes, integers, infinities and NaNs.
    row = compare(name, Run(output, golden), Run(golden, golden), tolerance or Tolerance(math.inf, 0))
    is_far = by_rule and by_rule["problem"]
    return Distance(
        tensor=name,
        file=path.name,
        distance=row["fused_error"],
        allowed=by_rule["allowed"] if by_rule else None,
        max_difference=row["max_difference"],
        problem=row["problem"] or ("too far from the golden file" if is_far else None),
    )
