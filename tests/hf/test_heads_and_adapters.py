import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

import infometric as im
from tests import oracle
from tests.hf.tiny import EXACT, TEXTS, WORDS, assert_saved, save

SIZES = {"vocab_size": 8, "d_model": 4, "decoder_start_token_id": 0, "pad_token_id": 0}
TRANSLATORS = {
    "T5ForConditionalGeneration": {"d_kv": 2, "d_ff": 4, "num_layers": 1, "num_heads": 2},
    "BartForConditionalGeneration": {"max_position_embeddings": 8, "init_std": 0.5}
    | {
        f"{side}coder_{size}": n
        for side in ("en", "de")
        for size, n in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 4)]
    },
}
PAIRS = [("a b", "c"), ("c", "b a c")]


def ids(text):
    return torch.tensor([[WORDS.index(word) for word in text.split()]])


def write(*names):
    Path("d.json").write_text(json.dumps([dict(zip(names, pair, strict=True)) for pair in PAIRS]))


@pytest.mark.parametrize("architecture", TRANSLATORS)
def test_a_sequence_to_sequence_model(command, architecture):
    save("m", "GPT2LMHeadModel")  # for its tokenizer
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**SIZES, **TRANSLATORS[architecture]))
    model.save_pretrained("m")
    expected = oracle.fisher(model, PAIRS, call=lambda model, x: model(ids(x[0]), labels=ids(x[1])).logits)
    for names, options in [
        (("prompt", "completion"), ""),
        (("en", "de"), "--text-column en --text-column de"),
    ]:
        write(*names)
        command(f"fisher m d.json {EXACT} {options}")
        found = oracle.flat(im.load("fisher.safetensors").diagonal())
        assert oracle.distance(found, expected.diagonal()) < 1e-6  # T5 normalises in float32
    assert "needs a source and its target" in command.error("fisher m texts.txt")


def test_a_model_that_answers_questions(command):
    model = save("m", "BertForQuestionAnswering")
    tokenizer = transformers.AutoTokenizer.from_pretrained("m")

    def call(model, pair):
        output = model(**tokenizer(*pair, return_tensors="pt"))
        return torch.cat([output.start_logits, output.end_logits])

    write("question", "context")
    command(f"fisher m d.json {EXACT}")
    assert_saved(model, PAIRS, call=call)
    assert "needs a question and its context" in command.error("fisher m texts.txt")


def adapted(base, config):
    """Trained, as far as the test can tell."""
    model = peft.get_peft_model(base, config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter)
    model.save_pretrained("adapter")
    return model


def assert_adapters(model, call):
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    found = im.load("fisher.safetensors").diagonal()
    assert list(found) == names
    expected = oracle.fisher(model, TEXTS, call=call, names=names).diagonal()
    assert oracle.distance(oracle.flat(found), expected) < 1e-6


LORA = {"r": 2, "target_modules": ["c_attn"], "fan_in_fan_out": True}


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(**LORA),
        peft.LoraConfig(**LORA, task_type="CAUSAL_LM", use_dora=True, modules_to_save=["ln_f"]),
        peft.IA3Config(task_type="CAUSAL_LM", fan_in_fan_out=True),
    ],
)
def test_an_adapter_of_a_language_model(command, config):
    save("m", "GPT2LMHeadModel")
    model = adapted(transformers.AutoModelForCausalLM.from_pretrained("m"), config)
    assert command.json(f"fisher adapter texts.txt {EXACT}")["settings"]["parameters"] == "the adapter's"
    assert_adapters(model, lambda model, text: model(ids(text)).logits[:, :-1])


def test_an_adapter_with_a_classifier_that_its_base_lacks(command):
    save("m", "GPT2LMHeadModel")
    base = transformers.AutoModelForSequenceClassification.from_pretrained("m", num_labels=3)
    model = adapted(base, peft.LoraConfig(**LORA, task_type="SEQ_CLS"))
    command(f"fisher adapter texts.txt {EXACT}")
    assert_adapters(model, lambda model, text: model(ids(text)).logits)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_with_added_tokens(command):
    save("m", "GPT2LMHeadModel")
    base = transformers.AutoModelForCausalLM.from_pretrained("m")
    base.resize_token_embeddings(10, mean_resizing=False)
    model = adapted(base, peft.LoraConfig(**LORA))
    command(f"fisher adapter texts.txt {EXACT}")
    assert_adapters(model, lambda model, text: model(ids(text)).logits[:, :-1])


def test_an_adapter_whose_base_has_moved(command):
    save("m", "GPT2LMHeadModel")
    model = adapted(transformers.AutoModelForCausalLM.from_pretrained("./m"), peft.LoraConfig(**LORA))
    Path("m").rename("moved")
    assert "name it with --base-model" in command.error("fisher adapter texts.txt")
    command(f"fisher adapter texts.txt {EXACT} --base-model moved")
    assert_adapters(model, lambda model, text: model(ids(text)).logits[:, :-1])
    assert "moved is none" in command.error("fisher moved texts.txt --base-model moved")


def test_a_learnt_prompt(command):
    save("m", "GPT2LMHeadModel")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = adapted(transformers.AutoModelForCausalLM.from_pretrained("m"), config)
    command(f"fisher adapter texts.txt {EXACT}")
    assert_adapters(model, lambda model, text: model(ids(text)).logits[:, 1:-1])


def test_an_adapter_that_does_not_fit_its_base_is_refused(command):
    save("m", "GPT2LMHeadModel")
    adapted(transformers.AutoModelForCausalLM.from_pretrained("m"), peft.LoraConfig(**LORA))
    assert list(command.json("fisher adapter texts.txt --params *.wte.*")["parameters"]) == [
        "base_model.model.transformer.wte.weight"
    ]
    assert "no weights for score.weight" in command.error(
        "fisher adapter texts.txt --head text-classification"
    )
    for other in [{"n_layer": 2}, {"n_embd": 6}]:
        save("m", "GPT2LMHeadModel", **other)
        assert "The adapter adapter cannot be loaded" in command.error("fisher adapter texts.txt")
    shutil.rmtree("m")
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    Path("adapter/adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": "./m"}))
    assert "adapter_config.json names. ./m is not a model's folder" in command.error(
        "fisher adapter texts.txt"
    )
