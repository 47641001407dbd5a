"""The Python in the README, the manual and the write-ups runs, and their links lead somewhere."""

import re
import shutil
import tomllib
from pathlib import Path

import pytest

import infometric as im
from tests.quantization import models
from tests.quantization.conversion import convert
from tests.released.interface import SUBMODULES

ROOT = Path(__file__).parents[1]
FOLDERS = ("docs", "examples", "src")
PAGES = sorted([*ROOT.glob("*.md"), *(page for folder in FOLDERS for page in (ROOT / folder).rglob("*.md"))])
BLOCKS = {page: re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S) for page in PAGES}

# The models that the pages name, each with the family and sizes of a tiny one to use in its place.
HUB_MODELS = {
    "distilbert/distilgpt2": ("gpt2", {"n_layer": 3, "n_embd": 8, "n_head": 1, "n_inner": 8}),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", {"num_hidden_layers": 1}),
}
CHAT_TEMPLATE = """
{%- for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}
{%- if add_generation_prompt %}assistant: {% endif %}"""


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


def save_tiny_models(block):
    """Save a tiny model under each name that a block uses. Transformers prefers a folder to the hub."""
    for name, (family, sizes) in HUB_MODELS.items():
        if f'"{name}"' not in block:
            continue
        model = models.build(family, max_position_embeddings=512, **sizes)
        tokenizer = models.tokenizer()
        tokenizer.chat_template = CHAT_TEMPLATE
        model.save_pretrained(name)
        tokenizer.save_pretrained(name)

        if "im.quantize(" in block:
            convert(model, tokenizer, "f16.gguf")
            Path("text.txt").write_text("The quick brown fox jumps over the lazy dog.\n" * 24)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCKS[page]], ids=name_of)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(BLOCKS[page], start=1):
        if "im.quantize(" in block and not shutil.which("llama-quantize"):
            pytest.skip("needs llama.cpp")
        save_tiny_models(block)
        exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_somewhere(page):
    assert [path for path, _ in links(page) if not path.exists()] == []
    assert [(path, anchor) for path, anchor in links(page) if anchor and anchor not in anchors(path)] == []


def test_every_page_and_image_is_linked():
    images = [image for folder in FOLDERS for image in (ROOT / folder).rglob("*.png")]
    linked = {path for page in PAGES for path, _ in links(page)}
    assert [path for path in PAGES + images if path.resolve() not in linked] == [ROOT / "README.md"]


def test_the_scripts_draw_where_the_write_ups_look():
    pytest.importorskip("matplotlib")
    from examples import appendix_g, comparison

    shown = {path for page in (ROOT / "examples").rglob("*.md") for path, _ in links(page)}
    folders = {path.parent for path in shown if path.suffix == ".png"}
    assert folders == {comparison.IMAGES.resolve(), appendix_g.IMAGES.resolve()}


def test_the_reference_lists_every_public_name():
    """`make docs` fails on a line ``::: name`` that it cannot render."""
    public = [f"infometric.{name}" for name in im.__all__]
    for module in SUBMODULES:
        public += [f"infometric.{module}.{name}" for name in getattr(im, module).__all__]

    reference = "".join(page.read_text("utf-8") for page in (ROOT / "docs" / "api").glob("*.md"))
    assert sorted(re.findall(r"^::: (.*)", reference, re.M)) == sorted(public)


def pages_in(navigation):
    """The paths in the site's navigation, whose entries are paths, lists, or tables of one title."""
    if isinstance(navigation, str):
        return {navigation}
    entries = navigation.values() if isinstance(navigation, dict) else navigation
    return set().union(*map(pages_in, entries))


def test_the_navigation_has_every_page():
    config = tomllib.loads((ROOT / "zensical.toml").read_text("utf-8"))
    names = {name_of(page) for page in PAGES if not page.is_relative_to(ROOT / "src")} - {"README.md"}
    assert pages_in(config["project"]["nav"]) == {name.removeprefix("docs/") for name in names}
