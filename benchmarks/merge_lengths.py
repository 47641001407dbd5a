"""How the length of one model's examples affects a Fisher merge, for two brief fine-tunes of distilgpt2.

One learns the text of the GPL, and the other Python source. The second one's Fisher is computed on the same
tokens twice: in windows of 128, and of 8.

Run on Debian or Ubuntu: python -m benchmarks.merge_lengths
"""

import argparse
import copy
import re
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import infometric as im

NAME = "distilbert/distilgpt2"
WINDOWS, LENGTH = 40, 128
TRAINING, CALIBRATION, HELD_OUT = slice(24), slice(24, 32), slice(36, None)


def windows(tokenizer, text):
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"][: WINDOWS * LENGTH])
    return tokens.view(WINDOWS, LENGTH)[torch.randperm(WINDOWS)]


def fine_tune(base, tokens):
    model = copy.deepcopy(base)
    model.get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 3e-4)
    for batch in tokens.split(2):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def fisher(model, tokens, length):
    batches = tokens.reshape(-1, length).split(256 // length)
    return im.fisher(model, batches, "categorical", estimator=im.Probe(1), error=None)


def per_example(info):
    """The result without its count of tokens, which `im.merge` then takes as it is."""
    info = copy.copy(info)
    info.provenance = replace(info.provenance, positions=None)
    return info


def main():
    torch.manual_seed(0)
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)
    licence = " ".join(Path("/usr/share/common-licenses/GPL-3").read_text().split())
    source = re.sub(" +", " ", Path(argparse.__file__).read_text()[4000:])[:30000]
    tasks = [windows(tokenizer, text) for text in (licence, source)]
    tuned = [fine_tune(model, tokens[TRAINING]) for tokens in tasks]

    @torch.no_grad()
    def report(what, infos):
        model.load_state_dict(im.merge([own.state_dict() for own in tuned], infos))
        losses = [model(tokens[HELD_OUT], labels=tokens[HELD_OUT]).loss.item() for tokens in tasks]
        print(
            f"{what}: held-out loss {losses[0]:.2f} and {losses[1]:.2f}, mean {sum(losses) / 2:.2f}",
            flush=True,
        )

    first = fisher(tuned[0], tasks[0][CALIBRATION], LENGTH)
    report("128 and 128 tokens", [first, fisher(tuned[1], tasks[1][CALIBRATION], LENGTH)])
    short = fisher(tuned[1], tasks[1][CALIBRATION], 8)
    report("128 and 8 tokens", [first, short])
    report("128 and 8 tokens, per example", [per_example(first), per_example(short)])


if __name__ == "__main__":
    main()
