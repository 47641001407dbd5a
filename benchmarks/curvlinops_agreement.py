"""KFAC and matrix-free products against curvlinops: the same numbers, and the time for them.

    pip install --no-deps -r benchmarks/requirements.txt
    python -m benchmarks.curvlinops_agreement [mlp] [cnn]

Both sides get the same trained model and batches. curvlinops runs without its determinism check, and is
told the number of examples, so that it makes no extra pass over the data. The two draw differently,
so the row of the sampled KFAC is a time alone.
"""

import sys

import torch
from curvlinops import GGNLinearOperator, KFACLinearOperator
from torch import nn

import infometric as im
from benchmarks.workloads import cnn, digits, median_times, mlp, train

WORKLOADS = {"mlp": (mlp, 2048, 128, 15), "cnn": (cnn, 256, 64, 3)}  # model, examples, batch size, rounds
AGREEMENT = 1e-4  # in float32


def contests(model, batches, vector):
    """For each task, our way and theirs to a product with ``vector``."""
    arguments = (model, nn.CrossEntropyLoss(), list(model.parameters()), batches)
    options = {"check_deterministic": False, "num_data": sum(len(labels) for _, labels in batches)}

    def our_kfac(estimator):
        return im.fisher(model, batches, "categorical", structure="kfac", estimator=estimator, error=None)

    def their_kfac(kind):
        settings = {"separate_weight_and_bias": False, "num_per_example_loss_terms": 1}
        return KFACLinearOperator(*arguments, fisher_type=kind, **settings, **options)

    implicit = im.fisher(model, batches, "categorical", structure="implicit", estimator=im.Exact())
    ggn = GGNLinearOperator(*arguments, **options)
    return {
        "KFAC, exact": (lambda: our_kfac(im.Exact()) @ vector, lambda: their_kfac("type-2") @ vector),
        "KFAC, one pass": (lambda: our_kfac(im.Probe(1)) @ vector, lambda: their_kfac("mc") @ vector),
        "exact product": (lambda: implicit @ vector, lambda: ggn @ vector),
    }


def main(names):
    images, labels = digits()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    print("| model | task | relative difference | infometric | curvlinops | ratio |\n" + "|---" * 6 + "|")
    passed = True
    for name in names:
        build, examples, size, rounds = WORKLOADS[name]
        torch.manual_seed(0)
        model = train(build(), images[-1024:], labels[-1024:], epochs=1)
        batches = list(zip(images[:examples].split(size), labels[:examples].split(size), strict=True))
        vector = torch.randn(sum(parameter.numel() for parameter in model.parameters()))
        for task, (ours, theirs) in contests(model, batches, vector).items():
            found, expected = ours(), theirs().detach()
            difference = float((found - expected).norm() / expected.norm()) if "exact" in task else None
            mine, other = median_times({"ours": ours, "theirs": theirs}, rounds).values()
            shown = "-" if difference is None else f"{difference:.0e}"
            print(
                f"| {name} | {task} | {shown} | {mine:.3f} s | {other:.3f} s | {mine / other:.2f} |",
                flush=True,
            )
            passed &= difference is None or difference < AGREEMENT
    return passed


if __name__ == "__main__":
    sys.exit(0 if main(sys.argv[1:] or WORKLOADS) else "A result differs from curvlinops's.")
