"""Every snippet of the manual runs, and every public name is in it."""

import re
from pathlib import Path

import pytest

import pymc_lgs as lgs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "manual"}
    for snippet in snippets(page):
        exec(compile(snippet, page.name, "exec"), namespace)


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page.name, target)


def test_the_api_page_lists_every_public_name():
    listed = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in lgs.__all__ if f"`{name}" not in listed] == []
    assert all(getattr(lgs, name).__doc__ for name in lgs.__all__)


def test_ci_calls_the_readme_test_command():
    [command] = re.findall(r"^python3 .*pytest.*$", PAGES[0].read_text("utf-8"), re.MULTILINE)
    assert command in (ROOT / ".ci" / "run").read_text("utf-8")
