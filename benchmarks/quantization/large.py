"""Peak memory and time of `infometric quantize` on a Llama shape with random weights, cut to a few layers.

Run on Linux: python -m benchmarks.quantization.large 7B --layers 2 4

Other options go to `infometric quantize`. The last row extends the line through the two depths to the whole
model. "Resident" counts the pages of mapped files, which the system can reclaim, and "private" does not.
"""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks.large import llama
from benchmarks.quantization.tables import print_table
from benchmarks.quantization.texts import LENGTH, WINDOWS
from benchmarks.quantization.workspace import size_of, timed
from benchmarks.workloads import LLAMAS

RANK = 32

COLUMNS = {
    "weights": "Weights, GiB",
    "VmHWM": "Peak resident, GiB",
    "RssAnon": "Peak private, GiB",
    "seconds": "Seconds",
    "cpu_seconds": "CPU seconds",
}


def save_model(shape, dtype, folder):
    """Save a model whose tokenizer reads each number below the vocabulary's size as one token.

    Each matrix gets a strong part of low rank. Without one its factors would be noise, and be left unused.
    """
    model = llama(shape, "cpu").to(getattr(torch, dtype))
    for weight in (parameter.detach() for parameter in model.parameters() if parameter.ndim == 2):
        left, right = (torch.randn(size, RANK) for size in weight.shape)
        weight.mul_(0.2).add_(left @ right.T, alpha=0.004 / RANK**0.5)
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({str(word): word for word in range(shape.words)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def peak_memory(command):
    """Run a command, and read its memory twenty times a second."""
    peaks = {"VmHWM": 0.0, "RssAnon": 0.0}
    process = subprocess.Popen(list(map(str, command)), stdout=sys.stderr)
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text()
        for field, kibibytes in re.findall(r"(VmHWM|RssAnon):\s*(\d+)", status):
            peaks[field] = max(peaks[field], int(kibibytes) / 2**20)
        time.sleep(0.05)
    if process.returncode:
        sys.exit(f"infometric quantize ended with status {process.returncode}.")
    return peaks


def cost(shape, options, arguments):
    length = min(LENGTH, options.tokens // WINDOWS)
    examples = torch.randint(shape.words, (options.tokens // length, length)).tolist()
    with TemporaryDirectory(dir=options.folder) as folder:
        model, text, output = (Path(folder, name) for name in ("model", "text.txt", "output"))
        save_model(shape, options.dtype, model)
        text.write_text("\n".join(" ".join(map(str, example)) for example in examples))
        data = (text, "--max-examples", len(examples))
        target = ("--scheme", options.scheme, "--dtype", options.dtype, "-o", output)
        command = (sys.executable, "-m", "infometric", "quantize", model, *data, *target, *arguments)
        return timed(peak_memory, command) | {"weights": size_of(model) / 2**30}


def row(label, figures):
    return {"Layers": label} | {title: f"{figures[key]:.2f}" for key, title in COLUMNS.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("shape", choices=LLAMAS)
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--tokens", type=int, default=WINDOWS * LENGTH)
    parser.add_argument("--scheme", default="W4A16")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--folder", help="where to put the temporary files")
    options, arguments = parser.parse_known_args()
    torch.manual_seed(0)

    whole = LLAMAS[options.shape]
    costs = {layers: cost(whole._replace(layers=layers), options, arguments) for layers in options.layers}
    rows = [row(str(layers), figures) for layers, figures in costs.items()]
    if len(costs) > 1:
        few, many = min(costs), max(costs)
        steps = (whole.layers - few) / (many - few)
        line = {key: costs[few][key] + steps * (costs[many][key] - costs[few][key]) for key in COLUMNS}
        rows.append(row(f"{whole.layers}, extrapolated", line))
    print_table(rows)


if __name__ == "__main__":
    main()
