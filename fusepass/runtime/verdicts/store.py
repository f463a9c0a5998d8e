"""Keeps verdicts on disk, in a folder for this version of torch and of the kernels' source.

What cannot be read counts as not measured. Files are replaced whole, so a reader needs no lock.
"""

import contextlib
import functools
import hashlib
import json
import uuid
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import torch

from fusepass.runtime import settings
from fusepass.runtime.verdicts import ranks

_SOURCES = "epilogue", "runtime", "targets", "cpu_kernels", "triton_kernels"
_LOCK_SECONDS = 10

_unwritable: set[Path] = set()


class Choice(NamedTuple):
    """The fastest kernel for a case, and how it did against its rival."""

    kernel: str
    wins: bool
    seconds: float = 0.0  # 0 if the heuristic chose
    rival: str = ""
    rival_seconds: float = 0.0
    timed_at: str = ""
    is_tuned: bool = False


@dataclass
class _Choices:
    # Inductor's cache key holds this. It stays while choices are added, and changes when one is replaced.
    edition: str
    by_key: dict[str, Choice]

    @staticmethod
    def parse(text: str) -> "_Choices":
        try:
            edition, by_key = json.loads(text)
            return _Choices(str(edition), {key: _choice(fields) for key, fields in by_key.items()})
        except (ValueError, TypeError, AttributeError):
            return _Choices("", {})

    def replace(self, key: str, choice: Choice) -> None:
        """How the old choice did against Inductor goes too."""
        self.by_key = {old: each for old, each in self.by_key.items() if not old.startswith(f"{key};")}
        self.by_key[key] = choice

    def __str__(self) -> str:
        return json.dumps([self.edition, self.by_key], indent=1)


def _choice(fields: list[Any]) -> Choice:
    if list(map(type, fields)) != list(Choice.__annotations__.values()):
        raise TypeError(f"{fields} is no choice")
    return Choice(*fields)


def folder() -> Path:
    return (
        settings.cache_folder() / "verdicts" / _digest(torch.__version__, settings.source_digest(*_SOURCES))
    )


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def check(key: str) -> str | None:
    """The stored fault of a kernel. It is empty if the kernel passed, and None if that was never checked."""
    with contextlib.suppress(ValueError):
        if isinstance(fault := json.loads(_read(folder() / "checks" / _digest(key))), str):
            return fault
    return None


def add_check(key: str, fault: str) -> None:
    with _saving():
        _write(folder() / "checks" / _digest(key), json.dumps(fault))


def edition(will_store: bool) -> str:
    known = _known()
    if will_store and not known.edition:
        with _saving(), _editing() as stored:
            known.edition = stored.edition
    return known.edition


def tuned(key: str) -> Choice | None:
    found = _known().by_key.get(key)
    return found if found and found.is_tuned else None


def find(key: str) -> Choice | None:
    """Once this has given a choice, it gives the same until the user tunes."""
    if key not in _known().by_key and (offered := ranks.agreed(key)):
        return add(key, Choice(*json.loads(offered)))
    return _known().by_key.get(key)


def add(key: str, choice: Choice) -> Choice:
    """Returns the choice that holds, which is the first of this process, of the ranks, or in the file."""
    known = _known().by_key
    choice = known.get(key) or _agreed(key, choice)
    if choice.seconds and key not in known:
        with _saving(), _editing() as stored:
            stored.by_key[key] = choice = choice if ranks.is_job() else stored.by_key.get(key, choice)
    return known.setdefault(key, choice)


def replace(key: str, choice: Choice) -> Choice:
    """For tuning. It raises OSError if the choice cannot be stored."""
    choice, known = _agreed(f"tuned {key}", choice), _known()
    with _editing() as stored:
        # Ranks that tune alike end up with the same edition, whether or not they share the file.
        if stored.by_key.get(key) != choice:
            stored.edition = _digest(stored.edition, key, choice)
        stored.replace(key, choice)
    known.edition = stored.edition
    known.replace(key, choice)
    return choice


def _agreed(key: str, choice: Choice) -> Choice:
    return Choice(*json.loads(ranks.agreed(key, json.dumps(choice))))


def forget() -> None:
    """Makes the process read the files again."""
    _loaded.cache_clear()


def _known() -> _Choices:
    return _loaded(folder(), ranks.is_job())


@functools.cache
def _loaded(folder: Path, is_job: bool) -> _Choices:
    """Read once, so that another process cannot change an algorithm between a forward and its recompute."""
    own = _Choices.parse(_read(folder / "choices.json"))
    if not is_job:
        return own
    # A rank that finds a graph in Inductor's cache offers no choice for it. So all start from one rank's
    # stored choices, and with its edition they find only those graphs that were compiled from them.
    own.edition = own.edition or uuid.uuid4().hex
    shared = _Choices.parse(ranks.agreed(folder.name, str(own)))
    for key in own.by_key.keys() - shared.by_key.keys() if own.edition == shared.edition else ():
        shared.by_key[key] = _agreed(key, own.by_key[key])
    with _saving(), _editing() as stored:
        kept = stored.by_key if stored.edition == shared.edition else {}
        stored.edition, stored.by_key = shared.edition, kept | shared.by_key
    return shared


@contextlib.contextmanager
def _editing() -> Iterator[_Choices]:
    path = folder() / "choices.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock"), timeout=_LOCK_SECONDS):
        stored = _Choices.parse(_read(path))
        stored.edition = stored.edition or uuid.uuid4().hex
        yield stored
        _write(path, str(stored))


def _read(path: Path) -> str:
    try:
        return path.read_text() if path.is_file() else ""  # reading a pipe would never end
    except (OSError, ValueError):
        return ""


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    draft.write_text(text)
    draft.replace(path)


@contextlib.contextmanager
def _saving() -> Iterator[None]:
    try:
        yield
    except OSError as error:  # a lock's timeout is one too
        if folder() not in _unwritable:
            _unwritable.add(folder())
            warnings.warn(
                f"fusepass cannot store its verdicts in {folder()} ({error.strerror or error}), so each "
                "process checks and times anew: set FUSEPASS_CACHE_DIR to a folder of your own",
                stacklevel=1,
            )
