"""The routes that tuning found fastest, kept as one JSON file for each card and Triton version."""

import contextlib
import errno
import functools
import glob
import hashlib
import importlib
import json
import os
import re
import stat
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path

from fusepass.epilogue.kinds import TILE
from fusepass.runtime.problem import Problem
from fusepass.runtime.settings import cache_folder
from fusepass.triton_kernels import catalog
from fusepass.triton_kernels.codegen.forms import library_calls
from fusepass.triton_kernels.common.cards import Card
from fusepass.triton_kernels.common.routes import LIBRARY, Library, Route


class TuningError(RuntimeError):
    """Tuning that cannot run, or whose results cannot be stored."""


def directory() -> Path:
    return cache_folder() / "tuning"


def path_for(card: Card) -> Path:
    name = re.sub(r"\W+", "-", card.name)
    return directory() / f"{name}-{card.processors}sm-triton-{_triton_version()}.json"


@functools.cache
def _triton_version() -> str:
    return importlib.import_module("triton").__version__


def key(problem: Problem) -> str:
    """Names the cases that share a stored tuning: rows and batches go by the next power of two."""
    epilogue = problem.bound.epilogue
    rows, batch = (1 << (count - 1).bit_length() for count in (problem.height, problem.batch))
    words = ["tf32" if problem.tf32 else str(problem.bound.dtype).removeprefix("torch.")]
    words += [f"M<={rows}", f"N={problem.columns}", f"K={problem.depth}"] + [f"batch<={batch}"] * (batch > 1)
    words += ["gated"] * epilogue.is_gated + ["tile"] * (TILE in epilogue.sides)
    words += ["library"] * bool(library_calls(problem.bound)) + ["softmax"] * epilogue.has_softmax
    return " ".join(words + ["kept"] * problem.kept + ["loss"] * epilogue.reduces_rows)


def route(problem: Problem, card: Card) -> Route | Library | None:
    able: list[Route | Library] = [LIBRARY, *catalog.routes(problem, card)]
    return {str(each): each for each in able}.get(load(card).get(key(problem), ""))


def load(card: Card) -> Mapping[str, str]:
    """Read once, so that another process cannot change a route between a forward and its recompute."""
    return _read(path_for(card))


@functools.cache
def _read(path: Path) -> dict[str, str]:
    """A tuning only saves time, so one that cannot be used warns and leaves the choice to the rule."""
    try:
        stored = _stored(path)
    except TuningError as error:
        warnings.warn(
            f"{error}, so the built-in rule chooses the kernels: delete it and tune again", stacklevel=2
        )
        return {}
    return stored


def _stored(path: Path) -> dict[str, str]:
    """The name of each case's route."""
    if not os.path.lexists(path):
        return {}
    try:
        stored = json.loads(_contents(path))
    except OSError as error:
        raise TuningError(f"{path} cannot be read ({error.strerror})") from error
    except ValueError as error:
        raise TuningError(f"{path} is damaged ({error})") from error
    if not (isinstance(stored, dict) and all(isinstance(name, str) for name in stored.values())):
        raise TuningError(f"{path} is damaged (it does not give each case a kernel's name)")
    return stored


def _contents(path: Path) -> bytes:
    if not stat.S_ISREG(path.stat().st_mode):  # reading a pipe would never end
        raise OSError(errno.EINVAL, "not a regular file")
    return path.read_bytes()


def save(card: Card, winners: Mapping[str, Route]) -> None:
    """Adds to the stored routes. A reader sees the old file or the new one, never a part."""
    path = path_for(card)
    try:
        # Names that this version does not know stay, for the one that wrote them.
        merged = _stored(path) | {key: str(route) for key, route in winners.items()}
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch) / path.name
            draft.write_text(json.dumps(merged, indent=1, sort_keys=True) + "\n")
            draft.replace(path)
    except (OSError, TuningError) as error:
        cause = f"{path} cannot be written ({error.strerror})" if isinstance(error, OSError) else error
        raise TuningError(f"{cause}: delete it, or set FUSEPASS_CACHE_DIR to a folder of your own") from error
    _read.cache_clear()


def digest() -> str:
    """Covers every card's file, so that it needs no CUDA call."""
    found = hashlib.sha256()
    # Unlike Path's, this glob finds nothing in a folder that it may not enter, on every Python.
    for name in sorted(glob.glob("*.json", root_dir=directory())):
        # What cannot be read chooses no route. `load` warns of it, where there is a card that it is for.
        with contextlib.suppress(OSError):
            found.update(os.fsencode(name) + _contents(directory() / name))
    return found.hexdigest()[:16]
