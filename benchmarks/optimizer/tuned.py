"""The table of each rival's tuned setting on each task, tuned.csv."""

import csv
from pathlib import Path

from benchmarks.optimizer.search import Setting

TABLE = Path(__file__).with_suffix(".csv")


def read():
    """The settings, by the names of the task and the rival."""
    _, *rows = csv.reader(TABLE.read_text().splitlines())
    return {
        (task, rival): Setting(float(lr), float(weight_decay), schedule)
        for task, rival, lr, weight_decay, schedule in rows
    }


def record(task, rival, setting):
    settings = read() | {(task, rival): setting}
    with TABLE.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["task", "optimizer", *Setting._fields])
        for names, (lr, weight_decay, schedule) in sorted(settings.items()):
            writer.writerow([*names, f"{lr:g}", f"{weight_decay:g}", schedule])
