"""What the migration of checkpoints without a sketch refuses, what it admits, and what it depends on."""

import inspect
import shutil
import sys
from contextlib import ExitStack, contextmanager

import pytest
import torch
from torch import nn

import infometric as im
from tests.released import cases
from tests.released.interface import is_public
from tests.released.test_checkpoints import check_resumes, require_its_environment

CHECKPOINTS = cases.FIXTURES / "version2" / "checkpoints"
CAVEAT = "is from infometric 0.2 or earlier"


def copy_of(name, tmp_path):
    require_its_environment(CHECKPOINTS / name)
    return shutil.copytree(CHECKPOINTS / name, tmp_path / "checkpoint")


def other_weights():
    model = cases.Net()
    model.gain.data[0] += 1e-9
    return model


def other_layers():
    model = cases.Net()
    model.activation = nn.ReLU()
    return model


@pytest.mark.parametrize(
    ("name", "cause", "change"),
    [
        ("diagonal", "model", {"model": other_weights()}),
        ("diagonal", "model", {"model": other_layers()}),
        ("diagonal", "data", {"data": cases.TWO_FORMS[::-1]}),
        ("diagonal", "seed", {"seed": 8}),
        ("diagonal", "estimator", {"estimator": im.Probe(3)}),
        ("diagonal", "structure", {"structure": "margins"}),
        ("diagonal", "kind of error bars", {"error": None}),
        ("diagonal", "choice of parameters", {"params": "gain"}),
        ("diagonal", "family", {"family": "bernoulli"}),
        ("diagonal", "forward function", {"forward": cases.tempered}),
        ("diagonal", "weights of the examples", {"weights": cases.positive_numbers}),
        ("diagonal", "geometry", {"distance": im.distances.Ordinal()}),
        ("diagonal", "geometry", {"distance": 1 - torch.eye(4)}),
        ("replicates", "number of replicates", {"replicates": 5}),
        ("forward", "forward function", {"forward": lambda model, batch: model(cases.inputs_of(batch)) / 3}),
        ("forward", "forward function", {"forward": None}),
        ("weights", "weights of the examples", {"weights": lambda batch: 1.0}),
        ("gaussian", "family", {"family": "gaussian"}),
        ("known-spread", "family", {"family": im.families.Gaussian(std=lambda batch: 1.0)}),
        ("distribution", "family", {"family": im.families.Distribution(cases.student, draws=64)}),
        ("subclass", "family", {"family": cases.Binomial(4)}),
        ("heads", "family", {"family": {"class": "categorical", "size": "poisson"}}),
        ("energetic", "geometry", {"distance": im.distances.ZeroOne()}),
        ("energetic", "geometry", {"distance": im.distances.Ordinal([0, 1, 2, 4])}),
        ("energetic", "geometry", {"distance": 1 - torch.eye(4)}),
        ("distance-matrix", "geometry", {"distance": im.distances.Ordinal()}),
        ("distance-matrix", "family", {"family": "bernoulli"}),
        ("distance-function", "geometry", {"distance": lambda probs: 1 - torch.eye(4)}),
    ],
)
@pytest.mark.filterwarnings(f"ignore:.* {CAVEAT}")
def test_another_run_is_refused(tmp_path, name, cause, change):
    with pytest.raises(im.CheckpointError, match=f"What differs: {cause}"):
        cases.run(name, copy_of(name, tmp_path), **change)


def test_other_settings_are_refused(tmp_path):
    checkpoint = im.Checkpoint(copy_of("population", tmp_path), settings={"steering": "1"}, ignore="*")
    with pytest.raises(im.CheckpointError, match="What differs: steering"):
        cases.compute(cases.Net(), cases.TWO_FORMS, error="population", checkpoint=checkpoint)


def test_an_edited_script_is_refused(tmp_path):
    script = b"from tests.released.cases import Net  # edited\n"
    with pytest.raises(RuntimeError, match="What differs: model definition"):
        cases.run_command("command", copy_of("command", tmp_path), script)


@pytest.mark.parametrize(
    ("name", "unchecked"), [("diagonal", "the model's code"), ("distance-matrix", "the distance")]
)
def test_a_warning_says_what_was_not_compared(tmp_path, name, unchecked):
    with pytest.warns(RuntimeWarning, match=f"{CAVEAT}.* cannot show whether {unchecked}"):
        cases.run(name, copy_of(name, tmp_path))


def test_the_next_save_has_a_sketch(tmp_path):
    def interrupted():
        yield from cases.TWO_FORMS[:4]
        raise KeyboardInterrupt

    checkpoint = copy_of("diagonal", tmp_path)
    with pytest.warns(RuntimeWarning, match=CAVEAT), pytest.raises(KeyboardInterrupt):
        cases.run("diagonal", checkpoint, interrupted())
    with pytest.raises(im.CheckpointError, match="What differs: outputs"):
        cases.run("diagonal", checkpoint, forward=cases.tempered)

    resumed, released = cases.run("diagonal", checkpoint), cases.read_json(CHECKPOINTS / "diagonal.json")
    assert cases.summary(resumed)["numbers"]["diagonal"] == pytest.approx(
        released["numbers"]["diagonal"], 1e-9
    )


@contextmanager
def renamed_internals():
    """Give every internal class another name, and every function of the library other constants."""
    definitions = [
        value
        for name, module in list(sys.modules.items())
        if name.startswith("infometric.")
        for value in vars(module).values()
        if (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__ == name
    ]
    with ExitStack() as undo:

        def replace(value, attribute, new):
            undo.callback(setattr, value, attribute, getattr(value, attribute))
            setattr(value, attribute, new)

        for value in definitions:
            if inspect.isfunction(value):
                code = value.__code__
                replace(value, "__code__", code.replace(co_consts=(*code.co_consts, "reworded")))
            elif not is_public(value):
                replace(value, "__name__", f"Renamed{value.__name__}")
        yield


@pytest.mark.parametrize(
    "name",
    ["ekfac-second-sweep", "implicit", "energetic", "heads", "known-spread", "weights", "command-answers"],
)
def test_the_names_and_code_of_the_library_may_change(tmp_path, name):
    checkpoint = copy_of(name, tmp_path)
    cases.run(name, tmp_path / "imports")  # so that all the modules in use are loaded
    with renamed_internals():
        check_resumes(CHECKPOINTS / name, checkpoint)
