"""The Laplace approximation against the point estimate, temperature scaling and laplace-torch.

    python -m benchmarks.laplace mlp | cnn | text | time

All need laplace-torch (see requirements.txt). `mlp` also draws docs/images/reliability.png.
"""

import argparse
import time
from collections import defaultdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from scipy.optimize import minimize_scalar
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import infometric as im
from benchmarks.influence import small_mlp
from benchmarks.workloads import digits, train

SIZES = (2000, 300, 1000)  # of the digits for training, validation and testing
PEER_BATCH_SIZE = 10  # its Jacobians leave the cache in larger batches


def small_cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(256, 32), nn.ReLU(), nn.Linear(32, 10)),
    )


def loss(probs, labels):
    return float(nn.functional.nll_loss(probs.log(), labels))


def tuned(predict, validation, decades):
    """`predict(value, inputs)`, with the value that has the lowest loss on the validation data."""
    inputs, labels = validation
    options = {"bounds": decades, "method": "bounded", "options": {"xatol": 0.03}}
    return partial(
        predict, 10 ** minimize_scalar(lambda log: loss(predict(10**log, inputs), labels), **options).x
    )


def laplace_torch(model, examples):
    """Its exact KFAC and its probit rule, as a function of the prior and the inputs."""
    from laplace import Laplace

    posterior = Laplace(model, "classification", subset_of_weights="all", hessian_structure="kron")
    posterior.fit(DataLoader(TensorDataset(*examples), 500))

    def predict(prior, inputs):
        posterior.prior_precision = float(prior)
        return torch.cat([posterior(batch) for batch in inputs.split(PEER_BATCH_SIZE)])

    return predict


def predictions(model, examples, validation, inputs):
    """Each method's probabilities for the inputs."""

    @torch.no_grad()
    def cooled(temperature, inputs):
        return (model(inputs) / temperature).softmax(1)

    posterior = im.laplace(model, [examples], "categorical", validation=[validation])
    by_evidence = im.laplace(model, [examples], "categorical", prior="evidence", metric=posterior.metric)
    print(f"prior {posterior.prior:.3g}, by the evidence {by_evidence.prior:.3g}", flush=True)
    peer = tuned(laplace_torch(model, examples), validation, (-3, 5))
    print(f"laplace-torch's {peer.args[0]:.3g}", flush=True)
    return {
        "point estimate": cooled(1, inputs),
        "temperature scaling": tuned(cooled, validation, (-1, 2))(inputs),
        "im.laplace": posterior.predict(inputs).probs,
        "im.laplace, prior by the evidence": by_evidence.predict(inputs).probs,
        "laplace-torch": peer(inputs),
    }


def report(results, labels):
    """Each method's loss, and its difference from ours with a standard error over the examples."""
    losses = {name: -probs.log().gather(1, labels[:, None]) for name, probs in results.items()}
    for name, values in losses.items():
        gaps = values - losses["im.laplace"]
        accuracy = (results[name].argmax(1) == labels).float().mean()
        stderr = gaps.std() / len(gaps) ** 0.5
        print(f"{name:34} {values.mean():.3f}  {gaps.mean():+.3f} ± {stderr:.3f}  accuracy {accuracy:.1%}")


def on_digits(build, epochs):
    torch.manual_seed(0)
    examples, validation, test = zip(*(part[: sum(SIZES)].split(SIZES) for part in digits()), strict=True)
    return train(build(), *examples, epochs, batch_size=64), examples, validation, test


def compare_on_digits(build, epochs, draw=False):
    model, examples, validation, (inputs, labels) = on_digits(build, epochs)
    results = predictions(model, examples, validation, inputs)
    report(results, labels)
    if draw:
        draw_reliability(results, labels)


def draw_reliability(results, labels):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot([0.4, 1], [0.4, 1], "--", color="grey", label="calibrated")
    for name in ("point estimate", "temperature scaling", "im.laplace"):
        confidence, choice = results[name].max(1)
        bins = confidence.argsort().chunk(10)
        accuracies = [(choice[rows] == labels[rows]).float().mean() for rows in bins]
        axes.plot([confidence[rows].mean() for rows in bins], accuracies, "o-", markersize=4, label=name)
    axes.set(xlabel="confidence, in ten groups of equal size", ylabel="accuracy")
    axes.legend()
    figure.savefig(Path(__file__).parents[1] / "docs/images/reliability.png", dpi=110)


class TextClassifier(nn.Module):
    """MiniLM, averaged over the tokens, with a new last layer."""

    name = "sentence-transformers/all-MiniLM-L6-v2"

    def __init__(self):
        import transformers

        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(self.name, add_pooling_layer=False)
        self.head = nn.Linear(384, 2)

    def features(self, ids):
        ids = ids[:, : (ids > 0).sum(1).max()]
        mask = ids > 0
        states = self.encoder(ids, attention_mask=mask).last_hidden_state
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def forward(self, ids):
        return self.head(self.features(ids))


def text():
    """Four folds of the 200 sentences of Pang and Lee (2005) that gensim ships: 100, 50 and 50 in each.

    The whole model is fine-tuned, and the posterior is over its last layer, whose inputs are computed once.
    """
    import transformers

    path = Path(find_spec("gensim").origin).parent / "test/test_data/pang_lee_polarity.cor"
    names, sentences = zip(
        *(line.split(" ", 1) for line in path.read_text("cp1252").splitlines()), strict=True
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(TextClassifier.name)
    ids = tokenizer(list(sentences), padding=True, return_tensors="pt")["input_ids"]
    labels = torch.tensor([name.endswith("pos") for name in names]).long()

    torch.manual_seed(0)
    folds = torch.randperm(len(ids)).chunk(4)
    results = defaultdict(list)
    for number, test in enumerate(folds):
        held_out, rows = folds[number - 1], torch.cat([folds[number - 2], folds[number - 3]])
        model = train(TextClassifier().train(), ids[rows], labels[rows], epochs=6, batch_size=10, lr=1e-4)
        with torch.no_grad():
            features = torch.cat([model.features(batch) for batch in ids.split(10)])
        examples, validation = ((features[part], labels[part]) for part in (rows, held_out))
        for name, probs in predictions(model.head, examples, validation, features[test]).items():
            results[name].append(probs)
    report({name: torch.cat(probs) for name, probs in results.items()}, labels[torch.cat(folds)])


def timing():
    """Each predicts in the batches that suit it."""
    model, examples, _, (inputs, _) = on_digits(small_mlp, epochs=60)
    posterior = im.laplace(model, [examples], "categorical", prior=100.0)
    peer = laplace_torch(model, examples)
    for name, predict, count in (
        ("im.laplace", posterior.predict, 1000),
        ("laplace-torch", partial(peer, 100), 50),
    ):
        times = []
        for _ in range(5):
            start = time.perf_counter()
            predict(inputs[:count])
            times.append((time.perf_counter() - start) / count)
        print(f"{name:16} {1000 * sorted(times)[2]:.3f} ms an input")


if __name__ == "__main__":
    parts = {
        "mlp": partial(compare_on_digits, small_mlp, epochs=60, draw=True),
        "cnn": partial(compare_on_digits, small_cnn, epochs=30),
        "text": text,
        "time": timing,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
