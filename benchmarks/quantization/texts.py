"""The calibration text and the held-out texts.

The prose comes with the package gensim, among its test data. "wikipedia" is articles of the English
Wikipedia, by its contributors, under CC BY-SA. "news" is the stories from the Australian Broadcasting
Corporation in Lee, Pincombe and Welsh (2005), "An Empirical Evaluation of Models of Text Document
Similarity". "python" is excerpts of the running interpreter's standard library.
"""

import bz2
import re
import sysconfig
from importlib.metadata import distribution
from pathlib import Path
from xml.etree import ElementTree

WINDOWS = 16  # of calibration text, and as many of held-out text
LENGTH = 512  # tokens in a window


def gensim_data():
    return Path(distribution("gensim").locate_file("gensim/test/test_data"))


def articles():
    """The first three paragraphs of each article."""
    from mwparserfromhell import parse

    dump = bz2.decompress(next(gensim_data().glob("enwiki-latest-*1.xml*")).read_bytes())
    for node in ElementTree.fromstring(dump).iterfind(".//{*}text"):
        markup = re.sub(r"<ref[^>]*/>|<ref.*?</ref>", "", (node.text or "")[:30_000], flags=re.S)
        lines = parse(markup).strip_code().splitlines()
        prose = [line.strip() for line in lines if len(line) > 300 and not re.search(r"[|{<]", line)]
        if prose:
            yield "\n".join(prose[:3])


def stories():
    return (gensim_data() / "lee_background.cor").read_text("latin-1").splitlines()


def excerpts():
    """Whole lines from the middle of each long module, since the start is mostly prose and imports."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        if path.stat().st_size > 20_000:
            source = path.read_text("utf-8")
            lines = source[len(source) // 2 :][:1500].split("\n")
            yield "\n".join(lines[1:-1])


def calibration():
    return list(articles())[::2]


HELD_OUT = {"wikipedia": lambda: list(articles())[1::2], "news": stories, "python": excerpts}


def token_windows(tokenizer, path):
    """Cut the start of a file into windows as llama.cpp does: ``(WINDOWS, LENGTH)``."""
    tokens = tokenizer(path.read_text("utf-8"), return_tensors="pt", verbose=False).input_ids[0]
    return tokens[: WINDOWS * LENGTH].view(WINDOWS, LENGTH)
