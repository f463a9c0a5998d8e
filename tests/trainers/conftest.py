import pytest


@pytest.fixture(autouse=True)
def on_this_cpu_and_offline(in_cpp, monkeypatch, tmp_path):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)  # TRL reports each trainer that is made
    monkeypatch.chdir(tmp_path)
