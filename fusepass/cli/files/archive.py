"""Reads and writes .pt2 files, and says what a file is if it is not one."""

import contextlib
import functools
import json
import logging
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from fusepass._compat._torch import load_pt2, pytree
from fusepass.cli.console import Problem, first_line, progress
from fusepass.cli.files.outputs import writing
from fusepass.engine.nodes import val
from fusepass.epilogue.text import EpilogueError, parse
from fusepass.frontends.export.files import write_whole
from fusepass.frontends.export.programs import fused_nodes
from fusepass.ops.calls import FusedCall, call_of
from fusepass.ops.gemm import allocate, overload_for

_MODEL = "models/model.json"
_HOW = "fusepass reads what torch.export.save writes"
# By a record that gives each away. The first that matches counts.
_OTHER_KINDS = {
    "data/aotinductor/": "an AOTInductor package, which is already compiled; fuse the program before that",
    "constants.pkl": f"a TorchScript file; {_HOW}",
    "data.pkl": f"a file from torch.save, such as a state dict; {_HOW}",
    "serialized_exported_program.json": "in the format of PyTorch 2.7 or earlier; load it and save it again",
}
_LARGE_BYTES = 100_000_000


class Archive(NamedTuple):
    program: ExportedProgram
    extra_files: dict[str, Any]


def read(path: Path) -> Archive:
    try:
        # Loading anything takes seconds, and a small bad file is to get its one line and no more.
        is_large = path.stat().st_size > _LARGE_BYTES
        with path.open("rb") as file, progress(f"reading {path}") if is_large else contextlib.nullcontext():
            _check(file)
            file.seek(0)
            with _quiet():
                contents = load_pt2(file)
            for node in fused_nodes(contents.exported_programs["model"]):
                _check_fused(node)
    except Exception as error:  # a damaged archive can make PyTorch raise anything
        cause = first_line(error).rstrip(".")
        # PyTorch names a class by its module, whose import registers it.
        unknown = re.search(r"Deserializing ([\w.]+)\.\w+ in pytree .*not registered", cause)
        hint = f"; pass --import {unknown[1]}" if unknown else ""
        raise Problem(f"cannot read {path}: {cause}{hint}") from error
    return Archive(contents.exported_programs["model"], contents.extra_files)


def write(archive: Archive, path: Path) -> None:
    with writing(path), progress(f"writing {path}"), _quiet():
        write_whole(
            path, functools.partial(torch.export.save, archive.program, extra_files=archive.extra_files)
        )


def _check(file: BinaryIO) -> None:
    """Finds what PyTorch would report obscurely, late or not at all."""
    start = file.read(2)
    if not start:
        raise Problem("the file is empty")
    if start != b"PK":
        raise Problem(f"it is not a .pt2 archive; {_HOW}")
    archive = zipfile.ZipFile(file) if zipfile.is_zipfile(file) else None
    # The example inputs are a zip file too. In a cut file, zipfile may find that one's index instead.
    if archive is None or min((each.header_offset for each in archive.infolist()), default=0):
        raise Problem("the archive is truncated")
    # All records are in one folder, which is named after the file as it was first saved.
    records = {name.split("/", 1)[-1]: name for name in archive.namelist()}
    _check_kind(records)
    if damaged := archive.testzip():
        raise Problem(f"the archive is damaged: {damaged} fails its checksum")
    json.loads(archive.read(records[_MODEL]), object_hook=_check_item)


def _check_kind(records: Collection[str]) -> None:
    for mark, kind in _OTHER_KINDS.items():
        if any(record.startswith(mark) for record in records):
            raise Problem(f"it is {kind}")
    models = [record for record in records if record.startswith("models/")]
    if not models:
        raise Problem(f"it is a zip file with no exported program; {_HOW}")
    if models != [_MODEL]:
        raise Problem(f"it holds {', '.join(models)}, not one program called 'model'; {_HOW}")


def _check_item(item: dict[str, Any]) -> dict[str, Any]:
    if item.keys() == {"type", "index"}:
        _check_device(torch.device(item["type"], item["index"]))
    elif isinstance(item.get("target"), str) and item["target"].startswith("torch.ops."):
        _check_op(item["target"].removeprefix("torch.ops."))
    elif item.get("name") == "epilogue" and "as_string" in item.get("arg", {}):
        parse(item["arg"]["as_string"])
    return item


def _check_device(device: torch.device) -> None:
    if device.type in ("cpu", "meta"):
        return
    devices = torch.get_device_module(device)
    if not devices.is_available() or (device.index or 0) >= devices.device_count():
        raise Problem(f"the program is for {device}, which this machine does not have")


def _check_op(name: str) -> None:
    try:
        functools.reduce(getattr, name.split("."), torch.ops)
    except AttributeError:
        fixes = {
            "fusepass": "upgrade fusepass",
            "aten": "upgrade PyTorch",
            "torchao": "pass --import torchao",
        }
        fixes["transformers"] = "pass --import transformers.integrations.moe"
        fix = fixes.get(name.partition(".")[0], "pass --import with the module that defines it")
        raise Problem(f"it calls the unknown op {name}; {fix}") from None


def _check_fused(node: Node) -> None:
    """Loading runs no op, so it accepts an epilogue that does not fit its node."""
    call = call_of(node)
    # In an autocast region the operands get one dtype only when the product runs.
    a, *weights = (x if call.epilogue.int8 else x.to(val(call.a).dtype) for x in map(val, call.operands))
    try:
        ranks = [x.dim() for x in allocate(FusedCall(a, weights, list(map(val, call.sides)), call.text))]
    except EpilogueError as error:
        raise Problem(f"the epilogue of {node.name} does not fit its arguments: {error}") from None
    results = pytree.tree_leaves(val(node))
    if node.target is not overload_for(call.text) or ranks != [x.dim() for x in results]:
        raise Problem(f"the epilogue of {node.name} does not fit its results")


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """PyTorch's serialiser warns about its own internals, with tracebacks, on files that are fine."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)
