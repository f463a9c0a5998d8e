"""The examples in the README and the manual run, and print what the text after them shows."""

import re
import runpy

import pytest

from tests.helpers import ROOT

PAGES = [
    page
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if "```python\n" in page.read_text() and page.stem not in ("training", "serving")  # see tests/trainers
]


def words(output):
    """Without what depends on the layout: line numbers, rules and spacing."""
    return " ".join(re.sub(r"example.py:\d+|--+", "", output).split())


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.stem == "export")) for page in PAGES],
)
def test_examples(page, tmp_path, monkeypatch, capsys):
    text = page.read_text()
    if page.stem == "report":
        pytest.importorskip("pygraphviz")
    script = tmp_path / "example.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    runpy.run_path(str(script), run_name="__main__")
    printed = words(capsys.readouterr().out)
    for shown in re.findall(r"```output\n(.*?)```", text, re.DOTALL):
        assert words(shown) in printed


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *(ROOT / "docs").glob("*.md")], ids=lambda page: page.name
)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"`.*?`", "", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []
