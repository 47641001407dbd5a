"""Time and peak memory of ``infometric fisher`` on some data, and on ten times as much.

python -m benchmarks.scaling [arrays] [texts]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMAND = [sys.executable, "-m", "infometric"]

# Made in a process of their own: a child's peak memory starts from that of its parent.
ARRAYS = """
import numpy as np
open("mlp.py", "w").write("from benchmarks.workloads import mlp")
rows = np.random.default_rng(0).random((100_000, 784), np.float32)
np.save("small.npy", rows[:10_000])
np.save("large.npy", rows)
"""
TEXTS = """
import random, tokenizers, transformers
words = [f"w{number}" for number in range(2000)]
tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "w0"))
tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("lm")
config = transformers.GPT2Config(vocab_size=2000, n_positions=64, n_embd=64, n_layer=2, n_head=2)
transformers.GPT2LMHeadModel(config).save_pretrained("lm")
random.seed(0)
lines = [" ".join(random.choices(words, k=random.randint(8, 32))) + "\\n" for _ in range(8000)]
open("small.txt", "w").writelines(lines[:800])
open("large.txt", "w").writelines(lines)
"""
CASES = {
    "arrays": (ARRAYS, ["mlp.py:mlp", "{}.npy", "--family", "categorical", "--batch-size", "256"]),
    "texts": (TEXTS, ["lm", "{}.txt"]),
}


def measure(arguments, folder):
    """Seconds in all, seconds from the first line of progress to the last, and peak megabytes."""
    start, paths = time.perf_counter(), {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    command = [*COMMAND, "fisher", *arguments, "-o", "fisher.safetensors"]
    child = subprocess.Popen(command, cwd=folder, env=os.environ | paths, **pipes)
    lines = [(time.perf_counter(), line) for line in child.stderr]
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("".join(line for _, line in lines))
    progress = [moment for moment, line in lines if line.startswith("batches")]
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, progress[-1] - progress[0], peak / 1e6


def start_up(option):
    start = time.perf_counter()
    subprocess.run([*COMMAND, option], check=True, capture_output=True)
    return time.perf_counter() - start


def main():
    for option in ("--help", "--version"):
        print(f"{option}: {statistics.median(start_up(option) for _ in range(5)):.2f} s")
    print(f"{'':14}{'file, MB':>10}{'command, s':>12}{'batches, s':>12}{'peak, MB':>10}")
    for name in sys.argv[1:] or CASES:
        setup, arguments = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([sys.executable, "-c", setup], cwd=folder, check=True, capture_output=True)
            rows = {}
            for size in ("small", "large"):
                command = [argument.format(size) for argument in arguments]
                rows[size] = (Path(folder, command[1]).stat().st_size / 1e6, *measure(command, folder))
        rows["ratio"] = [large / small for small, large in zip(rows["small"], rows["large"], strict=True)]
        for label, (file, whole, batches, peak) in rows.items():
            print(f"{name:7}{label:7}{file:10.2f}{whole:12.2f}{batches:12.2f}{peak:10.2f}")


if __name__ == "__main__":
    main()
