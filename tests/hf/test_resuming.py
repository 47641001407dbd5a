"""``--resume`` compares a Hugging Face model's config by value, without the version of transformers."""

import hashlib
import json
from pathlib import Path

from infometric.hf.loading import load_workload
from infometric.hf.options import DataOptions, ModelOptions
from tests.hf.tiny import chat, chat_model, save

FISHER = "fisher m texts.txt --device cpu --batch-size 1 --checkpoint-every 0"


def test_a_run_resumes_after_an_upgrade_but_not_with_another_config(command, monkeypatch):
    model = save("m", "GPT2LMHeadModel")
    monkeypatch.setattr("infometric.cli.computation.discard", lambda *_, **__: None)
    command(FISHER)

    monkeypatch.setattr("transformers.configuration_utils.__version__", "99.0.0")
    assert model.config.to_dict()["transformers_version"] == "99.0.0"
    assert "Resuming" in command(f"{FISHER} --resume").stderr

    path = Path("m/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"layer_norm_epsilon": 0.1}))
    assert "What differs: model definition" in command.error(f"{FISHER} --resume")


def test_chats_that_are_cut_have_the_digest_that_released_checkpoints_hold(command):
    chat_model("GPT2LMHeadModel")
    options = DataOptions([chat("a", "b c a")], max_length=6)
    workload = load_workload(ModelOptions("m"), options, options.open())
    example = {"input_ids": [2, 5, 4, 2, 6, 7, 5, 4], "labels": [-100] * 4 + [6, 7, -100, -100]}
    assert workload.data.records.digest == hashlib.sha256(repr(example).encode()).hexdigest()[:16]
