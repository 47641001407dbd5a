"""``--resume`` compares a Hugging Face model's config by value, without the version of transformers."""

import json
from pathlib import Path

from tests.hf.tiny import save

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
