"""Claimed errors of traces, of their ratios and of decisions, against their real spread over fresh data.

Each run draws its examples with replacement from a large pool, which is thus the population.

Run: python -m benchmarks.decisions
"""

from pydoc_data.topics import topics

import torch
import transformers

import infometric as im
from benchmarks.workloads import digits, mlp, train

GROUPS, RESAMPLES = 16, 40
WIDEN = (GROUPS / (GROUPS - 1)) ** 0.5


def language_model():
    """distilgpt2, and Python's manual in passages of 16 tokens."""
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False).input_ids)
    return transformers.AutoModelForCausalLM.from_pretrained(name).eval(), tokens.unfold(0, 16, 16)


def classifier():
    """An MLP trained on 2,000 MNIST digits, and the other 3,000."""
    torch.manual_seed(0)
    images, labels = digits()
    return train(mlp(), images[:2000], labels[:2000], epochs=5), images[2000:]


def fresh(model, pool, count, run, **options):
    rows = torch.randint(len(pool), (count,), generator=torch.Generator().manual_seed(run))
    return im.fisher(model, pool[rows], "categorical", batch_size=count, **options)


def traces(info):
    """Values and errors, ``(2, parameters)``."""
    return torch.tensor([(value, error or 0) for value, error in info.traces().values()]).T


def measure(model, pool, count, run, passes=1):
    """Two estimates on one fresh data set, with other random signs, and the resamples of the first."""
    options = {"structure": "margins", "estimator": im.Probe(passes)}
    first = fresh(model, pool, count, run, seed=2 * run, error="population", replicates=GROUPS, **options)
    second = fresh(model, pool, count, run, seed=2 * run + 1, **options)
    resampled = torch.stack([traces(first.resample(seed))[0] for seed in range(RESAMPLES)])
    return traces(first), traces(second), resampled


def compare(title, runs):
    first, second, resampled = map(torch.stack, zip(*runs, strict=True))
    values = torch.stack([first[:, 0], second[:, 0]])
    spread = rms(values.std(1))
    figures = {
        'trace, error="population", against fresh data': rms(first[:, 1]) / spread,
        "ratio of two traces, resampled, against fresh data": WIDEN
        * rms(ratios(resampled).std(1))
        / rms(ratios(values).std(1)),
        'trace, error="dataset", against fresh data': rms(second[:, 1]) / spread,
        'trace, error="dataset", against another seed': rms(second[:, 1]) / rms(values.std(0)),
    }
    print(f"{title}, {len(runs)} data sets. Claimed over real error: least, median and most")
    for what, values in figures.items():
        print(f"  {what}: {values.min():.2f}, {values.median():.2f}, {values.max():.2f} of {len(values)}")
    covered = (first[:, 0] - values.mean((0, 1))).abs() <= 2 * first[:, 1]
    print(f"  within two population errors of the mean of all: {covered.float().mean():.0%}", flush=True)


def ratios(values):
    """Each weight's trace over that of the next weight, and so for the biases."""
    return values[..., :-2] / values[..., 2:]


def rms(values):
    return values.square().mean(0).sqrt()


class Pruning:
    """Zero the 80% of the weights that cost least."""

    def __init__(self, weights):
        self.weights = weights

    def costs(self, info):
        return torch.cat(
            [(diagonal * self.weights[name] ** 2).flatten() for name, diagonal in info.diagonal().items()]
        )

    def choose(self, info):
        costs = self.costs(info)
        return costs <= costs.kthvalue(int(0.8 * len(costs))).values

    def cost(self, info, mask):
        return self.costs(info)[mask].sum()


class Widths:
    """Give each 64 rows from 2 to 8 bits, and 4.3 on average."""

    def __init__(self, weights):
        self.weights, self.bits = weights, torch.arange(2, 9)
        self.counts = [part.numel() for weight in weights.values() for part in weight.split(64)]

    def costs(self, info):
        rows = [
            row_sums * self.weights[name].abs().amax(1) ** 2 for name, (row_sums, _) in info.margins().items()
        ]
        scales = torch.stack([part.sum() for row_sums in rows for part in row_sums.split(64)])
        return scales[:, None] / (2 ** (self.bits - 1) - 1) ** 2

    def choose(self, info):
        costs, sizes = (
            {str(number): dict(enumerate(row)) for number, row in enumerate(table.tolist())}
            for table in (self.costs(info), torch.tensor(self.counts)[:, None] * self.bits)
        )
        return torch.tensor(list(im.allocate(costs, sizes, 4.3 * sum(self.counts)).values()))

    def cost(self, info, picks):
        return self.costs(info).gather(1, picks[:, None]).sum()


def decisions(model, pool, count=512, pairs=20):
    """What resamples claim of a choice, against fresh data and the exact result for the whole pool."""
    weights = {name: weight.detach() for name, weight in model.named_parameters() if weight.ndim == 2}
    truth = im.fisher(model, pool, "categorical", params="*weight", estimator=im.Exact())
    for task in (Pruning(weights), Widths(weights)):
        least, figures = task.cost(truth, task.choose(truth)), []
        for run in range(0, 2 * pairs, 2):
            info = fresh(model, pool, count, run, seed=run, params="*weight", replicates=GROUPS)
            other = fresh(model, pool, count, run + 1, seed=run + 1, params="*weight")
            chosen, anew, first, second = map(task.choose, (info, other, info.resample(0), info.resample(1)))
            changed = [(a != b).float().mean() for a, b in ((first, second), (chosen, anew))]
            excess = task.cost(info, first) / task.cost(info, chosen), task.cost(truth, chosen) / least
            figures.append([*changed, *(ratio - 1 for ratio in excess)])
        line = "{}: {:.1%} would change, and {:.1%} do; it would cost {:.1%} above the best, and costs {:.1%}"
        print(line.format(type(task).__name__, *torch.tensor(figures).mean(0)), flush=True)


if __name__ == "__main__":
    model, pool = classifier()
    for passes in (1, 2):
        compare(f"MLP, Probe({passes})", [measure(model, pool, 512, run, passes) for run in range(100)])
    decisions(model, pool)
    model, pool = language_model()
    compare("distilgpt2, Probe(1)", [measure(model, pool, 32, run) for run in range(30)])
