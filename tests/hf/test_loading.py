import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import infometric as im
from tests import oracle
from tests.hf.tiny import BERT, EXACT, TEXTS, WORDS, assert_saved, save


def tokens(start=(), length=None):
    return [torch.tensor([[*start, *map(WORDS.index, text.split())][:length]]) for text in TEXTS]


def bernoulli(logits, parameters):
    return oracle.categorical(torch.stack([logits, 0 * logits], -1), parameters)


def test_a_causal_language_model_with_truncation(command):
    model = save("m", "GPT2LMHeadModel")
    summary = command.json(f"fisher m texts.txt {EXACT} --max-length 3")
    assert_saved(model, tokens(length=3), call=lambda model, x: model(x).logits[:, :-1])
    assert summary["truncated"] == 1
    assert im.load("fisher.safetensors").notes[0].startswith("1 text truncated to 3 tokens")
    assert "at most 8 tokens" in command.error("fisher m texts.txt --max-length 9")


def test_texts_of_one_token_count_as_zero(command):
    save("m", "GPT2LMHeadModel")
    trace = command.json(f"fisher m texts.txt {EXACT}")["trace"]
    Path("more.txt").write_text("\n".join(["a", "b", "c", *TEXTS]))
    summary = command.json(f"fisher m more.txt {EXACT} --batch-size 2")
    assert summary["trace"] == pytest.approx(trace / 2)
    assert "3 texts of one token" in summary["notes"][0]


def test_token_ids_from_an_array(command):
    model, ids = save("m", "GPT2LMHeadModel"), torch.randint(8, (3, 3))
    np.save("ids.npy", ids.numpy().astype(np.uint16))
    command(f"fisher m ids.npy {EXACT}")
    assert_saved(model, ids, call=lambda model, x: model(x).logits[:, :-1])


def test_a_masked_language_model(command):
    model = save("m", "BertForMaskedLM")
    command(f"fisher m texts.txt {EXACT} --mask-rate 1")
    masked = [torch.where(ids == 2, 2, 3) for ids in tokens([2])]
    assert_saved(model, masked, call=lambda model, x: model(x).logits[:, 1:])
    runs = [command.json(f"fisher m texts.txt {EXACT} --batch-size {size}") for size in (1, 3)]
    assert runs[0]["trace"] == pytest.approx(runs[1]["trace"])
    assert runs[0]["passes"] == len(WORDS) - 1  # one token of each text


@pytest.mark.parametrize(
    ("architecture", "config", "information"),
    [
        ("BertForSequenceClassification", {"num_labels": 3}, oracle.categorical),
        ("BertForSequenceClassification", {"num_labels": 1}, oracle.gaussian),
        ("BertForSequenceClassification", {"problem_type": "multi_label_classification"}, bernoulli),
        ("BertForTokenClassification", {"num_labels": 3}, oracle.categorical),
        ("GPT2ForSequenceClassification", {"num_labels": 3}, oracle.categorical),
    ],
)
def test_head_and_family_come_from_the_config(command, architecture, config, information):
    model = save("m", architecture, **config)
    command(f"fisher m texts.txt {EXACT}")
    assert_saved(model, tokens([2] * architecture.startswith("Bert")), information)


def test_labels_by_name_or_number(command):
    model = save("m", "BertForSequenceClassification", id2label={0: "BAD", 1: "GOOD"})
    Path("t.csv").write_text(f"Text;Label\n{TEXTS[0]};good\n{TEXTS[1]};0\n{TEXTS[2]};1\n")
    command("fisher m t.csv --estimator empirical --dtype float64")
    examples = list(zip(tokens([2]), [1, 0, 1], strict=True))
    assert_saved(
        model, examples, oracle.gaussian, lambda model, x: model(x[0]).logits.log_softmax(-1)[0, x[1]]
    )
    Path("t.csv").write_text("text,label\na b,meh\n")
    assert "t.csv, row 2: the label 'meh'" in command.error("fisher m t.csv --estimator empirical")


def test_an_image_classifier(command):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=4, patch_size=2, **BERT))
    model.save_pretrained("m")
    processor = {"image_processor_type": "ViTImageProcessor", "size": 4, "image_mean": 0.5, "image_std": 0.5}
    Path("m/preprocessor_config.json").write_text(json.dumps(processor))
    Path("images").mkdir()
    pixels = 255 * torch.randint(2, (3, 4, 4, 3), dtype=torch.uint8)
    for number, image in enumerate(pixels):
        Image.fromarray(image.numpy()).save(f"images/{number}.png")
    command(f"fisher m images {EXACT}")
    assert_saved(model, pixels.permute(0, 3, 1, 2) / 127.5 - 1)
    last, first = pixels.numpy(), pixels.permute(0, 3, 1, 2).numpy()
    for array in (last, last / 255, last.astype("u2") * 257, first / 127.5 - 1):
        np.save("x.npy", array)
        command(f"fisher m x.npy {EXACT}")
        assert_saved(model, pixels.permute(0, 3, 1, 2) / 127.5 - 1)
    Path("texts.txt").write_text("a")
    assert "m reads images" in command.error("fisher m texts.txt")


def test_no_kernels_come_from_the_hub(command, monkeypatch):
    save("m", "GPT2LMHeadModel")
    asked = []
    monkeypatch.setattr(
        transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *a, **k: asked.append(use)
    )
    command("fisher m texts.txt")
    assert set(asked) == {False}


def test_models_that_would_give_nonsense_are_refused(command):
    save("m", "BertModel")
    assert "m is a BertModel" in command.error("fisher m texts.txt")
    assert "no weights for classifier.bias" in command.error("fisher m texts.txt --head text-classification")
    save("n", "BertForMaskedLM")
    for path in Path("n").glob("tokenizer*"):
        path.unlink()
    assert "tokenizer" in command.error("fisher n texts.txt")
    assert "not a model's folder" in command.error("fisher ./missing texts.txt")


def test_a_models_own_code_runs_only_when_trusted(command, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    save("m", "GPT2LMHeadModel")
    Path("m/own.py").write_text(
        "import transformers\nopen('ran', 'w').close()\n"
        "class OwnConfig(transformers.GPT2Config):\n    model_type = 'own'\n"
        "class Own(transformers.GPT2LMHeadModel):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    config = json.loads(Path("m/config.json").read_text())
    config |= {"model_type": "own", "architectures": ["Own"], "auto_map": classes}
    Path("m/config.json").write_text(json.dumps(config))
    assert "--trust-remote-code" in command.error("fisher m texts.txt")
    assert not Path("ran").exists()
    assert command.json("fisher m texts.txt --trust-remote-code")["settings"]["head"] == "causal-lm"
    assert Path("ran").exists()


def test_merge_writes_a_folder_that_loads(command):
    states = [save(name, "GPT2LMHeadModel").state_dict() for name in "ab"]
    for name in "ab":
        command(f"fisher {name} texts.txt -o {name}.st")
    assert "was computed for other weights" in command.error("merge a/ b.st ./b a.st -o out")
    command("merge a a.st b b.st --weight 1 --weight 3 -o out")
    merged = transformers.AutoModelForCausalLM.from_pretrained("out")
    name = "transformer.wte.weight"
    first, second = im.load("a.st").diagonal()[name], 3 * im.load("b.st").diagonal()[name]
    expected = (first * states[0][name] + second * states[1][name]) / (first + second)
    torch.testing.assert_close(merged.lm_head.weight, expected)
    assert transformers.AutoTokenizer.from_pretrained("out")("a b")["input_ids"] == [5, 6]
    assert "exists already" in command.error("merge a a.st b b.st -o out")
    save("wide", "GPT2LMHeadModel", n_embd=6)
    assert "other weights than those of wide" in command.error("merge a a.st wide b.st -o other")
    assert not [*Path().glob("other"), *Path().glob(".partial*")]
