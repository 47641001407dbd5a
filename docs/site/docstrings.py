"""Adapt the source's docstrings to the API reference. zensical.toml names this extension of Griffe."""

import re
import textwrap

import griffe

DOCTEST = re.compile(r"^(?:Example:\n)?( *>>> .*(?:\n.+)*)", re.MULTILINE)


def fenced(doctest: re.Match[str]) -> str:
    """A doctest as a block of code in Markdown."""
    return f"```pycon\n{textwrap.dedent(doctest[1])}\n```"


class FenceDoctests(griffe.Extension):
    """Show doctests as code. Markdown would take their prompts for quotations."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = DOCTEST.sub(fenced, obj.docstring.value)
