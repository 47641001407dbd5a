"""Our speed beside the peers'.

Run: python -m benchmarks.speed [mlp cnn gpt2 bert experts adaptive10 adaptive100 call]

Ratios are of medians over interleaved runs in one process, and each run covers several batches.
"""

import argparse
import re
import time
import warnings

import torch

import infometric as im
from benchmarks import peers
from benchmarks.workloads import cnn, digits, median_times, mixture_of_experts, mlp, train, use_device

PRODUCTS = re.compile(r"^aten::.*(mm_?$|convolution|conv2d|attention)")


def batches_of(inputs, labels, size, count, device):
    inputs, labels = inputs[: size * count].to(device), labels[: size * count].to(device)
    return list(zip(inputs.split(size), labels.split(size), strict=True))


def ours(model, batches, estimator, **options):
    def run():
        info = im.fisher(model, batches, "categorical", estimator=estimator, progress=False, **options)
        assert info.relative_error is not None  # reading the error bars is part of the work
        return info

    return run


def gap(result, truth):
    result = peers.flat(result.diagonal().values()) if isinstance(result, im.Metric) else result
    return float((result - truth).double().norm() / truth.double().norm())


def profile(run):
    """The shares of a run's time on the CPU that go to matrix products, to other operations and to Python."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        start = time.perf_counter()
        run()
        whole = 1e6 * (time.perf_counter() - start)
    times = {event.key: event.self_cpu_time_total / whole for event in profiler.key_averages()}
    products = sum(share for key, share in times.items() if PRODUCTS.search(key))
    others = sum(share for key, share in times.items() if key.startswith("aten::")) - products
    return f"products {products:.0%}, other operations {others:.0%}, Python {1 - products - others:.0%}"


def race(title, contenders, rounds, truth=None, exact=()):
    """Time the contenders. Those named in ``exact`` must agree with ``truth``."""
    gaps = {}
    for name, run in contenders.items():  # which also warms them up
        result = run()
        if truth is not None and result is not None:
            gaps[name] = gap(result, truth)
        if name in exact and not gaps[name] < 1e-3:
            raise SystemExit(f"{title}: {name} is {gaps[name]:.1e} from our exact diagonal.")
        del result
    times = median_times(contenders, rounds)
    print(f"\n{title}\n| | ms | plain passes | times ours | distance from exact |\n|---|---|---|---|---|")
    for name, seconds in times.items():
        distance = f"{gaps[name]:.1e}" if name in gaps else ""
        ratios = f"{seconds / times['plain']:.2f} | {seconds / times['infometric']:.2f}"
        print(f"| {name} | {1e3 * seconds:.1f} | {ratios} | {distance} |", flush=True)
    if not torch.cuda.is_initialized():
        print(f"Our time: {profile(contenders['infometric'])}")


def against_peers(title, model, batches, rounds):
    truth = peers.flat(ours(model, batches, im.Exact())().diagonal().values())
    for sampled, estimator in ((False, im.Exact()), (True, im.Probe(passes=1))):
        contenders = {"plain": peers.plain(model, batches), "infometric": ours(model, batches, estimator)}
        quick = {name: prepare(model, batches, sampled) for name, prepare in peers.LIBRARIES.items()}
        race(f"{title}, {estimator}", contenders | quick, rounds, truth, () if sampled else quick)
    # The others take minutes on all the batches, so they race on the first.
    first = batches[:1]
    slow = {"vmap": peers.vmap(model, first, False), "loop": peers.loop(model, first, False)}
    contenders = {"plain": peers.plain(model, first), "infometric": ours(model, first, im.Exact())}
    truth = peers.flat(contenders["infometric"]().diagonal().values())
    race(f"{title}, {im.Exact()}, one batch", contenders | slow, 1, truth, slow)


def small_mlp(device):
    against_peers("MLP, 16 batches of 256", mlp().to(device), batches_of(*digits(), 256, 16, device), 21)


def small_cnn(device):
    against_peers("CNN, 8 batches of 32", cnn().to(device), batches_of(*digits(), 32, 8, device), 9)


def logits_of(model, tokens):
    return model(tokens).logits


def transformer(title, model, batches, estimator):
    contenders = {
        "plain": peers.plain(model, batches, logits_of),
        "infometric": ours(model, [b[0] for b in batches], estimator),
    }
    race(f"{title}, {estimator}", contenders, 3)


def gpt2(device):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device)
    tokens = torch.randint(model.config.vocab_size, (32, 129))
    batches = batches_of(tokens[:, :-1], tokens[:, 1:], 8, 4, device)
    transformer("distilgpt2, 4 batches of 8 x 128", model, batches, im.Probe(passes=1))


def bert(device):
    from transformers import AutoModelForSequenceClassification as Classifier

    model = Classifier.from_pretrained("distilbert/distilbert-base-uncased-finetuned-sst-2-english").to(
        device
    )
    batches = batches_of(torch.randint(1000, 30_000, (128, 32)), torch.randint(2, (128,)), 32, 4, device)
    transformer("DistilBERT SST-2, 4 batches of 32 x 32", model, batches, im.Exact())


def experts(device):
    model, tokens = mixture_of_experts().to(device), torch.randint(1000, (32, 129))
    batches = batches_of(tokens[:, :-1], tokens[:, 1:], 8, 4, device)
    if "general" in str(ours(model, [batches[0][0]], im.Probe(passes=1))().paths.values()):
        raise SystemExit("A parameter of the mixture of experts took the general path.")
    transformer("16 experts, 4 batches of 8 x 128", model, batches, im.Probe(passes=1))


def adaptive(title, model, batches, rounds):
    """The peers' quickest way to 2% is their exact diagonal, unless enough sampled passes cost less."""
    truth = peers.flat(ours(model, batches, im.Exact())().diagonal().values())
    contenders = {"plain": peers.plain(model, batches), "infometric": ours(model, batches, im.Adaptive(0.02))}
    sampled = peers.backpack(model, batches, sampled=True)
    contenders |= {"BackPACK": peers.backpack(model, batches, False), "BackPACK, one label": sampled}
    race(f"{title}, Adaptive(0.02)", contenders, rounds, truth, ["BackPACK"])
    variance = sum(gap(sampled(), truth) ** 2 for _ in range(5)) / 5
    print(f"Labels per example that 2% would take: {variance / 0.02**2:.0f}")


def adaptive10(device):
    images, labels = digits()
    model = train(mlp(), images[:4000], labels[:4000], 30).to(device)
    adaptive(
        "Trained MLP, all 5,000 digits in batches of 256",
        model,
        batches_of(images, labels, 256, 20, device),
        21,
    )


def adaptive100(device):
    images, labels = digits()
    left, right = torch.randint(len(images), (2, 25_000))
    pairs, numbers = torch.cat([images[left], images[right]], -1), 10 * labels[left] + labels[right]
    model = train(mlp(100, 2 * 784), pairs[5000:], numbers[5000:], 10).to(device)
    title = "Trained MLP, 5,000 two-digit numbers in batches of 256"
    adaptive(title, model, batches_of(pairs[:5000], numbers[:5000], 256, 20, device), 5)


def call(device):
    model = torch.nn.Linear(20, 10).to(device)
    batches = batches_of(torch.randn(32, 20), torch.randint(10, (32,)), 32, 1, device)
    contenders = {"plain": peers.plain(model, batches), "infometric": ours(model, batches, im.Probe())}
    race("The fixed cost of a call: a linear model and one batch of 32", contenders, 99)


WORK = {
    "mlp": small_mlp,
    "cnn": small_cnn,
    "gpt2": gpt2,
    "bert": bert,
    "experts": experts,
    "adaptive10": adaptive10,
    "adaptive100": adaptive100,
    "call": call,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", default=list(WORK))
    parser.add_argument("--device", type=use_device, default="cpu")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # the peers' hooks warn on every pass
    torch.backends.cudnn.allow_tf32 = False  # or the answers could not be compared
    for name in arguments.work:
        torch.manual_seed(0)
        WORK[name](arguments.device)
