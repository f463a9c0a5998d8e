from types import SimpleNamespace

import pytest

from fusepass._compat import _inductor
from fusepass.runtime import launch, timing
from fusepass.runtime.verdicts import store


@pytest.fixture(autouse=True)
def verdicts(tmp_path, monkeypatch):
    """An empty folder for them. Compiled C++ stays where it is."""
    monkeypatch.setattr(store, "folder", lambda: tmp_path / "verdicts")
    monkeypatch.setenv("FUSEPASS_SELF_CHECK", "1")
    launch.forget_plans()
    yield tmp_path / "verdicts"
    launch.forget_plans()


@pytest.fixture
def lenient(monkeypatch):
    monkeypatch.delenv("FUSEPASS_STRICT")


@pytest.fixture
def clock(in_cpp, monkeypatch):
    """Allows timing, by a made-up clock. `ms` has each name's time, or its times in turn. Others take 1."""
    made_up = SimpleNamespace(ms={}, rounds=[], is_busy=False, compiled=_inductor.compiled)

    def one_round(calls, device):
        made_up.rounds.append(set(calls))
        times = {name: made_up.ms.get(name, 1) for name in calls}
        turn = len(made_up.rounds)
        return {name: (ms[turn % len(ms)] if type(ms) is list else ms) / 1000 for name, ms in times.items()}

    monkeypatch.setenv("FUSEPASS_TIMING", "1")
    monkeypatch.setattr(timing.Preemptions, "are_frequent", lambda _: made_up.is_busy)
    monkeypatch.setattr(timing, "one_round", one_round)
    monkeypatch.setattr(timing, "settle", lambda calls, device: None)
    monkeypatch.setattr(_inductor, "compiled", lambda function, inputs: function)
    return made_up
