"""Peak memory of merging and of the EWC penalty, for models of distilgpt2's size with random weights.

Run on Linux: python -m benchmarks.applications_memory
"""

import gc
import os
import subprocess
import sys
import tempfile
from contextlib import chdir
from itertools import product
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import infometric as im
from infometric.cli import main

STRUCTURES = ("diagonal", "margins")


def resident(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return 1024 * int(line.split()[1])


def report(what, work, size):
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = resident("VmRSS")
    work()
    peak = resident("VmHWM")
    print(
        f"{what}: {(peak - before) / size:.1f} more bytes a parameter, {peak / 1e9:.2f} GB in all", flush=True
    )


def new_model():
    return GPT2LMHeadModel(GPT2Config(n_layer=6))


def prepare():
    for name in "ab":
        (model := new_model()).save_pretrained(name)
        for structure in STRUCTURES:
            tokens = torch.randint(50257, (1, 8))
            im.fisher(model, tokens, "categorical", structure=structure).save(f"{name}.{structure}")


def command(structure):
    with torch.device("meta"):
        size = new_model().num_parameters()
    line = f"merge a a.{structure} b b.{structure} -o {structure}"
    report(f"infometric merge, {structure}", lambda: main(line.split(), standalone_mode=False), size)


def library(structure):
    model, anchor, info = new_model(), new_model().state_dict(), im.load(f"a.{structure}")
    diagonal, size = info.diagonal(), info.layout.size

    def by_hand():
        terms = (
            (diagonal[name] * (weight - anchor[name]) ** 2).sum() for name, weight in model.named_parameters()
        )
        return sum(terms) / 2

    for what, penalty in [("ewc_penalty", lambda: im.ewc_penalty(model, anchor, info)), ("By hand", by_hand)]:
        report(f"{what}, {structure}, with its gradient", lambda: penalty().backward(), size)  # noqa: B023
        model.zero_grad()
    states = [model.state_dict(), anchor]
    report(f"im.merge, {structure}, with its result", lambda: im.merge(states, [info, info]), size)


if __name__ == "__main__":
    if sys.argv[1:]:
        with chdir(sys.argv[1]):
            globals()[sys.argv[2]](*sys.argv[3:])
    else:
        os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or glibc would reuse what an earlier step has freed
        with tempfile.TemporaryDirectory() as folder:
            for step in [("prepare",), *product(("command", "library"), STRUCTURES)]:
                subprocess.run([sys.executable, "-m", __spec__.name, folder, *step], check=True)
