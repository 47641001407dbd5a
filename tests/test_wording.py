"""The library and the command each name settings in their own words, and leave users' text alone."""

import ast
import io
import pickle
from string import Formatter

import pytest
import torch

import infometric as im
from infometric.cli.messages import describe
from infometric.cli.vocabulary import COMMAND_LINE
from infometric.core.wording import PYTHON, Option, Phrase
from tests.cases import compute, network
from tests.processes import ROOT


def templates():
    """For each phrase in the source: its location, its placeholders, and the names of its fills."""
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "Phrase":
                assert not isinstance(node.args[0], ast.JoinedStr), "Text belongs in the fills."
                texts = [part.value for part in ast.walk(node.args[0]) if isinstance(part, ast.Constant)]
                used = {name for text in texts for _, name, _, _ in Formatter().parse(text) if name}
                yield f"{path.name}:{node.lineno}", used, {keyword.arg for keyword in node.keywords}


def test_every_phrase_can_be_said_in_both_interfaces():
    assert PYTHON.fixed.keys() == COMMAND_LINE.fixed.keys()
    phrases = list(templates())
    assert len(phrases) > 20
    assert [location for location, used, filled in phrases if used - filled - PYTHON.fixed.keys()] == []


def test_users_text_stays_text():
    phrase = Phrase("Raise {max_passes} for {name}.", name="{probe} max_passes.csv")
    assert phrase == "Raise max_passes for {probe} max_passes.csv."
    assert COMMAND_LINE.spell(phrase) == "Raise --max-passes for {probe} max_passes.csv."


@pytest.mark.parametrize(
    ("option", "keyword", "flag"),
    [
        (Option("max_length"), "max_length", "--max-length"),
        (Option("max_length", 1), "max_length=1", "--max-length 1"),
        (Option("encoding", "cp1252"), 'encoding="cp1252"', "--encoding cp1252"),
        (Option("pack", True), "pack=True", "--pack"),
        (Option("header", False), "header=False", "--no-header"),
        (Option("device", ("cpu", "mps")), 'device="cpu" or "mps"', "--device cpu or mps"),
    ],
)
def test_an_option_is_spelled_for_each_interface_in_causes_and_remedies(option, keyword, flag):
    phrase = Phrase("Mind {option}.", option=option)
    error = im.DataError(phrase, remedy=phrase)
    assert str(error) == f"Mind {keyword}.\nMind {keyword}."
    assert describe(error) == f"Mind {flag}. Mind {flag}."
    assert describe(im.DataError(Phrase("row 1: {error}", error=error.phrase))) == f"row 1: {describe(error)}"


def test_an_error_survives_pickling_with_its_remedy():
    with pytest.raises(im.TooLargeError, match="max_passes=None") as caught:
        compute("diagonal", estimator=im.Exact(max_passes=1))
    assert "--max-passes" in COMMAND_LINE.spell(caught.value.remedy)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_what_is_stored_is_plain_text():
    assert {type(note) for note in compute("diagonal", estimator=im.Mixed(0.5), error=None).notes} == {str}
    model, inputs = network()
    optimizer = im.optim.NaturalGradient(model, "categorical", structure="kfac")
    model(inputs).sum().backward()
    optimizer.observe(inputs)
    optimizer.step()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert optimizer.metric.notes[0].startswith("Diagonal blocks stand for")


def test_a_warning_points_at_the_call():
    model, inputs = network()
    with pytest.warns(im.ErrorBarWarning) as caught:
        im.fisher(model, inputs, "categorical", estimator=im.Score())
    assert [warning.filename for warning in caught] == [__file__]
