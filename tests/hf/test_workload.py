"""Loading from Python: the options, models that are loaded already, and the settings that results store."""

import copy
import logging

import pytest
import torch
import transformers

import infometric as im
from infometric.hf.loading import load_workload
from infometric.hf.options import DataOptions, ModelOptions
from infometric.hf.placement import place
from infometric.hf.preprocessing import Preprocessing, ScoredTokens
from tests import oracle
from tests.hf.tiny import TEXTS, WORDS, chat, chat_model, save

pytestmark = pytest.mark.usefixtures("command")  # for its temporary working directory


def load(model_options, data=TEXTS, **keywords):
    data_options = DataOptions(data, **keywords)
    return load_workload(model_options, data_options, data_options.open())


def exact_diagonal(workload):
    batches = workload.batches()
    place(workload, batches, torch.device("cpu"))
    return oracle.flat(workload.run(im.fisher, batches, estimator=im.Exact()).diagonal())


def test_a_folder_is_loaded_without_printing_or_changing_the_verbosity(tmp_path, capfd):
    model = save("m", "GPT2LMHeadModel")
    verbosity = transformers.logging.get_verbosity()
    capfd.readouterr()
    diagonal = exact_diagonal(load(ModelOptions(tmp_path / "m", dtype=torch.float64)))
    assert tuple(capfd.readouterr()) == ("", "")
    assert transformers.logging.get_verbosity() == verbosity

    examples = [torch.tensor([[WORDS.index(word) for word in text.split()]]) for text in TEXTS]
    expected = oracle.fisher(model, examples, call=lambda model, ids: model(ids).logits[:, :-1])
    assert oracle.distance(diagonal, expected.diagonal()) < 1e-9


@pytest.mark.parametrize(
    "architecture", ["GPT2LMHeadModel", "BertForMaskedLM", "BertForSequenceClassification"]
)
def test_a_loaded_model_gives_the_result_of_its_folder_and_is_left_as_it_was(architecture):
    model = save("m", architecture).double()
    tokenizer = transformers.AutoTokenizer.from_pretrained("m")
    config = copy.deepcopy(model.config)
    padding = (tokenizer.padding_side, tokenizer.pad_token)

    diagonal = exact_diagonal(load(ModelOptions(model, tokenizer=tokenizer)))
    assert oracle.distance(diagonal, exact_diagonal(load(ModelOptions("m", dtype="float64")))) < 1e-12
    assert (model.config, model.dtype, model.training) == (config, torch.float64, True)
    assert (tokenizer.padding_side, tokenizer.pad_token) == padding


@pytest.mark.parametrize(
    ("architecture", "keywords", "message"),
    [
        ("GPT2LMHeadModel", {"dtype": "float32"}, "dtype does not apply"),
        ("GPT2LMHeadModel", {"device": "cpu"}, "device does not apply"),
        ("GPT2LMHeadModel", {"tokenizer": None}, "needs its tokenizer"),
        ("GPT2LMHeadModel", {"model": "m"}, "Leave out tokenizer"),
        ("GPT2LMHeadModel", {"model": torch.nn.Linear(1, 1)}, "The model is a Linear"),
        ("GPT2LMHeadModel", {"head": "lm"}, "head must be one of"),
        ("GPT2Model", {"head": "causal-lm"}, "has no causal-lm head"),
        ("BertForMaskedLM", {"head": "causal-lm"}, "has no causal-lm head"),
        ("GPT2ForSequenceClassification", {}, "Set model.config.pad_token_id"),
    ],
)
def test_what_cannot_be_done_with_a_loaded_model_is_refused(architecture, keywords, message):
    model = save("m", architecture)
    tokenizer = transformers.AutoTokenizer.from_pretrained("m")
    with pytest.raises(im.InfometricError, match=message):
        load(ModelOptions(**{"model": model, "tokenizer": tokenizer} | keywords))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (
            [chat("a", "b")],
            {"chat template": "the tokenizer's", "scored": "the answers only", "packed": "yes"},
        ),
        ([{"input_ids": [5] * 6}], {"packed": "yes", "scored": "all tokens"}),
    ],
)
def test_settings_keep_their_released_order(data, expected):
    chat_model("GPT2LMHeadModel")
    settings = load(ModelOptions("m"), data, pack=True, max_length=6).data.preprocessing.to_settings()
    assert list(settings.items()) == [("head", "causal-lm"), ("max length", "6"), *expected.items()]


@pytest.mark.parametrize(
    "preprocessing",
    [
        Preprocessing(),
        Preprocessing("masked-lm", 8, mask_rate=0.15),
        Preprocessing("causal-lm", 512, False, ScoredTokens.ALL, packed=True),
        Preprocessing("causal-lm", 512, True, ScoredTokens.ANSWERS),
    ],
)
def test_saved_settings_can_be_read_back(preprocessing):
    assert Preprocessing.from_settings({"model": "m"} | preprocessing.to_settings()) == preprocessing


def test_the_command_leaves_the_logger_as_it_was(command):
    logger = logging.getLogger("infometric")
    command.error("fisher model missing.txt")
    assert (logger.handlers, logger.level, logger.propagate) == ([], logging.NOTSET, True)
