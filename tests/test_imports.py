"""Waiting for a library's import must not get in the way of other hooks that do."""

import importlib
import importlib.util
import sys

import pytest

from fusepass._imports import after_import

NAME = "awaited_library"


@pytest.fixture(autouse=True)
def library(tmp_path, monkeypatch):
    (tmp_path / f"{NAME}.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    sys.modules.pop(NAME, None)


class Hook:
    """Works as wrapt's does: it asks all finders again, and wraps the loader that they give."""

    def __init__(self, seen):
        self.seen, self.busy = seen, False

    def find_spec(self, name, path, target=None):
        if name != NAME or self.busy:
            return None
        self.busy = True
        spec = importlib.util.find_spec(name)
        self.busy, self.loader, spec.loader = False, spec.loader, self
        return spec

    def create_module(self, spec):
        return self.loader.create_module(spec)

    def exec_module(self, module):
        self.loader.exec_module(module)
        self.seen.append("theirs")


@pytest.mark.parametrize("position", [0, 2], ids=["theirs first", "ours first"])
def test_every_hook_sees_the_import_once(position):
    seen = []
    after_import(NAME, lambda: seen.append(f"ours {sys.modules[NAME].value}"))
    after_import(NAME, lambda: seen.append("ours too"))
    sys.meta_path.insert(position, Hook(seen))
    importlib.import_module(NAME)
    assert sorted(seen) == ["ours 1", "ours too", "theirs"]


def test_the_module_keeps_its_own_loader():
    seen = []
    after_import(NAME, lambda: seen.append("ours"))
    assert importlib.util.find_spec(NAME).loader.get_source(NAME) == "value = 1" and not seen
    module = importlib.import_module(NAME)
    assert type(module.__loader__) is type(module.__spec__.loader) is importlib.machinery.SourceFileLoader
    assert seen == ["ours"]
