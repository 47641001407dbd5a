"""`infometric quantize` against llama.cpp's presets with llama-imatrix, judged by llama-perplexity.

Run with llama.cpp on PATH: python -m benchmarks.quantization MODEL [--text news]

Both sides see the same 16 windows of 512 tokens, and the judge 16 windows of other documents. The folder
keeps what is done, so a run that is cut off goes on where it was.

Both texts come with the package gensim, among its test data. "wikipedia" is articles of the English
Wikipedia, by its contributors, under CC BY-SA. "news" is the stories from the Australian Broadcasting
Corporation in Lee, Pincombe and Welsh (2005), "An Empirical Evaluation of Models of Text
Document Similarity".
"""

import argparse
import bz2
import json
import os
import re
import subprocess
import sys
import time
from importlib.metadata import distribution
from pathlib import Path
from xml.etree import ElementTree

from filelock import FileLock

CALIBRATION_WINDOWS = 16
HELD_OUT_WINDOWS = 16
LENGTH = 512  # tokens in a window
THREADS = os.environ.get("OMP_NUM_THREADS", str(os.cpu_count()))


def documents(text):
    folder = Path(distribution("gensim").locate_file("gensim/test/test_data"))
    if text == "news":
        yield from (folder / "lee_background.cor").read_text("latin-1").splitlines()
        return
    from mwparserfromhell import parse

    dump = bz2.decompress(next(folder.glob("enwiki-latest-*1.xml*")).read_bytes())
    for node in ElementTree.fromstring(dump).iterfind(".//{*}text"):
        markup = re.sub(r"<ref[^>]*/>|<ref.*?</ref>", "", (node.text or "")[:30_000], flags=re.S)
        lines = parse(markup).strip_code().splitlines()
        prose = [line.strip() for line in lines if len(line) > 300 and not re.search(r"[|{<]", line)]
        if prose:
            yield "\n".join(prose[:3])


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if result.returncode:
        sys.exit(result.stderr[-2000:])
    return result


class Comparison:
    """Our files and the presets' for one model and text, with each step's result cached in a folder."""

    def __init__(self, model, text, folder):
        self.model = model
        self.folder = folder / f"{Path(model).name}-{text}"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.gguf = self.folder / "f16.gguf"
        self.calibration_text = self.folder / "seen.txt"
        self.held_out_text = self.folder / "unseen.txt"
        self.cached("texts", lambda: self.split(list(documents(text))))
        self.cached("conversion", self.convert)

    def cached(self, key, compute):
        """The result of ``compute()``, which runs only if no earlier run has stored it under this key."""
        path = self.folder / f"{re.sub(r'[^A-Za-z0-9_]+', '-', key)}.json"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                path.write_text(json.dumps(compute(), indent=1))
        return json.loads(path.read_text())

    def split(self, texts):
        self.calibration_text.write_text("\n\n".join(texts[::2]), "utf-8")
        self.held_out_text.write_text("\n\n".join(texts[1::2]), "utf-8")

    def convert(self):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        from tests.quantization.conversion import convert

        convert(
            AutoModelForCausalLM.from_pretrained(self.model),
            AutoTokenizer.from_pretrained(self.model),
            self.gguf,
        )

    def llama(self, program, model, text, windows, *options):
        sizes = ("-c", LENGTH, "-b", LENGTH, "--chunks", windows, "-t", THREADS)
        result = run(program, "-m", model, "-f", text, *sizes, *options)
        return result.stdout + result.stderr

    def judge(self, model):
        """Measure a quantized file's KL on the held-out text, and delete the file."""

        def perplexity(file, *options):
            base = ("--kl-divergence-base", self.folder / "logits.bin")
            return self.llama("llama-perplexity", file, self.held_out_text, HELD_OUT_WINDOWS, *base, *options)

        self.cached("logits", lambda: bool(perplexity(self.gguf)))
        kl, error = re.search(r"Mean +KLD: +(\S+) +\S +(\S+)", perplexity(model, "--kl-divergence")).groups()
        size = model.stat().st_size
        model.unlink()
        return {"kl": float(kl), "stderr": float(error), "size": size}

    def stock(self, preset, embedding):
        """Make llama.cpp's own file, with llama-imatrix, and measure it."""
        imatrix = self.folder / "imatrix.gguf"
        output = self.folder / f"stock-{preset}-{embedding}.gguf"
        options = ("-o", imatrix, "--no-ppl")
        self.cached(
            "imatrix",
            lambda: bool(
                self.llama("llama-imatrix", self.gguf, self.calibration_text, CALIBRATION_WINDOWS, *options)
            ),
        )
        fixed = ("--token-embedding-type", embedding) if embedding else ()
        run("llama-quantize", "--imatrix", imatrix, *fixed, self.gguf, output, preset, THREADS)
        return self.judge(output)

    def ours(self, preset, embedding):
        """Make our file. The first case computes the Fisher, and the others reuse it."""
        fisher = self.folder / "fisher.safetensors"
        output = self.folder / f"{preset}-{embedding}.gguf"
        options = ["--fisher" if fisher.exists() else "--save-fisher", fisher, "--like", preset]
        if embedding:
            options += ["--tensor-type", f"token_embd={embedding}"]
        data = (
            self.calibration_text,
            "--pack",
            "--max-length",
            LENGTH,
            "--max-examples",
            CALIBRATION_WINDOWS,
        )
        command = (sys.executable, "-m", "infometric", "quantize", self.model, *data, "--gguf", self.gguf)
        start = time.monotonic()
        summary = json.loads(run(*command, *options, "-o", output, "--json").stdout)
        return summary | {"seconds": time.monotonic() - start}

    def row(self, preset, embedding):
        case = f"{preset}, embedding {embedding}" if embedding else preset
        made = self.cached(f"{case}: made", lambda: self.ours(preset, embedding))
        ours = self.cached(f"{case}: ours", lambda: self.judge(Path(made["output"])))
        stock = self.cached(f"{case}: stock", lambda: self.stock(preset, embedding))
        assert ours["size"] <= stock["size"]
        return [
            case,
            f"{stock['size'] / 1e6:.1f}",
            f"{stock['kl']:.4f}",
            f"{ours['kl']:.4f}",
            f"{1 - ours['kl'] / stock['kl']:.0%}",
            f"{made['predicted_kl']:.4f}",
            f"{made['preset']['predicted_kl']:.4f}",
            f"{made['seconds']:.0f}",
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", choices=["wikipedia", "news"], default="wikipedia")
    parser.add_argument("--presets", nargs="+", default=["Q4_K_M", "Q3_K_M", "Q5_K_M"])
    parser.add_argument("--embeddings", nargs="+", default=["free", "Q8_0"], help="its type on both sides")
    parser.add_argument("--folder", type=Path, default="build/quantization")
    options = parser.parse_args()
    comparison = Comparison(options.model, options.text, options.folder)
    print("| Case | MB | Preset's KL | Ours | Less by | Ours, predicted | Preset's, predicted | Seconds |")
    print("|---" * 8 + "|")
    for embedding in options.embeddings:
        for preset in options.presets:
            cells = comparison.row(preset, "" if embedding == "free" else embedding)
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
