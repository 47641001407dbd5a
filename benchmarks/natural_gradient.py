"""What a KFAC step costs beside Adam's, and how soon it reaches tuned Adam's ten-epoch training loss.

    python -m benchmarks.natural_gradient

The workload is that of examples/digits.py. KFAC runs with its default settings, and Adam is the fused one.
"""

import numpy as np
import torch

from benchmarks.workloads import median_times
from examples.digits import STEPS, TUNED, record, train

SEEDS = range(5)
LRS = {"Adam": TUNED["Adam"], "KFAC": None}


def step_times():
    """Seconds per step, in runs of ten so that each holds one measurement and inversion of the metric."""
    runs = {method: train(method, lr, seed=0) for method, lr in LRS.items()}
    tens = {method: lambda run=run: [next(run) for _ in range(10)] for method, run in runs.items()}
    median_times(tens, rounds=2)
    return {method: seconds / 10 for method, seconds in median_times(tens, rounds=14).items()}


def main():
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    adam, kfac = step_times().values()
    print(f"A step: Adam {1e3 * adam:.1f} ms, KFAC {1e3 * kfac:.1f} ms, ratio {kfac / adam:.2f}")
    stops = np.arange(24, 65, 4)
    runs = [
        (record("Adam", LRS["Adam"], seed, [STEPS])[0], record("KFAC", None, seed, stops)) for seed in SEEDS
    ]
    finals, curves = (np.array(part) for part in zip(*runs, strict=True))
    seconds, median, _ = np.median(finals, 0)
    print(f"Adam after {STEPS} steps: {seconds:.2f} s, median loss {median:.2g} of {finals[:, 1].round(4)}")
    for name, loss in (("median", median), ("best seed", finals[:, 1].min())):
        reached = curves[..., 1] <= loss
        steps, times = (np.where(reached, values, np.inf).min(1) for values in (stops, curves[..., 0]))
        print(f"KFAC to Adam's {name}: steps {steps}, median {np.median(times):.2f} s")


if __name__ == "__main__":
    main()
