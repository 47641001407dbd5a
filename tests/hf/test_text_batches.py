"""`im.text_batches`: against the command, against ids written out by hand, and when it is misused."""

import json
from pathlib import Path

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn

import infometric as im
from tests import oracle
from tests.hf.tiny import TEXTS, WORDS, chat, chat_model, save

CHATS = [chat("a b", "c"), chat("c", "b a"), chat("a", "b")]
CHAT_RECORDS = [{"messages": messages} for messages in CHATS]


@pytest.fixture
def model(command):
    return chat_model("GPT2LMHeadModel")


@pytest.fixture
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained("m")


def write_records(records):
    Path("d.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return "d.jsonl"


def assert_same_bits(info, expected):
    assert info.examples == expected.examples
    assert torch.equal(oracle.flat(info.diagonal()), oracle.flat(expected.diagonal()))
    assert torch.equal(oracle.flat(info.stderr()), oracle.flat(expected.stderr()))


@pytest.mark.parametrize(
    ("records", "flags", "keywords"),
    [
        (CHAT_RECORDS, "", {}),
        (CHAT_RECORDS, "--all-tokens --max-examples 2", {"all_tokens": True, "max_examples": 2}),
        (CHAT_RECORDS, "--pack --max-length 5", {"pack": True, "max_length": 5}),
        ([{"text": text} for text in TEXTS], "--pack --max-length 4", {"pack": True, "max_length": 4}),
        ([{"input_ids": [5, 6, 7]}, {"input_ids": [7, 5]}], "", {}),
        (
            [{"x": "a b", "y": "c"}, {"x": "c", "y": "b a"}],
            "--text-column x --answer-column y",
            {"text_column": "x", "answer_column": "y"},
        ),
    ],
    ids=["chats", "all-tokens", "packed-chats", "packed-texts", "ids", "columns"],
)
def test_a_file_and_its_dataset_give_the_commands_fisher(command, model, tokenizer, records, flags, keywords):
    path = write_records(records)
    command(f"fisher m {path} --device cpu --batch-size 2 {flags}")
    for data in (path, datasets.Dataset.from_list(records)):
        batches = im.text_batches(data, tokenizer, batch_size=2, **keywords)
        assert_same_bits(im.fisher(model, batches, "categorical"), im.load("fisher.safetensors"))


@pytest.mark.parametrize(
    ("flags", "keywords"), [("", {}), ("--pack --max-length 3", {"pack": True, "max_length": 3})]
)
def test_plain_text_gives_the_commands_fisher(command, model, tokenizer, flags, keywords):
    command(f"fisher m texts.txt --device cpu {flags}")
    for data in (Path("texts.txt"), TEXTS):
        batches = im.text_batches(data, tokenizer, **keywords)
        assert_same_bits(im.fisher(model, batches, "categorical"), im.load("fisher.safetensors"))


def test_batches_carry_labels_have_a_length_and_can_be_read_again(tokenizer):
    batches = im.text_batches((messages for messages in CHATS[1:] + CHATS[:1]), tokenizer, 2)
    assert (len(batches), batches.examples) == (2, 3)
    for _ in range(2):
        first, _ = batches
        # [CLS] c [END] [CLS] b a [END], and [CLS] a [END] [CLS] b [END] with one token of padding.
        assert first["input_ids"].tolist() == [[2, 7, 4, 2, 6, 5, 4], [2, 5, 4, 2, 6, 4, 4]]
        assert first["attention_mask"].tolist() == [[1] * 7, [1] * 6 + [0]]
        assert first["labels"].tolist() == [[-100] * 4 + [6, 5, 4], [-100] * 4 + [6, 4, -100]]


def test_the_tokenizer_is_left_as_it_was_and_nothing_is_printed(tokenizer, capfd):
    before = tokenizer.backend_tokenizer.to_str()  # with its padding and truncation
    capfd.readouterr()
    list(im.text_batches(TEXTS, tokenizer))
    list(im.text_batches(CHATS, tokenizer))
    assert (tokenizer.padding_side, tokenizer.pad_token) == ("left", None)
    assert tokenizer.backend_tokenizer.to_str() == before
    assert tuple(capfd.readouterr()) == ("", "")


def test_status_lines_go_to_the_logger_in_pythons_words(tokenizer, caplog):
    with caplog.at_level("INFO", "infometric"):
        im.text_batches(CHATS, tokenizer)
    assert "Scored: the answers only; all_tokens=True scores the prompts too." in caplog.messages


@pytest.mark.parametrize(
    ("data", "max_length", "notes"),
    [
        (
            [*TEXTS, "a"],
            3,
            [
                "1 text truncated to 3 tokens; max_length sets that.",
                "1 text of one token counted as zero: nothing is predicted.",
            ],
        ),
        (
            CHATS,
            5,
            [
                "3 texts truncated to 5 tokens; max_length sets that.",
                "1 example counted as zero: no answer lies within 5 tokens.",
            ],
        ),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_cut_that_was_asked_for_gives_a_note(model, tokenizer, data, max_length, notes):
    batches = im.text_batches(data, tokenizer, 2, max_length)
    assert list(im.fisher(model, list(batches), "categorical").notes) == notes


@pytest.mark.parametrize(
    "architecture",
    [
        "BertForMaskedLM",
        "BertForSequenceClassification",
        "BertForTokenClassification",
        "GPT2ForSequenceClassification",
    ],
)
def test_another_kind_of_model_is_refused(tokenizer, architecture):
    other = save("other", architecture, pad_token_id=0)
    with pytest.raises(im.ModelError, match=f"causal language model .* {architecture} is not one"):
        im.fisher(other, list(im.text_batches(TEXTS, tokenizer)), "categorical")


@pytest.mark.parametrize(
    ("too_small", "remedy"), [({"vocab_size": 3}, "own tokenizer"), ({"n_positions": 2}, "max_length=2")]
)
def test_another_models_tokenizer_or_too_many_tokens_are_explained(tokenizer, too_small, remedy):
    sizes = {"vocab_size": len(tokenizer), "n_embd": 4, "n_layer": 1, "n_head": 1} | too_small
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    with pytest.raises(im.DataError, match=remedy):
        im.fisher(model, im.text_batches(TEXTS, tokenizer), "categorical")


def test_another_error_of_the_model_is_not_blamed_on_the_text(tokenizer):
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=4, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config)
    model.lm_head.register_forward_hook(lambda module, inputs, output: inputs[1])
    with pytest.raises(IndexError, match="tuple index"):
        im.fisher(model, im.text_batches(TEXTS, tokenizer), "categorical")


def test_a_model_of_ones_own_must_say_which_positions_count(tokenizer):
    bigram = nn.Embedding(len(WORDS), len(WORDS)).double()
    batches = im.text_batches(CHATS[:2], tokenizer)
    with pytest.raises(im.ModelError, match="positions that count"):
        im.fisher(bigram, batches, "categorical", forward=lambda model, batch: model(batch["input_ids"]))

    def forward(model, batch):
        return model(batch["input_ids"])[:, :-1], batch["labels"][:, 1:] != -100

    info = im.fisher(bigram, batches, "categorical", forward=forward, estimator=im.Exact())
    before_answers = [torch.tensor([2, 7]), torch.tensor([2, 6, 5])]
    expected = oracle.fisher(bigram, before_answers, call=lambda model, ids: model(ids))
    assert oracle.distance(oracle.flat(info.diagonal()), expected.diagonal()) < 1e-12


# [CLS] a b [END] [CLS] c [END], whose answer is the last two tokens.
IDS = [2, 5, 6, 4, 2, 7, 4]


@pytest.mark.parametrize(
    ("record", "ids", "positions"),
    [
        (CHAT_RECORDS[0], IDS, [4, 5]),
        ({"text": "a b c"}, [5, 6, 7], [0, 1]),
        ({"input_ids": IDS, "completion_mask": [0] * 5 + [1, 1]}, IDS, [4, 5]),
        ({"input_ids": IDS, "labels": [-100] * 4 + [7, 4, -100]}, IDS, [4, 5]),  # as its own loss takes them
    ],
    ids=["chat", "text", "answer-mask", "saved-labels"],
)
def test_a_decoder_whose_loss_does_not_shift_labels(command, tokenizer, record, ids, positions):
    sizes = {"d_model": 4, "decoder_layers": 1, "decoder_attention_heads": 1, "decoder_ffn_dim": 4}
    bart = transformers.BartForCausalLM(transformers.BartConfig(vocab_size=8, init_std=0.5, **sizes)).eval()
    bart.save_pretrained("bart")
    tokenizer.save_pretrained("bart")
    path = write_records([record])

    name = "model.decoder.layers.0.fc1.weight"
    log_probs = bart(torch.tensor([ids])).logits[0].log_softmax(-1)
    log_likelihood = sum(log_probs[position, ids[position + 1]] for position in positions)
    (gradient,) = torch.autograd.grad(log_likelihood, bart.get_parameter(name))

    command(f"fisher bart {path} --device cpu --estimator empirical --params {name}")
    batches = im.text_batches(path, tokenizer)
    info = im.fisher(bart, batches, "categorical", estimator=im.Empirical(), params=name)
    for result in (im.load("fisher.safetensors"), info):
        torch.testing.assert_close(result.diagonal()[name], gradient.square(), rtol=1e-3, atol=1e-7)


def test_an_adapter_and_the_empirical_fisher(model, tokenizer):
    config = peft.LoraConfig(r=1, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    adapted = peft.get_peft_model(model, config).double().eval()
    info = im.fisher(adapted, im.text_batches(CHATS[:1], tokenizer), "categorical", estimator=im.Empirical())

    ids = torch.tensor([[2, 5, 6, 4, 2, 7, 4]])
    adapted(ids).logits[0].log_softmax(-1)[[4, 5], [7, 4]].sum().backward()
    for name, diagonal in info.diagonal().items():
        torch.testing.assert_close(diagonal, adapted.get_parameter(name).grad.square())


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"batch_size": 0}, "batch_size must be"),
        ({"max_length": 1}, "max_length is 1, and this model takes at least 2"),
        ({"max_length": 4}, "Raise max_length, or score the prompts too with all_tokens=True"),
        ({"pack": "no"}, "pack must be True or False"),
        ({"encoding": "klingon"}, "not a text encoding"),
        ({"text_column": ["a", "b", "c"]}, "one column, or two"),
        ({"tokenizer": "m"}, "The tokenizer is a str"),
        ({"data": "ids.npy"}, "holds arrays"),
    ],
)
def test_mistakes_are_explained_in_pythons_words(tokenizer, keywords, message):
    np.save("ids.npy", np.ones((2, 3), int))
    with pytest.raises(im.ArgumentError, match=message):
        im.text_batches(**{"data": CHATS, "tokenizer": tokenizer} | keywords)


UNTOKENIZED = {
    "string": lambda: "a b",
    "path": lambda: Path("texts.txt"),
    "strings": lambda: TEXTS,
    "generator": lambda: iter(TEXTS),
    "batches-of-strings": lambda: [TEXTS],
    "array": lambda: np.array(TEXTS),
    "mapping": lambda: {"text": TEXTS},
    "chats": lambda: CHATS,
    "records": lambda: CHAT_RECORDS,
    "dataset": lambda: datasets.Dataset.from_dict({"text": TEXTS, "id": [1, 2, 3]}),
    "dataset-of-chats": lambda: datasets.Dataset.from_list(CHAT_RECORDS),
    "ragged-chats": lambda: datasets.Dataset.from_dict({"messages": [chat("a", "b"), chat("a")]}),
}


@pytest.mark.parametrize("name", UNTOKENIZED)
def test_text_given_straight_to_fisher_points_to_text_batches(model, name):
    for network in (model, nn.Linear(2, 2)):
        with pytest.raises(im.DataError, match=r"im\.text_batches"):
            im.fisher(network, UNTOKENIZED[name](), "categorical")


def test_a_model_that_takes_strings_still_gets_them():
    class Lengths(nn.Linear):
        def forward(self, texts):
            return super().forward(torch.tensor([[float(len(text))] for text in texts]))

    info = im.fisher(Lengths(1, 1), [(["a", "abc"],)], "gaussian")
    assert info.diagonal()["weight"].item() == pytest.approx((1 + 9) / 2)


def test_an_encoder_with_a_causal_head_is_refused():
    sizes = {"vocab_size": 384, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    batches = im.text_batches(["a b"], transformers.ByT5Tokenizer())
    encoder = transformers.BertLMHeadModel(transformers.BertConfig(**sizes))
    with pytest.raises(im.ModelError, match="BertLMHeadModel is not one"):
        im.fisher(encoder, batches, "categorical")
    decoder = transformers.BertLMHeadModel(transformers.BertConfig(**sizes, is_decoder=True))
    neox = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**sizes, intermediate_size=8))
    assert all(im.fisher(model, batches, "categorical").trace() > 0 for model in (decoder, neox))
