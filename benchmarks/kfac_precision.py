"""How far a half-precision model's solves with KFAC and EKFAC are from those of the model in float64.

Run: python -m benchmarks.kfac_precision [kfac ekfac]

The factors are multiplied on tensor cores, as they are by default, and for comparison in float32. Without a
GPU this uses the simulated CUDA, with TF32's rounding.
"""

import copy
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from pydoc_data.topics import topics
from unittest import mock

import torch

import infometric as im
from infometric.accumulate import ekfac, kfac
from tests import simulated_cuda
from tests.simulated_cuda.tf32 import Rounding

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PARAMS = "*.layer.4.attention.*"  # four maps of 768 x 768, of which three share their input
DAMPINGS = (1, 1e-2, 1e-4, 1e-6)  # as shares of the mean eigenvalue


@contextmanager
def float32_products():
    with ExitStack() as patches:
        for module in (kfac, ekfac):
            patches.enter_context(mock.patch.object(module, "is_half_precision", return_value=False))
        for accumulator in (kfac.KfacAccumulator, ekfac.EigenvalueAccumulator):
            patches.enter_context(mock.patch.object(accumulator, "grouping", "module"))  # which upcasts
        yield


def workload():
    """The model, and 48 passages of 32 tokens from Python's manual."""
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    words = " ".join(topics[name] for name in ("execmodel", "objects", "types")).split()
    passages = [" ".join(words[start : start + 32]) for start in range(0, 48 * 32, 32)]
    tokens = tokenizer(passages, truncation=True, max_length=32, return_tensors="pt")["input_ids"]
    return model, tokens.split(16)


def distance(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def compare(structure, model, batches):
    def compute(model):
        return im.fisher(
            model,
            batches,
            "categorical",
            structure=structure,
            estimator=im.Exact(),
            params=PARAMS,
            progress=False,
        ).to("cpu")

    for dtype in (torch.bfloat16, torch.float16):
        narrow = copy.deepcopy(model).to(dtype)
        truth = compute(copy.deepcopy(narrow).to("cuda", torch.float64))  # with the same weights
        default = compute(narrow.cuda())
        with float32_products():
            widened = compute(narrow)

        vector = torch.randn(truth.layout.size)
        cells = []
        for share in DAMPINGS:
            damping = share * float(truth.trace()) / len(vector)
            expected = truth.solve(vector.double(), damping=damping)
            errors = [distance(info.solve(vector, damping=damping), expected) for info in (default, widened)]
            cells.append("{:.2%} ({:.2%})".format(*errors))
        print(f"| {structure} | {str(dtype).removeprefix('torch.')} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    simulated = not torch.cuda.is_available()
    model, batches = workload()
    if simulated:
        simulated_cuda.install()
    print("The error of a solve (and with float32 products), by the damping over the mean eigenvalue")
    print(f"| Structure | Model | {' | '.join(f'{share:g}' for share in DAMPINGS)} |")
    print(f"|---|---|{'--:|' * len(DAMPINGS)}")
    with Rounding() if simulated else nullcontext():
        for structure in sys.argv[1:] or ("kfac", "ekfac"):
            torch.manual_seed(0)
            compare(structure, model, batches)
