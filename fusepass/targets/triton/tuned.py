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

from fusepass.runtime.settings import cache_folder
from fusepass.triton_kernels.common.cards import Card
from fusepass.triton_kernels.common.routes import ALL, Route

_BY_NAME = {str(route): route for route in ALL}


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


def load(card: Card) -> Mapping[str, Route]:
    """Read once, so that another process cannot change a route between a forward and its recompute."""
    return _read(path_for(card))


@functools.cache
def _read(path: Path) -> dict[str, Route]:
    """A tuning only saves time, so one that cannot be used warns and leaves the choice to the rule."""
    try:
        stored = _stored(path)
    except TuningError as error:
        warnings.warn(
            f"{error}, so the built-in rule chooses the kernels: delete it and tune again", stacklevel=2
        )
        return {}
    if unknown := sorted(set(stored.values()) - set(_BY_NAME)):
        warnings.warn(
            f"{path} names kernels that this fusepass does not have ({', '.join(unknown)}), "
            "so the built-in rule chooses in their place: tune again",
            stacklevel=2,
        )
    return {key: _BY_NAME[name] for key, name in stored.items() if name in _BY_NAME}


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
