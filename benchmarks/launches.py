"""A batch's launches on the simulated CUDA, and a model of its time on an H100.

Run with the CPU build of torch: python -m benchmarks.launches [margins diagonal kfac ekfac]

An operation takes the longer of its arithmetic and its memory traffic. This is a model, and no measurement:
it knows no cache, and does not see inside a Triton kernel. Each of torch's operators counts as one launch.
"""

import argparse
from collections import Counter
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import infometric as im
from tests import simulated_cuda

BYTES_PER_SECOND = 3e12
# About 70% of the H100's peak for each type.
FLOPS = {"half": 700e12, "tf32": 350e12, "float32": 50e12}
# The place of a matrix product's left operand among its arguments.
LEFT_OPERAND = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
WITHOUT_LAUNCH = ("_unsafe_view", "_local_scalar_dense")


class Meter(TorchDispatchMode):
    """Counts the launches on a device and models their seconds, both by operator."""

    def __init__(self):
        super().__init__()
        self.launches = Counter()
        self.seconds = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        name = op.overloadpacket.__name__
        options = [value for key, value in kwargs.items() if key != "out"]  # `out` is the result
        leaves = tree_leaves((args, options, result))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_cuda]
        if tensors and not op.is_view and "empty" not in name and name not in WITHOUT_LAUNCH:
            self.launches[name] += 1
            self.seconds[name] += max(traffic_seconds(tensors), arithmetic_seconds(name, args, result))
        return result


def traffic_seconds(tensors):
    """The time to read or write each tensor once. An expanded one is no larger than its storage."""
    return sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors) / BYTES_PER_SECOND


def arithmetic_seconds(name, args, result):
    """The time of a matrix product's arithmetic. That of any other operation is taken to be free."""
    place = LEFT_OPERAND.get(name.rstrip("_"))
    if place is None:
        return 0.0
    left = args[place]
    precision = "float32"
    if left.itemsize == 2:
        precision = "half"
    elif left.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        precision = "tf32"
    return 2 * result.numel() * left.shape[-1] / FLOPS[precision]


class LastBatch:
    """Batches of which the last is metered in each sweep. That leaves out what a call does once."""

    def __init__(self, batches):
        self.batches = batches
        self.meter = Meter()

    def __iter__(self):
        yield from self.batches[:-1]
        with self.meter:
            yield self.batches[-1]


def workload():
    """One layer of Qwen2.5-0.5B's shape in bfloat16, two short batches, and one of 4 x 512 tokens."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=4096,
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=1,
        num_attention_heads=14,
        num_key_value_heads=2,
        use_cache=False,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cuda()
    shapes = [(2, 8), (2, 8), (4, 512)]
    return model, [{"input_ids": torch.randint(4096, shape, device="cuda")} for shape in shapes]


def plain(model, batches):
    for batch in batches:
        model(**batch, labels=batch["input_ids"]).loss.backward()
        model.zero_grad()


def ours(model, structure, batches):
    im.fisher(model, batches, "categorical", structure=structure, estimator=im.Probe(1), progress=False)


def compare(structures):
    model, batches = workload()
    runs = {"plain": partial(plain, model)}
    runs |= {structure: partial(ours, model, structure) for structure in structures}

    print("| | Launches | Over plain | Modelled passes | Most launches | Most time, in passes |")
    print("|---|--:|--:|--:|---|---|")
    for name, run in runs.items():
        data = LastBatch(batches)
        run(data)
        launches = data.meter.launches
        seconds = data.meter.seconds
        if name == "plain":
            plain_launches = launches.total()
            plain_seconds = seconds.total()
        cells = [
            name,
            str(launches.total()),
            f"{launches.total() / plain_launches:.2f}",
            f"{seconds.total() / plain_seconds:.2f}",
            ", ".join(f"{op} {count}" for op, count in launches.most_common(7)),
            ", ".join(f"{op} {share / plain_seconds:.2f}" for op, share in seconds.most_common(7)),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("structures", nargs="*", default=["margins", "diagonal", "kfac"])
    arguments = parser.parse_args()
    simulated_cuda.install()
    torch.manual_seed(0)
    compare(arguments.structures)
