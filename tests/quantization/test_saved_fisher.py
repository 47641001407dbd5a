"""Which saved Fishers `quantize` accepts for a model."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import infometric as im
from infometric.hf.options import DataOptions
from infometric.quantization.saved_fisher import SavedFisher


@pytest.fixture
def model():
    return nn.Sequential(nn.Embedding(5, 40), nn.LayerNorm(40), nn.Linear(40, 5))


@pytest.fixture
def info(model):
    info = im.fisher(model, torch.randint(5, (3, 4)), "categorical", params="2.weight")
    info.provenance = replace(info.provenance, settings={"model": "before"})
    return info


def test_the_weights_decide_and_not_the_name(model, info):
    saved = SavedFisher(info)
    saved.check_covers(model.half(), "moved", ["2.weight"])
    assert saved.count_tokens(batches=None, data_name="any") == 12

    model[1].weight.data *= 0.9
    with pytest.raises(
        im.ArgumentError, match=r"other weights than those of before: they differ in 1\.weight"
    ):
        saved.check_covers(model, "before", ["2.weight"])


def test_a_sum_has_no_tokens_to_divide_by(model, info):
    for parameter in model.parameters():
        parameter.data += 1
    other = im.fisher(model, torch.randint(5, (3, 4)), "categorical", params="2.weight")
    for term in (info, other):
        with pytest.raises(im.ArgumentError, match=r"im\.combine"):
            SavedFisher(info + term)


def test_a_file_of_an_earlier_release_is_known_by_its_names_and_notes(model, info):
    notes = ("2 texts truncated to 512 tokens; max_length sets that.",)
    info.provenance = replace(info.provenance, fingerprint={}, positions=None, notes=notes)
    saved = SavedFisher(info)
    saved.check_covers(model, "/models/before", ["2.weight"])
    with pytest.warns(im.InputWarning, match="too old to have a fingerprint"):
        saved.check_covers(model, "moved", ["2.weight"])
    assert saved.data_options(DataOptions("texts.txt")).max_length == 512
