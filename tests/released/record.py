"""Record a release: its interface, and the files that it writes. Later commits are held to them.

In this repository's root, with a checkout of the release in RELEASE:

    PYTHONPATH=RELEASE/src python -m tests.released.record tests/fixtures/NAME

The tests find each such folder by themselves. A recording is never made again or edited.
tests/fixtures/version1 is that of commit 5938c0e, version 0.1.0, and version2 that of commit 83d92f9.
"""

import json
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import infometric as im
from tests.released import cases, interface


class Interrupted:
    """Batches that end in Ctrl-C once ``after`` have been read, over all sweeps."""

    def __init__(self, after):
        self.left = after

    def __iter__(self):
        for batch in cases.TWO_FORMS:
            if not self.left:
                raise KeyboardInterrupt
            self.left -= 1
            yield batch


def interrupt(name, checkpoint):
    after = cases.CHECKPOINTS[name][0]

    def stop_the_command(inputs):
        saved = checkpoint / "sweep1-rank0.safetensors"
        if name in cases.COMMANDS and saved.exists() and cases.read_record(saved)["batches"] == after:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt, RuntimeError), cases.watching(stop_the_command):
        cases.run(name, checkpoint, Interrupted(after))


def record_checkpoint(name, folder):
    with tempfile.TemporaryDirectory() as scratch:
        interrupt(name, checkpoint := Path(scratch, "checkpoint"))
        shutil.copytree(checkpoint, folder / name)
        info = cases.run(name, checkpoint)
    if not name.startswith("adaptive"):  # whose later draws are not promised
        write_json(folder / f"{name}.json", cases.summary(info, "replicates" in name))
    if name == "ekfac-second-sweep":  # for its eigenvectors
        info.save(folder / f"{name}.safetensors")


def record_models():
    """Tiny Hugging Face models for the command. Later recordings use the same files."""
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(cases.WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing("[CLS] $A", "[CLS] $A $B", [("[CLS]", 2)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")

    sizes = {"vocab_size": len(cases.WORDS), "max_position_embeddings": 8, "initializer_range": 0.5}
    sizes |= {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    causal = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_inner=4, bos_token_id=2, eos_token_id=3, **sizes)
    )
    answers = transformers.BertForQuestionAnswering(transformers.BertConfig(intermediate_size=4, **sizes))
    for name, model in {"causal": causal, "answers": answers}.items():
        model.save_pretrained(cases.MODELS / name)
        tokenizer.save_pretrained(cases.MODELS / name)


def record_optimizer(name, folder):
    model = cases.Net()
    optimizer = cases.new_optimizer(name, model)
    cases.train(name, model, optimizer, cases.STEPS_BEFORE)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / f"{name}.pt")
    write_json(folder / f"{name}.json", cases.train(name, model, optimizer, cases.STEPS_AFTER).tolist())


def record_result(name, folder):
    cases.result(name).save(folder / f"{name}.safetensors")


def write_json(path, value):
    path.write_text(as_json(value) + "\n", "utf-8")


def as_json(value, indent=""):
    """Indented, but with a signature, an option or a vector on one line."""
    if not isinstance(value, dict) or (indent and len(indent + json.dumps(value)) < 200):
        return json.dumps(value)
    lines = [f"{indent}  {json.dumps(key)}: {as_json(part, indent + '  ')}" for key, part in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def record(release):
    if not cases.MODELS.exists():
        record_models()
    for part, names, record_one in (
        ("results", cases.RESULTS, record_result),
        ("checkpoints", cases.CHECKPOINTS, record_checkpoint),
        ("optimizers", cases.OPTIMIZERS, record_optimizer),
    ):
        (release / part).mkdir(parents=True)  # which refuses to overwrite a recording
        for name in names:
            record_one(name, release / part)
    write_json(release / "interface.json", interface.describe())
    write_json(release / "environment.json", cases.environment())


if __name__ == "__main__":
    print(f"Recording infometric {im.__version__} from {Path(im.__file__).parent}")
    record(Path(sys.argv[1]))
