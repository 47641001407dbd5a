"""`Probe(1)` with error bars, beside a plain pass, the loop that people write by hand, and the fastest peer.

Run: python -m benchmarks.race [mlp cnn gpt2 0.5B 3B 8B tiny] [--device cuda] [--structure kfac] [--profile]

The three Llama shapes run by default on a GPU alone, and 8B is meant for one of 80 GB. Their weights are
random, which cost what trained ones do. The others use one sampled label, and have no error bars.

A batch's time is the difference between a run of 3n batches and one of n. What each call costs besides, such
as its checks, is shown as "fixed". Compiling kernels is left out.
"""

import argparse
import gc
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

import infometric as im
from benchmarks import peers
from benchmarks.workloads import LLAMAS, cnn, llama_config, median_times, mlp, use_device


class Logits(nn.Module):
    """A language model that returns only its logits, in float32 as its own loss has them."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens).logits.float()


class Row(NamedTuple):
    """A workload. ``build()`` gives the model and a function that draws a batch of inputs and labels."""

    build: Callable
    structure: str
    batches: int  # n
    peers: dict


def classifier(network, batch_size):
    return network(), lambda: (torch.rand(batch_size, 1, 28, 28), torch.randint(10, (batch_size,)))


def language_model(config, dtype, shape):
    import transformers

    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    return Logits(model), lambda: tuple(torch.randint(config.vocab_size, (2, *shape)))


def distilgpt2():
    import transformers

    return language_model(transformers.GPT2Config(n_layer=6, use_cache=False), torch.float32, (8, 128))


def llama(size, shape=(8, 512)):
    return language_model(llama_config(LLAMAS[size]), torch.bfloat16, shape)


# BackPACK and NNGeometry take no language model. ASDL squares each token's gradient, and not each text's.
TEXT_PEERS = {"vmap": peers.vmap}
ROWS = {
    "mlp": Row(partial(classifier, mlp, 256), "diagonal", 16, peers.LIBRARIES),
    "cnn": Row(partial(classifier, cnn, 32), "diagonal", 4, peers.LIBRARIES),
    "gpt2": Row(distilgpt2, "diagonal", 1, TEXT_PEERS),
    "0.5B": Row(partial(llama, "0.5B"), "margins", 4, TEXT_PEERS),
    "3B": Row(partial(llama, "3B"), "diagonal", 2, TEXT_PEERS),
    "8B": Row(partial(llama, "8B"), "margins", 2, TEXT_PEERS),
    "tiny": Row(partial(llama, "tiny", (4, 16)), "margins", 1, TEXT_PEERS),
}
DEFAULT_ROWS = {"cpu": ["mlp", "cnn", "gpt2"], "cuda": ["mlp", "cnn", "gpt2", "0.5B", "3B", "8B"]}


def ours(model, batches, structure):
    model = model.model if isinstance(model, Logits) else model
    inputs = [inputs for inputs, _ in batches]

    def run():
        info = im.fisher(
            model, inputs, "categorical", structure=structure, estimator=im.Probe(1), progress=False
        )
        _ = info.relative_error  # reading the error bars is part of the work
        if "general" in str(info.paths.values()):
            raise SystemExit("A parameter took the general path.")
        return info

    return run


def by_hand(model, batches, structure):
    """One example at a time, squared into float32. For margins, a matrix keeps its row and column sums."""
    parameters = list(model.parameters())

    def run():
        margins = [structure == "margins" and p.ndim == 2 for p in parameters]
        shapes = [sum(p.shape) if summed else p.shape for p, summed in zip(parameters, margins, strict=True)]
        sums = [p.new_zeros(shape, dtype=torch.float32) for p, shape in zip(parameters, shapes, strict=True)]
        for inputs, _ in batches:
            for example in inputs.split(1):
                logits = model(example).flatten(0, -2)
                labels = torch.multinomial(logits.detach().softmax(1), 1)[:, 0]
                loss = nn.functional.cross_entropy(logits, labels, reduction="sum")
                gradients = torch.autograd.grad(loss, parameters)
                for total, gradient, summed in zip(sums, gradients, margins, strict=True):
                    if summed:
                        squares = gradient.float().square()
                        total += torch.cat([squares.sum(1), squares.sum(0)])
                    else:
                        total.addcmul_(gradient, gradient)
                del gradients  # or two examples' would be alive at once
        traces = [total.sum() / (2 if summed else 1) for total, summed in zip(sums, margins, strict=True)]
        return torch.stack(traces) / peers.count(batches)

    return run


class Timing(NamedTuple):
    """Seconds for each batch and for each call, a GPU's peak in GiB, and the trace that was found, if any."""

    batch: float
    fixed: float
    peak: float | None
    trace: float | None


def measure(prepare, batches, device, rounds):
    """Time ``prepare(some batches)()`` on the first third of the batches, and on all."""
    count = len(batches) // 3
    runs = {"short": prepare(batches[:count]), "long": prepare(batches)}
    trace = trace_of(runs["short"]())  # which also warms it up

    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    times = median_times(runs, rounds)
    each = (times["long"] - times["short"]) / (2 * count)
    if each <= 0:  # it was lost in the noise
        each = math.nan
    peak = torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None
    return Timing(each, times["short"] - count * each, peak, trace)


def trace_of(result):
    if result is None:
        return None
    return float(result.trace() if isinstance(result, im.Metric) else result.sum())


def race(name, device, structure=None, rounds=3, profile=False):
    """Print a row's table, and return each contender's `Timing`, or None if it ran out of memory."""
    row = ROWS[name]
    structure = structure or row.structure
    with device:
        model, draw = row.build()
        batches = [draw() for _ in range(3 * row.batches)]
    model.eval()

    contenders = {
        "plain": partial(peers.plain, model),
        "infometric": partial(ours, model, structure=structure),
        "by hand": partial(by_hand, model, structure=structure),
    }
    contenders |= {peer: partial(prepare, model, sampled=True) for peer, prepare in row.peers.items()}

    print(f"\n{name}, {structure}, batches of {' x '.join(map(str, batches[0][1].shape))}")
    print("| | ms a batch | plain passes | fixed, ms | peak, GiB | trace |\n|---|--:|--:|--:|--:|--:|")
    timings = {}
    for contender, prepare in contenders.items():
        some = batches[:3] if contender in ("by hand", "vmap") else batches  # those are slow
        try:
            timings[contender] = measure(prepare, some, device, rounds)
        except (torch.OutOfMemoryError, im.TooLargeError):
            timings[contender] = None
        print(f"| {contender} | {' | '.join(cells(timings[contender], timings['plain']))} |", flush=True)
        model.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()

    if timings["infometric"]:
        summarise(timings, [peer for peer in row.peers if timings[peer]])
        if profile:
            print_profile(contenders["infometric"](batches))
    return timings


def cells(timing, plain):
    if timing is None:
        return ["out of memory", "", "", "", ""]
    return [
        f"{1e3 * timing.batch:.1f}",
        f"{timing.batch / plain.batch:.2f}" if plain else "",
        f"{1e3 * timing.fixed:.0f}",
        "" if timing.peak is None else f"{timing.peak:.1f}",
        "" if timing.trace is None else f"{timing.trace:.3g}",
    ]


def summarise(timings, finished_peers):
    rivals = {"The loop by hand": timings["by hand"]}
    if finished_peers:
        fastest = min(finished_peers, key=lambda peer: timings[peer].batch)
        rivals[f"The fastest peer, {fastest},"] = timings[fastest]
    for rival, timing in rivals.items():
        if timing:
            print(f"{rival} takes {timing.batch / timings['infometric'].batch:.2f} times our time.")


def print_profile(run):
    with torch.profiler.profile() as profiler:
        info = run()
    order = "self_device_time_total" if torch.cuda.is_initialized() else "self_cpu_time_total"
    print(profiler.key_averages().table(sort_by=order, row_limit=15))
    print(f"Kernels: {info.provenance.kernels}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*")
    parser.add_argument("--device", type=use_device, default="cpu")
    parser.add_argument("--structure", help="ours, in place of each row's; the others keep to a diagonal")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="also list our costliest operations")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"no row is named {', '.join(sorted(unknown))}; choose from {', '.join(ROWS)}")
    warnings.filterwarnings("ignore", message=".*hook")  # the peers' hooks warn on every pass
    for name in arguments.rows or DEFAULT_ROWS[arguments.device.type]:
        torch.manual_seed(0)
        race(name, arguments.device, arguments.structure, arguments.rounds, arguments.profile)
