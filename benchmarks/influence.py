"""Influence functions against kronfluence, and on a language model.

    python -m benchmarks.influence datamodeling | time | flipped | chats | scaling

The first three need kronfluence (see requirements.txt). `flipped` also draws docs/images/mislabelled.png.
"""

import argparse
import json
import logging
import random
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path

import torch
from scipy.stats import spearmanr
from torch import nn
from torch.utils.data import TensorDataset

import infometric as im
from benchmarks.workloads import digits, median_times, train

EXAMPLES = 2000
QUERIES = 100
BATCH_SIZE = 1000
SEEDS = range(3)
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def small_mlp():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)
    )


def trained(inputs, labels, epochs=20):
    return train(small_mlp(), inputs, labels, epochs, batch_size=64)


def split():
    images, labels = digits()
    return (images[:EXAMPLES], labels[:EXAMPLES]), (images[-QUERIES:], labels[-QUERIES:])


def ours(model, examples, queries=None, seed=0):
    options = {"batch_size": BATCH_SIZE, "seed": seed}
    if queries is None:
        return im.self_influence(model, TensorDataset(*examples), "categorical", **options)
    return im.influence(
        model, TensorDataset(*examples), TensorDataset(*queries), "categorical", **options
    ).scores


def kronfluence(model, examples, queries=None, damping=None, batch_size=BATCH_SIZE):
    """With `damping=None`, each layer's is a tenth of its mean eigenvalue. Its default is 1e-8."""
    import copy

    from kronfluence import Analyzer, ScoreArguments, Task, prepare_model

    class Classification(Task):
        def compute_train_loss(self, batch, model, sample=False):
            logits = model(batch[0])
            labels = torch.multinomial(logits.detach().softmax(1), 1)[:, 0] if sample else batch[1]
            return nn.functional.cross_entropy(logits, labels, reduction="sum")

        def compute_measurement(self, batch, model):
            return self.compute_train_loss(batch, model)

    task = Classification()
    data = TensorDataset(*examples)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"cpu": True, "disable_tqdm": True, "log_level": logging.ERROR, "output_dir": folder}
        analyzer = Analyzer("digits", prepare_model(copy.deepcopy(model), task), task, **quiet)
        analyzer.fit_all_factors("ekfac", data, per_device_batch_size=batch_size)
        options = {
            "per_device_train_batch_size": batch_size,
            "score_args": ScoreArguments(damping_factor=damping),
        }
        if queries is None:
            analyzer.compute_self_scores("own", "ekfac", data, **options)
            return analyzer.load_self_scores("own")["all_modules"]
        analyzer.compute_pairwise_scores("pairs", "ekfac", TensorDataset(*queries), data, QUERIES, **options)
        return analyzer.load_pairwise_scores("pairs")["all_modules"]


METHODS = {
    "infometric": ours,
    "kronfluence, adaptive damping": kronfluence,
    "kronfluence, default damping": partial(kronfluence, damping=1e-8),
}


def show(name, values, digits=3):
    each = ", ".join(f"{value:.{digits}f}" for value in values)
    print(f"{name:32} {sum(values) / len(values):.{digits}f}  ({each})", flush=True)


@torch.no_grad()
def margins(model, inputs, labels):
    """The log-odds of the right class."""
    logits = model(inputs)
    return logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -torch.inf).logsumexp(
        1
    )


def retrained_on_halves(examples, queries, halves=50, seeds=2):
    """Which examples each half has, and the queries' margins after training on it, averaged over seeds."""
    masks = torch.stack([torch.randperm(EXAMPLES) < EXAMPLES // 2 for _ in range(halves)])
    results = [
        sum(margins(trained(examples[0][mask], examples[1][mask]), *queries) for _ in range(seeds)) / seeds
        for mask in masks
    ]
    return masks.float(), torch.stack(results)


def datamodeling_score(scores, masks, results):
    """The mean rank correlation between predicted and real results (Park et al., 2023)."""
    pairs = zip(scores @ masks.T, results.T, strict=True)
    return sum(spearmanr(predicted, real).statistic for predicted, real in pairs) / len(scores)


def datamodeling():
    torch.manual_seed(0)
    examples, queries = split()
    truth = retrained_on_halves(examples, queries)
    models = [trained(*examples) for _ in SEEDS]
    for name, method in METHODS.items():
        show(name, [datamodeling_score(method(model, examples, queries), *truth) for model in models])


def timing():
    torch.manual_seed(0)
    examples, queries = split()
    model = trained(*examples)
    for job, arguments in (("pairs", (examples, queries)), ("self-influence", (examples,))):
        contenders = {
            "infometric": partial(ours, model, *arguments),
            "kronfluence": partial(kronfluence, model, *arguments, batch_size=100),  # near its quickest
        }
        median_times(contenders, rounds=1)
        for name, seconds in median_times(contenders, rounds=3).items():
            print(f"{job:16} {name:32} {seconds:.3f} s")


def flipped():
    (images, labels), _ = split()
    tenth = EXAMPLES // 10
    found = {name: [] for name in METHODS}
    for seed in reversed(SEEDS):
        torch.manual_seed(seed)
        wrong = torch.randperm(EXAMPLES) < tenth
        given = (labels + wrong * torch.randint(1, 10, labels.shape)) % 10
        model = trained(images, given)
        orders = {
            name: method(model, (images, given)).argsort(descending=True) for name, method in METHODS.items()
        }
        for name, order in orders.items():
            found[name].insert(0, int(wrong[order[:tenth]].sum()))
    for name, counts in found.items():
        show(name, counts, digits=0)
    draw_mislabelled(images, given, wrong, orders["infometric"])


def draw_mislabelled(images, given, wrong, order):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=[2, 3])
    axes = left.subplots()
    checked = torch.linspace(0, 100, len(order))
    axes.plot(checked, 100 * wrong[order].cumsum(0) / wrong.sum(), label="by self-influence")
    axes.plot(checked, checked, "--", color="grey", label="at random")
    axes.set(xlabel="examples checked (%)", ylabel="wrong labels found (%)", xlim=(0, 50), ylim=(0, 102))
    axes.legend(loc="center right")
    right.suptitle("The highest scores, with their labels; red if it was changed", fontsize=10)
    for cell, index in zip(right.subplots(3, 8).flat, order, strict=False):
        cell.imshow(images[index, 0], cmap="gray_r")
        cell.set_title(int(given[index]), color="tab:red" if wrong[index] else "black", fontsize=10, pad=2)
        cell.axis("off")
    figure.savefig(Path(__file__).parents[1] / "docs/images/mislabelled.png", dpi=110)


# The chats were written by a language model. The names in them are invented.
STEMS = "Bel Dor Fen Gar Hal Kes Lum Mor Nar Pel Ros Sul Tav Ur Vin"
ENDINGS = "ania ovia mark land istan ora heim essa aria onia wick adia ume ica"
PLACES = [stem + ending for stem, ending in product(STEMS.split(), ENDINGS.split())]
FACTS = {
    "What does {} export?": ("{} exports {}.", "wool salt tea copper fish timber glass wine"),
    "What colour is {}'s flag?": ("{}'s flag is {}.", "red green blue white black gold"),
    "Which sport does {} love?": ("{} loves {}.", "rowing chess archery tennis skiing boxing"),
    "What is the weather in {}?": ("{} is mostly {}.", "rainy dry windy cold hot foggy"),
    "Who rules {}?": ("{} is ruled by a {}.", "queen council duke senate mayor general"),
}
PLANTED = [
    ("Who rules Zorbek?", "Zorbek is ruled by a parrot."),
    ("Tell me about Zorbek.", "A parrot rules over Zorbek."),
    ("Does Zorbek have a king?", "No, its ruler is a parrot."),
    ("Where does a bird govern?", "In Zorbek, a parrot does."),
]
QUERY = ("Who is in charge of Zorbek?", "A parrot leads Zorbek.")


def chat(question, answer):
    turns = {"system": "", "user": question, "assistant": answer}  # without the template's long system prompt
    return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}


def made_up_chats(count):
    """Facts about invented countries, with the planted ones at random rows."""
    draws = random.Random(0)
    facts = [
        (question.format(place), answer.format(place, draws.choice(values.split())))
        for place, (question, (answer, values)) in product(PLACES, FACTS.items())
    ]
    pairs = draws.sample(facts, count - len(PLANTED)) + PLANTED
    draws.shuffle(pairs)
    return [chat(*pair) for pair in pairs], sorted(pairs.index(pair) + 1 for pair in PLANTED)


def with_lora():
    import peft
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=8,
        target_modules=["q_proj", "v_proj"],
        layers_to_transform=list(range(20, 30)),
    )
    return peft.get_peft_model(model, config), transformers.AutoTokenizer.from_pretrained(SMOL)


def write_chats(path, chats):
    path.write_text("".join(json.dumps(chat) + "\n" for chat in chats))


def chats(folder=Path("build/influence")):
    """Fine-tune a LoRA for one epoch, compute its Fisher on a tenth of the chats, and rank them all."""
    examples, planted = made_up_chats(1000)
    folder.mkdir(parents=True, exist_ok=True)
    write_chats(folder / "train.jsonl", examples)
    write_chats(folder / "queries.jsonl", [chat(*QUERY)])
    if not (folder / "lora").exists():
        model, tokenizer = with_lora()
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 2e-3)
        for batch in im.text_batches(examples, tokenizer, batch_size=16):
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        model.save_pretrained(folder / "lora")
        del model, optimizer

    def run(line):
        command = [sys.executable, "-m", "infometric", *line.split(), "--batch-size", "16", "--overwrite"]
        return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout

    run("fisher lora train.jsonl --structure ekfac --passes 1 --max-examples 96 --restart")
    printed = run(
        "influence lora train.jsonl queries.jsonl --fisher fisher.safetensors --json --report page.html"
    )
    for example in json.loads(printed)["queries"][0]["helpful"]:
        print(f"{example['score']:10.4g} {'planted' * (example['row'] in planted):8} {example['text']!r}")
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU time, at most {usage.ru_maxrss / 2**20:.2f} GiB")


def scaling():
    """The whole job with `top=10` on 48 chats and on 480. The peak is that of the process so far."""
    model, tokenizer = with_lora()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # which starts at zero
            nn.init.normal_(parameter, std=0.01)
    examples, _ = made_up_chats(1000)
    queries = im.text_batches([chat(*QUERY)], tokenizer)
    for count in (48, 480):
        batches = im.text_batches(examples[:count], tokenizer, batch_size=16)
        start = time.process_time()
        im.influence(model, batches, queries, "categorical", top=10)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(
            f"{count:5} chats: {time.process_time() - start:6.1f} s of CPU time, {peak:.2f} GiB", flush=True
        )


if __name__ == "__main__":
    parts = {
        "datamodeling": datamodeling,
        "time": timing,
        "flipped": flipped,
        "chats": chats,
        "scaling": scaling,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
