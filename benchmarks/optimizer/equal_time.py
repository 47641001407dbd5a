"""Held-out loss at equal time: NaturalGradient with its defaults, against tuned AdamW, Muon and SOAP.

    python -m benchmarks.optimizer.equal_time [TASK ...] [--rivals [NAME ...]] [--seeds N] [--tune[-only]]

Time is the process's CPU time on one thread, without the evaluations. A run's result is its lowest held-out
loss at ten moments, as early stopping would give. AdamW's rate, weight decay and schedule are tuned on other
seeds. Muon and SOAP take its decay and schedule, and have their rates tuned. The runs that are reported are
always fresh, and take short turns.

The tuned settings come from tuned.csv. --tune searches again and updates that table, and --tune-only stops
there. A search reuses the runs that it finds in .cache/equal_time; delete that folder to start afresh.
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
from benchmarks.optimizer import (
    application_tasks,
    architecture_tasks,
    mixed_tasks,
    practice_tasks,
    prediction_tasks,
    science_tasks,
    signal_tasks,
    tasks,
    tuned,
    unseen_tasks,
)
from benchmarks.optimizer.rivals import RIVALS
from benchmarks.optimizer.search import SCHEDULES, UNDECAYED, USUAL, Setting, search

SECONDS, LOOKS, TURNS = 3.0, 10, 50
TUNING_SEEDS = [100, 101]
TASK_MODULES = [
    tasks,
    architecture_tasks,
    application_tasks,
    signal_tasks,
    practice_tasks,
    science_tasks,
    mixed_tasks,
    prediction_tasks,
    unseen_tasks,
]
TASKS = {make.__name__: make for module in TASK_MODULES for make in module.TASKS}
CACHE = Path(".cache/equal_time")


class Run(NamedTuple):
    losses: list[float]
    steps: int
    seconds: float

    @property
    def lowest(self):
        return min(filter(math.isfinite, self.losses), default=math.inf)


def training(task, seed, rival=None, setting=None, *, steps=None, looks=LOOKS):
    """Train with a rival, or else with ours, for ``steps`` if given and otherwise for `SECONDS`.

    It yields the run so far `TURNS` times. While it waits, its clock and its random numbers stand still.
    """
    model = task.start(seed)
    start = time.process_time()
    if rival:
        optimizer = RIVALS[rival](model, setting.lr, setting.weight_decay)
    else:
        optimizer = im.optim.NaturalGradient(model, task.family, **task.options)
    losses, taken, passed = [], 0, 0.0
    for turn in range(1, TURNS + 1):
        while passed < turn / TURNS:
            for group in optimizer.param_groups if rival else ():
                group["lr"] = setting.lr * SCHEDULES[setting.schedule](passed)
            task.step(model, optimizer, task.draw())
            taken += 1
            spent = time.process_time() - start
            passed = taken / steps if steps else spent / SECONDS
        if turn * looks % TURNS == 0:
            losses.append(task.held_out(model))

        random_state = torch.get_rng_state()
        yield Run(losses, taken, spent)
        torch.set_rng_state(random_state)
        start = time.process_time() - spent


def in_turns(*trainings):
    """The finished runs. They take short turns, since a machine's speed drifts within seconds."""
    *_, runs = zip(*trainings, strict=True)
    return runs


def run(*arguments, **options):
    """One `training`, by itself."""
    return in_turns(training(*arguments, **options))[0]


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


def compare(task, settings, seeds):
    """The runs of ours and of each rival, by name."""
    contenders = {"Ours": (), **{rival: (rival, setting) for rival, setting in settings.items()}}
    for contender in contenders.values():
        warm_up(task, *contender)
    rounds = [
        in_turns(*(training(task, seed, *contender) for contender in contenders.values()))
        for seed in range(seeds)
    ]
    return dict(zip(contenders, zip(*rounds, strict=True), strict=True))


def median_loss(runs):
    return np.median([run.lowest for run in runs])


def loss_with_range(runs):
    lowest = [run.lowest for run in runs]
    return f"{median_loss(runs):#.4g} ({min(lowest):#.4g} to {max(lowest):#.4g})"


def last_loss(runs):
    return f"{np.median([run.losses[-1] for run in runs]):#.4g}"


def step_count(runs):
    return f"{np.median([run.steps for run in runs]):,.0f}"


def step_cost(runs, baselines):
    """The mean time of a step, in those of the baseline's run of the same seed."""
    pairs = zip(runs, baselines, strict=True)
    return np.median([(run.seconds / run.steps) / (other.seconds / other.steps) for run, other in pairs])


def summarise(results, others):
    """A task's row of the last table, by heading. ``others`` are the rivals beside AdamW."""
    ours, adamw = results["Ours"], results["AdamW"]
    return {
        "Ours": loss_with_range(ours),
        "AdamW": loss_with_range(adamw),
        "Against AdamW": f"{median_loss(ours) / median_loss(adamw) - 1:+.1%}",
        **{rival: f"{median_loss(results[rival]):#.4g}" for rival in others},
        "Our last loss": last_loss(ours),
        "AdamW's steps": step_count(adamw),
        "Our step": f"{step_cost(ours, adamw):.2f}",
        **{f"{rival}'s step": f"{step_cost(results[rival], adamw):.2f}" for rival in others},
    }


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*headings):
    print()
    print_row(*headings)
    print("|---" * len(headings) + "|")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    others = [rival for rival in RIVALS if rival != "AdamW"]
    parser.add_argument("tasks", nargs="*", default=TASKS)
    parser.add_argument("--rivals", nargs="*", choices=others, default=others, help="those beside AdamW")
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="runs of each optimizer on a task")
    parser.add_argument("--tune", action="store_true", help="search for the rivals' settings again")
    parser.add_argument("--tune-only", action="store_true", help="search, and compare nothing")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.tasks if name not in TASKS]:
        parser.error(f"there is no task {unknown[0]}; choose from {', '.join(TASKS)}")
    if not 1 <= arguments.seeds <= min(TUNING_SEEDS):
        parser.error(f"--seeds must be from 1 to {min(TUNING_SEEDS)}, where the seeds for tuning start")
    return arguments


def main():
    arguments = parse_arguments()
    rivals = ["AdamW", *arguments.rivals]
    torch.set_num_threads(1)
    if arguments.tune or arguments.tune_only:
        print_header("Task", "Optimizer", "Rate, decay, schedule")
        for name in arguments.tasks:
            task = TASKS[name]()
            for rival in rivals:
                setting = tune(name, task, rival)
                tuned.record(name, rival, setting)
                print_row(name, rival, setting)
    if arguments.tune_only:
        return

    table, summaries = tuned.read(), {}
    print_header("Task", "Optimizer", "Lowest loss", "Last", "Steps", "Rate, decay, schedule")
    for name in arguments.tasks:
        settings = {rival: table[name, rival] for rival in rivals}
        results = compare(TASKS[name](), settings, arguments.seeds)
        for contender, runs in results.items():
            setting = settings.get(contender, "defaults")
            print_row(name, contender, loss_with_range(runs), last_loss(runs), step_count(runs), setting)
        summaries[name] = summarise(results, arguments.rivals)

    print_header("Task", *summaries[name])
    for name, summary in summaries.items():
        print_row(name, *summary.values())


if __name__ == "__main__":
    main()
