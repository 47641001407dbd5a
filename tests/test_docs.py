"""The Python in the README, the manual and the write-ups runs, and their links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import infometric as im

ROOT = Path(__file__).parents[1]
FOLDERS = ("docs", "examples", "src")
PAGES = [ROOT / "README.md", *sorted(page for folder in FOLDERS for page in (ROOT / folder).rglob("*.md"))]
BLOCKS = {page: re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S) for page in PAGES}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def links(page):
    """Each relative link, as a file and the anchor in it."""
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)
    return [((page.parent / (path or page.name)).resolve(), anchor) for path, anchor in found]


def anchors(page):
    """The headings, as GitHub spells them in a link."""
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCKS[page]], ids=name_of)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(BLOCKS[page], start=1):
        exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_somewhere(page):
    assert [path for path, _ in links(page) if not path.exists()] == []
    assert [(path, anchor) for path, anchor in links(page) if anchor and anchor not in anchors(path)] == []


def test_every_page_and_image_is_linked():
    images = [image for folder in FOLDERS for image in (ROOT / folder).rglob("*.png")]
    linked = {path for page in PAGES for path, _ in links(page)}
    assert [path for path in PAGES[1:] + images if path.resolve() not in linked] == []


def test_the_scripts_draw_where_the_write_ups_look():
    pytest.importorskip("matplotlib")
    from examples import appendix_g, comparison

    shown = {path for page in (ROOT / "examples").rglob("*.md") for path, _ in links(page)}
    folders = {path.parent for path in shown if path.suffix == ".png"}
    assert folders == {comparison.IMAGES.resolve(), appendix_g.IMAGES.resolve()}


def test_the_reference_builds_with_every_public_name(tmp_path):
    subprocess.run(
        [sys.executable, ROOT / "docs" / "reference.py", tmp_path], check=True, capture_output=True
    )
    page = (tmp_path / "infometric.html").read_text("utf-8")
    modules = {path.stem for path in (tmp_path / "infometric").iterdir()}
    assert [name for name in im.__all__ if f'id="{name}"' not in page and name not in modules] == []
