"""Held-out loss at equal time: NaturalGradient with its defaults, against tuned AdamW, Muon and SOAP.

    python -m benchmarks.optimizer.equal_time [TASK ...] [--rivals [NAME ...]] [--tune-only]

Time is the process's CPU time on one thread, without the evaluations. A run's result is its lowest held-out
loss at ten moments, as early stopping would give. AdamW's rate, weight decay and schedule are tuned on other
seeds. Muon and SOAP take its decay and schedule, and have their rates tuned. Tuning runs are kept in
.cache/equal_time; the runs that are reported are always fresh, and take turns.
"""

import argparse
import json
import math
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import infometric as im
from benchmarks.optimizer import architecture_tasks, tasks
from benchmarks.optimizer.rivals import RIVALS
from benchmarks.optimizer.search import SCHEDULES, UNDECAYED, USUAL, Setting, search

SECONDS, LOOKS = 3.0, 10
SEEDS, TUNING_SEEDS = range(3), [100, 101]
TASKS = {make.__name__: make for make in tasks.TASKS + architecture_tasks.TASKS}
CACHE = Path(".cache/equal_time")


class Run(NamedTuple):
    losses: list[float]
    steps: int
    seconds: float

    @property
    def lowest(self):
        return min(filter(math.isfinite, self.losses), default=math.inf)


def run(task, seed, rival=None, setting=None, *, steps=None, looks=LOOKS):
    """Train with a rival, or else with ours, for ``steps`` if given and otherwise for `SECONDS`."""
    model = task.start(seed)
    start = time.process_time()
    if rival:
        optimizer = RIVALS[rival](model, setting.lr, setting.weight_decay)
    else:
        optimizer = im.optim.NaturalGradient(model, task.family, **task.options)
    losses, taken, passed = [], 0, 0.0
    for look in range(1, looks + 1):
        while passed < look / looks:
            for group in optimizer.param_groups if rival else ():
                group["lr"] = setting.lr * SCHEDULES[setting.schedule](passed)
            task.step(model, optimizer, task.draw())
            taken += 1
            spent = time.process_time() - start
            passed = taken / steps if steps else spent / SECONDS
        losses.append(task.held_out(model))
        start = time.process_time() - spent
    return Run(losses, taken, spent)


def warm_up(task, *contender):
    run(task, TUNING_SEEDS[0], *contender, steps=10, looks=1)


class Trials:
    """A rival's tuning runs, kept on disk. All have the first one's steps, lest the machine's load decide."""

    def __init__(self, name, task, rival):
        self.task, self.rival = task, rival
        self.file = CACHE / f"{name}.{rival}.json"
        self.kept = json.loads(self.file.read_text()) if self.file.exists() else {"steps": None, "losses": {}}
        self.tried = set()

    def loss(self, setting, seed=TUNING_SEEDS[0]):
        self.tried.add(setting)
        losses = self.kept["losses"].setdefault(str(seed), {})
        if str(setting) not in losses:
            if not self.kept["steps"]:
                warm_up(self.task, self.rival, setting)
            trial = run(self.task, seed, self.rival, setting, steps=self.kept["steps"])
            self.kept["steps"], losses[str(setting)] = trial.steps, trial.lowest
            CACHE.mkdir(parents=True, exist_ok=True)
            self.file.write_text(json.dumps(self.kept, indent=1))
        return losses[str(setting)]


def tune(name, task, rival):
    trials = Trials(name, task, rival)
    if rival != "AdamW":
        start = tune(name, task, "AdamW")._replace(lr=USUAL.lr)
        return search(trials.loss, start, ["lr"])
    best = search(trials.loss, USUAL, Setting._fields)
    # A search can stop in a local minimum, and the best of many runs can be a fragile setting that was lucky.
    if (other := min([best, *UNDECAYED], key=trials.loss)) != best:
        search(trials.loss, other, Setting._fields)
    finalists = sorted(sorted(trials.tried), key=trials.loss)[:3]
    return min(finalists, key=lambda setting: sum(trials.loss(setting, seed) for seed in TUNING_SEEDS))


def compare(task, settings):
    """The runs of ours, and then of each rival, for every seed."""
    contenders = [(), *settings.items()]
    for contender in contenders:
        warm_up(task, *contender)
    return zip(*[[run(task, seed, *contender) for contender in contenders] for seed in SEEDS], strict=True)


def describe(runs):
    lowest = [run.lowest for run in runs]
    last, steps = np.median([(run.losses[-1], run.steps) for run in runs], 0)
    return f"{np.median(lowest):.4g} ({min(lowest):.4g} to {max(lowest):.4g}) | {last:.4g} | {steps:,.0f}"


def step_cost(runs, baselines):
    """The mean time of a step, in those of the baseline's run of the same seed."""
    pairs = zip(runs, baselines, strict=True)
    return np.median([(run.seconds / run.steps) / (other.seconds / other.steps) for run, other in pairs])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", default=TASKS)
    parser.add_argument("--rivals", nargs="*", default=["Muon", "SOAP"], help="those beside AdamW")
    parser.add_argument("--tune-only", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| Task | Optimizer | Lowest loss | Last | Steps | A step, in AdamW's | Rate, decay, schedule |")
    print("|---" * 7 + "|")
    for name in arguments.tasks:
        task = TASKS[name]()
        settings = {rival: tune(name, task, rival) for rival in ["AdamW", *arguments.rivals]}
        if arguments.tune_only:
            print(name, settings, flush=True)
            continue
        results = dict(zip(["Ours", *settings], compare(task, settings), strict=True))
        for contender, runs in results.items():
            cost = step_cost(runs, results["AdamW"])
            setting = settings.get(contender, "defaults")
            print(f"| {name} | {contender} | {describe(runs)} | {cost:.2f} | {setting} |", flush=True)


if __name__ == "__main__":
    main()
