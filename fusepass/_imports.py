"""Acts on a library once the user has imported it. Importing it ourselves would take seconds."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[], object]) -> None:
    """Calls `action` as soon as the module has been imported, which may be now or never."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Follower(name, action))


class _Follower:
    """Finds nothing itself. It asks the other finders, so that their hooks see the module as well."""

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self.name, self.action, self._asking = name, action, threading.local()

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        # Another hook may in turn ask every finder, this one included.
        if name != self.name or getattr(self._asking, "now", False):
            return None
        self._asking.now = True
        try:
            finders = (finder for finder in tuple(sys.meta_path) if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._asking.now = False
        if spec is not None and spec.loader is not None:
            spec.loader = _ActingLoader(spec.loader, self.action)  # type: ignore[assignment]
        return spec


class _ActingLoader:
    """Stands in for a loader, which other modules may share, until the module runs."""

    def __init__(self, loader: Any, action: Callable[[], object]) -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        if module.__spec__.loader is self:
            module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._action()
