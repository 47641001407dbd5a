"""What the closed forms cost: python -m benchmarks.theory."""

import resource
import time

import torch
from torch import nn

import infometric as im
from benchmarks.workloads import cnn, digits, median_times


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def score_variance():
    model, inputs = cnn(nn.Softplus), digits()[0][:128]
    contenders = {
        "exact diagonal Fisher": lambda: im.fisher(model, inputs, "categorical", estimator=im.Exact()),
        "variance of Score": lambda: im.variance(model, inputs, "categorical", im.Score()),
        "variance of Probe": lambda: im.variance(model, inputs, "categorical", im.Probe()),
    }
    print(f"CNN, {sum(p.numel() for p in model.parameters()):,} parameters, {len(inputs)} digits")
    peaks = {}
    for name, function in contenders.items():
        function()
        peaks[name] = peak_memory()
    times = median_times(contenders, rounds=5)
    for name, seconds in times.items():
        ratio = seconds / times["exact diagonal Fisher"]
        print(f"  {name:22} {seconds:5.2f} s  {ratio:4.2f} x  peak so far {peaks[name]:,.0f} MiB")


def negative_hessian():
    inputs = digits()[0][:128]
    for activation in (nn.ReLU, nn.Tanh):
        model = nn.Sequential(nn.Flatten(), nn.Linear(784, 256), activation(), nn.Linear(256, 10))
        start = time.perf_counter()
        info = im.fisher(model, [inputs], "categorical", estimator=im.NegativeHessian(), error=None)
        print(
            f"NegativeHessian, 784-256-10 with {activation.__name__}, {info.layout.size:,} parameters: "
            f"{info.provenance.passes:.0f} passes, {time.perf_counter() - start:.2f} s"
        )


def moment_norms():
    start = time.perf_counter()
    bound = im.bounds.excess_moment(im.families.Categorical().cumulants(5 * torch.randn(50_000)), sharp=True)
    print(f"Lemma 9 at 50,000 classes: {bound}, {1000 * (time.perf_counter() - start):.0f} ms")


if __name__ == "__main__":
    torch.manual_seed(0)
    score_variance()
    negative_hessian()
    moment_norms()
