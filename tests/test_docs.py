"""The Python in the README and the docs runs, and their links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import infometric as im

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {page: re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S) for page in PAGES}


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCKS[page]], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(BLOCKS[page], start=1):
        exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_builds_with_every_public_name(tmp_path):
    subprocess.run(
        [sys.executable, ROOT / "docs" / "reference.py", tmp_path], check=True, capture_output=True
    )
    page = (tmp_path / "infometric.html").read_text("utf-8")
    modules = {path.stem for path in (tmp_path / "infometric").iterdir()}
    assert [name for name in im.__all__ if f'id="{name}"' not in page and name not in modules] == []
