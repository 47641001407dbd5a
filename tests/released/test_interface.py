"""A program that was written for a release keeps working."""

import subprocess
import sys

import click
import pytest

import infometric as im
from tests.processes import ENVIRONMENT
from tests.released.cases import RELEASES, read_json
from tests.released.interface import SUBMODULES, breaks, describe, describe_call, describe_command


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_nothing_that_was_released_is_removed_or_changed():
    today = describe()
    assert {"version1", "version2"} <= {release.name for release in RELEASES}
    for release in RELEASES:
        found = list(breaks(read_json(release / "interface.json"), today))
        assert not found, "\n".join([f"Since {release.name}:", *found])


def test_the_submodules_and_the_entry_point_import():
    lines = [f"import infometric.{name}; print(infometric.{name}.__name__)" for name in SUBMODULES]
    lines += ["from infometric.cli import main", "main(['--version'])"]
    printed = python("-c", "\n".join(lines)).splitlines()
    assert printed[:-1] == [f"infometric.{name}" for name in SUBMODULES]
    assert im.__version__ in printed[-1]


def test_the_package_runs_as_a_module():
    assert "Usage: infometric fisher" in python("-m", "infometric", "fisher", "--help")


def test_an_error_can_be_made_from_a_message():
    errors = [getattr(im, name) for name in im.__all__ if name.endswith(("Error", "Warning"))]
    assert {str(error("Why.")) for error in errors} == {"Why."}


@pytest.mark.parametrize(
    ("later", "fault"),
    [
        (lambda a, b=1, *, c=2: None, None),
        (lambda a, b=1, new=0, *, newer=0, c=2: None, None),
        (lambda a=0, b=1, c=2: None, None),
        (lambda a, b=1: None, "keywords"),
        (lambda renamed, b=1, *, c=2: None, "positional"),
        (lambda a, c=2, b=1: None, "positional"),
        (lambda a, *, b=1, c=2: None, "positional"),
        (lambda a, /, b=1, *, c=2: None, "keywords"),
        (lambda a, b=1, *, c=3: None, "defaults > c"),
        (lambda a, b, *, c=2: None, "required"),
        (lambda a, b=1, *, c=2, new: None, "required"),
    ],
)
def test_the_check_tells_growth_from_a_break_in_a_function(later, fault):
    found = breaks(describe_call(lambda a, b=1, *, c=2: None), describe_call(later))
    assert next(found, "").partition(" was ")[0] == (fault or "")


def command(flags=("-k", "--kind"), choices="ab", default="a", least=0, more=()):
    options = [
        click.Option(flags, type=click.Choice(list(choices)), default=default),
        click.Option(["--count"], type=click.IntRange(min=least)),
    ]
    return describe_command(click.Command("run", params=[click.Argument(["file"]), *options, *more]))


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"choices": "abc", "least": -1, "more": [click.Option(["--new"])]}, None),
        ({"flags": ["-k", "--kind", "--sort"]}, None),
        ({"flags": ["--kind"]}, "options > --kind > spellings"),
        ({"flags": ["-k", "--sort"]}, "options > --kind is gone"),
        ({"choices": "a"}, "options > --kind > accepts"),
        ({"default": "b"}, "options > --kind > default"),
        ({"least": 1}, "options > --count > accepts"),
        ({"more": [click.Option(["--new"], required=True)]}, "required"),
        ({"more": [click.Argument(["new"])]}, "required"),
    ],
)
def test_the_check_tells_growth_from_a_break_in_a_command(change, fault):
    assert next(breaks(command(), command(**change)), "").partition(" was ")[0] == (fault or "")


def test_the_check_notices_changes_to_classes(monkeypatch):
    before = describe()
    monkeypatch.delattr(im.Metric, "__rmul__")
    monkeypatch.delattr(im.Checkpoint, "clear")
    monkeypatch.delattr(im.Advice, "estimator")
    monkeypatch.setattr(im.families.ExponentialFamily, "__abstractmethods__", {"new"})
    monkeypatch.setattr(im.losses, "__all__", ["energy_score"])
    assert {line.partition(" was ")[0] for line in breaks(before, describe())} == {
        "infometric.Metric > operators",
        "infometric.Checkpoint > methods > clear is gone",
        "infometric.Advice > attributes",
        "infometric.families.ExponentialFamily > abstract",
        "infometric.losses > names",
        "infometric.losses.gaussian_crps is gone",
    }
