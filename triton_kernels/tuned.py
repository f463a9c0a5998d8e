"""The routes that tuning found fastest, kept as one JSON file for each card and Triton version."""

from __future__ import annotations

import functools
import hashlib
import importlib
import json
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

from fusepass.triton_kernels.cards import Card
from fusepass.triton_kernels.routes import ALL, Route

_BY_NAME = {str(route): route for route in ALL}


class TuningError(RuntimeError):
    """Tuning that cannot run, or whose stored results cannot be read."""


def directory() -> Path:
    if chosen := os.environ.get("FUSEPASS_CACHE_DIR"):
        return Path(chosen) / "tuning"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "fusepass" / "tuning"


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
    if not os.path.exists(path):
        return {}
    try:
        return {key: _BY_NAME[name] for key, name in json.loads(path.read_text()).items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise TuningError(
            f"{path} is damaged, or from another version of fusepass ({error!r}): delete it and tune again"
        ) from error


def save(card: Card, winners: Mapping[str, Route]) -> None:
    """Adds to the stored routes. A reader sees the old file or the new one, never a part."""
    path = path_for(card)
    _read.cache_clear()
    merged = {key: str(route) for key, route in {**_read(path), **winners}.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch) / path.name
        draft.write_text(json.dumps(merged, indent=1, sort_keys=True) + "\n")
        draft.replace(path)
    _read.cache_clear()


def digest() -> str:
    """Covers every card's file, so that it needs no CUDA call."""
    found = hashlib.sha256()
    for path in sorted(directory().glob("*.json")):
        found.update(path.name.encode() + path.read_bytes())
    return found.hexdigest()[:16]
